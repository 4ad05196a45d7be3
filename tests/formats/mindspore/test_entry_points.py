"""Every way into a load, and every command that reads, takes MindSpore's own files."""

import json
import re
import shutil
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    Conversion,
    MismatchError,
    UnsupportedFormatError,
    get_checkpoint_path,
    load_checkpoint,
    locate,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from tests.convert import folders
from tests.formats.mindspore.values import JOBS, MOMENTS, WEIGHTS, values
from tests.support.buckets import in_memory
from tests.support.oracle import oracle_slice
from tests.support.processes import environment
from tests.support.ranks import run_ranks
from tests.support.servers import fresh_url, storage_options
from tests.support.tensors import cell_of, parameter, sharded

PIPELINE = JOBS / "pp2_dp2_tp2_deduplicated" / "checkpoint"


def model_and_optimizer():
    model = cell_of([parameter(np.zeros(shape, "float32"), name) for name, shape in WEIGHTS.items()])
    return model, ms.nn.AdamWeightDecay(model.trainable_params())


def assert_is_step(optimizer, step):
    held = {tensor.name: tensor.asnumpy() for tensor in optimizer.get_parameters()}
    np.testing.assert_equal({n: held[n] for n in WEIGHTS | MOMENTS}, {n: values(n, step) for n in WEIGHTS | MOMENTS})
    assert held["global_step"] == step


@pytest.mark.parametrize("balanced", [False, True])
def test_a_resume_on_another_layout_lands_in_a_real_optimizer(root, balanced, transfer_path):
    def body(group):
        def layout(shape):
            return (2, 3), (0, -1)[: len(shape)], range(6), group.rank

        weights = [sharded(name, np.zeros(shape, "float32"), *layout(shape)) for name, shape in WEIGHTS.items()]
        model, optimizer = cell_of(weights), ms.nn.AdamWeightDecay(weights)
        with Checkpointer(root, group=group) as ckpt:
            report = ckpt.resume(model, optimizer, path=PIPELINE, balanced=balanced)
        assert (report.step, report.consumed_samples, int(optimizer.global_step), report.missing) == (4, 64, 4, [])
        for tensor in (*weights, *optimizer.moments1, *optimizer.moments2):
            whole = values(tensor.name, 4)
            np.testing.assert_array_equal(tensor.asnumpy(), oracle_slice(whole, *layout(whole.shape)))

    run_ranks(6, body)


def test_the_mindformers_functions():
    model, optimizer = model_and_optimizer()
    assert load_checkpoint(get_checkpoint_path(PIPELINE), model, optimizer).step == 4
    assert_is_step(optimizer, 4)


def test_the_callback_starts_from_them_and_then_resumes_its_own_steps(root):
    def begin():
        model, optimizer = model_and_optimizer()
        callback = CheckpointCallback(root, auto_resume=True, load_path=PIPELINE)
        callback.on_train_begin(None, state := TrainerState(global_batch_size=16), model=model, optimizer=optimizer)
        callback.close()
        return model, optimizer, state

    model, optimizer, state = begin()
    assert (state.global_step, state.consumed_samples) == (4, 64)
    assert_is_step(optimizer, 4)
    with Checkpointer(root) as ckpt:
        ckpt.save(5, model, optimizer)
    assert begin()[2].global_step == 5


@pytest.mark.parametrize("inside", [".", "checkpoint"])
@pytest.mark.parametrize("kind", ["dp2_tp2", "pp2_dp2_tp2_deduplicated"])
def test_resume_never_starts_fresh_beside_them_and_says_how_to_load_them(job, root, kind, inside):
    model, optimizer = model_and_optimizer()
    with pytest.raises(UnsupportedFormatError, match="does not start from scratch") as raised:
        Checkpointer(job(kind).parent / inside).resume(model, optimizer)
    assert Checkpointer(root).resume(model, optimizer, path=re.search("path='(.*?)'", str(raised.value))[1]).step == 4
    assert_is_step(optimizer, 4)


@pytest.mark.parametrize("is_one_file", [False, True])
def test_as_the_base_of_trainable_only_steps(job, root, tmp_path, is_one_file):
    def model():
        frozen = [parameter(np.zeros(shape, "float32"), name, trainable=False) for name, shape in WEIGHTS.items()]
        return cell_of([*frozen, parameter(np.zeros(2, "float32"), "blocks.0.lora_a")])

    base = job()
    if is_one_file:
        root.mkdir()
        ms.save_checkpoint({n: parameter(values(n, 4), n) for n in WEIGHTS}, str(base := root / "base.ckpt"))
    first, second = model(), model()
    with Checkpointer(root, base=base) as ckpt:
        assert ckpt.resume(first) is None
        ckpt.resume(first, path=base, weights_only=True)
        first.trainable_params()[0].set_data(ms.Tensor([1.0, 2.0]))
        ckpt.save(1, first, trainable_only=True)
    assert open_checkpoint(root).names() == ["blocks.0.lora_a"]
    Checkpointer(root).resume(second)
    held = {weight.name: weight.asnumpy() for weight in second.get_parameters()}
    np.testing.assert_equal(held, {name: values(name, 4) for name in WEIGHTS} | {"blocks.0.lora_a": [1, 2]})
    assert offline.verify(root).ok


def test_an_export_to_hugging_face(tmp_path):
    original = folders.write_folder(tmp_path / "hf", folders.llama_weights())
    weights = {name: parameter(array, name) for name, array in folders.imported(original).items()}
    trainer = ms.nn.TrainOneStepWithLossScaleCell(
        model := cell_of(weights.values()), ms.nn.Adam(model.trainable_params()), ms.Tensor(2.0)
    )
    ms.save_checkpoint(trainer, str(tmp_path / "net.ckpt"), append_dict={"epoch_num": 1, "lr": 0.1, "note": "x"})
    with pytest.raises(MismatchError, match=r"no rule covers 'lr' \(.*`skip`"):  # it could be a weight
        offline.export_hf(tmp_path / "net.ckpt", tmp_path / "out", config_from=original)
    offline.export_hf(tmp_path / "net.ckpt", tmp_path / "out", config_from=original, rules=Conversion(skip="lr"))
    folders.assert_same(folders.arrays(tmp_path / "out"), folders.arrays(original))


def test_every_save_is_listed_and_verified(job):
    folder = job()
    assert [(info.step, info.has_optimizer) for info in offline.list_steps(folder).steps] == [(2, True), (4, True)]
    assert offline.list_steps(folder).resume.step == 4
    (older := folder / "rank_3" / "toy_rank_3-1_2.ckpt").write_bytes(older.read_bytes()[:-5])
    assert [bool(check.damage) for check in offline.verify(folder, all_steps=True).steps] == [True, False]
    assert [info.state for info in offline.list_steps(folder).steps] == ["damaged", "complete"]


def test_from_a_bucket(servers):
    top = locate(fresh_url(), storage_options=storage_options(servers("minio").endpoint))
    for path in filter(lambda path: path.is_file(), (JOBS / "dp2_tp2").rglob("*")):
        (top / str(path.relative_to(JOBS / "dp2_tp2"))).put(path.read_bytes())
    model, optimizer = model_and_optimizer()
    for path, step in {"checkpoint": 4, "checkpoint/rank_1/toy_rank_1-1_2.ckpt": 2}.items():
        assert load_checkpoint(top / path, model, optimizer).step == step
        assert_is_step(optimizer, step)
        assert offline.verify(top / path).ok and offline.inspect(top / path).layout.world_size == 4
    (top / "one.ckpt").put((JOBS / "dp2_tp2/checkpoint/rank_0/toy_rank_0-2_2.ckpt").read_bytes())
    assert open_checkpoint(top / "one.ckpt").read("blocks.0.up").shape == (4, 8)


def test_a_file_in_a_bucket_is_not_an_empty_root():
    (path := in_memory() / "one.ckpt").put((JOBS / "dp2_tp2/checkpoint/rank_0/toy_rank_0-2_2.ckpt").read_bytes())
    with pytest.raises(UnsupportedFormatError, match=r"path='.*/one\.ckpt'"), Checkpointer(path) as ckpt:
        ckpt.resume(*model_and_optimizer())


def test_the_commands_never_import_mindspore(job, tmp_path):
    folder, out = job(), tmp_path / "out"
    single = shutil.copy(folder / "rank_0" / "toy_rank_0-2_2.ckpt", tmp_path)
    commands = [
        *([command, path] for command in ("list", "inspect", "verify") for path in (folder, single)),
        ["inspect", folder, "--stats", "--json"],
        ["reshard", folder, out],
        ["diff", out, PIPELINE],
        ["diff", folder, folder / "rank_0" / "toy_rank_0-1_2.ckpt"],
    ]
    program = """if True:
        import json, sys
        sys.modules["mindspore"] = None
        from mindformers_ckpt.cli.main import main
        codes = []
        for sys.argv[1:] in json.loads(sys.argv[1]):
            try:
                codes.append(main())
            except SystemExit as exit:
                codes.append(exit.code)
        print(json.dumps([code or 0 for code in codes]))
    """
    command = [sys.executable, "-c", program, json.dumps(commands, default=str)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [0] * 9 + [1], done.stdout + done.stderr
    model, optimizer = model_and_optimizer()
    assert Checkpointer(out).resume(model, optimizer).step == 4
    assert_is_step(optimizer, 4)
