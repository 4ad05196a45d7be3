"""How the ranks' background threads agree, through the folder, on the end of a save.

    rank 0       in a store that cannot rename, posts the start, which says where the files go
    every rank   writes its files, and posts a receipt
    rank 0       compares the receipts; if copies differ, posts a request and awaits second receipts
    rank 0       writes the manifest, claims the verdict, commits, and posts the outcome
    other ranks  await the outcome; one that runs out of time claims the verdict to abort

A time-out cannot race a commit. The verdict is created exclusively where the store can do that. Elsewhere rank 0 posts
that it is deciding before it looks for a verdict, and a rank that gives up looks for that after it has posted one.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.engine.save.rank_files import CopiesWanted, RankFiles, Receipt
from mindformers_ckpt.errors import SaveFailedError, StorageError, some_of
from mindformers_ckpt.formats.native.manifest import LOSS
from mindformers_ckpt.formats.native.rank_writer import RankFile
from mindformers_ckpt.layout.copies import differing_copies
from mindformers_ckpt.root.in_place import delete_tagged
from mindformers_ckpt.store.interface import FullError
from mindformers_ckpt.store.waiting import polls

_START, _REQUEST, _DECIDING, _VERDICT, _OUTCOME = "start", "request", "deciding", "verdict", "outcome"
_NO_ROOM = "No space left on device, not even for a message"
_MAIN, _COPIES = "main", "copies"
_LISTING_LAG = 30.0  # seconds; not every bucket promises that a listing is up to date


class Outcome(Struct, frozen=True):
    failure: str | None = None
    # Some rank may be dead, so a collective might never return. Every rank that is alive knows this.
    silence: bool = False
    nbytes: int = 0
    folder: str = ""  # the name under which the step was committed
    divergence: str | None = None
    rank: int | None = None  # the lowest one that is known to be at fault


class Gathered(NamedTuple):
    """What all receipts add up to."""

    files: list[RankFile]
    differing: tuple[str, ...]
    extra: dict[str, tuple[int, ...]]
    metrics: dict[str, float | None]
    non_finite_weight: str | None


class _Start(Struct):
    folder: str | None = None  # in the root, if the files are written in place


class _Request(Struct):
    kinds: list[CopiesWanted]  # every rank reads this, so each distinct wish stands once
    by_rank: list[int]


class _SilenceError(SaveFailedError):
    pass


class _Party:
    def __init__(self, own: RankFiles, timeout: float) -> None:
        self._own = own
        self._attempt = own.attempt
        self._timeout = timeout
        self._size = own.plan.assignment.job.world_size
        self._longest_pause = 0.1 + self._size / 8192  # bounds the load that polling puts on the file server

    def _polls(self, timeout: float, share: float) -> Iterator[None]:
        """In a round this rank makes `share` requests for each rank, or is one of all ranks that make so many."""
        pause = share * self._size / self._attempt.folder.store.limits.polls_per_second
        time.sleep(min(pause * self._own.rank / self._size, timeout))  # so that the ranks take turns
        return polls(timeout, max(pause, self._longest_pause), max(pause, 0.001))

    def _abort_verdict(self) -> Outcome | None:
        verdict = self._attempt.read(self._attempt.folder / _VERDICT, Outcome)
        return verdict if verdict and verdict.failure else None

    def _no_word_from(self, ranks: list[int]) -> str:
        return (
            f"rank {some_of(ranks)} gave no word within {self._timeout:g} s. It has died, cannot reach "
            f"{self._attempt.folder.parent.parent}, or needs a longer `timeout`."
        )


class Follower(_Party):
    """The side of a save that every rank but rank 0 takes."""

    def run(self) -> Outcome:
        if self._attempt.tag and not self._await_start():
            return self._give_up()
        if lost := self._post(_MAIN, self._own.write()):
            return lost
        message = self._await(self._timeout, may_be_asked=True)
        if isinstance(message, CopiesWanted):
            if message != CopiesWanted() and (lost := self._post(_COPIES, self._own.write_copies(message))):
                return lost
            message = self._await(2 * self._timeout)  # outlasts rank 0's wait for the copies
        return message if isinstance(message, Outcome) else self._give_up()

    def _await_start(self) -> bool:
        attempt = self._attempt
        try:
            for _ in self._polls(self._timeout, 4):  # as slowly as the ranks may then create their files
                if start := attempt.read(attempt.folder / _START, _Start):
                    attempt.data = attempt.folder.parent.parent / start.folder if start.folder else attempt.staged
                    return True
        except StorageError as error:
            self._own.payload = error
            return True
        return False

    def _post(self, phase: str, receipt: Receipt) -> Outcome | None:
        """Returns how the save is going to end if the receipt cannot be posted, or comes too late."""
        attempt = self._attempt
        is_late = False
        with suppress(StorageError):
            is_late = bool(attempt.tag) and not receipt.failure and attempt.posted(_START, _OUTCOME) != {_START}
        try:
            if is_late:
                delete_tagged(attempt.data, attempt.id)  # rank 0 has cleared the others already
                outcome = attempt.read(attempt.folder / _OUTCOME, Outcome)
                return outcome or Outcome(self._no_word_from([self._own.rank]), silence=True)
            self._attempt.post(self._attempt.receipts / f"{phase}-{self._own.rank}", receipt)
        except StorageError as error:
            return Outcome(
                f"rank {self._own.rank} could not write: {receipt.failure or error}",
                phase == _MAIN and not (isinstance(error, FullError) and attempt.note_full(self._own.rank)),
                rank=self._own.rank,
            )
        return None

    def _await(self, timeout: float, *, may_be_asked: bool = False) -> Outcome | CopiesWanted | None:
        attempt, unreadable = self._attempt, None
        awaited = _OUTCOME, _VERDICT, *[_REQUEST] * may_be_asked
        for _ in self._polls(timeout, len(awaited)):
            try:
                names = attempt.posted(*awaited)
                if _OUTCOME in names and (outcome := attempt.read(attempt.folder / _OUTCOME, Outcome)):
                    return outcome
                if _VERDICT in names and (outcome := self._abort_verdict()) and self._is_final(outcome):
                    return outcome
                if _REQUEST in names and (request := attempt.read(attempt.folder / _REQUEST, _Request)):
                    return request.kinds[request.by_rank[self._own.rank]]
                if 0 in attempt.full_ranks():
                    return Outcome(f"rank 0 could not write: {_NO_ROOM}", rank=0)
                unreadable = None
            except StorageError as error:
                unreadable = error
        if unreadable:
            return Outcome(
                f"rank {self._own.rank} could not learn whether it committed: {unreadable}", rank=self._own.rank
            )
        return None

    def _is_final(self, verdict: Outcome) -> bool:
        """A time-out counts only if rank 0 is sure to see it. Otherwise the outcome will tell."""
        return not verdict.silence or not self._attempt.posted(_DECIDING)

    def _give_up(self) -> Outcome:
        with suppress(StorageError):
            posted = set(self._attempt.names(self._attempt.receipts))
            silent = [rank for rank in range(1, self._size) if f"{_MAIN}-{rank}" not in posted]
            verdict = Outcome(self._no_word_from(silent or [0]), silence=True, rank=min(silent, default=0))
            if self._attempt.claim(self._attempt.folder / _VERDICT, verdict) and self._is_final(verdict):
                return verdict
        if isinstance(outcome := self._await(self._timeout), Outcome):
            return outcome
        return Outcome(self._no_word_from([0]) + " It may have committed the step first.", silence=True, rank=0)


class Leader(_Party):
    """Call `start` and `gather`, then `decide_to_commit` and commit, and whatever has happened, `announce`."""

    def start(self) -> None:
        attempt = self._attempt
        if attempt.tag and self._size > 1:
            attempt.post(attempt.folder / _START, _Start(None if attempt.data == attempt.staged else attempt.data.name))

    def decide_to_commit(self) -> None:
        if self._size > 1 and not self._claim_verdict(Outcome()):
            raise self._given_up_on()

    def failure(self, error: Exception) -> Outcome:
        if isinstance(error, SaveFailedError):
            return Outcome(str(error), silence=isinstance(error, _SilenceError), rank=error.rank)
        self._own.cause = error
        return Outcome(f"rank 0 could not commit: {error}", rank=0)

    def announce(self, outcome: Outcome) -> Outcome:
        if self._size == 1:
            return outcome
        try:
            # A rank that timed out is not coming to the next collective, whatever else went wrong.
            if outcome.failure and not outcome.silence:
                with suppress(StorageError):
                    if not self._claim_verdict(outcome):
                        outcome = self._abort_verdict() or outcome
            self._attempt.post(self._attempt.folder / _OUTCOME, outcome)
        except StorageError as error:
            if isinstance(error, FullError) and outcome.failure and not outcome.silence and self._attempt.note_full(0):
                return outcome
            return Outcome(outcome.failure or f"rank 0 committed, but could not tell the others: {error}", True)
        return outcome

    def gather(self) -> Gathered:
        receipts = self._collect(_MAIN, range(self._size), self._own.write())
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

    def _claim_verdict(self, verdict: Outcome) -> bool:
        if self._attempt.tag:
            self._attempt.post(self._attempt.folder / _DECIDING, Outcome())
        return self._attempt.claim(self._attempt.folder / _VERDICT, verdict)

    def _request_copies(self, wanted: Mapping[int, CopiesWanted]) -> dict[int, Receipt]:
        kinds = {CopiesWanted(): 0}
        by_rank = [kinds.setdefault(wanted[rank], len(kinds)) if rank in wanted else 0 for rank in range(self._size)]
        self._attempt.post(self._attempt.folder / _REQUEST, _Request(list(kinds), by_rank))
        return self._collect(_COPIES, wanted, self._own.write_copies(wanted[0]) if 0 in wanted else Receipt())

    def _collect(self, phase: str, ranks: Collection[int], own: Receipt) -> dict[int, Receipt]:
        """Waits for all, even after a failure: only then is it known whether every rank is alive."""
        attempt, receipts = self._attempt, {0: own}
        awaited = {f"{phase}-{rank}": rank for rank in ranks if rank}
        # A store that limits requests gets a sixteenth of the receipts asked of it in a round.
        most = max(16, self._size // 16) if math.isfinite(attempt.folder.store.limits.polls_per_second) else None
        for _ in self._polls(self._timeout, 1 / 16) if awaited else ():
            with suppress(StorageError):
                names = list(awaited.keys() & attempt.names(attempt.receipts))[:most]
                found = attempt.folder.store.each(lambda name: attempt.read(attempt.receipts / name, Receipt), names)
                receipts |= {awaited.pop(name): receipt for name, receipt in zip(names, found, strict=True) if receipt}
                for rank in attempt.full_ranks():
                    if awaited.pop(f"{phase}-{rank}", None):
                        receipts[rank] = Receipt(failure=_NO_ROOM)
                if not awaited or attempt.posted(_VERDICT):
                    break
        failed = sorted(rank for rank, receipt in receipts.items() if receipt.failure)
        reasons = [f"rank {some_of(failed)} could not write: {receipts[failed[0]].failure}"] if failed else []
        if awaited:
            # A rank that cannot read the request does not know that it is awaited, and will come to meet.
            kind = _SilenceError if phase == _MAIN else SaveFailedError
            raise kind(
                "; ".join([*reasons, self._no_word_from(sorted(awaited.values()))]),
                rank=min(failed or awaited.values()),
            )
        if reasons:
            raise SaveFailedError(reasons[0], rank=failed[0])
        return receipts

    def _await_visible(self, files: list[RankFile]) -> None:
        if self._attempt.tag and self._size == 1:
            return  # the bucket has acknowledged each file to this very process
        missing = {file.name for file in files}
        patience = self._timeout if self._attempt.data.store.may_lag else min(self._timeout, _LISTING_LAG)
        for _ in self._polls(patience if self._size > 1 else 0, 1 / 16):
            missing.difference_update(self._attempt.names(self._attempt.data))
            if not missing:
                return
        raise SaveFailedError(f"{some_of(sorted(missing))} was written, but is not in {self._attempt.data}")

    def _given_up_on(self) -> _SilenceError:
        verdict = self._abort_verdict()
        return _SilenceError((verdict and verdict.failure) or self._no_word_from([0]))


def _ranks_to_store_extra(receipts: list[Receipt]) -> dict[str, tuple[int, ...]]:
    """For each key, the lowest rank that has it, then those whose value differs from that rank's."""
    storing: dict[str, list[int]] = {}
    for rank, receipt in enumerate(receipts):
        for key, digest in receipt.extra.items():
            ranks = storing.setdefault(key, [rank])
            if digest != receipts[ranks[0]].extra[key]:
                ranks.append(rank)
    return {key: tuple(ranks) for key, ranks in storing.items()}
