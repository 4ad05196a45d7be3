"""Whichever ranks lose the storage, and whenever, all living ranks go on to make the same collectives."""

import errno
import logging
import multiprocessing
import os
import threading
import time
from contextlib import suppress
from itertools import combinations, count

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, CheckpointError, CommunicationError, SaveFailedError, locate
from mindformers_ckpt.engine import link
from mindformers_ckpt.engine.save.staging import Stager
from mindformers_ckpt.store import board
from tests.support.buckets import Failing, in_memory, value_in, watched
from tests.support.disks import FailingDisk, HeldDisk
from tests.support.ranks import outcomes, run_ranks
from tests.support.steps import resume, save, state, steps_in

SUBSETS = [set(ranks) for size in (1, 2, 3) for ranks in combinations(range(3), size)]
TIMEOUT = 600  # so long that no test which passes has waited for it
BOUND = 60  # seconds for one case, on however busy a machine
TRAINING = np.arange(1000, dtype=np.int32)


class Recording:
    """A group that notes the size of each collective."""

    def __init__(self, group):
        self.rank, self.size, self.broadcast = group.rank, group.size, group.broadcast
        self.sizes, self._group = [], group

    def all_reduce(self, values):
        self.sizes.append(len(values))
        return self._group.all_reduce(values)


class Trouble:
    """One rank's view of a root, whose calls can be made to fail."""

    def __init__(self, root):
        self._disk, self._bucket = FailingDisk(code=errno.EACCES), Failing()
        self._is_disk = root.store.renames
        self.root = locate(str(root), store=self._disk) if self._is_disk else watched(root, self._bucket)

    def arm(self, at, lasts):
        self._disk.arm(at, lasts)
        self._bucket.arm(at, "persistently" if lasts else "once")

    def heal(self):
        """Return whether a call has failed."""
        has_failed = bool(self._disk.failures or self._bucket.failures)
        self._disk.heal()
        self._bucket.heal()
        self._disk.failures, self._bucket.failures = [], []
        return has_failed


@pytest.fixture(params=["folder", "bucket"])
def place(request, root):
    return locate(root) if request.param == "folder" else in_memory()


def fail_each_call(place, victims, lasts, action, afterwards):
    """Run `action(ckpt, case)` on three ranks, with one call after another failing. Returns how many cases raised."""
    seen = [None] * 3

    def body(group):
        trouble, recording, raised = Trouble(place), Recording(group), 0
        with Checkpointer(trouble.root, keep_last=1, timeout=TIMEOUT, group=recording) as ckpt:
            save(ckpt, 0).wait()
            for case in count():
                recording.sizes, error, began = [], None, time.monotonic()
                if group.rank in victims:
                    trouble.arm(case, lasts)
                try:
                    action(ckpt, case)
                except CheckpointError as found:
                    error = found
                assert (recording.all_reduce(TRAINING) == 3 * TRAINING).all()
                assert time.monotonic() - began < BOUND
                seen[group.rank] = recording.sizes.copy(), type(error), str(error)
                has_failed = group.all_reduce(np.array([trouble.heal()], np.int32))[0]
                assert seen[0] == seen[1] == seen[2], (case, seen)
                assert not error or "Permission denied" in str(error) or "injected" in str(error), error
                raised += bool(error)
                afterwards(ckpt, case, error)
                if not has_failed:
                    assert not error
                    break
        return raised

    return run_ranks(3, body)[0]


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "for good"])
@pytest.mark.parametrize("victims", SUBSETS, ids=lambda ranks: "ranks" + "".join(map(str, sorted(ranks))))
def test_each_call_of_a_save_fails_on_each_subset_of_ranks(place, victims, lasts):
    def action(ckpt, case):
        # Ranks differ in `own`, which takes a second round of messages.
        rank, step = ckpt.group.rank, 2 * case + 1
        ckpt.save(step, *state(step, rank), extra={"value": step, "own": rank}, blocking=case % 2 == 0).wait()

    def afterwards(ckpt, case, error):
        held = value_in(place) if ckpt.group.rank == 0 else None
        assert held in (None, 2 * case + 1) or (error and held == 2 * case)
        save(ckpt, 2 * case + 2).wait()

    assert fail_each_call(place, victims, lasts, action, afterwards) >= 3


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "for good"])
@pytest.mark.parametrize("victims", SUBSETS, ids=lambda ranks: "ranks" + "".join(map(str, sorted(ranks))))
def test_each_call_of_a_resume_fails_on_each_subset_of_ranks(place, victims, lasts):
    def action(ckpt, _):
        assert resume(ckpt).step == 0

    assert fail_each_call(place, victims, lasts, action, lambda ckpt, *_: action(ckpt, 0)) >= 3


@pytest.mark.parametrize("victims", SUBSETS, ids=lambda ranks: "ranks" + "".join(map(str, sorted(ranks))))
def test_each_call_of_opening_preparing_and_closing_fails_for_good(tmp_path, victims):
    seen = [None] * 3

    def body(group):
        for case in count():
            trouble, recording, error = Trouble(locate(tmp_path / str(case))), Recording(group), None
            if group.rank in victims:
                trouble.arm(case, lasts=True)
            try:
                with Checkpointer(trouble.root, timeout=2, group=recording) as ckpt:
                    ckpt.prepare(*state(0, group.rank))
            except CheckpointError as found:
                error = found
            recording.all_reduce(TRAINING)
            seen[group.rank] = recording.sizes, str(error)
            has_failed = group.all_reduce(np.array([trouble.heal()], np.int32))[0]
            assert seen[0] == seen[1] == seen[2], (case, seen)
            if not has_failed:
                break
        return case

    assert run_ranks(3, body)[0] >= 10


@pytest.mark.parametrize("late", [0, 2])
def test_a_rank_that_hangs_and_comes_back_is_met_again(root, late):
    disk = HeldDisk()

    def body(group):
        recording = Recording(group)
        with Checkpointer(root, timeout=3, group=recording, store=disk if group.rank == late else None) as ckpt:
            handle, before = save(ckpt, 1), len(recording.sizes)
            with pytest.raises(SaveFailedError, match=f"rank {late} gave no word"):
                handle.wait()
            assert len(recording.sizes) == before
            disk.gate.set()
            group.all_reduce(TRAINING)
            save(ckpt, 2).wait()

    run_ranks(3, body)
    assert steps_in(root) == [2]


def test_a_rank_that_was_interrupted_skips_the_collective_after_a_silence_too(root, monkeypatch):
    stage = Stager.stage

    def interrupted_on_rank_1(stager, writes, *arguments):
        if writes[0].progress.step == 1 and "layers.1.w" in writes[0].save.plan.indexes:
            raise KeyboardInterrupt
        return stage(stager, writes, *arguments)

    def body(group):
        disk = HeldDisk()
        with Checkpointer(root, timeout=2, group=group, store=disk if group.rank == 2 else None) as ckpt:
            with suppress(KeyboardInterrupt):
                save(ckpt, 1)
            before = group.collectives
            threading.Thread(target=lambda: (gave_up.wait(BOUND), disk.gate.set())).start()
            with pytest.raises(SaveFailedError, match="rank 2 gave no word"):
                save(ckpt, 2)
            assert group.collectives == before
            gave_up.set()
            group.all_reduce(TRAINING)
            save(ckpt, 3).wait()

    gave_up = threading.Event()
    monkeypatch.setattr(Stager, "stage", interrupted_on_rank_1)
    run_ranks(3, body)
    assert steps_in(root) == [3]


class _Pair:
    """Two processes. Like a framework, it does not notice that the other has died."""

    size = 2

    def __init__(self, rank, pipe):
        self.rank, self._pipe, self.collectives = rank, pipe, 0

    def all_reduce(self, values):
        self.collectives += 1
        self._pipe.send(values)
        assert self._pipe.poll(BOUND)
        return values + self._pipe.recv()


def _die_while_writing(group, root):
    disk = HeldDisk(lambda call, path: call == "create" and path.suffix == ".safetensors" and os._exit(0))
    save(Checkpointer(root, timeout=1, group=group, store=disk), 1).wait()


@pytest.mark.slow
@pytest.mark.parametrize("dead", [0, 1])
def test_a_dead_rank_is_never_waited_for_in_a_collective(root, dead):
    context = multiprocessing.get_context("spawn")
    groups = [_Pair(rank, pipe) for rank, pipe in enumerate(context.Pipe())]
    (other := context.Process(target=_die_while_writing, args=(groups[dead], root))).start()
    with Checkpointer(root, timeout=1, group=(group := groups[1 - dead])) as ckpt:
        handle, before = save(ckpt, 1), group.collectives
        with pytest.raises(SaveFailedError, match=f"rank {dead} gave no word"):
            handle.wait()
        for call in (lambda: save(ckpt, 2), lambda: resume(ckpt), lambda: ckpt.prepare(*state(0))):
            with pytest.raises(CommunicationError, match=f"rank {dead} has not come back"):
                call()
    other.join()
    assert group.collectives == before and steps_in(root) == []


def test_a_receipt_that_a_broken_connection_has_lost_is_sent_again(root, monkeypatch):
    send, lost = board.BoardClient._send, []

    def lossy(client, frames):
        if b"receipts" in frames[-1] and not lost:
            client._repeat_seconds = 0.1
            return lost.append(frames)
        return send(client, frames)

    monkeypatch.setattr(board.BoardClient, "_send", lossy)
    run_ranks(2, lambda group: save(Checkpointer(root, timeout=TIMEOUT, group=group), 1, blocking=True))
    assert lost and steps_in(root) == [1]


class TestRanksThatCannotConnect:
    """Their messages go through the root."""

    @pytest.fixture(autouse=True)
    def _firewall(self, monkeypatch):
        connect = board.connect
        monkeypatch.setattr(link, "CONNECT_SECONDS", 0.1)
        monkeypatch.setattr(link, "grace", lambda _: 0.1)
        monkeypatch.setattr(board, "connect", lambda context, kind, _, key: connect(context, kind, "127.0.0.1:1", key))

    def test_a_denial_that_passes_gets_its_real_reason_through(self, place, caplog):
        def body(group):
            trouble = Trouble(place)
            with Checkpointer(trouble.root, timeout=TIMEOUT, group=group) as ckpt:
                save(ckpt, 1).wait()
                if group.rank == 1:
                    trouble.arm(3, lasts=True)
                    threading.Timer(1.5, trouble.heal).start()
                with pytest.raises(SaveFailedError, match=r"rank 1 could not write: .*(Permission denied|injected)"):
                    save(ckpt, 2).wait()
                save(ckpt, 3).wait()

        run_ranks(3, body)
        warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
        assert value_in(place) == 3 and sum("through the root" in text for text in warnings) == 1

    def test_keys_that_expire_during_the_commit_end_the_job_with_no_collective(self):
        root, expired = in_memory(), threading.Event()
        failing = Failing()

        def around(verb, key, carry_out):
            if key.endswith("verdict-coming") and not expired.is_set():
                expired.set()
                failing.arm(0, "persistently")
            return failing(verb, key, carry_out)

        def body(group):
            with Checkpointer(watched(root, around), timeout=2, group=group) as ckpt:
                handle, before = save(ckpt, 1), group.collectives
                try:
                    handle.wait()
                finally:
                    assert group.collectives == before

        assert all(type(error) is CommunicationError and "injected" in str(error) for error in outcomes(2, body))
        assert expired.is_set()
