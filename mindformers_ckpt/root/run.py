"""A training job's run in its root: whose child the next commit is, whether it may be made, and what goes after it."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from mindformers_ckpt.errors import CheckpointError, RootInUseError, StorageError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Base, Lineage, Summary
from mindformers_ckpt.root.catalog import Branch, Catalog, Entry, read_catalog, read_latest
from mindformers_ckpt.root.catalog_cache import CatalogCache
from mindformers_ckpt.root.dependents import without_bases
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.holds import read_holds
from mindformers_ckpt.root.local_record import intact_local_record
from mindformers_ckpt.root.local_recorder import LocalRecorder
from mindformers_ckpt.root.opening import list_existing
from mindformers_ckpt.root.prune_requests import REQUEST
from mindformers_ckpt.root.publisher import Draft, Placing
from mindformers_ckpt.root.retention import KeepLast, KeepPolicy, plan_pruning
from mindformers_ckpt.root.writer import RootWriter
from mindformers_ckpt.store.location import Location


class Removal(NamedTuple):
    """A step that was to be removed, and why it is still there if it is."""

    entry: Entry
    error: StorageError | None


class Run:
    """The place of one job in a root's history. Rank 0 has one, which one thread at a time uses.

    1. `continue_from` or `start_fresh` says what the job has resumed. Without either, it is a new run.
    2. `check_ownership` refuses to save among steps that the job did not resume from.
    3. Each save to the root calls `claim`, `next_lineage`, `commit`, `finish_commit` and `prune`.
    4. With a local tier, `begin_local_steps` and `admit_local_steps` come before the first local step.

    Attributes:
        parent: The lineage of the step that the next commit descends from. A new run's has the sequence 0.
        local: The keeper of the root's record of this job's local steps, once they have begun.
    """

    def __init__(self, writer: RootWriter) -> None:
        self.root = writer.root
        self.parent = Lineage(secrets.token_hex(8), 0)
        self.local: LocalRecorder | None = None
        self._writer = writer
        self._parent_save: str | None = None  # that made `parent`, whose lineage a copied step may have too
        self._owns_root = False
        self._bases: list[Base] = []  # that the job's trainable-only steps rest on
        self._last_sequence = 0  # that this job has given out, also to a commit that then failed
        self._last_save = ""  # whose outcome some rank may not have read yet
        self._known_saves: set[str] = set()  # this job's, and the root's latest when it came; empty until then
        self._was_overtaken = False  # another job has committed while this one had lost its lock
        self._has_new_lock = False  # and has not yet looked whether that has happened

    def continue_from(self, folder: Location, loaded: Summary | None) -> None:
        """Make the next commit the child of a step that was loaded in full. MindFormers' steps have no summary."""
        if folder.parent.resolve() == self.root.resolve():
            self.parent, self._owns_root = loaded.lineage if loaded else self._adopted(folder), True
            self._parent_save = loaded.attempt if loaded else None
            if self._was_overtaken:
                self._known_saves, self._was_overtaken = {loaded.attempt if loaded else "", ""}, False
        elif loaded and not self._owns_root:
            # A job that saves to two roots carries on in both. Any other run that is here must not be pruned.
            with suppress(CheckpointError):
                latest = read_latest(self.root)
                if latest and latest.summary and latest.summary.weights_digest == loaded.weights_digest:
                    self.parent = latest.summary.lineage

    def start_fresh(self) -> None:
        """Take up the root's run after a resume has found that it has no step."""
        with suppress(CheckpointError):  # the first save then finds out whether it may be made
            catalog = read_catalog(self.root)
            history = run_history(catalog)
            if history.is_new_run and history.run_id:
                self.parent = Lineage(history.run_id, 0)
            self._owns_root = self._owns_root or history.is_new_run or not catalog.entries

    def check_ownership(self, *, overwrite: bool) -> None:
        is_free = self._owns_root or overwrite or not self.root.exists()
        listing = [] if is_free else list_existing(self.root)
        if steps := sorted(step for step in map(paths.step_of, listing) if step is not None):
            raise RootInUseError(
                f"{self.root} holds checkpoints that this job did not resume from (step {some_of(steps)}). "
                "Call resume() first, choose another folder, or pass overwrite=True.",
                file=self.root,
            )
        self._owns_root = True

    def lock(self) -> None:
        """Take the lock if it is not held, and recover the root."""
        keep = [self._last_save]
        was_held = self._writer.lock(keep)
        self._has_new_lock |= not was_held
        self._writer.recover([*keep, REQUEST] if was_held else keep)  # what was asked of an earlier job goes
        if self._has_new_lock:
            # A job that was suspended may get its lock back, and would then prune the work that was done meanwhile.
            latest = read_latest(self.root)
            found = latest.summary.attempt if latest and latest.summary else ""
            self._known_saves = self._known_saves or {found, ""}
            self._was_overtaken |= found not in self._known_saves
            self._has_new_lock = False

    def claim(self, save_id: str, step: int) -> Catalog:
        """Get the root ready for a save, and return its catalog."""
        self._last_save = save_id
        catalog = None if self._has_new_lock else self._writer.catalog_if_undisturbed(step, [save_id, REQUEST])
        if catalog is None:
            self.lock()
        self._refuse_if_overtaken()
        self._known_saves.add(save_id)
        return catalog or self._writer.catalog_for(step)

    def record_branch(self) -> Catalog:
        """Make the root say that the run carries on from `parent`, unless it does. Returns the catalog after that.

        A healthy commit does this by moving the tracker. A diverged or a local one needs it done first.
        """
        catalog = self._writer.read_catalog()
        catalog.check_latest_in_reach()
        if self._is_recorded_in(catalog):
            return catalog
        tracked = run_history(catalog, tip=self.parent, through=self._parent_save).trackable[:1]
        self._known_saves.update(entry.summary.attempt for entry in tracked if entry.summary)
        # Going back must not revive the local steps that an earlier job had made from there.
        if not (self.local and self.local.needs_stored_record):
            self._writer.write_local_record(None)
        self._writer.start_branch(catalog, catalog.child_of(self.parent), self._parent_save)
        if self.local:
            self.local.store(self.parent)
        return self._writer.read_catalog()

    def next_lineage(self, catalog: Catalog) -> Lineage:
        self._last_sequence = max(self._last_sequence, self.parent.sequence, catalog.last_sequence) + 1
        return self.parent.child(self._last_sequence)

    def commit(self, draft: Draft, placing: Placing, summary: Summary) -> CheckpointError | None:
        """Commit a step. Returns the error if only the record of the local steps could not follow."""
        local = None if summary.divergence else self.local
        if local:
            local.before_commit(self.parent)
        self._writer.commit(draft, placing)
        self.parent, self._parent_save = summary.lineage, summary.attempt
        try:
            if local:
                local.after_commit(summary)
        except CheckpointError as error:
            return error
        return None

    def finish_commit(self, before: Catalog, entry: Entry, placing: Placing) -> Catalog:
        """Note a fork for the day that the tracker is lost, and return the new catalog."""
        overrules = before.branch.overrules if before.branch else ()
        if overrules or _is_fork(before, self.parent):
            branch = Branch(self.parent)
            if before.branch and placing.tracked_step is None:
                branch = before.branch._replace(first=self.parent)
            self._writer.write_branch(branch)
            before = replace(before, branch=branch)
        return self._writer.finish_commit(before, entry, placing)

    def prune(self, catalog: Catalog, policies: Sequence[KeepPolicy]) -> list[Removal]:
        """Remove the run's steps that nothing wants."""
        if not policies or self._was_overtaken:
            return []
        catalog = replace(catalog, holds=read_holds(self.root))
        for _ in range(2):  # a cache that has proved wrong is read again
            plan = plan_pruning(catalog, self.parent, policies, self._local_bases(catalog))
            doomed = without_bases(plan.doomed)
            if not doomed or self._writer.confirm_steps([*doomed, *plan.kept_instead]):
                return self._remove(doomed)
            catalog = self._writer.read_catalog()
        return []

    def remove_on_request(self, is_asked_for: Callable[[Entry], bool]) -> list[Removal]:
        """Remove the steps that `prune` has asked for, apart from any that this job has come to rest on."""
        if self._was_overtaken or not self._writer.is_locked:
            return []
        catalog = self._writer.read_catalog()
        line = run_history(catalog, tip=self.parent).line or run_history(catalog).line
        tip = line[0].lineage if line else None
        unneeded = plan_pruning(catalog, tip, [KeepLast(1)], self._local_bases(catalog)).doomed if tip else []
        needed = self.parent.adopted_step, catalog.tracked_step
        unneeded += [entry for entry in catalog.all_entries if entry.is_foreign and entry.step not in needed]
        doomed = without_bases(filter(is_asked_for, unneeded))
        return self._remove(doomed) if self._writer.confirm_steps(doomed) else []

    def begin_local_steps(self, place: str, inherited: Summary | None) -> None:
        """Start this job's local steps. Once the record is stored, no earlier one counts but the `inherited` one."""
        self.local = LocalRecorder(self._writer, self.parent, place, inherited)
        for base in self._bases:
            self.local.add_base(base)

    def admit_local_steps(self, save_id: str | None, *, may_branch: bool) -> None:
        """Store the record of the local steps, and put it in force if the root says where they carry on from.

        With `may_branch` the root is made to say so. A resume leaves that out, as it may be followed by no save.
        """
        assert self.local
        if not self._writer.is_locked:
            self._last_save = save_id or self._last_save  # other ranks may be writing its files already
            self.lock()
        self._refuse_if_overtaken()
        # An inherited step was admitted by its own job, and a steady run needs no more than the tracked step to tell.
        latest = None if self.local.record.inherited else read_latest(self.root)
        is_recorded = bool(self.local.record.inherited) or (latest is not None and self._is_parent(latest))
        if not is_recorded:
            catalog = self.record_branch() if may_branch else self._writer.read_catalog()
            is_recorded = may_branch or self._is_recorded_in(catalog)
        self.local.store(self.parent)
        self.local.is_in_force = is_recorded

    def rest_on(self, base: Base) -> None:
        """Note a base of the job's trainable-only steps, which has to stay for as long as a local one may count."""
        if base not in self._bases:
            self._bases.append(base)
        if self.local:
            self.local.add_base(base)

    def _refuse_if_overtaken(self) -> None:
        if self._was_overtaken:
            raise RootInUseError(
                f"another job has saved to {self.root} while this one had lost its lock; call resume()",
                file=self.root,
            )

    def _is_parent(self, entry: Entry) -> bool:
        return entry.summary is not None and entry.summary.attempt == self._parent_save

    def _is_recorded_in(self, catalog: Catalog) -> bool:
        """Whether a resume of the root alone would land on this job's line."""
        stored, own = run_history(catalog), run_history(catalog, tip=self.parent, through=self._parent_save)
        if own.head is None:
            return catalog.is_empty or (stored.head is None and stored.run_id == self.parent.run_id)
        return stored.head is own.head and (catalog.tracked is own.head or catalog.is_tracker_overruled)

    def _local_bases(self, catalog: Catalog) -> tuple[Base, ...]:
        if self.local:
            return self.local.record.bases
        head = catalog.tracked
        if head and head.summary and head.summary.attempt == self._last_save and not head.divergence:
            return ()  # this job's own commit has made all local steps void
        return run_history(catalog, intact_local_record(self.root)).local_bases

    def _remove(self, doomed: Sequence[Entry]) -> list[Removal]:
        stuck = self._writer.remove(doomed)
        return [Removal(entry, stuck.get(entry.folder)) for entry in doomed]

    def _adopted(self, folder: Location) -> Lineage:
        """Each job that carries on from one step of MindFormers' is the same run, so that retention sees them all."""
        step, run_id = paths.step_of(folder.name), self.parent.run_id
        with suppress(CheckpointError):  # as a run of its own, it only prunes less
            earlier = (summary.lineage for summary in CatalogCache(self.root).read().summaries)
            run_id = next((one.run_id for one in earlier if step is not None and one.adopted_step == step), run_id)
        return Lineage(run_id, 0, adopted_step=step)


def _is_fork(before: Catalog, lineage: Lineage) -> bool:
    if lineage.parent is None and lineage.adopted_step is None:
        return bool(before.entries or before.branch)
    return (lineage.parent or 0) != before.last_sequence
