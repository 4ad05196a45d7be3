"""Damaged bytes never load silently, and `resume` falls back to the newest intact step."""

import json
import os
import shutil

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    DamagedCheckpointError,
    MismatchError,
    StorageError,
    UnsupportedFormatError,
    load_checkpoint,
    open_checkpoint,
)
from tests.support.disks import FailingDisk
from tests.support.paths import DATA
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.steps import contents, edit_manifest, folder, resume, resumed, save, state, steps_in, write_steps

TRACKER = "latest_checkpointed_iteration.txt"
RANK_FILES = [
    *(f"checkpoint-{kind}-000000{rank}-0000002.safetensors" for kind in ("model", "opt") for rank in (0, 1)),
    *("rank-0000000.state", "rank-0000001.state", "rank-0000001.copies"),
]


def flip(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def other_ranks(path):
    return path.with_name(path.name.replace("-0000001", "-000000X").replace("-0000000", "-0000001").replace("X", "0"))


DAMAGE = {
    "data flipped": flip,
    "header flipped": lambda path: flip(path, 70),
    "length flipped": lambda path: flip(path, 1),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b"\1"),
    "deleted": os.unlink,
    "from another step": lambda path: shutil.copy(folder(path.parents[1], 10) / path.name, path),
    "from another rank": lambda path: shutil.copy(other_ranks(path), path),
    "a named pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    root = tmp_path_factory.mktemp("intact")

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            for step in (10, 20):
                ckpt.save(step, *state(step, group.rank), extra={"value": step, "own": [step, group.rank]})

    run_ranks(2, body)
    assert {path.name for path in folder(root, 20).iterdir()} == {
        *RANK_FILES,
        "manifest.json",
        "metadata.json",
        "common.json",
    }
    return root


def resume_on_two(root):
    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            return resume(ckpt)

    return run_ranks(2, body)


CASES = [
    (name, damage)
    for name in (*RANK_FILES, "manifest.json")
    for damage in DAMAGE
    if damage != "from another rank" or name.endswith((".safetensors", ".state"))
]


@pytest.mark.parametrize(("name", "damage"), CASES)
def test_all_ranks_fall_back_from_any_damaged_file(two_steps, root, caplog, name, damage):
    shutil.copytree(two_steps, root)
    DAMAGE[damage](folder(root, 20) / name)
    for report in resume_on_two(root):
        assert report.step == 10
        assert name in report.skipped["iteration_00000020"]
    assert "FALLING BACK to step 10" in caplog.text


@pytest.mark.parametrize("name", ["metadata.json", "common.json"])
@pytest.mark.parametrize("damage", ["data flipped", "truncated", "deleted", "from another step"])
def test_the_files_kept_for_mindformers_cannot_mislead_us(two_steps, root, name, damage):
    shutil.copytree(two_steps, root)
    DAMAGE[damage](folder(root, 20) / name)
    assert [report.step for report in resume_on_two(root)] == [20, 20]


@pytest.mark.parametrize("text", [None, b"", b"2\x000", b"30", b"\xff\xfe2\x000\x00", b"\xef\xbb\xbf20\r\n", b" 020 "])
def test_a_lost_or_retyped_tracker(root, text):
    write_steps(root, 10, 20)
    (root / TRACKER).unlink() if text is None else (root / TRACKER).write_bytes(text)
    report = resumed(root)
    assert report.step == 20
    assert bool(report.skipped) == (text not in (b"\xef\xbb\xbf20\r\n", b" 020 "))


@pytest.mark.usefixtures("transfer_path")
@pytest.mark.parametrize("position", [0, 1_234_567, 4_000_000 - 1])
def test_the_error_names_file_and_tensor(root, position):
    from tests.support.tensors import parameter

    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"big": np.ones(1_000_000, np.float32), "small": np.ones(4, np.float16)})
    path = next(root.glob("*/*.safetensors"))
    flip(path, position - 4_000_008)
    target = {"big": parameter(np.zeros(1_000_000, np.float32), "big"), "small": np.zeros(4, np.float16)}
    with pytest.raises(DamagedCheckpointError, match=f"'big' in {path} is damaged.*now undefined"):
        load_checkpoint(root, target)
    assert open_checkpoint(root).read("small").sum() == 4


def test_a_missing_file_is_found_before_any_rank_is_touched(two_steps, root):
    shutil.copytree(two_steps, root)
    (folder(root, 20) / RANK_FILES[3]).unlink()
    states = [state(-1, rank) for rank in range(2)]
    errors = raises_everywhere(
        2, lambda g: load_checkpoint(root, *states[g.rank], group=g), DamagedCheckpointError, RANK_FILES[3]
    )
    assert "undefined" not in str(errors[0])
    assert all((array == -1).all() for pair in states for part in pair for array in part.values())


def test_nothing_intact_raises_and_changes_nothing(root):
    write_steps(root, 10, 20)
    for path in root.glob("*/*model*"):
        flip(path)
    before = contents(root)
    with pytest.raises(DamagedCheckpointError, match=r"no intact checkpoint.*now undefined"):
        resumed(root)
    assert contents(root) == before


def test_a_tracker_with_no_steps_is_not_a_fresh_start(root):
    write_steps(root, 10)
    shutil.rmtree(folder(root, 10))
    with pytest.raises(DamagedCheckpointError, match="names step 10"):
        resumed(root)


def test_an_intact_step_that_does_not_fit_raises_with_no_fallback(root):
    with Checkpointer(root) as ckpt:
        save(ckpt, 10)
        ckpt.save(20, *state(20, size=32))
    with pytest.raises(MismatchError, match=r"iteration_00000020 does not fit.*\(64,\) here but \(32,\)"):
        resumed(root)


def test_a_limit_of_the_process_is_no_reason_to_fall_back(root):
    import errno

    write_steps(root, 10, 20)
    disk = FailingDisk(lambda call, path: call == "open" and "00000020" in str(path), errno.EMFILE)
    disk.arm()
    with Checkpointer(root, store=disk) as ckpt, pytest.raises(StorageError, match="Too many open files"):
        resume(ckpt)


def test_training_after_a_fallback_keeps_the_step_it_fell_back_to(root):
    write_steps(root, 10, 20, 30)
    flip(next(folder(root, 30).glob("*opt*")))
    write_steps(root, 25, keep_last=2)
    assert {20, 25} <= set(steps_in(root))
    flip(next(folder(root, 25).glob("*opt*")))
    assert resumed(root).step == 20


def test_our_files_without_their_manifest_are_not_taken_for_mindformers(two_steps, root):
    shutil.copytree(two_steps, root)
    for path in [*folder(root, 20).glob("rank-*"), folder(root, 20) / "manifest.json"]:
        path.unlink()
    with pytest.raises(DamagedCheckpointError, match="manifest is missing"):
        open_checkpoint(root).read("shared")
    assert [report.step for report in resume_on_two(root)] == [10, 10]


def test_a_newer_format_is_refused_by_name_with_no_fallback(root):
    write_steps(root, 10, 20)
    path = folder(root, 20) / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 7, "body": ["something", "new"]}))
    with pytest.raises(UnsupportedFormatError, match="format version 7"):
        resumed(root)


def test_no_name_in_a_checkpoint_leads_outside_it(root, tmp_path):
    write_steps(root, 10)
    edit_manifest(folder(root, 10), lambda body: body["files"].update(prefix="../../checkpoint"))
    with pytest.raises(DamagedCheckpointError, match="path separator"):
        open_checkpoint(root)

    theirs = shutil.copytree(DATA / "mindformers/pp2_tp2", tmp_path / "theirs")
    metadata = folder(theirs, 100) / "metadata.json"
    metadata.write_text(metadata.read_text().replace('"checkpoint-model', '"../iteration_00000100/checkpoint-model'))
    with pytest.raises(DamagedCheckpointError, match="not within it"):
        open_checkpoint(theirs).read("output_layer.weight")


@pytest.mark.parametrize("name", ["a b", "[x]*?", "naïve 模型", "-rf", "a\nb", "iteration_00000001", "%s{0}"])
def test_odd_folder_names(tmp_path, name):
    write_steps(tmp_path / name, 10, 20, keep_last=1, prefix="[a] %s")
    assert resumed(tmp_path / name).step == 20


def test_symlinked_and_read_only_checkpoints_load(root, tmp_path):
    write_steps(tmp_path / "real", 10)
    folder(root, 10).mkdir(parents=True)
    for path in folder(tmp_path / "real", 10).iterdir():
        (folder(root, 10) / path.name).symlink_to(path)
    (tmp_path / "link").symlink_to(folder(root, 10))
    # Permission bits mean nothing to root, so refuse the calls instead.
    read_only = FailingDisk(lambda call, path: call in ("create", "rename", "remove") and "new" not in path.parts)
    read_only.arm()
    for path in (root, tmp_path / "link"):
        with Checkpointer(tmp_path / "new", store=read_only) as ckpt:
            assert resume(ckpt, path=path).step == 10
    assert not read_only.failures
