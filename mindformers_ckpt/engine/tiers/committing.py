"""A rank's part in committing a local step. It is the protocol of every save, with its messages in rank 0's memory.

    other ranks  hash their files, publish their parts, and post their receipts
    rank 0       writes the manifest and publishes its own part, which commits the step
    rank 0       sends the outcome, with the step's summary
    other ranks  note the summary in their parts

So rank 0 takes one small message from each rank, and sends one to each. There is no verdict: a step that is committed
after some rank has given up on it is whole all the same, and displaces only one that has made way for it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.link import LOCAL, Link
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.protocol import Follower, Leader, Outcome
from mindformers_ckpt.engine.save.rank_files import CopiesWanted, Payload, RankFiles, Receipt
from mindformers_ckpt.engine.tiers.slot import Slot
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from mindformers_ckpt.formats.native.manifest import Lineage, Progress
from mindformers_ckpt.formats.native.rank_writer import RankFile
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.root.local_part import PartName
from mindformers_ckpt.store.location import Location

# Seconds. Ranks only hash their memory, so one that takes longer is cut off. Giving up on rank 0 takes 30 s more.
LONGEST_WAIT = 90.0


class _LocalAttempt(Attempt):
    def __init__(self, folder: Location, attempt_id: str, timeout: float, slot: Slot | None, link: Link) -> None:
        super().__init__(folder, attempt_id, timeout, link, LOCAL)
        if slot:
            self.data = slot.for_writing()

    def make_folders(self, *folders: Location) -> None:
        """The draft is there already, and messages need no folders."""


@dataclass
class _PartFiles(RankFiles):
    """A rank's files, whose receipt also says that its part is published. Rank 0 publishes its own last."""

    slot: Slot | None  # None only if the payload is an error
    part: PartName

    def write(self) -> Receipt:
        return self._published(super().write())

    def write_copies(self, wanted: CopiesWanted) -> Receipt:
        return self._published(super().write_copies(wanted))

    def _published(self, receipt: Receipt) -> Receipt:
        if self.slot and self.rank and not receipt.failure:
            try:
                self.slot.publish(self.part)
            except StorageError as error:
                return self._failed(error)
            self.attempt.data = self.slot.for_writing()
        return receipt


class _LocalLeader(Leader):
    def _await_visible(self, files: list[RankFile]) -> None:
        """Each rank's files stay on its own host."""


class LocalCommitter:
    """Runs on one background thread of each rank."""

    def __init__(self, folder: Location, rank: int, link: Link) -> None:
        self._folder, self._rank, self._link = folder, rank, link
        self._index: tuple[Assignment, IndexWriter] | None = None

    def commit(
        self,
        save: AgreedSave,
        slot: Slot | None,
        payload: Payload | Exception,
        progress: Progress,
        lineage: Callable[[], Lineage],
    ) -> tuple[Outcome, BaseException | None]:
        """Return how the save has ended, and this rank's own error if it had one. Only rank 0 calls `lineage`."""
        timeout = min(save.settings.timeout, LONGEST_WAIT)
        own = _PartFiles(
            attempt=_LocalAttempt(self._folder, save.attempt_id, timeout, slot, self._link),
            rank=self._rank,
            prefix=save.settings.prefix,
            plan=save.plan,
            payload=payload,
            extra=save.extra,
            random_state=save.random_state,
            metrics={**save.request.metrics},
            slot=slot,
            part=PartName(progress.step, save.attempt_id, self._rank),
        )
        own.complete_payload()
        outcome = Follower(own, timeout).run() if self._rank else self._lead(own, timeout, progress, lineage)
        if slot and self._rank and outcome.summary:
            with suppress(StorageError):  # the step is whole without it
                slot.publish(own.part, outcome.summary)
        # A rank that is out of reach here may well be alive, and then the ranks have to meet for the root's sake.
        return replace(outcome, silence=False, is_cut_off=False), own.cause

    def _lead(self, own: _PartFiles, timeout: float, progress: Progress, lineage: Callable[[], Lineage]) -> Outcome:
        leader, assignment = _LocalLeader(own, timeout), own.plan.assignment
        try:
            gathered = leader.gather()
            assert own.slot
            if self._index is None or self._index[0] is not assignment:
                self._index = assignment, IndexWriter(assignment, own.prefix, metadata=False)
            summary = self._index[1].write(
                folder=own.slot.folder,
                final_folder=own.slot.folder,
                progress=replace(progress, metrics=gathered.metrics),
                lineage=lineage(),
                attempt=own.attempt.id,
                files=gathered.files,
                differing=gathered.differing,
                extra=gathered.extra,
                non_finite_weight=gathered.non_finite_weight,
            )
            for name in (paths.COMMON, paths.METADATA):  # MindFormers never reads a local step
                (own.slot.folder / name).delete()
            own.slot.publish(own.part, summary)
        except Exception as error:
            return leader.announce(leader.failure(error))
        return leader.announce(Outcome(nbytes=summary.nbytes, divergence=summary.divergence, summary=summary))
