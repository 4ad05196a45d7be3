"""Names, marks and refusals, and the callbacks round a PyTorch loop."""

import gc
import json
import subprocess
import sys
import weakref
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mindformers_ckpt import (
    Checkpointer,
    CheckpointError,
    DivergedError,
    InvalidArgumentError,
    LayoutError,
    load_checkpoint,
    mark_sharded,
    open_checkpoint,
    renumber_layers,
    save_checkpoint,
)
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, LossCallback, TrainerState
from mindformers_ckpt.engine.save.saver import Saver
from tests.runtimes.pytorch.models import assert_same, network, resume, save, train
from tests.support.processes import environment
from tests.support.ranks import run_ranks


def stage(layers):
    return nn.ModuleDict({"layers": nn.ModuleList(network() for _ in range(layers))})


def test_names_are_those_of_the_plain_models_state_dict(root):
    plain = nn.ModuleDict({"module": network(), "layers": nn.ModuleList([network()])})
    plain.register_buffer("cache", torch.ones(2), persistent=False)
    wrapped = deepcopy(plain)
    wrapped.layers[0] = torch.compile(checkpoint_wrapper(wrapped.layers[0]))
    save(root, 1, torch.compile(nn.DataParallel(wrapped)))
    assert open_checkpoint(root).names() == sorted(plain.state_dict())


def test_stages_that_count_from_0_are_refused_until_renumbered(root):
    stages, whole = [stage(2), stage(1)], stage(3)
    with pytest.raises(LayoutError, match="renumber_layers") as raised:
        save(root, 1, stages)
    assert raised.value.tensor == "layers.0.0.weight"
    with pytest.raises(InvalidArgumentError, match="container"):
        renumber_layers(stages[1], 2, container="blocks")
    optimizer = torch.optim.AdamW(stages[1].parameters())
    train(stages[1].layers[0], optimizer)
    save(root, 1, [stages[0], SimpleNamespace(submod=torch.compile(renumber_layers(stages[1], 2)))], optimizer)
    resume(root, whole, fresh := torch.optim.AdamW(whole.layers[2].parameters()))
    assert_same(whole.layers[2].state_dict(), stages[1].layers[0].state_dict())
    assert_same(fresh.state_dict()["state"], optimizer.state_dict()["state"])


class Opaque(torch.Tensor):
    pass


def released(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


REFUSED = {
    "meta device": lambda: {"w": torch.ones(2, device="meta")},
    "subclass": lambda: {"w": torch.ones(2).as_subclass(Opaque)},
    "released": lambda: {"w": released(torch.ones(8)[4:])},
    "UninitializedParameter": lambda: {"w": nn.UninitializedParameter()},
    "sparse": lambda: {"w": torch.eye(2).to_sparse()},
    "conjugated": lambda: {"w": torch.ones(2, dtype=torch.complex64).conj()},
    "complex128": lambda: {"w": torch.ones(2, dtype=torch.complex128)},
    "not a tensor": lambda: {"v": torch.ones(1), "w": [1]},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_stored_is_refused_by_name(root, reason):
    with pytest.raises(CheckpointError, match=reason) as raised:
        save(root, 1, REFUSED[reason]())
    assert raised.value.tensor == "w"


@pytest.mark.parametrize("reason", ["meta device", "released", "sparse", "complex128"])
def test_such_tensors_are_refused_in_extra_too(root, reason):
    with pytest.raises(InvalidArgumentError, match=r"extra\['w'\]"):
        save(root, 1, network(), extra=REFUSED[reason]())


@pytest.mark.parametrize("as_stage", [lambda model: model, nn.Module.state_dict], ids=["module", "state_dict"])
def test_a_weight_that_is_not_finite_marks_the_step(root, as_stage):
    (model := network())[0].weight.data[0, 0] = torch.nan
    save(root, 1, as_stage(model))
    with pytest.raises(DivergedError, match=r"0\.weight"):
        resume(root, network())


class HyperParallelTensor(torch.Tensor):
    """Has what hyper-parallel's DTensor has: a global shape, a layout, and operators that it dispatches itself."""

    layout = shape = None  # so that an instance can have its own

    @staticmethod
    def of(local, shape, layout):
        tensor = torch.Tensor._make_subclass(HyperParallelTensor, local, True)
        tensor.shape, tensor.layout, tensor.to_local = shape, layout, lambda: local
        tensor.placements = [SimpleNamespace(is_shard=lambda: True)] * len(layout.mesh_shape)
        return tensor

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ == "__get__", "an operator on a DTensor may be a collective"
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize(("chunked", "sizes"), [((), [3, 3, 2, 2]), ((0,), [3, 3, 3, 1])])
def test_hyper_parallel_dtensors_follow_their_own_rule_and_load_into_marked_tensors(root, chunked, sizes):
    values = torch.randn(10, 6)
    layout = SimpleNamespace(
        mesh_shape=(4,), tensor_map=(0, -1), rank_list=(3, 2, 1, 0), uneven_shard_mesh_dims=chunked
    )

    def body(group):
        own = HyperParallelTensor.of(values.split(sizes)[3 - group.rank], (10, 6), layout)
        columns = values.split([2, 2, 2, 0], dim=1)[group.rank]
        marked = mark_sharded(torch.zeros_like(columns), (10, 6), (4,), (-1, 0), uneven="chunk")
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, {"w": own})
            ckpt.resume({"w": marked})
        assert_same(marked, columns)

    run_ranks(4, body)
    np.testing.assert_array_equal(open_checkpoint(root).read("w"), values)


def test_mindformers_functions_take_modules(root):
    first, second = ((model := network(), torch.optim.AdamW(model.parameters())) for _ in range(2))
    train(*first)
    save_checkpoint(1, *first, save_checkpoint_path=root)
    assert load_checkpoint(root, *second).step == 1
    assert_same(second[1].state_dict()["state"], first[1].state_dict()["state"])


def test_the_callbacks_resume_to_equal_losses_and_log_the_rate_that_was_used(tmp_path, device):
    def run(name, steps):
        model = network(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        log = tmp_path / f"{name}.jsonl"
        callbacks = [LossCallback(jsonl_path=log), CheckpointCallback(tmp_path / name, auto_resume=True, overlap=True)]
        handler = CallbackHandler(callbacks, model, optimizer=optimizer, lr_scheduler=scheduler)
        handler.on_train_begin(None, state := TrainerState(max_steps=steps, global_batch_size=4))
        while state.global_step < state.max_steps:
            handler.on_step_begin(None, state)
            loss = torch.tensor(train(model, optimizer, 1, [scheduler]), device=device, requires_grad=True)
            state.advance()
            handler.on_step_end(None, state, loss=loss)
        handler.on_train_end(None, state)
        return [(line["loss"], line["learning-rate"]) for line in map(json.loads, log.read_text().splitlines())]

    expected = run("straight", 4)
    torch.manual_seed(0)
    run("stopped", 2)
    assert run("stopped", 4) == expected
    assert [rate for _, rate in expected] == [0.5, 0.25, 0.125, 0.0625]


def test_a_compiled_optimizer_step_runs_the_fence(root, monkeypatch):
    model, waits = network(), []
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.setattr(Saver, "fence", lambda _: waits.append(torch.compiler.is_compiling()))
    step = torch.compile(optimizer.step, backend="eager")
    with Checkpointer(root, overlap=True) as ckpt:
        for number in range(3):
            ckpt.save(number, model, optimizer).wait()
            model(torch.randn(4, 8)).mean().backward()
            waits.clear()
            step()
            assert waits == [False]


def python(program, folder):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_pytorch_is_not_imported_for_arrays(tmp_path):
    program = """if True:
        import sys, numpy, mindformers_ckpt, mindformers_ckpt.callbacks, mindformers_ckpt.selftest
        [getattr(mindformers_ckpt, name) for name in mindformers_ckpt.__all__]
        with mindformers_ckpt.Checkpointer("ckpt") as ckpt:
            ckpt.save(1, {"w": numpy.ones(2)})
            assert ckpt.resume({"w": numpy.ones(2)}).step == 1
        assert "torch" not in sys.modules
    """
    python(program, tmp_path)


@pytest.mark.parametrize("saved_by", ["pytorch", "numpy"])
def test_the_callback_steps_a_scheduler_whose_state_it_cannot_load(tmp_path, saved_by):
    def job():
        model = nn.Linear(8, 8, bias=False)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, optimizer, scheduler = job()
    if saved_by == "pytorch":
        train(model, optimizer, 3, [scheduler])
        save(tmp_path / "ckpt", 3, model, optimizer)
    else:
        program = """if True:
            import numpy, mindformers_ckpt
            ones = numpy.ones((8, 8), "float32")
            moments = {"adam_m.weight": ones + 1, "adam_v.weight": ones + 2}
            mindformers_ckpt.save_checkpoint(3, {"weight": ones}, moments, save_checkpoint_path="ckpt")
        """
        python(program, tmp_path)
    model, optimizer, scheduler = job()
    callback = CheckpointCallback(tmp_path / "ckpt", auto_resume=True)
    CallbackHandler([callback], model, optimizer=optimizer, lr_scheduler=scheduler).on_train_begin(None, TrainerState())
    callback.close()
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (3, 0.0625)
    assert optimizer.state[model.weight]["step"] == 3


def test_autograd_notices_a_load_between_forward_and_backward(root):
    model = network()
    save(root, 1, model)
    loss = model(torch.randn(4, 8)).sum()
    left_out, version = model[0].weight, model[0].weight._version
    load_checkpoint(root, model, exclude="0.weight")
    assert left_out._version == version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_load_keeps_no_parametrized_module_alive(root):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).bfloat16()  # for which masters are looked for
    load_checkpoint(save(root, 1, model), model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
