"""A step whose files cannot be told from a new one's is copied aside once, and stands in until the new one is whole."""

from contextlib import suppress
from itertools import count

import numpy as np
import pytest
import safetensors.numpy

from mindformers_ckpt import Checkpointer, CheckpointError, offline, open_checkpoint
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import is_unfinished
from mindformers_ckpt.store import lock
from tests.support.buckets import Failing, MemoryBucket, in_memory, watched
from tests.support.ranks import run_ranks
from tests.support.steps import folder, resume, save, state

OLD, NEW = 101, 2


@pytest.fixture(autouse=True)
def _leases_have_lapsed(monkeypatch):
    monkeypatch.setattr(lock, "is_alive", lambda claim: False)


def on_disk(path, value):
    with Checkpointer(path) as ckpt:
        save(ckpt, 1, value)
    return path


@pytest.fixture(params=["MindFormers'", "ours from a disk"])
def objects(request, tmp_path):
    """A bucket with a step 1 whose files have no tag, and which has no `metadata.json`."""
    root = in_memory()
    if request.param == "MindFormers'":
        weights = safetensors.numpy.save(state(OLD)[0])
        (folder(root, 1) / paths.rank_file("model", "checkpoint", 0, 1)).put(weights)
        (folder(root, 1) / paths.COMMON).put(b'{"global_step": 1}')
        (root / paths.TRACKER).put(b"1")
    else:
        offline.copy(on_disk(tmp_path / "old", OLD), root)
    return root.store.objects


@pytest.fixture(params=["save", "copy"])
def replace(request, tmp_path):
    def by_save(root):
        with Checkpointer(root, overwrite=True) as ckpt:
            save(ckpt, 1, NEW, blocking=True)

    source = on_disk(tmp_path / "new", NEW)
    return by_save if request.param == "save" else lambda root: offline.copy(source, root, overwrite=True)


def value_of(path):
    reader = open_checkpoint(path)
    (value,) = {float(value) for name in reader.names() for value in reader.read(name, rank=0)}
    return value


def values_in(root):
    return sorted(value_of(root / name) for name in root.list() if "iteration_" in name)


def check_whole(root):
    """Before and after the next job has cleared up, a reader finds one of the two, and the old one is never lost."""
    step = folder(root, 1)
    for has_recovered in (False, True):
        assert value_of(root) in (OLD, NEW) and value_of(offline.list_steps(root).resume.path) in (OLD, NEW)
        if not is_unfinished(step) and not (step / paths.METADATA).exists():  # stock MindFormers reads all files then
            assert sum("-model-" in name for name in step.list()) == 1
        if not has_recovered:
            Checkpointer(root).close()
    assert not is_unfinished(step) and offline.verify(root, all_steps=True).ok and OLD in values_in(root)
    assert not [name for name in root.list() if name.startswith((paths.REPLACED, paths.WORK))]
    assert sum("-model-" in name for name in step.list()) == 1


@pytest.mark.parametrize("root", ["memory", "minio"], indirect=True)
def test_it_takes_one_copy(root, objects, replace, monkeypatch):
    monkeypatch.setattr(root.store, "limits", root.store.limits._replace(part_bytes=4096))  # so no file is small
    monkeypatch.setattr(type(root.store), "create", MemoryBucket.create)
    for key, data in objects.items():
        (root / key.removeprefix("run/")).put(data)
    written = []

    def note(verb, key, carry_out):
        written.extend([key] * (verb == "write to" and "-model-" in key))
        return carry_out()

    replace(watched(root, note))
    assert len(written) == 2 and values_in(root) == [NEW, OLD] and value_of(root) == NEW
    check_whole(root)


def test_a_crash_after_any_request(objects, replace, either_order):
    root, states = in_memory(objects), set()

    def note(verb, key, carry_out):
        result = carry_out()
        states.add(frozenset(root.store.objects.items()))
        return result

    replace(watched(root, note))
    for crashed in states:
        check_whole(in_memory(crashed))
    assert sum(any(paths.REPLACED in key for key, _ in crashed) for crashed in states) > 10


@pytest.mark.parametrize("manner", ["once", "unheard"])
def test_after_any_failure_the_old_step_is_back_in_its_place(objects, replace, manner):
    for at in count(manner == "once", 2):
        root, failing = in_memory(objects), Failing()
        failing.arm(at, manner)
        with suppress(CheckpointError):
            replace(watched(root, failing))
        assert not is_unfinished(folder(root, 1)), failing.failures
        check_whole(root)
        if not failing.failures:
            break
    assert at > 40


def test_a_crash_while_the_old_step_is_put_back(objects, replace):
    """The first crash has left the new step's manifest in the folder, which names files that are going to change."""
    root, crashed, states = in_memory(objects), {}, set()

    def stop(verb, key, carry_out):
        result = carry_out()
        if verb == "write to" and key == (folder(root, 1) / paths.MANIFEST).key:
            crashed.clear()
            crashed.update(root.store.objects)
        return result

    def note(verb, key, carry_out):
        states.add(frozenset(root.store.objects.items()))
        return carry_out()

    replace(watched(root, stop))
    root = in_memory(crashed)
    Checkpointer(watched(root, note)).close()
    assert values_in(root) == [OLD] and len(states) > 20
    for again in states:
        check_whole(in_memory(again))


def test_a_suspended_job_does_not_harm_the_old_step_once_the_next_has_put_it_back(objects, replace):
    for at in count():
        root, turns, held = in_memory(objects), count(), []

        def hold(verb, key, carry_out, at=at, root=root, turns=turns, held=held):
            if next(turns) == at:
                held.append((verb, key))
                Checkpointer(root).close()
            return carry_out()

        with suppress(CheckpointError):
            replace(watched(root, hold))
        if not held:
            break
        # A copy that was on its way may leave files in a folder of kept steps, which no resume takes.
        assert value_of(root) == OLD or values_in(root) == [NEW, OLD], held
        if not (folder(root, 1) / paths.METADATA).exists():  # stock MindFormers reads all files then
            assert sum("-model-" in name for name in folder(root, 1).list()) == 1, held
    assert at > 40


def in_a_bucket(value, name="run"):
    with Checkpointer(root := in_memory().parent / name) as ckpt:
        save(ckpt, 1, value)
    return root


def test_a_suspended_copy_deletes_no_file_of_a_step_that_may_be_put_back():
    """The two steps' files have different names, so the old ones have to go at some point."""
    old, source = in_a_bucket(OLD).store.objects, in_a_bucket(NEW, "source")
    for at in count():
        root, turns, held = in_memory(old), count(), []

        def hold(verb, key, carry_out, at=at, root=root, turns=turns, held=held):
            if verb == "remove" and "/iteration_" in key and next(turns) == at:
                held.append(key)
                Checkpointer(root).close()
            return carry_out()

        with suppress(CheckpointError):
            offline.copy(source, watched(root, hold), overwrite=True)
        if not held:
            break
        assert OLD in values_in(root) and offline.verify(root, all_steps=True).ok, held
    assert at > 3


def test_a_crash_of_such_a_copy_leaves_each_step_its_own_files():
    root, source, states = in_a_bucket(OLD), in_a_bucket(NEW, "source"), set()
    (folder(root, 1) / "old.txt").put(b"old")
    (folder(source, 1) / "new.txt").put(bytes(root.store.limits.part_bytes + 1))
    names = {OLD: folder(root, 1).files(), NEW: folder(source, 1).files()}

    def note(verb, key, carry_out):
        result = carry_out()
        states.add(frozenset(root.store.objects.items()))
        return result

    offline.copy(source, watched(root, note), overwrite=True)
    assert folder(root, 1).files() == names[NEW]
    for crashed in states:
        check_whole(again := in_memory(crashed))
        assert folder(again, 1).files() == names[value_of(folder(again, 1))]


def test_a_diverged_step_of_two_ranks_leaves_the_old_one_its_place(objects):
    def body(group):
        with Checkpointer(root, overwrite=True, group=group) as ckpt:
            save(ckpt, 1, NEW, metrics={"loss": np.nan})

    root = in_memory(objects)
    run_ranks(2, body)
    assert value_of(folder(root, 1)) == OLD and not is_unfinished(folder(root, 1))
    assert sum("iteration_" in name for name in root.list()) == 2 and offline.verify(folder(root, 1)).ok


def test_the_same_step_saved_again_is_not_kept(tmp_path):
    offline.copy(on_disk(tmp_path, OLD), root := in_memory())
    with Checkpointer(root) as ckpt:
        resume(ckpt)
        save(ckpt, 1, OLD)
    assert values_in(root) == [OLD] and (folder(root, 1) / paths.METADATA).exists()
