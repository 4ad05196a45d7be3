"""A rank's part in committing a local step. It is the protocol of every save, with its messages in rank 0's memory.

Once rank 0 has decided, each rank puts the manifest beside its own files, and says so. The step is committed when all
have.
"""

from collections.abc import Callable

from msgspec.structs import replace

from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.link import LOCAL, Link
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.protocol import Follower, Leader, Outcome
from mindformers_ckpt.engine.save.rank_files import Payload, RankFiles
from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.engine.tiers.slot import Slot
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from mindformers_ckpt.formats.native.manifest import MAX_MANIFEST_BYTES, Lineage, Progress
from mindformers_ckpt.formats.native.rank_writer import RankFile
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.root.local_folder import PartName
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.waiting import polls

# Seconds. Ranks only hash their memory, so one that takes longer is cut off. Giving up on rank 0 takes 30 s more.
LONGEST_WAIT = 90.0
_INDEX, _PUBLISHED = "index", "published"


class _LocalAttempt(Attempt):
    def __init__(self, mail: Location, attempt_id: str, timeout: float, data: Location | None, link: Link) -> None:
        super().__init__(mail, attempt_id, timeout, link, LOCAL)
        self.tag, self.data = None, data or self.data

    def make_folders(self, *folders: Location) -> None:
        """The draft is there already, and messages need no folders."""


class _LocalLeader(Leader):
    def _await_visible(self, files: list[RankFile]) -> None:
        """Each rank's files stay on its own host."""


class LocalCommitter:
    """Runs on one background thread of each rank."""

    def __init__(self, hosts: Hosts, link: Link) -> None:
        self._hosts, self._link, self._rank = hosts, link, hosts.group.rank
        self._index: tuple[Assignment, IndexWriter] | None = None
        self._last_messages: Location | None = None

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
        draft = slot.for_writing() if slot else None
        attempt = _LocalAttempt(self._hosts.mail, save.attempt_id, timeout, draft, self._link)
        prefix, metrics = save.settings.prefix, {**save.request.metrics}
        own = RankFiles(attempt, self._rank, prefix, save.plan, payload, save.extra, save.random_state, metrics)
        own.complete_payload()
        outcome = Follower(own, timeout).run() if self._rank else self._lead(own, timeout, progress, lineage)
        if slot and not outcome.failure:
            try:
                manifest = (attempt.folder / _INDEX / paths.MANIFEST).get(MAX_MANIFEST_BYTES)
                slot.publish(PartName(progress.step, attempt.id, self._rank), bytes(manifest))
            except StorageError as error:
                own.cause, outcome = error, Outcome(f"rank {self._rank} could not write: {error}", rank=self._rank)
        if self._rank and not outcome.silence:
            attempt.mail.post(f"{_PUBLISHED}/{self._rank}", outcome)
        elif not outcome.silence:
            outcome = self._await_others(attempt, outcome)
        # A rank that is out of reach here may well be alive, and then the ranks have to meet for the root's sake.
        return replace(outcome, silence=False, is_cut_off=False), own.cause

    def _lead(self, own: RankFiles, timeout: float, progress: Progress, lineage: Callable[[], Lineage]) -> Outcome:
        if self._last_messages:
            self._last_messages.delete()
        leader, assignment, self._last_messages = _LocalLeader(own, timeout), own.plan.assignment, own.attempt.folder
        try:
            gathered = leader.gather()
            if self._index is None or self._index[0] is not assignment:
                self._index = assignment, IndexWriter(assignment, own.prefix, metadata=False)
            folder, progress = own.attempt.folder / _INDEX, replace(progress, metrics=gathered.metrics)
            summary = self._index[1].write(
                *(folder, folder, progress, lineage(), own.attempt.id, gathered.files),
                differing=gathered.differing,
                extra=gathered.extra,
                non_finite_weight=gathered.non_finite_weight,
            )
            leader.decide_to_commit()
        except Exception as error:
            return leader.announce(leader.failure(error))
        return leader.announce(Outcome(nbytes=summary.nbytes, divergence=summary.divergence))

    def _await_others(self, attempt: Attempt, own: Outcome) -> Outcome:
        """This also keeps rank 0 from leaving before the others have read its messages."""
        names = {f"{_PUBLISHED}/{rank}": rank for rank in range(1, self._hosts.group.size)}
        posted: dict[str, Outcome] = {}
        for _ in polls(self._hosts.patience, longest_pause=0.05) if names else ():
            posted |= attempt.mail.read_many(names.keys() - posted, Outcome)
            if len(posted) == len(names):
                break
        silent = "did not confirm that it has stored its part"
        words = (posted.get(name) or Outcome(f"rank {rank} {silent}", rank=rank) for name, rank in names.items())
        return own if own.failure else next((word for word in words if word.failure), own)
