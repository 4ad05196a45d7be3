import shutil

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, CheckpointNotFoundError, InvalidArgumentError, offline
from mindformers_ckpt.layout.dtypes import DTYPES
from tests.offline.jobs import DATA, QKV, TRACKER, file_in, flip, foreign_root, model, save_on_four_ranks, save_whole
from tests.support.steps import contents, edit_manifest, folder, resumed, save, write_steps


def states(root):
    listing = offline.list_steps(root)
    return {info.step: info.state for info in listing.steps}, listing.resume and listing.resume.step


def test_a_step_is_listed_with_its_size_and_layout(saved):
    (info,) = offline.list_steps(saved).steps
    files = [path for path in folder(saved, 7).iterdir() if path.suffix != ".json"]
    assert (info.step, info.nbytes, info.has_optimizer) == (7, sum(path.stat().st_size for path in files), True)
    assert [(stage.ranks, stage.layers, stage.modules) for stage in info.layout.stages] == [
        ([0, 1], {"decoder.layers": [0, 1]}, ["embedding.word_embeddings"]),
        ([2, 3], {"decoder.layers": [2, 3]}, ["output_layer"]),
    ]
    assert offline.list_steps(folder(saved, 7)).resume == info


def test_the_step_that_is_marked_is_the_one_that_a_resume_takes(root):
    write_steps(root, 1, 2, 3, 4)
    file_in(root, "*opt*", 4).unlink()
    flip(folder(root, 3) / "manifest.json", 200)
    assert states(root) == ({1: "complete", 2: "complete", 3: "damaged", 4: "missing files"}, 2)
    assert resumed(root).step == 2


def test_a_step_of_a_newer_release_stops_a_resume(root):
    write_steps(root, 1, 2)
    manifest = folder(root, 2) / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"version":3', b'"version":9'))
    assert states(root) == ({1: "complete", 2: "unreadable"}, None)


def test_a_step_under_another_number_is_damaged(root):
    write_steps(root, 1, 2)
    edit_manifest(folder(root, 2), lambda body: body["summary"]["progress"].update(step=5))
    assert states(root) == ({1: "complete", 2: "damaged"}, 1)


def test_saves_that_were_cut_short_are_unfinished(root):
    foreign_root(root, 100, 200, 300, tracked=100)
    file_in(root, "*opt*", 200).unlink()
    (folder(root, 300) / "metadata.json").unlink()
    shutil.copytree(folder(root, 100), root / ".mindformers_ckpt" / "0123" / "data")
    assert states(root) == ({100: "complete", 200: "unfinished", 300: "unfinished", None: "unfinished"}, 100)


def test_a_dangling_tracker_is_named(root):
    write_steps(root, 1, 2)
    shutil.rmtree(folder(root, 2))
    listing = offline.list_steps(root)
    assert "names step 2" in listing.tracker_problem
    assert listing.resume.step == 1


@pytest.mark.parametrize("text", [b"\xef\xbb\xbf1\r\n", b" 1 \n\n", b"00000001"])
def test_a_tracker_as_an_editor_saves_it(root, text):
    write_steps(root, 1, 2)
    (root / TRACKER).write_bytes(text)
    assert states(root)[1] == 1


def test_folders_without_a_checkpoint(tmp_path):
    assert states(tmp_path) == ({}, None)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(CheckpointNotFoundError, match="holds no checkpoint"):
        offline.list_steps(tmp_path)


def test_looking_changes_nothing_and_works_while_a_job_runs(root):
    with Checkpointer(root) as ckpt:
        for step in (1, 2):
            save(ckpt, step, blocking=True)
        before = contents(root)
        assert offline.list_steps(root).resume.step == offline.inspect(root, stats=True).step == 2
        assert offline.verify(root).ok and offline.diff(root, root).same
        assert offline.prune(root, keep_last=1).kept == [2]
        assert offline.reshard(root, dry_run=True).out is None
        assert contents(root) == before


def test_totals_and_bytes_by_rank(saved):
    found, (weights, moments) = offline.inspect(saved), model()
    elements = sum(weight.size for weight in weights.values())
    assert [(t.role, t.dtype, t.tensors, t.elements, t.nbytes) for t in found.totals] == [
        ("model", "float32", len(weights), elements, 4 * elements),
        ("optimizer", "float32", len(moments) - 1, elements, 4 * elements),
        ("optimizer", "int64", 1, 1, 8),
    ]
    sizes = [sum(p.stat().st_size for p in found.path.glob(f"*-{rank:07d}[-.]*")) for rank in range(4)]
    assert found.bytes_by_rank == sizes
    assert (found.consumed_samples, found.global_batch_size, found.extra_keys) == (60, 8, ["run"])


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("pp2_dp2_tp2_dedup", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("pp2_tp2", [[0, 1], [2, 3]]),
        ("v190_pp2_tp2", [[0, 1], [2, 3]]),
        ("v200_pp2_tp2", [[0, 1], [2, 3]]),
        ("single_card", [[0]]),
    ],
)
def test_the_stages_of_mindformers_checkpoints(name, stages):
    found = offline.inspect(DATA / name)
    assert [stage.ranks for stage in found.layout.stages] == stages
    assert sum(found.bytes_by_rank) == sum(path.stat().st_size for path in found.path.glob("*.safetensors"))


def test_tensors_by_pattern(saved):
    rows = offline.inspect(saved, include="decoder.layers.0.*qkv*").tensors
    assert [(row.name, row.shape, row.fragments) for row in rows] == [
        (n, (24, 8), (2, 1)) for n in (QKV, f"adam_m.{QKV}")
    ]
    with pytest.raises(InvalidArgumentError, match="Patterns match whole names"):
        offline.inspect(saved, include="qkv")


@pytest.mark.usefixtures("any_batch_size")
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "complex64"])
def test_stats_find_nan_inf_and_zeros(root, dtype):
    values = {
        "fine": [1, -6, 2],
        "positive": [3],
        "nan": [1] * 500 + [-np.nan, 4],
        "inf": [-np.inf, 2, np.inf],
        "zero": [0, -0.0],
        "empty": [],
    }
    save_whole(root, {name: np.array(own).astype(DTYPES[dtype].numpy) for name, own in values.items()})
    found = offline.inspect(root, stats=True)
    assert {
        row.name: (row.stats.nan, row.stats.inf, row.stats.largest, row.stats.all_zero) for row in found.tensors
    } == {
        "fine": (0, 0, 6, False),
        "positive": (0, 0, 3, False),
        "nan": (1, 0, 4, False),
        "inf": (0, 2, 2, False),
        "zero": (0, 0, 0, True),
        "empty": (0, 0, 0, False),
    }
    assert [row.name for row in found.not_finite] == ["inf", "nan"]


def test_stats_of_integers_and_scalars(root):
    save_whole(root, {"a": np.array([-128, 5], np.int8), "b": np.array(False), "c": np.array(-2.5, np.float32)})
    assert [row.stats.largest for row in offline.inspect(root, stats=True).tensors] == [128, 0, 2.5]


def test_stats_look_at_every_copy_that_differs(root):
    save_on_four_ranks(root, own=lambda rank: {"bias": np.array([np.nan if rank == 3 else 1], np.float32)})
    assert [(row.name, row.copies_differ) for row in offline.inspect(root, stats=True).not_finite] == [("bias", True)]
