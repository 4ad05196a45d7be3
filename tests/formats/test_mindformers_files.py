"""Checkpoints that MindFormers' own code wrote."""

import json
import shutil
import zlib

import ml_dtypes
import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, DamagedCheckpointError, load_checkpoint, open_checkpoint
from tests.support import paths
from tests.support.oracle import oracle_slice
from tests.support.ranks import run_ranks
from tests.support.steps import folder, steps_in
from tests.support.tensors import cell_of, raw_bytes, sharded, tensor

DATA = paths.DATA / "mindformers"
NAMES = [
    "no_prefix",
    "pp2_dp2_tp2_dedup",
    "pp2_tp2",
    "same_dim_two_axes",
    "single_card",
    "v190_pp2_tp2",
    "v200_pp2_tp2",
]


def expected(name, kind=None):
    wholes = {}
    for key, spec in json.loads((DATA / name / "expected.json").read_text()).items():
        flat = (np.arange(int(np.prod(spec["shape"]))) * 7 + zlib.crc32(key.encode())) % 251
        if kind is None or (spec["kind"] == "optimizer") == (kind == "optimizer"):
            wholes[key] = flat.reshape(spec["shape"]).astype(getattr(ml_dtypes, spec["dtype"], spec["dtype"]))
    return wholes


def zeros(name, kind):
    return {key: np.zeros_like(whole) for key, whole in expected(name, kind).items()}


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_reads_right(name):
    reader = open_checkpoint(DATA / name)
    assert (reader.step, reader.consumed_samples) == (100, 800)
    assert reader.names() == sorted(expected(name))
    for key, whole in expected(name).items():
        np.testing.assert_array_equal(reader.read(key), whole, strict=True)
    assert {key for key, info in reader.tensors.items() if info.role == "model"} == set(expected(name, "model"))


@pytest.mark.usefixtures("transfer_path")
@pytest.mark.parametrize("name", NAMES)
def test_each_resumes_on_three_ranks(name, root):
    def body(group):
        def cut(whole):
            return (
                (3,),
                (-1,) * (whole.ndim - 1) + (0 if whole.size > 1 else -1,) * bool(whole.ndim),
                range(3),
                group.rank,
            )

        weights, moments = (
            {k: sharded(k, z, *cut(z)) for k, z in zeros(name, kind).items()} for kind in ("model", "optimizer")
        )
        with Checkpointer(root, group=group) as ckpt:
            assert ckpt.resume(weights, moments, path=DATA / name).step == 100
        for key, whole in expected(name).items():
            assert raw_bytes((weights | moments)[key]) == oracle_slice(whole, *cut(whole)).tobytes()

    run_ranks(3, body)


def test_a_job_moves_over_in_place_and_can_fall_back_to_the_old_step(root):
    shutil.copytree(DATA / "pp2_tp2", root)
    job = zeros("pp2_tp2", "model"), zeros("pp2_tp2", "optimizer")
    with Checkpointer(root, keep_last=1) as ckpt:
        ckpt.resume(*job)
        ckpt.save(110, *job)
        ckpt.save(120, *job)
    assert steps_in(root) == [100, 120]
    next(folder(root, 120).glob("*opt*")).unlink()
    with Checkpointer(root) as ckpt:
        assert ckpt.resume(*job).step == 100


@pytest.mark.mindspore
def test_buffers_that_mindformers_never_saves_are_reported():
    stage = cell_of([])
    stage.register_buffer("table", tensor(np.ones(2, "f4")))
    report = load_checkpoint(DATA / "pp2_tp2", [zeros("pp2_tp2", "model"), stage])
    assert report.missing == ["table"]


def test_optimizer_files_that_are_listed_but_were_never_written(root):
    shutil.copytree(DATA / "v200_pp2_tp2", root)
    for path in folder(root, 100).glob("*opt*"):
        path.unlink()
    assert open_checkpoint(root).names() == sorted(expected("v200_pp2_tp2", "model"))


def test_shards_without_their_metadata_are_not_taken_for_whole_tensors(root):
    shutil.copytree(DATA / "pp2_tp2", root)
    (folder(root, 100) / "metadata.json").unlink()
    with pytest.raises(DamagedCheckpointError, match="several ranks"):
        open_checkpoint(root)


def test_common_json_as_an_editor_saves_it(root):
    shutil.copytree(DATA / "pp2_tp2", root)
    path = folder(root, 100) / "common.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").replace(b": 800", b': "808"'))
    assert open_checkpoint(root).consumed_samples == 808
