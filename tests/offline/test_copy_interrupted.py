"""A copy that fails, crashes or loses power at any point leaves whole steps, and the next one carries on."""

import multiprocessing
import os
import shutil
import signal
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, CheckpointError, StorageError, locate, offline, open_checkpoint
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import is_unfinished
from mindformers_ckpt.root.catalog import behind_pointer, read_catalog, read_tracker
from mindformers_ckpt.store import lock
from tests.support.buckets import Failing, in_memory, value_in, watched
from tests.support.disks import FailingDisk, PowerLossDisk, restore
from tests.support.servers import fresh_url, storage_options
from tests.support.steps import folder, resume, resumed, save, write_steps

STRIDE = int(os.environ.get("STRIDE", 17))


@pytest.fixture
def leases_lapse(monkeypatch):
    monkeypatch.setattr(lock, "is_alive", lambda claim: False)


@pytest.fixture(scope="module")
def source():
    """Step 2 is new to the target, and step 1 has the number of another run's step there."""
    write_steps(root := in_memory().parent / "source", 1, 2)
    return root


def another_run(target):
    with Checkpointer(target) as ckpt:
        save(ckpt, 1, 101)
    return target


def check_whole(target):
    """We read whole steps, and stock MindFormers finds a whole one or the marker in each folder of a step."""
    catalog = read_catalog(target)
    asides = [behind_pointer(target / name) for name in target.list() if name.startswith(paths.REPLACED)]
    folders = [entry.folder for entry in catalog.all_entries] + [one for one in asides if not is_unfinished(one)]
    values = [value_in(one) for one in folders]
    assert 101 in values and value_in(target) in (101, 2)
    for name in target.list():
        if paths.step_of(name) is not None and not is_unfinished(target / name):
            assert offline.verify(target / name).ok
    tracked = folder(target, read_tracker(target)[1])
    assert tracked.exists() and not is_unfinished(tracked)


def check_carries_on(source, target):
    check_whole(target)
    assert offline.copy(source, target, overwrite=True).latest == 2
    names = [name for name in sorted(target.list()) if "iteration_" in name]
    assert [value_in(target / name) for name in names] == [1, 2, 101]
    assert all((target / name).files() == (source / name).files() for name in names[:2])
    assert offline.verify(target, all_steps=True).ok


@pytest.mark.parametrize("persistent", [False, True])
def test_each_call_to_a_disk_fails(source, tmp_path, persistent):
    template = another_run(tmp_path / "template")
    for at in count(persistent, STRIDE):
        disk, target = FailingDisk(code=28), shutil.copytree(template, tmp_path / str(at))
        disk.arm(at, persistent)
        with suppress(StorageError):
            offline.copy(source, locate(target, store=disk), overwrite=True)
        check_carries_on(source, locate(target))
        if not disk.failures:
            break
    assert at > 100


@pytest.mark.parametrize("manner", ["once", "unheard", "persistently"])
def test_each_request_to_a_bucket_fails(source, manner, leases_lapse):
    """One that fails for good leaves what a crash would."""
    template = another_run(in_memory()).store.objects
    for at in count(len(manner) % STRIDE, STRIDE):
        failing, target = Failing(), in_memory(template)
        failing.arm(at, manner)
        with suppress(StorageError):
            offline.copy(source, watched(target, failing), overwrite=True)
        check_carries_on(source, target)
        if not failing.failures:
            break
    assert at > 100


def test_each_request_to_the_source_fails_and_is_never_taken_for_damage(source):
    template = another_run(in_memory()).store.objects
    for at in count(0, STRIDE):
        failing, origin, target = Failing(), in_memory(source.store.objects).parent / "source", in_memory(template)
        failing.arm(at, "once")
        with suppress(StorageError):
            offline.copy(watched(origin, failing), target, overwrite=True)
            assert value_in(folder(target, 1)) == 1
        check_carries_on(source, target)
        if not failing.failures:
            break
    assert at > 40


def test_a_job_takes_the_target_over_at_each_request_of_a_suspended_copy(source, leases_lapse):
    for at in count(0, STRIDE):
        target, turns, held = in_memory(), count(), []

        def hold(verb, key, carry_out, at=at, target=target, turns=turns, held=held):
            # The summaries are read under a lock that, before Python 3.12, all jobs of one process share.
            if not key.endswith(paths.SUMMARIES) and next(turns) == at:
                with Checkpointer(target) as ckpt:
                    resume(ckpt)
                    save(ckpt, 2, 50)
                held.append((verb, key))
            return carry_out()

        with suppress(CheckpointError):
            offline.copy(source, watched(target, hold))
        if not held:
            break
        assert resumed(target).extra["value"] == 50 and offline.verify(target).ok, held
    assert at > 60


def test_the_power_fails_after_each_call(source, tmp_path):
    (top := tmp_path / "top").mkdir()
    disk = PowerLossDisk(top)
    target = another_run(locate(top / "copy", store=disk))
    disk.states.clear()
    offline.copy(source, target, overwrite=True)
    disk.label = "returned"
    disk.note_states()
    for number, (tree, labels) in enumerate(disk.states.items()):
        restore(tree, after := tmp_path / str(number))
        if "returned" in labels:
            assert value_in(after / "copy") == 2 and value_in(folder(after / "copy", 1)) == 1
        check_carries_on(source, locate(after / "copy"))
    assert len(disk.states) > 5


def copy_and_die(source, target, options, nbytes):
    def progress(done, total):
        if done > nbytes:
            os.kill(os.getpid(), signal.SIGKILL)

    offline.copy(source, target, storage_options=options, progress=progress)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["posix", "minio", "rclone"])
def test_a_killed_copy_keeps_the_files_that_it_had_finished(store, servers, root, out):
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {f"layers.{n}.w": np.full(1 << 18, n, "f4") for n in range(40)})
    offline.reshard(root, source := root.parent / "cut", layout=offline.TargetLayout(pp=40))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mindformers_ckpt.checkpointer"])
    url, options = (out, None) if store == "posix" else (fresh_url(), storage_options(servers(store).endpoint))
    for megabytes in (10, 32):
        (process := context.Process(target=copy_and_die, args=(source, url, options, megabytes << 20))).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert not read_catalog(target := locate(url, storage_options=options)).entries
    assert 0 < offline.copy(source, target).copied[0].nbytes < 30 << 20
    assert offline.verify(target).ok and open_checkpoint(target).read("layers.39.w")[-1] == 39
    assert sorted(target.list()) == [".copied.json", "iteration_00000001", paths.TRACKER]
    assert folder(target, 1).files() == locate(folder(source, 1)).files()
