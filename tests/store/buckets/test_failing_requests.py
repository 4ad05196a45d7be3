"""Each request of a save, its commit and its pruning fails in turn, or is the last before a crash or a suspension."""

import os
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, CheckpointError, SaveFailedError, offline, open_checkpoint
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import UNFINISHED
from mindformers_ckpt.store import lock
from tests.support.buckets import Failing, in_memory, steps_in, strays_in, value_in, watched
from tests.support.ranks import run_ranks
from tests.support.steps import resume, save, state, write_steps

MANNERS = ["once", "persistently", "unheard"]
# In memory every request fails in turn. A real server gets every seventh, or every one with STRIDE=1.
STRIDE = int(os.environ.get("STRIDE", 7))


def fail_in_turn(root, world, victim, replaces, manners, stride):
    """One job, whose every other save meets a failure. Returns how many saves were refused."""
    failing, verdicts = Failing(), {}

    def body(group):
        own = watched(root, failing) if group.rank == victim else root
        with Checkpointer(own, keep_last=1, timeout=20, group=group) as ckpt:
            refused = 0
            save(ckpt, 0, 0).wait()
            for case, at in enumerate(count(0, stride)):
                manner, step, value = manners[case % len(manners)], 2 * case + (not replaces), 2 * case + 1
                if group.rank == victim:
                    failing.arm(at, manner)
                error, extra = None, {"value": value, "own": group.rank}
                try:
                    ckpt.save(step, *state(value, group.rank), extra=extra, blocking=case % 2 == 0).wait()
                except CheckpointError as raised:
                    error = raised
                verdicts[group.rank] = error
                group.all_reduce(np.zeros(1, np.int32))
                failing.heal()
                failures, errors, held = failing.failures, list(verdicts.values()), value_in(root)
                group.all_reduce(np.zeros(1, np.int32))
                context = manner, failures[:1], errors
                assert all(errors) or not any(errors), context
                if error:
                    refused += 1
                    assert isinstance(error, SaveFailedError), context
                    # A store that fails for good within the commit cannot take the finished step back.
                    assert held == value - 1 or (held == value and manner == "persistently"), context
                else:
                    assert held == value, context
                save(ckpt, 2 * case + 2, value + 1).wait()
                if group.rank == 0:
                    assert value_in(root) == value + 1 and steps_in(root) == [2 * case + 2], context
                if not failures:
                    break
            return refused

    refused = run_ranks(world, body)[0]
    assert not strays_in(root)
    return refused


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.parametrize(("world", "victim", "replaces"), [(1, 0, False), (1, 0, True), (2, 0, False), (2, 1, False)])
def test_every_request_fails_in_turn(world, victim, replaces, manner):
    assert fail_in_turn(in_memory(), world, victim, replaces, [manner], 1) >= (4 if victim else 15)


@pytest.mark.parametrize("root", ["minio", "rclone"], indirect=True)
@pytest.mark.parametrize(("world", "replaces"), [(1, True), (2, False)])
def test_requests_to_a_real_server_fail_in_turn(root, world, replaces):
    assert fail_in_turn(root, world, 0, replaces, MANNERS, STRIDE) >= 3


def life(ckpt, acknowledge):
    """A new step, one saved again, one that comes round, and a diverged one that leaves the healthy one in place."""
    for step, value, samples in [(10, 1, 1), (20, 2, 2), (20, 3, 2), (20, 4, 9)]:
        save(ckpt, step, value, consumed_samples=samples).wait()
        acknowledge(value)
    save(ckpt, 20, -1, metrics={"loss": np.nan}).wait()
    save(ckpt, 30, 5).wait()
    acknowledge(5)


def check_what_others_would_read(root):
    """A folder that stock MindFormers would not refuse is whole, and so is each that has a manifest."""
    files = root.files()
    for folder in {name.partition("/")[0] for name in files if paths.step_of(name.partition("/")[0]) is not None}:
        metadata = root / folder / paths.METADATA
        assert metadata.exists()
        if metadata.get(1 << 20) != UNFINISHED:
            assert offline.verify(root / folder).ok
        if (root / folder / paths.MANIFEST).exists():
            value_in(root / folder)


def test_a_crash_after_any_request_leaves_a_whole_acknowledged_step(monkeypatch):
    monkeypatch.setattr(lock, "is_alive", lambda claim: False)
    live, states, acknowledged = in_memory(), {}, [0]

    def note(verb, key, carry_out):
        result = carry_out()
        states[frozenset(live.store.objects.items())] = acknowledged[-1]
        return result

    with Checkpointer(watched(live, note), keep_last=2) as ckpt:
        life(ckpt, acknowledged.append)
    for objects, least in states.items():
        check_what_others_would_read(root := in_memory(objects))
        assert not least or value_in(root) >= least  # for one who only reads
        with Checkpointer(root, keep_last=2) as ckpt:
            report = resume(ckpt)
            assert (report.extra["value"] if report else 0) >= least
            assert not least or all("diverged" in reason for reason in report.skipped.values())
            save(ckpt, 40, 50)
        values = [value_in(info.path) for info in offline.list_steps(root).steps]
        assert 50 in values and len(set(values)) == len(values) and (not report or report.extra["value"] in values)
        assert not strays_in(root)
    assert len(states) > 150
    assert any(b"unfinished" in dict(objects).get("run/iteration_00000020/metadata.json", b"") for objects in states)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_job_that_is_suspended_at_any_request_cannot_damage_what_its_successor_commits(monkeypatch, replaces):
    """The successor takes the lease over and saves the very same step. Then the first job goes on where it was."""
    monkeypatch.setattr(lock, "is_alive", lambda claim: False)
    for at in count():
        root, turns, is_armed, committed = in_memory(), count(), [], []

        def suspend(verb, key, carry_out, root=root, turns=turns, is_armed=is_armed, committed=committed, at=at):
            if is_armed and next(turns) == at:
                with Checkpointer(root, keep_last=1) as successor:
                    resume(successor)
                    committed += [save(successor, step, 100 + step).wait() for step in (2, 3)[: 1 + at % 2]]
            return carry_out()

        with Checkpointer(watched(root, suspend), keep_last=1) as first:
            save(first, 1 + replaces, 1).wait()
            is_armed.append(True)
            with suppress(SaveFailedError):
                save(first, 2, 2, blocking=True)
            is_armed.clear()
        if not committed:
            break
        held = {value_in(info.path) for info in offline.list_steps(root).steps if info.state != "unfinished"}
        assert 102 + at % 2 in held, at
        assert offline.verify(root, all_steps=True).ok, at
        write_steps(root, 9, keep_last=1)
        assert open_checkpoint(root).step == 9
    assert at > 20
