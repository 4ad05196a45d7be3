"""The one writer of a root. Saves, `copy`, `prune` and `rollback` all change a root through it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from mindformers_ckpt.errors import RootInUseError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Lineage
from mindformers_ckpt.root import work_folder
from mindformers_ckpt.root.catalog import Branch, Catalog, Entry, encode_branch, read_branch, tracker_state
from mindformers_ckpt.root.catalog_cache import CatalogCache
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.local_record import LocalRecord, encode_record, intact_local_record
from mindformers_ckpt.root.publish_marker import MarkerPublisher
from mindformers_ckpt.root.publish_rename import RenamePublisher
from mindformers_ckpt.root.publisher import Draft, Placing, Publisher, Stuck
from mindformers_ckpt.store.interface import FullError, Upload
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import RootLock

_NOTICE = b"This run's steps are in its hosts' local folders so far. Delete this file to start it from scratch.\n"


def publisher_for(place: Location) -> type[Publisher]:
    """Choose how steps are published in a store. Nothing else asks whether a store renames."""
    return RenamePublisher if place.store.renames else MarkerPublisher


class RootWriter:
    """Holds a root's lock, and makes every change to its steps, its tracker and its records.

    One thread at a time uses it. A command does all this with `with RootWriter.open(root)`; a job, step by step:

    1. `lock` takes the lock, and `recover` clears up after whatever ran before. Both may be repeated.
    2. A step is made by `begin` or `begin_copy`, `hide`, and then `commit` and `finish_commit`, or else `abandon`.
    3. `remove`, `point_tracker` and `start_branch` may come between two steps.
    4. `close` gives the lock back.
    """

    def __init__(self, root: Location, on_heartbeat: Callable[[], None] | None = None) -> None:
        """A job passes `on_heartbeat`, which the lock's thread calls after each renewal."""
        self.root = root
        self._lock = RootLock(root / paths.WORK, on_heartbeat)
        self._publisher = publisher_for(root)(root, self._confirm_lock)
        self._cache = CatalogCache(root)
        self.has_claim = False  # the lock was taken, and its last holder shut out
        self._needs_no_lock = False  # a disk with no room for a lock has none for another job's either
        self.is_tidy = False  # no change has been cut short since the last recovery

    @classmethod
    @contextmanager
    def open(cls, root: Location, *, recover: bool = True) -> Iterator["RootWriter"]:
        """Lock a root for a command, and unless the caller wants to do that itself, recover it."""
        writer = cls(root)
        try:
            try:
                writer.lock()
            except FullError:
                writer._needs_no_lock = True
            if recover:
                writer.recover()
            yield writer
        finally:
            writer._lock.release()

    @property
    def is_locked(self) -> bool:
        return self.has_claim and self._lock.is_held()

    def lock(self, keep: Collection[str] = ()) -> bool:
        """Take the lock unless it is held, and return whether it was. `keep` is as for `recover`."""
        if self.is_locked:
            return True
        self.has_claim, self.is_tidy, self._cache = False, False, CatalogCache(self.root)
        self._lock.acquire()
        self._publisher.shut_out_last_holder(keep)
        self.has_claim = True
        return False

    def recover(self, keep: Collection[str] = ()) -> Stuck:
        """Clear away unfinished changes and trash, but for the entries of the work folder that `keep` names.

        Returns what is stuck. That is no error, since a rank that was given up on may still be writing there.
        """
        stuck = self.clear_leftovers(keep)
        if not self.is_tidy:
            self._cache.current = None
            self._publisher.settle_replaced_steps()
            stuck |= self._publisher.discard(work_folder.stray_trash(self.root))
            self.is_tidy = True
        self._mend_tracked_step()
        return stuck

    def clear_leftovers(self, keep: Collection[str] = ()) -> Stuck:
        try:
            return self._publisher.discard(work_folder.leftovers(self.root, keep))
        except StorageError as error:
            return {self.root / paths.WORK: error}

    def close(self, keep: Collection[str] = ()) -> None:
        with suppress(StorageError, RootInUseError):
            if self._lock.is_held():
                self._mend_tracked_step()
                self.clear_leftovers(keep)
        self._lock.release()

    def read_catalog(self) -> Catalog:
        self._cache.current = catalog = self._cache.read()
        return catalog

    def catalog_if_undisturbed(self, step: int, keep: Collection[str]) -> Catalog | None:
        """Return the catalog for a commit of this step if `lock` and `recover` would have nothing to do.

        In a steady run that is so, and one round trip shows it.
        """
        root, known = self.root, self._lasting_catalog(step)
        if known and self.has_claim and self.is_tidy:
            with suppress(StorageError):
                is_locked, leftovers, is_vacant, _ = root.store.at_once(
                    self._lock.is_held,
                    lambda: work_folder.leftovers(root, keep),
                    lambda: root.store.is_vacant((root / paths.step_folder(step)).key),
                    self._mend_tracked_step,
                )
                return known if is_locked and is_vacant and not leftovers else None
        return None

    def catalog_for(self, step: int) -> Catalog:
        """Return the catalog for a commit of this step. In a steady run, that does not list the root."""
        folder, known = self.root / paths.step_folder(step), self._lasting_catalog(step)
        if known and folder.store.is_vacant(folder.key):
            return known
        self._cache.forget(folder.name)
        return self.read_catalog()

    def confirm_steps(self, entries: Iterable[Entry]) -> bool:
        """Whether these steps are still as the catalog has them. If not, read it again."""
        return self._cache.confirm(entries)

    def begin(self, staged: Location, step: int, catalog: Catalog) -> Draft:
        """Start a save whose index is going to be written to `staged`."""
        self.is_tidy = False
        return self._publisher.begin(staged, self.root / paths.step_folder(step), catalog.entries.get(step))

    def hide(self, draft: Draft) -> None:
        """Keep readers out of a draft. Its uploads may start before this has returned, but not finish."""
        self._publisher.hide(draft)

    def begin_copy(self, name: str, placing: Placing) -> Draft:
        """Start to copy a step or a base in, or carry on with the unfinished copy of that name."""
        self.is_tidy = False
        return self._publisher.begin_copy(name, placing)

    def drop_strays(self, draft: Draft, unusable: set[Location], wanted: set[Location]) -> None:
        """Delete what an earlier try at a copy has left in the way."""
        self.delete_files(sorted(self._publisher.strays_of_copy(draft, unusable, wanted), key=str))

    def create(self, file: Location, work: Location, body_bytes: int, header_bytes: int) -> Upload:
        """Start a copy's file, which appears only whole and while the root is locked. Any thread may call this."""
        return self._publisher.create(file, work, body_bytes, header_bytes)

    def delete_files(self, files: Sequence[Location]) -> None:
        if files:
            self._confirm_lock()
            work_folder.delete_all(files)

    def abandon(self, draft: Draft) -> None:
        self._publisher.abandon(draft)

    def commit(self, draft: Draft, placing: Placing) -> None:
        """Publish a durable draft. If this raises, the root is as it was, unless the storage has failed for good."""
        self.is_tidy = False
        self._cache.before_commit(placing.folder.name, placing.keep_replaced_as)
        self._publisher.publish(draft, placing)

    def finish_commit(self, before: Catalog, entry: Entry, placing: Placing) -> Catalog:
        """Deal with the step that a commit has replaced, and return the new catalog. The commit stands without this."""
        if entry.step in before.entries:
            self._publisher.settle_replaced_steps()
            catalog = self._cache.read()  # the old step may have been kept after all, for a note that came late
        else:
            catalog = before.after_commit(entry, placing.tracked_step, None)
        if entry.summary:
            with suppress(StorageError):
                self._cache.after_commit(entry)
        self._cache.current, self.is_tidy = catalog, True
        return catalog

    def add_folder(self, staged: Location, folder: Location) -> None:
        """Move a durable folder that is no step out of the work folder, in place of any that has its name."""
        self._confirm_lock()
        self._publisher.replace_folder(staged, folder)
        self.root.sync()

    def clear_hidden(self, folder: Location) -> None:
        self._publisher.clear_hidden(folder)

    def remove(self, entries: Sequence[Entry]) -> Stuck:
        """Remove steps. Returns those that are stuck, or that have been spared for a pin or a hold."""
        if not entries:
            return {}
        known, self._cache.current = self._cache.current, None
        folders = [entry.folder for entry in entries]
        stuck = self._publisher.remove(folders)
        self._cache.forget(*(folder.name for folder in folders))
        if known and not stuck:
            self._cache.current = known.without(set(folders))
        return stuck

    def point_tracker(self, step: int) -> None:
        """Make a step that is in place the run's latest."""
        self._cache.current = None
        self._publisher.point_tracker(step)
        self._mend_tracked_step()
        branch = read_branch(self.root)
        if branch and branch.overrules:
            self.write_branch(Branch(branch.first))

    def start_branch(self, catalog: Catalog, first: Lineage, parent_save: str | None = None) -> None:
        """Make a rollback, or the start of a new run, durable before its commit `first` has been made.

        The first write decides. The tracker then goes to the newest healthy step that it can name, or away, so that
        stock MindFormers does not resume from what the run has left either.
        """
        history = run_history(catalog, tip=first, through=parent_save)
        tracked = next(iter(history.trackable), None)
        state, head = tracker_state(tracked), history.head.folder.name if history.head else None
        self._cache.current = None
        self.write_branch(Branch(first, (catalog.tracker_state, state), head))
        if state != catalog.tracker_state:
            self._publisher.point_tracker(tracked.step if tracked else None)
            self._mend_tracked_step()
        is_tracker_right = tracked is not None and tracked is history.head
        self.write_branch(Branch(first) if is_tracker_right else Branch(first, (state,), head))

    def write_branch(self, branch: Branch) -> None:
        known, self._cache.current = self._cache.current, None
        self._publisher.put(paths.BRANCH, encode_branch(branch))
        self._cache.current = replace(known, branch=branch) if known else None

    def write_local_record(self, record: LocalRecord | None) -> None:
        """Say which local steps count, or with None that none does."""
        has_notice = (self.root / paths.LOCAL_NOTICE).exists()
        if record:
            if record.has_notice and not has_notice:
                if intact_local_record(self.root) is None:  # the notice must not revive one that was emptied away
                    self._remove_record()
                self._publisher.put(paths.LOCAL_NOTICE, _NOTICE)
            self._publisher.put(paths.LOCAL_RECORD, encode_record(record))
        else:
            self._remove_record()
        if has_notice and not (record and record.has_notice):
            self._publisher.delete(paths.LOCAL_NOTICE)

    def _confirm_lock(self) -> None:
        if not (self._needs_no_lock or self._lock.is_held()):
            raise RootInUseError(f"this job has lost its lock on {self.root}", file=self.root)

    def _mend_tracked_step(self) -> None:
        """Keep whole the step that stock MindFormers would resume from. If that fails, the next save tries again."""
        known = self._cache.current
        if known is None or known.tracked_step is not None:
            with suppress(StorageError, RootInUseError):
                self._publisher.mend(known.tracked_step if known else None)

    def _lasting_catalog(self, step: int) -> Catalog | None:
        """The cached catalog, if it is whole and lacks this step."""
        known = self._cache.current
        # A step that could not be read may have been out of reach only for a moment.
        if known is None or step in known.entries or any(entry.problem for entry in known.all_entries):
            return None
        return known

    def _remove_record(self) -> None:
        if (self.root / paths.LOCAL_RECORD).exists():
            self._publisher.delete(paths.LOCAL_RECORD)
