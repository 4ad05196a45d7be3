"""Rank 0's part in saves: it leads the ranks' protocol, commits through the root's writer, and reports the results."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from mindformers_ckpt.engine.events import Events, Listeners
from mindformers_ckpt.engine.extra import LIBRARY_KEYS
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.protocol import Gathered, Leader, Outcome
from mindformers_ckpt.engine.save.pruner import Pruner
from mindformers_ckpt.engine.save.rank_files import RankFiles
from mindformers_ckpt.engine.save.settings import SaveSettings
from mindformers_ckpt.errors import CheckpointError, StorageError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter, holds_optimizer
from mindformers_ckpt.formats.native.manifest import Base, Progress, Summary
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.root.bases import KeptBase, keep_base
from mindformers_ckpt.root.catalog import Catalog, Entry, read_latest
from mindformers_ckpt.root.placing import check_replaceable, place
from mindformers_ckpt.root.publisher import Draft, Placing
from mindformers_ckpt.root.retention import KeepPolicy
from mindformers_ckpt.root.run import Run
from mindformers_ckpt.root.writer import RootWriter
from mindformers_ckpt.store.interface import FullError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import BackgroundLog


class _Commit(NamedTuple):
    before: Catalog
    entry: Entry
    placing: Placing


class Committer:
    """Makes a job's changes to its root. Only rank 0 has one.

    The training thread, the thread that saves and the one that prunes on request all change the root, each while it
    holds `turn`.

    1. `open` locks the root.
    2. Before each save, the training thread calls `check_ownership` and `make_room`.
    3. The thread that writes it calls `lead`, and then `report`.
    4. `release` unlocks the root.
    """

    def __init__(self, root: Location, background_log: BackgroundLog, events: Events | None = None) -> None:
        self.turn = threading.RLock()
        self._root, self._say = root, background_log.say
        self._events = events or Events(root, Listeners())
        self._writer = RootWriter(root, on_heartbeat=lambda: self._pruner.look_for_requests())
        self.run = Run(self._writer)
        self._pruner = Pruner(self.run, self.turn, self._events, background_log)
        self._last_commit: Entry | None = None  # None until the first, and after a save that has failed
        self._index: tuple[tuple[Assignment, str | None, bool], IndexWriter] | None = None
        self._reported_copies: set[str] = set()

    def open(self) -> None:
        """Lock the root. On a full disk that has to wait, since a job must still be able to resume there."""
        self._root.store.check_root(self._root.key)
        try:
            with self.turn:
                self.run.lock()
        except FullError:
            if not self._root.exists():
                raise

    def release(self, keep: tuple[str, ...] = ()) -> None:
        """Unlock the root. `keep` names the saves whose messages have to stay."""
        self._pruner.close()
        self._writer.close(keep)

    def check_ownership(self, *, overwrite: bool) -> None:
        self.run.check_ownership(overwrite=overwrite)

    def make_room(self, policies: Sequence[KeepPolicy]) -> None:
        """After a restart or a failure: if a step would not fit, prune at once what retention has let go of.

        A disk that has no room even for the lock has none for a step, so that is raised here.
        """
        if self._last_commit is not None:
            return
        with self.turn:
            with suppress(CheckpointError):
                if policies and self._lacks_room():
                    with suppress(FullError):
                        self.run.lock()
                    self._pruner.prune(self._writer.read_catalog(), policies, after_save=False)
            if not self._writer.has_claim:
                self.run.lock()

    def check_room(self, nbytes: int) -> None:
        with self.turn:
            self.run.lock()
        free = self._root.store.free_bytes(self._root.key)
        if free is not None and free < nbytes:
            raise StorageError(
                f"a step takes {nbytes / 1e6:,.1f} MB, but {self._root} has only {free / 1e6:,.1f} MB free. Make room, "
                "for example with `mfckpt prune`.",
                file=self._root,
            )

    def keep_base(self, record: Base, given: Location, *, is_checked: bool) -> KeptBase | None:
        """Put a base out of the reach of retention. Returns None if it has been removed or replaced already."""
        with self.turn:
            if not self._writer.is_locked:
                self.run.lock()
            kept = keep_base(self._writer, record, given, is_checked=is_checked)
            if kept:
                self.run.rest_on(Base(str(kept.folder), record.digest))
            return kept

    def note_reported(self, names: Sequence[str]) -> None:
        """Leave out of later warnings the tensors whose copies are known to differ."""
        self._reported_copies.update(names)

    def index_writer(self, assignment: Assignment, settings: SaveSettings) -> IndexWriter:
        key = assignment, settings.prefix, settings.mindformers_metadata
        if self._index is None or self._index[0] != key:
            self._index = key, IndexWriter(assignment, settings.prefix, metadata=settings.mindformers_metadata)
        return self._index[1]

    def lead(self, own: RankFiles, progress: Progress, common: Mapping[str, Any], settings: SaveSettings) -> Outcome:
        """Take one save through the protocol. Whatever fails, the receipts are awaited and an outcome is announced.

        An interrupt, which a blocking save may get, is left in `own.cause` for the caller to raise.
        """
        with self.turn:
            self._last_commit = None
            leader, attempt = Leader(own, settings.timeout), own.attempt
            catalog, draft, interrupts = None, Draft(attempt.staged, attempt.staged), list[BaseException]()
            try:
                catalog = self.run.claim(attempt.id, progress.step)
                has_optimizer = holds_optimizer(own.plan.assignment)
                check_replaceable(catalog, progress, self.run.parent.run_id, has_optimizer=has_optimizer)
                draft = self._writer.begin(attempt.staged, progress.step, catalog)
                attempt.data = draft.data
                if own.plan.assignment.job.world_size == 1:
                    own.hide_folder = partial(self._writer.hide, draft)
                else:  # the other ranks finish their files without asking
                    self._writer.hide(draft)
            except BaseException as error:
                own.payload = _as_exception(error, interrupts)
            try:
                leader.start()
                gathered = leader.gather()
                assert catalog is not None  # or rank 0's own receipt would have failed
                summary = self._write_index(own, gathered, progress, common, settings, catalog)
                leader.decide_to_commit()
                commit = self._commit(draft, summary, catalog, settings.keep)
            except BaseException as error:
                failure = leader.failure(_as_exception(error, interrupts))
                _attempt(lambda: self._writer.abandon(draft), interrupts)
                outcome = leader.announce(failure)
            else:
                self._last_commit = commit.entry
                done = Outcome(nbytes=summary.nbytes, folder=commit.entry.folder.name, divergence=summary.divergence)
                outcome = leader.announce(done)
                if trouble := _attempt(lambda: self._tidy(commit, settings.keep), interrupts):
                    self._events.emit("prune_failed", after_save=True, reason=str(trouble))
                    self._say(logging.WARNING, f"Step {progress.step} is committed, but pruning failed: {trouble}")
            own.cause = interrupts[0] if interrupts else own.cause
            return outcome

    def report(self, handle: SaveHandle, outcome: Outcome, tier: str = "root") -> None:
        """Make an event of a save that has ended, once its handle has its figures."""
        fields: dict[str, Any] = {
            "step": handle.step,
            "path": handle.path,
            "tier": tier,
            "nbytes": handle.nbytes,
            "stall_seconds": handle.stall_seconds,
            "commit_seconds": handle.commit_seconds,
            "divergence": handle.divergence,
        }
        if tier == "root" and self._last_commit:
            self._events.emit_commit(self._last_commit, **fields)
        elif not outcome.failure:
            self._events.emit("saved", **fields)
        if outcome.failure:
            self._events.emit("save_failed", step=handle.step, tier=tier, reason=outcome.failure, rank=outcome.rank)

    def _lacks_room(self) -> bool:
        latest = read_latest(self._root)
        if latest is None or latest.summary is None:
            return False
        free = self._root.store.free_bytes(self._root.key)
        return free is not None and free < latest.summary.nbytes * 1.1 + (1 << 20)

    def _write_index(
        self,
        own: RankFiles,
        gathered: Gathered,
        progress: Progress,
        common: Mapping[str, Any],
        settings: SaveSettings,
        catalog: Catalog,
    ) -> Summary:
        self._warn_of_copies(own.plan.assignment, gathered)
        return self.index_writer(own.plan.assignment, settings).write(
            own.attempt.staged,
            self._root / paths.step_folder(progress.step),
            replace(progress, metrics=gathered.metrics),
            self.run.next_lineage(catalog),
            own.attempt.id,
            gathered.files,
            differing=gathered.differing,
            extra=gathered.extra,
            common=common,
            non_finite_weight=gathered.non_finite_weight,
            tag=own.attempt.tag,
        )

    def _commit(self, draft: Draft, summary: Summary, catalog: Catalog, policies: Sequence[KeepPolicy]) -> _Commit:
        if summary.divergence:  # the tracker is not going to name it, and so cannot say which branch it is on
            catalog = self.run.record_branch()
        placing = place(catalog, summary, policies)
        if draft.old_kept_as and placing.keep_replaced_as:
            placing = placing._replace(keep_replaced_as=draft.old_kept_as)
        if trouble := self.run.commit(draft, placing, summary):
            self._say(logging.WARNING, f"A restart may pass over the local steps until the next save: {trouble}")
        return _Commit(catalog, Entry(summary.progress.step, placing.folder, summary), placing)

    def _tidy(self, commit: _Commit, policies: Sequence[KeepPolicy]) -> None:
        catalog = self.run.finish_commit(commit.before, commit.entry, commit.placing)
        self._pruner.prune(catalog, policies, after_save=True)
        kept_name = commit.placing.keep_replaced_as
        if kept_name and (self._root / kept_name).exists():
            message = (
                f"Step {commit.entry.step} was saved again; its earlier checkpoint is now {self._root / kept_name}"
            )
            self._say(logging.WARNING, message)

    def _warn_of_copies(self, assignment: Assignment, gathered: Gathered) -> None:
        differing = set(gathered.differing) - self._reported_copies
        names = [t.name for t in assignment.job.tensors if t.name in differing and not t.scratch] if differing else []
        if names:
            self._say(
                logging.WARNING,
                f"Ranks hold different values of {some_of(names)}. All are kept, and each rank gets its own back on "
                'the same layout; another layout needs differing_copies="first". If these are shards, declare them '
                "with mark_sharded; if they are different layers, see renumber_layers.",
            )
        keys = [f"extra.{key}" for key, ranks in gathered.extra.items() if len(ranks) > 1 and key not in LIBRARY_KEYS]
        if new_keys := [key for key in keys if key not in self._reported_copies]:
            self._say(
                logging.WARNING,
                f"Ranks hold different values of {some_of(new_keys)}. Each gets its own back on the same layout. On "
                "another they are merged by their paths, and refused if two ranks differ at one path.",
            )
        self._reported_copies.update(differing, keys)


def _as_exception(error: BaseException, interrupts: list[BaseException]) -> Exception:
    """Turn an interrupt into a failure that the other ranks can be told of, and note it in `interrupts`."""
    if isinstance(error, Exception):
        return error
    interrupts.append(error)
    return InterruptedError("the save was interrupted")


def _attempt(action: Callable[[], None], interrupts: list[BaseException]) -> Exception | None:
    """Do what must not change a save's outcome, and return its error."""
    try:
        action()
    except BaseException as error:
        return _as_exception(error, interrupts)
    return None
