"""Every storage call of a save, its commit and its pruning is failed in turn."""

import errno
import logging
import random
import time
from itertools import count

import pytest

from mindformers_ckpt import Checkpointer, CheckpointError, SaveFailedError, open_checkpoint
from tests.support.disks import FailingDisk, HeldDisk
from tests.support.ranks import run_ranks
from tests.support.steps import resume, resumed, save, state, steps_in


def latest_value(root):
    reader = open_checkpoint(root)
    assert {float(value) for name in reader.names() for value in reader.read(name, rank=0)} == {reader.extra["value"]}
    return reader.extra["value"]


def fail_one_call(root, world, victim, at, persistent, step, blocking):
    """Returns the calls that failed, what each rank was told, and what the root then held."""
    disk = FailingDisk()

    def body(group):
        store = disk if group.rank == victim else FailingDisk()
        with Checkpointer(root, keep_last=1, timeout=30, group=group, store=store) as ckpt:
            save(ckpt, 10, 1).wait()
            if group.rank == victim:
                disk.arm(at, persistent)
            error = None
            try:
                weights, moments = state(2, group.rank)
                ckpt.save(step, weights, moments, extra={"value": 2, "own": group.rank}, blocking=blocking).wait()
            except CheckpointError as raised:
                error = raised
            store.heal()
            group.all_reduce(weights["shared"].view("int32"))
            held = latest_value(root)
            save(ckpt, 30, 3).wait()
            return error, held

    results = run_ranks(world, body)
    assert latest_value(root) == 3
    assert steps_in(root) == [30]
    assert {path.name for path in root.glob(".*")} <= {".branch.json"}
    return disk.failures, [error for error, _ in results], results[0][1]


@pytest.mark.parametrize("persistent", [False, True], ids=["once", "persistently"])
@pytest.mark.parametrize(
    ("world", "victim", "step", "blocking"), [(1, 0, 20, False), (1, 0, 10, True), (2, 0, 10, False), (2, 1, 20, False)]
)
def test_every_call_fails_in_turn(tmp_path, world, victim, step, blocking, persistent):
    refused = 0
    for at in count():
        failures, errors, held = fail_one_call(tmp_path / str(at), world, victim, at, persistent, step, blocking)
        if not failures:
            break
        assert all(errors) or not any(errors), (failures[0], errors)
        if not errors[0]:
            assert held == 2, failures[0]
            continue
        refused += 1
        assert all(isinstance(error, SaveFailedError) for error in errors)
        # A disk that dies for good within the commit cannot take the finished step back.
        call, path = failures[0]
        is_too_late = persistent and (
            world > 1 or (call, path) == ("sync_folder", tmp_path / str(at)) or "tracker" in path.name
        )
        assert held == 1 or (held == 2 and is_too_late), failures[0]
    assert refused >= 15


def test_a_full_disk_on_one_rank_is_raised_on_all_and_never_logged_as_done(root, caplog):
    caplog.set_level(logging.INFO, "mindformers_ckpt")

    def body(group):
        disk = FailingDisk(lambda call, path: call == "write" and path.suffix == ".safetensors", errno.ENOSPC)
        with Checkpointer(root, group=group, store=disk) as ckpt:
            save(ckpt, 10).wait()
            if group.rank == 2:
                disk.arm()
            handle = save(ckpt, 20)
            with pytest.raises(SaveFailedError, match=r"step 20 .* rank 2 could not write.*No space"):
                save(ckpt, 30)
            assert handle.failed()
            with pytest.raises(SaveFailedError):
                handle.wait()
            assert steps_in(root) == [10]
            disk.heal()
            save(ckpt, 30)

    run_ranks(3, body)
    assert [message.split()[2] for message in caplog.messages if message.startswith("Saved")] == ["10", "30"]


@pytest.mark.parametrize("silent", [0, 1])
def test_a_silent_rank_is_timed_out_and_cannot_commit_later(root, silent):
    disk = HeldDisk()

    def body(group):
        options = {"store": disk} if group.rank == silent else {}
        with Checkpointer(root, timeout=0.5, group=group, **options) as ckpt:
            handle = save(ckpt, 10)
            if group.rank == silent:
                time.sleep(1.5)
                disk.gate.set()
            before = group.collectives
            with pytest.raises(SaveFailedError, match=f"rank {silent} gave no word"):
                handle.wait()
            assert group.collectives == before
            assert steps_in(root) == []

    run_ranks(3, body)


def test_saves_back_to_back_among_the_trainers_collectives(root):
    def body(group):
        delays = random.Random(group.rank)
        with Checkpointer(root, keep_last=2, group=group) as ckpt:
            for step in range(20):
                time.sleep(delays.random() / 100)
                save(ckpt, step)
                assert group.all_reduce(state(1)[0]["shared"].astype("int32"))[0] == 4
            return resume(ckpt).step

    assert run_ranks(4, body) == [19] * 4


def test_a_failed_commit_leaves_latest_alone(root):
    disk = FailingDisk(lambda call, path: call == "rename" and path.name.startswith("tracker"))
    with Checkpointer(root, store=disk) as ckpt:
        save(ckpt, 10).wait()
        disk.arm()
        with pytest.raises(SaveFailedError):
            save(ckpt, 20).wait()
    assert steps_in(root) == [10]
    assert resumed(root).step == 10


def test_a_file_system_that_refuses_direct_writes(root, monkeypatch):
    import fcntl
    import os

    real, refused = os.pwrite, []

    def pwrite(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            refused.append(descriptor)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, data[:1000], offset)  # and writes are short

    monkeypatch.setattr(os, "pwrite", pwrite)
    with Checkpointer(root) as ckpt:
        save(ckpt, 1)
        save(ckpt, 2, blocking=True)
    assert refused
    assert resumed(root).step == 2
