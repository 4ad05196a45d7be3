"""Copying a step or a root into another root, in any store, byte for byte."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from msgspec import Struct

from mindformers_ckpt.arguments import check_flags, checks_keywords, whole_number
from mindformers_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DamagedCheckpointError,
    InvalidArgumentError,
    MismatchError,
    RootInUseError,
    some_of,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.file_copy import OnBytes, are_there
from mindformers_ckpt.formats.identity import is_unfinished, retry_if_pruned
from mindformers_ckpt.formats.mindformers.adapter_record import AdapterRecord, read_adapter_record
from mindformers_ckpt.formats.native.manifest import Base
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import FileSource
from mindformers_ckpt.offline import following, holding
from mindformers_ckpt.offline.copy_plan import CopyPlan, plan_copy, target_root
from mindformers_ckpt.offline.streaming import Meter, OnProgress
from mindformers_ckpt.root import copied, receiving, work_folder
from mindformers_ckpt.root.bases import copy_name, locate_base
from mindformers_ckpt.root.catalog import Branch, Catalog, Entry, read_catalog
from mindformers_ckpt.root.holds import set_pin
from mindformers_ckpt.root.local_record import Head
from mindformers_ckpt.root.opening import open_folder, open_step
from mindformers_ckpt.root.publisher import Placing
from mindformers_ckpt.root.writer import RootWriter
from mindformers_ckpt.store.location import Location, PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions
from mindformers_ckpt.store.waiting import polls

logger = logging.getLogger("mindformers_ckpt")

_LOCK_PATIENCE = 600.0  # seconds


class CopiedStep(Struct, frozen=True):
    """One checkpoint that `copy` has brought to the target, or has found there.

    Attributes:
        step: Its training step.
        path: Its folder in the target.
        nbytes: The bytes that this call has moved for it and for its base.
    """

    step: int
    path: PublicPath
    nbytes: int


class Copying(Struct, frozen=True):
    """The result of `copy`. The command's `--json` prints these fields.

    Attributes:
        source: The path that was copied.
        target: The checkpoint directory that holds the copies.
        copied: The checkpoints that this call has copied.
        already_there: Those that the target had.
        latest: The step that the target's tracker names now.
        notes: Remarks for the user, such as the files that were not copied.
    """

    source: PublicPath
    target: PublicPath
    copied: list[CopiedStep]
    already_there: list[CopiedStep]
    latest: int | None
    notes: list[str]


@checks_keywords
def copy(
    source: PathLike,
    target: PathLike,
    *,
    last: int | None = None,
    follow: bool = False,
    timeout: float | None = None,
    base: PathLike | None = None,
    overwrite: bool = False,
    on_step: Callable[[CopiedStep], None] | None = None,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
    target_storage_options: StorageOptions | None = None,
) -> Copying:
    """Copy one checkpoint, or a whole checkpoint directory, into `target`, along with any base.

    The latest checkpoint goes first. Each arrives byte for byte with its pins, is verified on its way, and appears in
    the target only once it is whole. A file that has no checksums is read back and compared. After an interruption,
    call it again: what has arrived is not copied twice, and a file that the target has lost is restored.

    Nothing is ever deleted. A checkpoint that was pruned from the target is copied again, unless `last` leaves it out.
    The target's tracker goes back to an earlier step only if the source is a whole directory that was rolled back.

    The checkpoint that is being copied is held, unless the source cannot be written to. Others may be pruned before
    their turn, and the result lists them. Checkpoints of stock MindFormers have no identity, so each new call reads
    both sides in full to see that they are there. The base of an adapter that it saved goes to a folder named
    `mindformers_base_*`, where the exports find it. To resume, give that folder as `base_load_path`.

    Args:
        source: A checkpoint directory or one checkpoint. A job may be saving there.
        target: A checkpoint directory that is new, that earlier copies of this run have made, or that the source was
            copied from and that no job has saved to since.
        last: Copy only this many of the newest healthy checkpoints.
        follow: Go on to copy each new checkpoint as it is committed. The source need not exist yet. Once under way, the
            copy waits up to ten minutes for a locked target, so that you can prune it.
        timeout: Stop following after this many seconds with no new checkpoint. By default it never stops.
        base: Where the base of a trainable-only checkpoint is now.
        overwrite: Copy even into a directory that another job has saved to. Where two checkpoints have one step, one of
            them is kept in a folder such as `kept_1_iteration_00000100`.
        on_step: A function that is called as each checkpoint arrives.
        progress: A function that is called with the bytes done and their total for each checkpoint in turn, from any
            thread.
        storage_options: How to reach a bucket.
        target_storage_options: How to reach the target's bucket, if that differs. `{}` stands for the environment's
            settings.

    Raises:
        RootInUseError: A job is writing to the target, or has saved checkpoints there that the source does not know of.
        DamagedCheckpointError: A checkpoint of the source is damaged. The others have been copied.
        MismatchError: The base of a checkpoint cannot be found. The others have been copied.

    Example:
        >>> [done.step for done in offline.copy("saved", "backup").copied]
        [2, 1]
    """
    check_flags(follow=follow, overwrite=overwrite)
    if timeout is not None and not follow:
        raise InvalidArgumentError("`timeout` has an effect only with `follow`")
    for name, call in {"on_step": on_step, "progress": progress}.items():
        if call is not None and not callable(call):
            raise InvalidArgumentError(f"{name} must be a function, not {call!r}")
    origin = locate(source, storage_options=storage_options)
    options = storage_options if target_storage_options is None else target_storage_options
    root = target_root(origin, locate(target, storage_options=options))
    count = None if last is None else whole_number("last", last, least=1)
    copier = _Copier(origin, root, count, None if base is None else origin.locate(base), overwrite, on_step, progress)
    if follow:
        with closing(following.follow(origin, timeout=timeout, latest_only=True, required=False)) as news:
            for _ in news:
                copier.catch_up()
    copier.catch_up()
    return copier.result()


class _Copier:
    """One call of `copy`. The target is locked only while it catches up with the source."""

    def __init__(
        self,
        source: Location,
        target: Location,
        last: int | None,
        base: Location | None,
        overwrite: bool,
        on_step: Callable[[CopiedStep], None] | None,
        progress: OnProgress | None,
    ) -> None:
        self._source, self._root, self._last, self._base, self._overwrite = source, target, last, base, overwrite
        self._on_step, self._progress = on_step, progress
        self._copied: list[CopiedStep] = []
        self._found: list[CopiedStep] = []
        self._notes: dict[str, None] = {}
        self._failures: dict[str, CheckpointError] = {}
        self._settled: set[str] = set()  # steps and bases that need no second look, by their identities
        self._target = Catalog(target, {}, False, None)
        self._writer = RootWriter(target)  # each catching up has its own, which holds the lock

    def result(self) -> Copying:
        for error in self._failures.values():
            steps = sorted({failure.step for failure in self._failures.values() if failure.step is not None})
            rest = f" The other steps are in {self._root}." if self._copied or self._found else ""
            raise type(error)(
                f"step {some_of(steps)} was not copied: {str(error).rstrip('.')}.{rest}",
                step=error.step,
                file=error.file,
                tensor=error.tensor,
            ) from error
        latest = self._target.tracked_step
        return Copying(self._source.public, self._root.public, self._copied, self._found, latest, list(self._notes))

    def catch_up(self) -> None:
        """Once under way, a follower waits for a lock that something brief has taken, such as `mfckpt prune`."""
        for _ in polls(_LOCK_PATIENCE if self._settled else 0, 1.0):
            try:
                return retry_if_pruned(self._copy_missing)
            except RootInUseError as error:
                if (busy := error).file != str(self._root):
                    raise
        raise busy

    def _copy_missing(self) -> None:
        plan = plan_copy(self._source, self._last)
        if self._base and not plan.bases:
            raise InvalidArgumentError(f"no step of {self._source} has a base, so `base` would have no effect")
        self._notes.update(dict.fromkeys(plan.notes))
        self._root.store.check_root(self._root.key)
        with RootWriter.open(self._root, recover=False) as self._writer:
            self._open_target(plan)
            matches = {entry.folder: self._find_in_target(entry) for entry in plan.steps}
            may_track = is_own = self._check_ownership(plan, matches)
            for entry in plan.steps:
                try:
                    is_head = may_track and entry in plan.heads
                    self._bring(plan, entry, matches[entry.folder], is_head and self._moves_tracker(plan, entry))
                    may_track &= not is_head
                except CheckpointNotFoundError as error:
                    if entry is plan.steps[0]:  # the source has a later step by now
                        raise CheckpointPrunedError(str(error), step=entry.step, file=entry.folder) from None
                    self._notes[f"step {entry.step} was pruned before it could be copied"] = None
                except (DamagedCheckpointError, MismatchError) as error:
                    error.step, self._failures[copied.identity_of(entry)] = entry.step, error
                    logger.warning("Step %s cannot be copied: %s", entry.step, error)
            self._record_branch(plan, may_track=is_own)
            self._writer.clear_leftovers()

    def _record_branch(self, plan: CopyPlan, *, may_track: bool) -> None:
        """Have the target's run stand where the source's does, also if the tracker cannot say so."""
        source, target = plan.catalog, self._target
        head = Head.of(source.latest)
        if may_track and not plan.is_one_step and source.branch and source.is_tracker_overruled:
            if target.branch is None or target.branch.first != source.branch.first or Head.of(target.latest) != head:
                self._writer.start_branch(target, source.branch.first, head.attempt)
                self._target = self._writer.read_catalog()
        elif branch := copied.branch_to_record(self._target):
            self._writer.write_branch(branch)

    def _open_target(self, plan: CopyPlan) -> None:
        """Tidy up as a job does, but leave what an earlier copy has brought of the steps that are still wanted."""
        root = self._root
        unfinished = receiving.unfinished_copies(root, [*map(copied.identity_of, plan.steps), *plan.bases])
        stuck = self._writer.recover(keep=[path.name for path in unfinished])
        for intent in work_folder.intents_among(list(stuck)):
            if is_unfinished(intent.folder):  # a folder that is still hidden would pass for a step
                raise stuck[intent.path]
        for entry in plan.steps:  # a user may have made the step's folder to copy into
            root.store.remove_if_empty((root / paths.step_folder(entry.step)).key)
        catalog = read_catalog(root)
        for entry in catalog.all_entries:
            if entry.problem and not isinstance(entry.problem, DamagedCheckpointError):
                raise entry.problem
        hidden = {intent.folder for intent in work_folder.intents_among(unfinished) if is_unfinished(intent.folder)}
        self._target = catalog.without(hidden)

    def _find_in_target(self, entry: Entry) -> Entry | None:
        """The same step in the target. MindFormers' steps have no identity, so their bytes are compared."""
        for other in self._target.all_entries:
            if other.step != entry.step or other.problem or other.summary != entry.summary or entry.problem:
                continue
            if entry.summary or _key(entry, other.folder) in self._settled:
                return other
            with suppress(DamagedCheckpointError, CheckpointNotFoundError):  # which is reported when its turn comes
                incoming = receiving.whole_step(open_folder(entry.folder))
                names = {*incoming.source.file_names(), paths.METADATA, paths.COMMON} & incoming.sizes.keys()
                if len(are_there(incoming.files(other.folder, names))) == len(names):
                    return other
        return None

    def _check_ownership(self, plan: CopyPlan, matches: dict[Location, Entry | None]) -> bool:
        """Returns whether the target's tracker may be moved."""
        shared = {found.folder for found in matches.values() if found}
        if self._overwrite or (unrelated := copied.find_unrelated_step(self._target, plan.catalog, shared)) is None:
            return True
        if not all(matches.values()):
            raise RootInUseError(
                f"{unrelated.folder} does not come from {plan.catalog.root}, so another job has saved to the target. "
                "Choose another folder, or pass overwrite=True to add these steps beside that job's.",
                file=unrelated.folder,
            )
        self._notes[f"another job has saved step {unrelated.step} to the target, so its tracker was not moved"] = None
        return False

    def _moves_tracker(self, plan: CopyPlan, entry: Entry) -> bool:
        """It goes back to an earlier step only if the source has been rolled back."""
        if (tracked := self._target.entries.get(-1 if (step := self._target.tracked_step) is None else step)) is None:
            return True
        if plan.is_rolled_back(entry, tracked):
            return True
        return not copied.is_later(tracked, entry) and not (entry.divergence and not tracked.divergence)

    def _bring(self, plan: CopyPlan, entry: Entry, found: Entry | None, is_tracked: bool) -> None:
        if failure := entry.problem or self._failures.get(copied.identity_of(entry)):
            raise failure
        if found and found.is_kept_aside and is_tracked:
            found = None  # the tracker cannot name it there
        if not found or _key(entry, found.folder) not in self._settled:
            with holding.hold(entry.folder, required=False) as step:
                assert isinstance(step, FileSource)
                if isinstance(step, NativeCheckpoint) and step.manifest.summary != entry.summary:
                    raise step.files.identity.pruned()
                found = self._transfer(plan, entry, receiving.whole_step(step), found, is_tracked)
        if plan.catalog.is_pinned(entry) and not self._target.is_pinned(found):
            set_pin(self._root, found.step, found.summary, True)
        if is_tracked and (self._target.tracked_step != found.step or self._has_left_kept_head(plan, entry)):
            self._writer.point_tracker(found.step)
            branch = self._target.branch and Branch(self._target.branch.first)
            self._target = replace(self._target, has_tracker=True, tracked_step=found.step, branch=branch)

    def _has_left_kept_head(self, plan: CopyPlan, entry: Entry) -> bool:
        """Whether the source has gone back to `entry` from the step that overrules the target's tracker."""
        kept = self._target.latest if self._target.is_tracker_overruled else None
        return kept is not None and not plan.catalog.is_tracker_overruled and plan.is_rolled_back(entry, kept)

    def _transfer(
        self, plan: CopyPlan, entry: Entry, incoming: receiving.Incoming, found: Entry | None, is_tracked: bool
    ) -> Entry:
        """Returns the step as it is in the target."""
        nbytes = self._bring_any_base(entry)
        copied.add_to_record(self._root, [entry])
        if found is None:
            is_aside = entry.is_kept_aside and not plan.is_one_step
            placing = copied.place(self._target, entry, is_tracked=is_tracked, is_aside=is_aside)
            found = replace(entry, folder=placing.folder)
            moved: int | None = self._publish(entry, incoming, placing)
        else:
            moved = receiving.complete(self._writer, incoming, found.folder, self._meter(incoming))
        self._settled.add(_key(entry, found.folder))
        self._notes.update(dict.fromkeys(receiving.remarks(incoming)))
        done = CopiedStep(entry.step, found.folder.public, (nbytes or 0) + (moved or 0))
        if nbytes is None and moved is None:
            self._found.append(done)
            return found
        self._copied.append(done)
        if self._on_step:
            self._on_step(done)
        return found

    def _publish(self, entry: Entry, incoming: receiving.Incoming, placing: Placing) -> int:
        nbytes = receiving.receive(self._writer, incoming, copied.identity_of(entry), placing, self._meter(incoming))
        self._target = self._writer.finish_commit(self._target, replace(entry, folder=placing.folder), placing)
        if placing.keep_replaced_as:
            kept = self._root / placing.keep_replaced_as
            self._notes[f"the target had another step {entry.step}, which is now {kept}"] = None
        return nbytes

    def _bring_any_base(self, entry: Entry) -> int | None:
        if entry.summary and (base := entry.summary.progress.base):
            return self._bring_base(base.digest, copy_name(base.digest), partial(self._open_base, entry, base))
        if not entry.summary and (record := read_adapter_record(entry.folder)).base_load_path:
            name = record.copy_name
            nbytes = self._bring_base(name, name, partial(self._open_mindformers_base, entry, record))
            note = f"to resume the adapter that MindFormers saved, set base_load_path to {self._root / name}"
            self._notes[note] = None
            return nbytes
        return None

    def _bring_base(self, identity: str, name: str, open_base: Callable[[], receiving.Incoming]) -> int | None:
        """Copy a base to where a load looks first. Returns the bytes moved, or None if it is there already."""
        folder, nbytes = self._root / name, None
        if identity in self._settled:
            return None
        if folder.exists() and not is_unfinished(folder):
            try:
                open_folder(folder).check_files(optimizer=False)
            except (DamagedCheckpointError, CheckpointNotFoundError):
                incoming = open_base()
                nbytes = receiving.complete(self._writer, incoming, folder, self._meter(incoming))
                open_folder(folder).check_files(optimizer=False)
        else:
            self._writer.clear_hidden(folder)
            incoming, placing = open_base(), Placing(folder, None, self._target.tracked_step)
            nbytes = receiving.receive(self._writer, incoming, identity, placing, self._meter(incoming))
        self._settled.add(identity)
        return nbytes

    def _open_base(self, entry: Entry, record: Base) -> receiving.Incoming:
        try:
            base = open_step(locate_base(entry.folder.parent, record, self._base))
        except CheckpointNotFoundError as error:
            raise _lost_base(entry, error) from error
        incoming = receiving.weights_of(base)
        if base.weights_digest() != record.digest:
            raise MismatchError(
                f"{entry.folder} was trained on other base weights than those in {base.path}. If the base has moved, "
                "pass `base`.",
                file=entry.folder,
            )
        return incoming

    def _open_mindformers_base(self, entry: Entry, record: AdapterRecord) -> receiving.Incoming:
        """Nothing can show that `base` is the right one, so it serves only if the step's own cannot be found."""
        try:
            try:
                base = open_step(record.find_base(entry.folder))
            except (CheckpointNotFoundError, MismatchError):
                if self._base is None:
                    raise
                base = open_step(self._base)
        except CheckpointNotFoundError as error:
            raise _lost_base(entry, error) from error
        return receiving.weights_of(base)

    def _meter(self, incoming: receiving.Incoming) -> OnBytes:
        meter, turn = Meter(self._progress, sum(incoming.sizes.values())), threading.Lock()

        def add(nbytes: int) -> None:
            with turn:
                meter.add(nbytes)

        return add


def _lost_base(entry: Entry, error: CheckpointNotFoundError) -> MismatchError:
    return MismatchError(
        f"{entry.folder} holds only trainable weights, and its base cannot be read: {error}. If the base has moved, "
        "pass `base`.",
        file=entry.folder,
    )


def _key(entry: Entry, copy: Location) -> str:
    """MindFormers may save a step again in the same folder, which only the folder's time shows."""
    info = None if entry.summary else entry.folder.stat()
    return f"{copied.identity_of(entry)} {info and info.modified_ns} {copy.name}"
