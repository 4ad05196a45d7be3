"""Rank 0's care of the root: the lock, the run's lineage, the commit and the pruning."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.events import Events, Listeners
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.protocol import Gathered, Leader, Outcome
from mindformers_ckpt.engine.save.rank_files import RankFiles
from mindformers_ckpt.engine.save.settings import SaveSettings
from mindformers_ckpt.errors import CheckpointError, RootInUseError, StorageError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from mindformers_ckpt.formats.native.manifest import Base, Lineage, Progress, Summary
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.root import commit
from mindformers_ckpt.root.bases import KeptBase, keep_base
from mindformers_ckpt.root.catalog import Catalog, Entry, read_entry, read_latest, record_branch
from mindformers_ckpt.root.dependents import without_bases
from mindformers_ckpt.root.drop_requests import DROP, DropListener, pending_requests, request_for
from mindformers_ckpt.root.history import History
from mindformers_ckpt.root.holds import Holds, delete_notes, read_holds
from mindformers_ckpt.root.in_place import Confirm
from mindformers_ckpt.root.opening import list_existing
from mindformers_ckpt.root.replacing import check_replaceable, place
from mindformers_ckpt.root.retention import KeepBest, KeepLast, KeepPolicy, steps_to_prune, still_in_question
from mindformers_ckpt.store.interface import FullError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import RootLock
from mindformers_ckpt.threads import BackgroundLog

_REPORTED = ("step", "path", "nbytes", "stall_seconds", "commit_seconds", "divergence")


class _InQuestion(NamedTuple):
    """The steps that the next pruning has to know of, as long as the first three fields stay true."""

    parent: Lineage
    policies: Sequence[KeepPolicy]
    pins: frozenset[str]
    entries: list[Entry]


class Committer:
    """Holds a root's lock, and makes every change to its steps. Only rank 0 has one."""

    def __init__(self, root: Location, background_log: BackgroundLog, events: Events | None = None) -> None:
        self.parent = Lineage(secrets.token_hex(8), 0)  # of the next commit
        self._root = root
        self._say = background_log.say
        self._events = events or Events(root, Listeners())
        self._drops = DropListener(root, self._drop_requested, self._holds_lock)
        self._committed: Entry | None = None  # by the save that is ending
        self._lock = RootLock(root / paths.WORK)
        self._confirm = partial(commit.confirm_lock, self._lock, root)
        self._history = History(root)
        self._owns_root = False
        self._sequence, self._last_attempt = 0, ""
        self._known_attempts: set[str] = set()  # this job's, and the root's latest when it came; empty until then
        self._has_claim = self._was_overtaken = False
        self._in_question: _InQuestion | None = None
        self._is_tidy = False  # nothing has gone wrong in the root since it was last put in order
        self._index: tuple[tuple[Assignment, str | None, bool], IndexWriter] | None = None
        self._warned: set[object] = set()

    def open(self) -> None:
        """Claim the root. On a full disk the claim has to wait, since a job must still be able to resume there."""
        self._root.store.check_root(self._root.key)
        try:
            self._claim()
        except FullError:
            if not self._root.exists():
                raise
        self._drops.start()

    def release(self, keep: tuple[str, ...] = ()) -> None:
        self._drops.stop()
        with suppress(StorageError, RootInUseError):
            if self._lock.is_held():
                commit.clear_leftovers(self._root, keep, self._confirm)
        self._lock.release()

    def continue_from(self, folder: Location, loaded: Summary | None) -> None:
        """Make the next checkpoint the child of one that was loaded in full. MindFormers' have no summary."""
        if folder.parent.resolve() == self._root.resolve():
            self.parent, self._owns_root = loaded.lineage if loaded else self._adopted(folder), True
            if self._was_overtaken:
                self._known_attempts, self._was_overtaken = {loaded.attempt if loaded else "", ""}, False
        elif loaded and not self._owns_root:
            # A job that saves to two roots carries on in both. Any other run that is here must not be pruned.
            with suppress(CheckpointError):
                latest = read_latest(self._root)
                if latest and latest.summary and latest.summary.weights_digest == loaded.weights_digest:
                    self.parent = latest.summary.lineage

    def check_ownership(self, *, overwrite: bool) -> None:
        is_free = self._owns_root or overwrite or not self._root.exists()
        listing = [] if is_free else list_existing(self._root)
        if steps := sorted(step for step in map(paths.step_of, listing) if step is not None):
            raise RootInUseError(
                f"{self._root} holds checkpoints that this job did not resume from (step {some_of(steps)}). "
                "Call resume() first, choose another folder, or pass overwrite=True.",
                file=self._root,
            )
        self._owns_root = True

    def make_room(self, policies: Sequence[KeepPolicy]) -> None:
        """After a restart or a failure: if a step would not fit, prune at once what retention has let go of.

        A disk that has no room even for the lock has none for the ranks' messages, so that is raised here.
        """
        if not (self._is_tidy and self._has_claim):
            with self._drops.busy():
                self._prune_early(policies)
                if not self._has_claim:
                    self._claim()

    def _prune_early(self, policies: Sequence[KeepPolicy]) -> None:
        with suppress(CheckpointError):
            latest = read_latest(self._root) if policies and not self._is_tidy else None
            free = self._root.store.free_bytes(self._root.key) if latest else None
            if latest and latest.summary and free is not None and free < latest.summary.nbytes * 1.1 + (1 << 20):
                with suppress(FullError):
                    self._claim(keep=(self._last_attempt,))  # whose outcome some rank may not have read yet
                catalog = self._history.catalog()
                for entry in () if self._was_overtaken else catalog.all_entries:
                    if entry.summary and entry.summary.lineage == self.parent:
                        self._prune(catalog, entry, policies)

    def reclaim(self) -> Confirm:
        """For a change to the root ahead of a save: take the lock again if it was lost, and return its check."""
        if not self._holds_lock():
            with self._drops.busy():
                self._claim(keep=(self._last_attempt,))
        return self._confirm

    def keep_base(self, record: Base, given: Location, *, is_checked: bool) -> KeptBase | None:
        """Put a base out of the reach of retention. Returns None if it has been removed or replaced already."""
        return keep_base(self._root, record, given, is_checked=is_checked, confirm=self.reclaim())

    def note_reported(self, names: Sequence[str]) -> None:
        """Leave out of later warnings the tensors whose copies are known to differ."""
        self._warned.update(names)

    def check_room(self, nbytes: int) -> None:
        with self._drops.busy():
            self._claim()
        if (free := self._root.store.free_bytes(self._root.key)) is not None and free < nbytes:
            raise StorageError(
                f"a step takes {nbytes / 1e6:,.1f} MB, but {self._root} has only {free / 1e6:,.1f} MB free. Make room, "
                "for example with `mfckpt prune`.",
                file=self._root,
            )

    def index_writer(self, assignment: Assignment, settings: SaveSettings) -> IndexWriter:
        key = assignment, settings.prefix, settings.mindformers_metadata
        if self._index is None or self._index[0] != key:
            self._index = key, IndexWriter(assignment, key[1], metadata=key[2])
        return self._index[1]

    def lead(self, own: RankFiles, progress: Progress, common: Mapping[str, Any], settings: SaveSettings) -> Outcome:
        """Rank 0's part in one save."""
        with self._drops.busy():
            outcome = self._lead(own, progress, common, settings)
            self._drops.serve_if_asked()
        return outcome

    def report(self, handle: SaveHandle, outcome: Outcome, tier: str = "root") -> None:
        """Make an event of a save that has ended, once its handle has its figures."""
        fields: dict[str, Any] = {name: getattr(handle, name) for name in _REPORTED} | {"tier": tier}
        if tier == "root" and (entry := self._committed):
            self._committed = None
            self._events.emit_commit(entry, **fields)
        elif not outcome.failure:
            self._events.emit("saved", **fields)
        if outcome.failure:
            self._events.emit("save_failed", step=handle.step, tier=tier, reason=outcome.failure, rank=outcome.rank)

    def _lead(self, own: RankFiles, progress: Progress, common: Mapping[str, Any], settings: SaveSettings) -> Outcome:
        leader, attempt, catalog = Leader(own, settings.timeout), own.attempt, None
        try:
            catalog = self._begin(own, progress, settings)
            folder = self._root / paths.step_folder(progress.step)
            may_be_taken = progress.step in catalog.entries
            attempt.data = commit.begin(attempt.staged, folder, may_be_taken=may_be_taken, confirm=self._confirm)
        except Exception as error:
            own.payload = error  # the others' receipts are still awaited, to learn whether they are alive
        try:
            leader.start()
            gathered = leader.gather()
            assert catalog is not None
            summary = self._seal(own, gathered, replace(progress, metrics=gathered.metrics), common, settings, catalog)
            catalog = self._history.catalog() if summary.divergence else catalog
            placing = place(catalog, summary, settings.keep)
            leader.decide_to_commit()
            self._publish(attempt, placing, summary)
        except Exception as error:
            with suppress(StorageError):
                commit.abandon(attempt.staged, attempt.data, self._confirm)
            return leader.announce(leader.failure(error))
        outcome = leader.announce(
            Outcome(nbytes=summary.nbytes, folder=placing.folder.name, divergence=summary.divergence)
        )
        self._committed = entry = Entry(progress.step, placing.folder, summary)
        try:
            self._tidy(catalog, entry, placing, settings.keep)
        except Exception as error:
            self._events.emit("prune_failed", after_save=True, reason=str(error))
            self._say(logging.WARNING, f"Step {progress.step} is committed, but pruning failed: {error}")
        return outcome

    def _holds_lock(self) -> bool:
        return self._has_claim and self._lock.is_held()

    def _claim(self, keep: tuple[str, ...] = ()) -> None:
        """Take the lock, and tidy up after whatever ran before."""
        if not self._holds_lock():
            self._has_claim, self._is_tidy, self._history = False, False, History(self._root)
            self._lock.acquire()
            commit.fence(self._root, self._confirm, keep)
            self._note_latest()
            self._has_claim = True
        else:
            keep = (*keep, DROP)  # what was asked of an earlier job goes
        commit.clear_leftovers(self._root, keep, self._confirm)
        if not self._is_tidy:
            commit.settle_replaced_steps(self._root, self._confirm)
            commit.discard(self._root, commit.stray_trash(self._root), self._confirm)

    def _note_latest(self) -> None:
        """A job that was suspended may get its lock back, and would then prune the work that was done meanwhile."""
        found = latest.summary.attempt if (latest := read_latest(self._root)) and latest.summary else ""
        self._known_attempts = self._known_attempts or {found, ""}
        self._was_overtaken |= found not in self._known_attempts

    def _adopted(self, folder: Location) -> Lineage:
        """Each job that carries on from one step of MindFormers' is the same run, so that retention sees them all."""
        step = paths.step_of(folder.name)
        earlier = (summary.lineage for summary in History(self._root).catalog().summaries)
        run_id = next((one.run_id for one in earlier if step is not None and one.adopted_step == step), None)
        return Lineage(run_id or self.parent.run_id, 0, adopted_step=step)

    def _begin(self, own: RankFiles, progress: Progress, settings: SaveSettings) -> Catalog:
        """All that the commit has to know of the root. In a steady run that is a few steps, however many are kept."""
        self._last_attempt = own.attempt.id
        self._claim(keep=(own.attempt.id,))
        if self._was_overtaken:
            raise RootInUseError(
                f"another job has saved to {self._root} while this one had lost its lock; call resume()",
                file=self._root,
            )
        self._known_attempts.add(own.attempt.id)
        was_tidy, self._is_tidy, known = self._is_tidy, False, self._in_question
        holds = read_holds(self._root) if settings.keep else Holds()
        is_steady = was_tidy and known is not None and known[:3] == (self.parent, settings.keep, holds.pins)
        if known and is_steady and not (self._root / paths.step_folder(progress.step)).exists():
            entries = [read_entry(e.step, e.folder) if settings.keep else e for e in known.entries]
            entries = [entry for entry in entries if entry.summary]
            if last := next((e for e in entries if e.summary and e.summary.lineage == self.parent), None):
                in_place = {entry.step: entry for entry in entries if not entry.is_kept_aside}
                kept_aside = [entry for entry in entries if entry.is_kept_aside]
                return Catalog(self._root, in_place, True, last.step, None, kept_aside, holds)
        self._history.read_again(paths.step_folder(progress.step))
        catalog = self._history.catalog()
        check_replaceable(catalog, progress, self.parent.run_id, own.plan.assignment)
        return catalog

    def _seal(
        self,
        own: RankFiles,
        gathered: Gathered,
        progress: Progress,
        common: Mapping[str, Any],
        settings: SaveSettings,
        catalog: Catalog,
    ) -> Summary:
        self._sequence = max(self._sequence, self.parent.sequence, catalog.last_sequence) + 1
        self._warn_of_copies(own.plan.assignment, gathered)
        return self.index_writer(own.plan.assignment, settings).write(
            own.attempt.staged,
            self._root / paths.step_folder(progress.step),
            progress,
            self.parent.child(self._sequence),
            own.attempt.id,
            gathered.files,
            differing=gathered.differing,
            extra=gathered.extra,
            common=common,
            non_finite_weight=gathered.non_finite_weight,
            tag=own.attempt.tag,
        )

    def _publish(self, attempt: Attempt, placing: commit.Placing, summary: Summary) -> None:
        self._confirm()
        self._history.before_commit(placing.folder.name, placing.keep_replaced_as)
        commit.publish(attempt.staged, attempt.data, placing, self._confirm)
        self.parent = summary.lineage

    def _tidy(self, before: Catalog, latest: Entry, placing: commit.Placing, policies: Sequence[KeepPolicy]) -> None:
        if _is_fork(before, self.parent):
            record_branch(self._root, self.parent)
        if latest.step in before.entries:
            commit.settle_replaced_steps(self._root, self._confirm)
        catalog = before.after_commit(latest, placing.tracked_step, placing.keep_replaced_as)
        for policy in policies:
            if isinstance(policy, KeepBest) and not policy.applies_to(catalog.summaries):
                self._say(logging.WARNING, f"No step has the metric {policy.metric!r} yet, so nothing is pruned")
        gone = self._prune(catalog, latest, policies)
        # A step that was to be replaced may have been kept aside after all, for a note that came late.
        is_unsure = latest.divergence or (latest.step in before.entries and not placing.keep_replaced_as)
        self._in_question = None
        if not is_unsure and (entries := still_in_question(catalog, latest, policies)) is not None:
            pins = catalog.holds.pins if policies else frozenset()
            self._in_question = _InQuestion(self.parent, policies, pins, [e for e in entries if e.folder not in gone])
        if placing.keep_replaced_as and (kept := self._root / placing.keep_replaced_as).exists():
            self._say(logging.WARNING, f"Step {latest.step} has come round again; the earlier one is now {kept}")
        self._is_tidy = True
        with suppress(StorageError):
            self._history.after_commit(latest)

    def _prune(self, catalog: Catalog, latest: Entry, policies: Sequence[KeepPolicy]) -> set[Location]:
        """Return the folders that were removed."""
        return self._remove(catalog, steps_to_prune(catalog, latest, policies))

    def _remove(self, catalog: Catalog, unwanted: Sequence[Entry], reason: str | None = None) -> set[Location]:
        doomed = without_bases(entry for entry in unwanted if entry is not catalog.tracked)
        doomed = [entry for entry in doomed if self._history.is_current(entry)]
        stuck = commit.remove_steps(self._root, [entry.folder for entry in doomed], self._confirm)
        for entry in doomed:
            self._history.read_again(entry.folder.name)
            emit = partial(
                self._events.emit, after_save=bool(self._committed), step=entry.step, path=entry.folder.public
            )
            if (error := stuck.get(entry.folder)) is None:
                emit("pruned", nbytes=entry.summary and entry.summary.nbytes, reason=reason)
            elif not isinstance(error, commit.SparedError):
                emit("prune_failed", reason=str(error))
                if entry.folder not in self._warned:
                    self._warned.add(entry.folder)
                    self._say(logging.WARNING, f"{entry.folder} is no longer wanted, but cannot be removed: {error}")
        return {entry.folder for entry in doomed} - stuck.keys()

    def _drop_requested(self) -> None:
        """Remove the steps that `mfckpt prune` has asked for, apart from any that this job has come to rest on."""
        requests: list[Location] = []
        try:
            requests = pending_requests(self._root) if self._holds_lock() else []
            if requests and not self._was_overtaken:
                catalog = self._history.catalog()
                own = (entry for entry in catalog.all_entries if entry.summary and entry.summary.lineage == self.parent)
                latest = next(own, catalog.tracked)
                unneeded = steps_to_prune(catalog, latest, [KeepLast(1)]) if latest else []
                unneeded += [e for e in catalog.all_entries if e.is_foreign and e.step != self.parent.adopted_step]
                self._remove(catalog, [e for e in unneeded if request_for(e) in requests], "`prune` asked for it")
        except Exception as error:
            self._events.emit("prune_failed", after_save=bool(self._committed), reason=str(error))
            self._say(logging.WARNING, f"The steps that `mfckpt prune` asked for could not be removed: {error}")
        delete_notes(requests)

    def _warn_of_copies(self, assignment: Assignment, gathered: Gathered) -> None:
        differing = set(gathered.differing) - self._warned
        names = [t.name for t in assignment.job.tensors if t.name in differing and not t.scratch] if differing else []
        keys = [f"extra.{key}" for key, ranks in gathered.extra.items() if len(ranks) > 1]
        if names := names + [key for key in keys if key not in self._warned]:
            self._say(
                logging.WARNING,
                f"Ranks hold different values of {some_of(names)}. All are kept, and each rank gets its own back on "
                'the same layout; another layout needs differing_copies="first". If these are shards, declare them '
                "with mark_sharded; if they are different layers, see renumber_layers.",
            )
        self._warned.update(differing, keys)


def _is_fork(before: Catalog, lineage: Lineage) -> bool:
    if lineage.parent is None and lineage.adopted_step is None:
        return bool(before.entries or before.branch)
    return (lineage.parent or 0) != before.last_sequence
