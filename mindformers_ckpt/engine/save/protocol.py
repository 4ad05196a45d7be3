"""How the ranks' background threads agree on the end of a save, by the messages in its mailbox.

    rank 0       in a store that cannot rename, posts the start, which says where the files go
    every rank   writes its files, and posts a receipt
    rank 0       compares the receipts; if copies differ, posts a request and awaits second receipts
    rank 0       writes the manifest, claims the verdict, commits, and claims the outcome
    other ranks  await the outcome; one that runs out of time claims the verdict to abort, and then the outcome

Only the first claim of a name stands. So a time-out cannot race a commit, and all ranks end with the same outcome.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.engine.mailbox import grace
from mindformers_ckpt.engine.save.rank_files import CopiesWanted, RankFiles, Receipt
from mindformers_ckpt.errors import SaveFailedError, StorageError, some_of
from mindformers_ckpt.formats.native.manifest import LOSS, Summary
from mindformers_ckpt.formats.native.rank_writer import RankFile
from mindformers_ckpt.layout.copies import differing_copies
from mindformers_ckpt.layout.dtypes import count_bytes
from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.root.fenced_change import IN_PROGRESS
from mindformers_ckpt.store import pacing
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.waiting import polls

_START, _REQUEST, _VERDICT, _OUTCOME = "start", "request", "verdict", "outcome"
_MAIN, _COPIES = "receipts/main", "receipts/copies"
_EAGERNESS = (
    3  # the start comes soon, so at first the ranks ask for it this many times as often as they may keep asking
)
_LISTING_LAG = 30.0  # seconds; not every bucket promises that a listing is up to date


class Outcome(Struct, frozen=True):
    failure: str | None = None
    # Some rank may be dead, so a collective might never return. Every rank that is alive knows this.
    silence: bool = False
    nbytes: int = 0
    folder: str = ""  # the name under which the step was committed
    divergence: str | None = None
    rank: int | None = None  # the lowest one that is known to be at fault
    # This rank has lost a mailbox that is in the root, so it cannot know what the others do next.
    is_cut_off: bool = False
    summary: Summary | None = None  # of a local step, whose manifest only rank 0 has


class Gathered(NamedTuple):
    """What all receipts add up to."""

    files: list[RankFile]
    differing: tuple[str, ...]
    extra: dict[str, tuple[int, ...]]
    metrics: dict[str, float | None]
    non_finite_weight: str | None


class _Start(Struct):
    folder: str | None = None  # in the root, if the files are written in place
    has_failed: bool = False  # so there is no use in writing


class _Request(Struct):
    kinds: list[CopiesWanted]  # every rank reads this, so each distinct wish stands once
    by_rank: list[int]


class _SilenceError(SaveFailedError):
    pass


class _Party:
    def __init__(self, own: RankFiles, timeout: float) -> None:
        self._own = own
        self._attempt, self._mail = own.attempt, own.attempt.mail
        self._timeout = timeout
        self._size = own.plan.assignment.job.world_size

    def _polls(self, timeout: float, share: float, eagerness: float = 1) -> Iterator[None]:
        """In a round this rank makes `share` requests for each rank, or is one of all ranks that make so many."""
        pause = share * self._size / self._mail.polls_per_second
        first_pause = pause / eagerness
        time.sleep(min(first_pause * self._own.rank / self._size, timeout))  # so that the ranks take turns
        return polls(timeout, max(pause, 0.1 + self._size / 8192), max(first_pause, 0.001))

    def _pace(self) -> pacing.Pace | None:
        """This rank's turns to write, if the job is large enough to be throttled."""
        plan, limits = self._own.plan, self._attempt.data.store.limits
        if not pacing.needs_pace(limits, self._size):
            return None
        own_files = [0, *(layout.data_bytes for layout in plan.layouts.values())]  # with the state file
        job_bytes = self._size * sum(own_files) if plan.assignment.write_all else stored_bytes(plan.assignment.job)
        are_spread_out = math.isfinite(self._mail.polls_per_second)  # by their polls for the start
        delay = 0 if are_spread_out else self._own.rank / limits.writes_per_second
        return pacing.Pace(delay, pacing.write_interval(limits, self._size, job_bytes, own_files))

    def _no_word_from(self, ranks: list[int]) -> str:
        return (
            f"rank {some_of(ranks)} gave no word within {self._timeout:g} s. It has died, hangs on "
            f"{self._attempt.folder.parent.parent}, or needs a longer `timeout`."
        )

    def _cut_off(self, doubt: str) -> Outcome:
        failure = (
            f"rank {self._own.rank} has lost the storage, and with it the other ranks: {self._mail.trouble}{doubt}"
        )
        return Outcome(failure, silence=True, rank=self._own.rank, is_cut_off=True)


class Follower(_Party):
    """The side of a save that every rank but rank 0 takes."""

    def run(self) -> Outcome:
        start = self._await_start() if self._attempt.tag else _Start()
        if start is None:
            self._post(_MAIN, Receipt(failure=self._no_word_from([0])))
            return self._await_outcome(0) or self._give_up()
        with pacing.paced(self._pace()):
            self._post(_MAIN, Receipt() if start.has_failed else self._own.write())
        wanted = self._await_request()
        if wanted and wanted != CopiesWanted():
            self._post(_COPIES, self._own.write_copies(wanted))
        return self._await_outcome(self._timeout if wanted else 0) or self._give_up()

    def _await_start(self) -> _Start | None:
        attempt = self._attempt
        for _ in self._polls(self._timeout, 1, _EAGERNESS):
            if start := self._mail.read(_START, _Start):
                attempt.data = attempt.folder.parent.parent / start.folder if start.folder else attempt.staged
                return start
        return None

    def _post(self, phase: str, receipt: Receipt) -> None:
        if receipt.files and self._attempt.tag and self._is_late():
            folder = self._attempt.data
            with suppress(StorageError):  # rank 0, or the next job, has cleared the others' files already
                folder.store.delete_files([(folder / file.name).key for file in receipt.files])
            receipt = Receipt(failure="the save had been given up by the time its files were written")
        self._mail.post(f"{phase}-{self._own.rank}", receipt)

    def _is_late(self) -> bool:
        folder = self._attempt.folder
        with suppress(StorageError):
            return bool(self._mail.read(_OUTCOME, Outcome)) or not folder.store.present(folder.key, [IN_PROGRESS])
        return False

    def _await_request(self) -> CopiesWanted | None:
        """None if the outcome comes first, or time runs out."""
        for _ in self._polls(self._timeout, 3):
            if self._mail.read(_OUTCOME, Outcome):
                break
            if request := self._mail.read(_REQUEST, _Request):
                return request.kinds[request.by_rank[self._own.rank]]
        return None

    def _await_outcome(self, timeout: float) -> Outcome | None:
        for _ in self._polls(timeout, 1):
            if outcome := self._mail.read(_OUTCOME, Outcome):
                return outcome
        return None

    def _give_up(self) -> Outcome:
        """Rank 0 gets a moment to name the rank that is really silent, or a further `timeout` if it is committing."""
        silence = self._no_word_from([0])
        verdict = self._mail.claim(_VERDICT, Outcome(silence, silence=True, rank=0), leads=False)
        is_aborted = bool(verdict and verdict.failure)
        is_committing = verdict is not None and not is_aborted
        if outcome := self._await_outcome(self._timeout if is_committing else grace(self._timeout)):
            return outcome
        doubt = "" if is_aborted else " It may have committed the step first."
        if self._mail.trouble:
            return self._cut_off("" if is_aborted else ". The step may have been committed.")
        own = Outcome(silence + doubt, silence=True, rank=0)
        return self._mail.claim(_OUTCOME, own, leads=False) or self._await_outcome(0) or own


class Leader(_Party):
    """Call `start` and `gather`, then `decide_to_commit` and commit, and whatever has happened, `announce`."""

    def __init__(self, own: RankFiles, timeout: float) -> None:
        super().__init__(own, timeout)
        self._began = time.monotonic()

    def start(self) -> None:
        attempt = self._attempt
        if not attempt.tag or self._size == 1:
            return
        folder = None if attempt.data == attempt.staged else attempt.data.name
        self._mail.post(_START, _Start(folder, isinstance(self._own.payload, Exception)))

    def gather(self) -> Gathered:
        with pacing.paced(self._pace()):
            own = self._own.write()
        receipts = self._collect(_MAIN, range(self._size), own)
        in_order = [receipts[rank] for rank in range(self._size)]
        files = [file for receipt in in_order for file in receipt.files]
        tensors = differing_copies(self._own.plan.assignment, [receipt.summands for receipt in in_order])
        extra = _ranks_to_store_extra(in_order)
        keys: dict[int, list[str]] = defaultdict(list)
        for key, ranks in extra.items():
            for rank in filter(None, ranks):
                keys[rank].append(key)
        wanted = {rank: CopiesWanted(tuple(tensors.get(rank, ())), tuple(keys[rank])) for rank in {*tensors, *keys}}
        copies = list(self._request_copies(wanted).values()) if wanted else []
        files += [file for receipt in copies for file in receipt.files]
        self._await_visible(files)
        differing = tuple(sorted({name for names in tensors.values() for name in names}))
        metrics = {name: value for receipt in reversed(in_order) for name, value in receipt.metrics.items()}
        if any(receipt.metrics.get(LOSS, 0) is None for receipt in in_order):
            metrics[LOSS] = None
        non_finite = next((r.non_finite_weight for r in in_order + copies if r.non_finite_weight is not None), None)
        return Gathered(files, differing, extra, metrics, non_finite)

    def decide_to_commit(self) -> None:
        verdict = self._claim(_VERDICT, Outcome()) if self._size > 1 else Outcome()
        if verdict is None:
            raise SaveFailedError(f"rank 0 could not commit: {self._mail.trouble}", rank=0)
        if verdict.failure:
            raise _SilenceError(verdict.failure, rank=verdict.rank)

    def failure(self, error: Exception) -> Outcome:
        if isinstance(error, SaveFailedError):
            return Outcome(str(error), silence=isinstance(error, _SilenceError), rank=error.rank)
        self._own.cause = error
        return Outcome(f"rank 0 could not commit: {error}", rank=0)

    def announce(self, outcome: Outcome) -> Outcome:
        """Tell all ranks, and return the outcome that stands: a rank that ran out of time may have been first."""
        if self._size == 1:
            return outcome
        return self._claim(_OUTCOME, outcome) or self._cut_off("" if outcome.failure else ". The step is committed.")

    def _claim(self, name: str, own: Outcome) -> Outcome | None:
        if time.monotonic() - self._began > self._timeout and not own.silence:
            time.sleep(min(self._timeout, 1))  # if this process was suspended, others' claims are only now coming in
        return self._mail.claim(name, own, leads=True)

    def _request_copies(self, wanted: Mapping[int, CopiesWanted]) -> dict[int, Receipt]:
        kinds = {CopiesWanted(): 0}
        by_rank = [kinds.setdefault(wanted[rank], len(kinds)) if rank in wanted else 0 for rank in range(self._size)]
        self._mail.post(_REQUEST, _Request(list(kinds), by_rank))
        return self._collect(_COPIES, wanted, self._own.write_copies(wanted[0]) if 0 in wanted else Receipt())

    def _collect(self, phase: str, ranks: Collection[int], own: Receipt) -> dict[int, Receipt]:
        """Waits for all, even after a failure: only then is it known whether every rank is alive."""
        receipts = {0: own}
        awaited = {f"{phase}-{rank}": rank for rank in ranks if rank}
        for _ in self._polls(self._timeout, 1 / 16) if awaited else ():
            receipts |= {awaited.pop(name): found for name, found in self._mail.read_many(awaited, Receipt).items()}
            if not awaited or self._mail.read(_VERDICT, Outcome):
                break
        failed = sorted(rank for rank, receipt in receipts.items() if receipt.failure)
        reasons = [f"rank {some_of(failed)} could not write: {receipts[failed[0]].failure}"] if failed else []
        if awaited:
            silent = sorted(awaited.values())
            error = _SilenceError("; ".join([*reasons, self._no_word_from(silent)]), rank=min(failed or silent))
            self.announce(self.failure(error))  # before the clearing up, for which the others would not wait
            raise error
        if reasons:
            raise SaveFailedError(reasons[0], rank=failed[0])
        return receipts

    def _await_visible(self, files: list[RankFile]) -> None:
        if self._attempt.tag and self._size == 1:
            return  # the bucket has acknowledged each file to this very process
        missing = {file.name for file in files}
        patience = self._timeout if self._attempt.data.store.may_lag else min(self._timeout, _LISTING_LAG)
        for _ in polls(patience if self._size > 1 else 0, 0.1 + self._size / 4096):
            with suppress(NotFoundError):
                missing.difference_update(self._attempt.data.list())
            if not missing:
                return
        raise SaveFailedError(f"{some_of(sorted(missing))} was written, but is not in {self._attempt.data}")


def stored_bytes(job: JobLayout) -> int:
    """The size of one copy of every tensor."""
    return sum(count_bytes(tensor.dtype, tensor.shape) for tensor in job.tensors)


def _ranks_to_store_extra(receipts: list[Receipt]) -> dict[str, tuple[int, ...]]:
    """For each key, the lowest rank that has it, then those whose value differs from that rank's."""
    storing: dict[str, list[int]] = {}
    for rank, receipt in enumerate(receipts):
        for key, digest in receipt.extra.items():
            ranks = storing.setdefault(key, [rank])
            if digest != receipts[ranks[0]].extra[key]:
                ranks.append(rank)
    return {key: tuple(ranks) for key, ranks in storing.items()}
