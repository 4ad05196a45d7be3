"""Real Cells and optimizers, in and out."""

from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    LayoutError,
    MismatchError,
    load_checkpoint,
    open_checkpoint,
    renumber_layers,
    save_checkpoint,
)
from tests.support.disks import HeldDisk
from tests.support.oracle import oracle_slice, unique
from tests.support.ranks import run_ranks
from tests.support.tensors import cell_of, dtensor, parameter, raw_bytes, sharded, tensor
from tests.support.training import Stage, build, train_step, values

pytestmark = pytest.mark.usefixtures("transfer_path")


@pytest.mark.parametrize(
    "optimizer", [nn.AdamWeightDecay, nn.Adam, lambda p, learning_rate: nn.SGD(p, learning_rate, 0.9)]
)
@pytest.mark.parametrize("saved_step", [0, 2])
def test_training_carries_on_bit_for_bit_in_other_stages(root, optimizer, saved_step):
    first = build([1, 3], optimizer=optimizer)
    for _ in range(saved_step):
        train_step(*first)
    with Checkpointer(root) as ckpt:
        ckpt.save(saved_step, *first)
        expected = [train_step(*first) for _ in range(3)]
    second = build([2, 1, 1], seed=9, optimizer=optimizer)
    with Checkpointer(root) as ckpt:
        assert ckpt.resume(*second).step == saved_step
    assert [train_step(*second) for _ in range(3)] == expected
    assert values(*second) == values(*first)


def test_lazily_initialised_parameters_are_filled(root):
    first = build([2])
    train_step(*first)
    save_checkpoint(1, *first, save_checkpoint_path=root)
    with nn.utils.no_init_parameters():
        stages, optimizer = build([1, 1])
    assert all(param.has_init for param in optimizer.parameters)
    load_checkpoint(root, stages, optimizer)
    stages[0].init_parameters_data()
    assert train_step(stages, optimizer) == train_step(*first)
    assert values(stages, optimizer) == values(*first)


def test_optimizer_state_follows_its_weights_sharding(root):
    whole = unique("w", (7, 6))

    def job(group, tensor_map, offset):
        weight = sharded("w", whole + offset, (group.size,), tensor_map, range(group.size), group.rank)
        optimizer = nn.AdamWeightDecay([weight])
        optimizer.moments1[0].set_data(weight * 2)
        return cell_of([weight]), optimizer

    run_ranks(2, lambda g: save_checkpoint(1, *job(g, (0, -1), 0), save_checkpoint_path=root, group=g))

    def load(group):
        stage, optimizer = job(group, (-1, 0), 5)
        load_checkpoint(root, stage, optimizer, group=group)
        assert (
            raw_bytes(optimizer.moments1[0]) == oracle_slice(whole * 2, (3,), (-1, 0), range(3), group.rank).tobytes()
        )

    run_ranks(3, load)


def test_ranks_may_hold_any_number_of_stages_or_none(root):
    def body(group, spans, seed):
        stages = [renumber_layers(Stage(1, seed + layer), layer) for layer in spans[group.rank]]
        with Checkpointer(root, group=group) as ckpt:
            if not ckpt.resume(stages):
                ckpt.save(1, stages)
        return values(stages)

    saved = run_ranks(3, lambda group: body(group, [[0, 2, 3], [], [1]], 0))
    loaded = run_ranks(4, lambda group: body(group, [[], [3, 0], [1], [2]], 50))
    assert {k: v for part in loaded for k, v in part.items()} == {k: v for part in saved for k, v in part.items()}


def with_buffers(value, first_layer):
    stage = Stage(1)
    stage.layers[0].register_buffer("scale", tensor(np.full(2, value, np.float32)))
    stage.layers[0].register_buffer("cache", tensor(np.full(2, value, np.float32)), persistent=False)
    stage.layers.append(nn.Cell())
    stage.layers[1].register_buffer("count", tensor(np.array(value, np.int64)))
    return renumber_layers(stage, first_layer)


def test_persistent_buffers_are_saved_under_global_names(root):
    save_checkpoint(1, [with_buffers(1, 0), with_buffers(2, 2)], save_checkpoint_path=root)
    buffers = [name for name in open_checkpoint(root).names() if not name.endswith(("weight", "bias"))]
    assert buffers == ["layers.0.scale", "layers.1.count", "layers.2.scale", "layers.3.count"]
    target = with_buffers(9, 2)
    load_checkpoint(root, target)
    assert [float(b.sum()) for b in (target.layers[0].scale, target.layers[0].cache, target.layers[1].count)] == [
        4,
        18,
        2,
    ]


def test_buffers_are_named_like_the_parameters_beside_them(root):
    outer = nn.Cell(auto_prefix=False)
    outer.model = with_buffers(1, 4)
    save_checkpoint(1, outer, save_checkpoint_path=root)
    assert open_checkpoint(root).names() == ["layers.4.bias", "layers.4.scale", "layers.4.weight", "layers.5.count"]


def test_stage_local_layer_numbers_are_refused_with_the_fix(root):
    with (
        Checkpointer(root) as ckpt,
        pytest.raises(LayoutError, match=r"stage 0 and stage 1 .*layers.0.*renumber_layers"),
    ):
        ckpt.save(1, [Stage(1, 0), Stage(1, 1)])
    assert list(root.iterdir()) == []


def test_renumbering_twice_or_in_the_wrong_container_is_refused():
    with pytest.raises(InvalidArgumentError, match="already"):
        renumber_layers(renumber_layers(Stage(1), 2), 2)
    with pytest.raises(InvalidArgumentError, match=r"layers\.0\.weight"):
        renumber_layers(Stage(1), 2, container="blocks")


def test_a_weight_tied_across_stages_is_saved_once_and_fills_both(root):
    whole = unique("e", (5, 2))
    save_checkpoint(1, [cell_of([parameter(whole, "e")]) for _ in range(2)], save_checkpoint_path=root)
    copies = [parameter(whole * 0, "e") for _ in range(2)]
    load_checkpoint(root, [cell_of([copy]) for copy in copies])
    assert [raw_bytes(copy) for copy in copies] == [whole.tobytes()] * 2


def test_one_tensor_under_two_names_cannot_take_two_values(root):
    save_checkpoint(
        1, {"a": np.ones(3, "f4"), "b": np.ones(3, "f4"), "c": np.zeros(3, "f4")}, save_checkpoint_path=root
    )
    tied = parameter(np.full(3, 7, "f4"), "a")
    load_checkpoint(root, {"a": tied, "b": tied})
    assert tied.asnumpy().tolist() == [1, 1, 1]
    with pytest.raises(MismatchError, match="'a' and 'c' are one tensor here"):
        load_checkpoint(root, {"a": tied, "c": tied})


class FsdpCell(nn.Cell):
    """Left unsharded, as after a forward-only pass: it shows a full-size stand-in under the same name."""

    def __init__(self, real):
        super().__init__(auto_prefix=False)
        self.hidden = {"real": real}
        self.w = parameter(np.full(real.shape, -5, np.float16), "w")

    def reshard(self):
        self._params["w"] = self.hidden["real"]


def test_fsdp_cells_left_unsharded_are_resharded_first(root):
    whole = unique("w", (4, 2))

    def body(group):
        def stage(local):
            outer = nn.Cell(auto_prefix=False)
            outer.inner = FsdpCell(dtensor("w", local, (4, 2), (2,), (0, -1), (0, 1)))
            return outer

        own = np.split(whole, 2)[group.rank]
        save_checkpoint(1, stage(own), save_checkpoint_path=root, group=group)
        load_checkpoint(root, target := stage(own * 0), group=group)
        assert raw_bytes(target.inner.hidden["real"]) == own.tobytes()

    run_ranks(2, body)
    np.testing.assert_array_equal(open_checkpoint(root).read("w"), whole)


def test_views_are_read_and_written_where_they_point(root):
    whole = unique("w", (4, 6))

    def views(base):
        return {"head": base[0][:2], "tail": base[1][2:], "transposed": base[2].transpose(1, 0)}

    save_checkpoint(1, views([tensor(whole) for _ in range(3)]), save_checkpoint_path=root)
    np.testing.assert_array_equal(open_checkpoint(root).read("transposed"), whole.T)
    bases = [tensor(whole * 0) for _ in range(3)]
    load_checkpoint(root, views(bases))
    np.testing.assert_array_equal(bases[0].asnumpy() + bases[1].asnumpy(), whole)
    np.testing.assert_array_equal(bases[2].asnumpy(), whole)


def test_everything_may_change_once_save_returns(root):
    stages, optimizer = build([2])
    train_step(stages, optimizer)
    expected, history, disk = values(stages, optimizer), [1], HeldDisk()
    with Checkpointer(root, store=disk) as ckpt:
        ckpt.save(1, stages, optimizer, extra={"history": history})
        train_step(stages, optimizer)
        optimizer.learning_rate.set_data(ms.Tensor(5.0))
        history.append(2)
        disk.gate.set()
        assert ckpt.resume(stages, optimizer).extra == {"history": [1]}
    assert open_checkpoint(root).read("learning_rate").tobytes() == expected["learning_rate"]
    assert values(stages, optimizer) == expected | {"learning_rate": np.float32(5).tobytes()}  # a changed rate stands


def test_graph_mode_auto_parallel_is_refused(root):
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    try:
        with pytest.raises(LayoutError, match="graph-mode auto-parallel"):
            save_checkpoint(1, {"w": np.ones(2)}, save_checkpoint_path=root)
    finally:
        ms.reset_auto_parallel_context()


def test_meta_tensors_are_refused(root):
    with ms.DeviceCtx("meta"):
        empty = ms.mint.empty((2, 2))
    with pytest.raises(LayoutError, match="meta device"):
        save_checkpoint(1, {"w": empty}, save_checkpoint_path=root)


def test_a_small_memory_budget_only_means_more_batches(root):
    wholes = {f"w{n}": unique(f"w{n}", (n + 1, 100)) for n in range(12)}
    save_checkpoint(1, wholes, save_checkpoint_path=root)
    target = {name: parameter(whole * 0, name) for name, whole in wholes.items()}
    load_checkpoint(root, target, memory_budget=5000)
    assert all(raw_bytes(target[name]) == whole.tobytes() for name, whole in wholes.items())


def test_arrays_with_mindspores_own_bfloat16(root):
    source, target = (ms.Tensor([value, 2.0], ms.bfloat16).asnumpy() for value in (1.5, 0.0))
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": source}, extra={"w": source})
        assert ckpt.resume({"w": target}).extra["w"].tobytes() == target.tobytes() == source.tobytes()


@pytest.mark.parametrize("dtype", [ms.float32, ms.bfloat16])
def test_parameters_that_mindspore_has_mapped_from_a_file(root, tmp_path, dtype):
    path, values = str(tmp_path / "theirs.safetensors"), ms.Tensor(unique("w", (64, 64)) % 256, dtype)
    ms.save_checkpoint(cell_of([ms.Parameter(values, name="w")]), path, format="safetensors")
    original = Path(path).read_bytes()
    stage = cell_of([ms.Parameter(ms.Tensor(np.zeros((64, 64)), dtype), name="w")])
    ms.load_param_into_net(stage, ms.load_checkpoint(path, format="safetensors"))
    save_checkpoint(1, stage, save_checkpoint_path=root)
    assert open_checkpoint(root).read("w").tobytes() == raw_bytes(values)
    save_checkpoint(2, {"w": (ones := ms.Tensor(np.ones((64, 64)), dtype))}, save_checkpoint_path=root)
    load_checkpoint(root, stage)
    assert raw_bytes(stage.p0) == raw_bytes(ones)
    assert Path(path).read_bytes() == original


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"local": "memory"}], ids=["plain", "overlap", "local"])
def test_starting_a_fresh_run_runs_no_initializer(root, tmp_path, monkeypatch, options):
    """Initializers draw in the order of first use, so running them early would change the weights."""
    monkeypatch.chdir(tmp_path)
    with nn.utils.no_init_parameters():
        cell = nn.Dense(512, 64)
    assert cell.weight.init is not None
    moments = {"adam_m.weight": np.zeros((64, 512), "f4")}
    with Checkpointer(root, **options) as ckpt:
        assert ckpt.resume(cell, moments) is None
        ckpt.prepare(cell, moments)
    assert cell.weight.init is not None
