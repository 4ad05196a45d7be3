"""What docs/reliability.md promises, on a bucket."""

import time
from itertools import count

import numpy as np
import pytest
from hypothesis import settings

from mindformers_ckpt import (
    Checkpointer,
    CheckpointPrunedError,
    DamagedCheckpointError,
    RootInUseError,
    SaveFailedError,
    StorageError,
    UnsupportedFormatError,
    load_checkpoint,
    locate,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.engine.link import Link
from mindformers_ckpt.store import lock
from tests.engine.load.test_false_damage import READERS
from tests.root import test_against_a_model as model
from tests.support.buckets import in_memory, steps_in, strays_in, value_in, watched
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.servers import storage_options
from tests.support.steps import folder, resume, resumed, save, write_steps

ON_EVERY_SERVER = pytest.mark.parametrize("root", ["minio", "versioned", "rclone", "azurite", "gcs"], indirect=True)


class RootInBucket(model.Root):
    def new_root(self):
        return in_memory()


TestRandomLives = RootInBucket.TestCase
TestRandomLives.settings = settings(max_examples=25, stateful_step_count=25)


@ON_EVERY_SERVER
def test_steps_that_come_round_or_diverge_are_kept_aside(root):
    write_steps(root, 1, 2)
    offline.rollback(root, 1)
    with Checkpointer(root) as ckpt:
        resume(ckpt)
        save(ckpt, 2, 22).wait()
        diverged = save(ckpt, 2, 99, metrics={"loss": np.nan}).wait()
    assert diverged == root / "kept_4_iteration_00000002"
    assert [value_in(path) for path in (root, root / "kept_2_iteration_00000002", diverged)] == [22, 2, 99]
    assert resumed(root).extra["value"] == 22
    assert offline.verify(root, all_steps=True).ok and not strays_in(root)


@pytest.mark.parametrize("victim", ["manifest", "-model-", "-opt-"])
@pytest.mark.parametrize("harm", ["lost", "changed"])
def test_damage_falls_back_and_is_never_swept_away(root, victim, harm):
    write_steps(root, 1, 2)
    files = [folder(root, 2) / name for name in folder(root, 2).list() if victim in name]  # a manifest has a spare
    for file in files:
        file.delete() if harm == "lost" else file.put(file.get(1 << 20)[:-3] + b"abc")
    before = folder(root, 2).files()
    report = resumed(root)
    assert report.step == 1 and any(file.name in report.skipped["iteration_00000002"] for file in files)
    with pytest.raises(DamagedCheckpointError):
        value_in(root)
    assert folder(root, 2).files() == before


def test_a_job_never_starts_fresh_beside_a_checkpoint_or_saves_among_another_s(root):
    (root / "old/weights.ckpt").put(b"theirs")
    with pytest.raises(UnsupportedFormatError, match="looks like a checkpoint"):
        resumed(root)
    (root / "old").delete()
    write_steps(root, 1)
    with Checkpointer(root) as ckpt, pytest.raises(RootInUseError, match="did not resume"):
        save(ckpt, 2)


@ON_EVERY_SERVER
def test_a_second_job_is_refused_until_the_first_closes(root, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2.4)
    with Checkpointer(root) as ckpt:
        save(ckpt, 1).wait()
        for rival in (lambda: Checkpointer(root), lambda: offline.rollback(root, 1)):
            with pytest.raises(RootInUseError, match="is being written by process"):
                rival()
        save(ckpt, 2)
    assert resumed(root).step == 2


def test_the_lease_of_a_host_that_has_crashed_lapses(root, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.2)
    with monkeypatch.context() as patch:
        patch.setattr(lock, "this_kernel", lambda: b"another\n")
        crashed = Checkpointer(root)
    crashed._saver._committer._writer._lock._stop_renewing()
    with Checkpointer(root) as ckpt:
        with pytest.raises(SaveFailedError, match="is being written by"):
            save(crashed, 5).wait()
        save(ckpt, 1)
    crashed.close()
    assert steps_in(root) == [1]


def test_ranks_with_different_endpoints_are_told_at_once(root, servers):
    elsewhere = locate(str(root), storage_options=storage_options(servers("rclone").endpoint))
    raises_everywhere(
        2, lambda group: Checkpointer((root, elsewhere)[group.rank], group=group), StorageError, "same URL and endpoint"
    )


@pytest.mark.parametrize("silent", [0, 1])
def test_a_silent_rank_is_timed_out_and_leaves_no_file_behind(silent):
    root = in_memory()

    def dawdle(verb, key, carry_out):
        time.sleep(1.5 * (verb == "write to" and "-model-" in key))
        return carry_out()

    def body(group):
        with Checkpointer(watched(root, dawdle) if group.rank == silent else root, timeout=0.3, group=group) as ckpt:
            handle, before = save(ckpt, 10), group.collectives
            with pytest.raises(SaveFailedError, match=f"rank {silent} gave no word"):
                handle.wait()
            assert group.collectives == before

    run_ranks(3, body)
    assert steps_in(root) == []


@pytest.mark.parametrize("held_at", ["verdict-coming", "verdict", "manifest.json"])
def test_a_time_out_cannot_race_a_commit_where_conditions_are_ignored(monkeypatch, held_at):
    """The messages go through the bucket. Rank 0 is held just before a write, until rank 1 has run out of time."""
    root = in_memory()
    monkeypatch.setattr(Link, "open", lambda _: None)

    def hold(verb, key, carry_out):
        if verb == "write to" and key.endswith(held_at) and "/data/" not in key:
            while not any(name.endswith("verdict") for name in root.files()):
                time.sleep(0.01)
            time.sleep(0.6 * (held_at == "manifest.json"))
        return carry_out()

    def body(group):
        with Checkpointer(root if group.rank else watched(root, hold), timeout=0.5, group=group) as ckpt:
            try:
                return bool(save(ckpt, 1).wait())
            except SaveFailedError:
                return False

    is_committed = held_at != "verdict-coming"
    assert run_ranks(2, body) == [is_committed] * 2
    assert steps_in(root) == [1] * is_committed


@pytest.mark.parametrize("stride", [0, 1], ids=["replaced", "pruned"])
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_moves_on_wherever_it_is_overtaken(reader, stride):
    with Checkpointer(root := in_memory(), keep_last=1) as trainer:
        save(trainer, 1).wait()
        for at in count():
            turns = count()

            def overtake(verb, key, carry_out, at=at, turns=turns):
                if next(turns) == at:
                    save(trainer, 1 + stride * (at + 1), at + 2).wait()
                return carry_out()

            assert READERS[reader](watched(root, overtake))
            if next(turns) <= at:
                break
    assert at > 4


def test_an_open_reader_hears_that_its_step_is_gone(root):
    with Checkpointer(root, keep_last=1) as ckpt:
        reader = open_checkpoint(save(ckpt, 1).wait())
        save(ckpt, 2)
    with pytest.raises(CheckpointPrunedError):
        reader.read("shared")


def adapter_on(base, root, **options):
    """Saves a trainable-only step, and returns a call that checks all of its weights."""
    from tests.support.tensors import parameter

    def weights(frozen, trained):
        model = {
            "shared": parameter(np.full(8, frozen, "f4"), "shared"),
            "lora": parameter(np.full(2, trained, "f4"), "lora"),
        }
        model["shared"].requires_grad = False
        return model

    def check():
        load_checkpoint(root, loaded := weights(0, 0))
        assert [float(tensor.asnumpy()[0]) for tensor in loaded.values()] == [1, 7]

    with Checkpointer(root, base=base, **options) as ckpt:
        ckpt.save(1, weights(1, 7), trainable_only=True)
    return check


def test_a_base_outlasts_its_own_root_s_retention_and_its_number_coming_round(root):
    write_steps(base := root.parent / "base", 1)
    check = adapter_on(base, root)
    with Checkpointer(base, keep_last=1) as ckpt:
        resume(ckpt)
        save(ckpt, 1, 5)
        save(ckpt, 2)
    assert open_checkpoint(root).names() == ["lora"]
    check()


def test_a_base_that_takes_no_note_is_copied_into_the_bucket(root, tmp_path):
    from safetensors.numpy import save_file

    (step := tmp_path / "iteration_00000001").mkdir()
    save_file({"shared": np.ones(8, "f4")}, file := step / "ckpt-model-0000000-0000001.safetensors")
    check = adapter_on(step, root)
    file.unlink()
    assert open_checkpoint(root).names() == ["lora"] and offline.verify(root).ok
    check()


def test_a_base_whose_note_arrives_at_any_point_of_its_removal_is_kept_or_not_relied_on():
    kinds = set()
    for at in count():
        root, turns, checks = in_memory(), count(), []
        write_steps(base := root.parent / "base", 1)

        def arrive(verb, key, carry_out, at=at, turns=turns, checks=checks, root=root, base=base):
            is_pruning = (base / "latest_checkpointed_iteration.txt").get(9) == b"2"
            if is_pruning and next(turns) == at and (folder(base, 1) / "manifest.json").exists():
                checks.append(adapter_on(folder(base, 1), root))
            return carry_out()

        write_steps(watched(base, arrive), 2, keep_last=1)
        if not checks:
            break
        checks[0]()
        kinds.add(len(open_checkpoint(root).names()))
    assert kinds == {1, 2}


@pytest.mark.parametrize("is_posix", [False, True])
def test_a_job_that_gets_its_lock_back_has_to_resume_from_what_was_saved_meanwhile(tmp_path, is_posix):
    with Checkpointer(root := locate(tmp_path) if is_posix else in_memory(), keep_last=1) as suspended:
        save(suspended, 1).wait()
        (root / ".mindformers_ckpt").delete()  # as a job does that takes the lock over
        write_steps(root, 500, keep_last=1)
        for _ in range(2):
            with pytest.raises(SaveFailedError, match="another job has saved"):
                save(suspended, 2).wait()
        assert resume(suspended).step == 500
        save(suspended, 501)
    assert steps_in(root) == [501]
