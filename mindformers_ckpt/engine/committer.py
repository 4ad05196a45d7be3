"""Rank 0's care of the root: the lock, the run's lineage, the commit and the pruning."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.engine.protocol import Gathered, Leader, Outcome
from mindformers_ckpt.engine.rank_files import RankFiles
from mindformers_ckpt.engine.replacing import check_replaceable, preserve_milestone
from mindformers_ckpt.engine.settings import SaveSettings
from mindformers_ckpt.errors import RootInUseError, StorageError, some_of
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.storage import commit, paths
from mindformers_ckpt.storage.branch import record_branch
from mindformers_ckpt.storage.catalog import Catalog, Entry, read_catalog
from mindformers_ckpt.storage.dependents import without_bases
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.index_writer import IndexWriter
from mindformers_ckpt.storage.lock import RootLock
from mindformers_ckpt.storage.manifest import Lineage, Progress
from mindformers_ckpt.storage.retention import KeepBest, KeepPolicy, steps_to_prune

logger = logging.getLogger("mindformers_ckpt")


class Committer:
    def __init__(self, fs: FileSystem, root: Path) -> None:
        self._fs = fs
        self._root = root
        self._lock = RootLock(fs, root)
        self._parent = Lineage(secrets.token_hex(8), 0)
        self._owns_root = False
        self._sequence = 0
        self._index: tuple[tuple[Assignment, str | None, bool], IndexWriter] | None = None
        self._warned: set[str] = set()

    def claim(self, keep: tuple[str, ...] = ()) -> None:
        """Take the lock, and tidy up after whatever ran before."""
        try:
            self._lock.acquire()
            commit.settle_replaced_steps(self._fs, self._root)
            commit.clear_leftovers(self._fs, self._root, keep)
        except OSError as error:
            raise StorageError(f"cannot write to {self._root}: {error}") from error

    def release(self, keep: tuple[str, ...] = ()) -> None:
        with suppress(OSError):
            if self._lock.is_held():
                commit.clear_leftovers(self._fs, self._root, keep)
        self._lock.release()

    def continue_from(self, folder: Path, lineage: Lineage | None) -> None:
        """Make the next checkpoint the child of one that was loaded in full. MindFormers' have no lineage."""
        is_here = folder.parent.resolve() == self._root.resolve()
        self._owns_root |= is_here
        if is_here:
            self._parent = lineage or replace(self._parent, sequence=0, adopted_step=paths.step_of(folder.name))
        elif lineage and not self._owns_root:
            self._parent = Lineage(lineage.run_id, 0)

    def check_ownership(self, *, overwrite: bool) -> None:
        if not self._owns_root and not overwrite and (steps := list(read_catalog(self._fs, self._root).entries)):
            raise RootInUseError(
                f"{self._root} holds checkpoints that this job did not resume from (step {some_of(steps)}). "
                "Call resume() first, choose another folder, or pass overwrite=True."
            )
        self._owns_root = True

    def lead(self, own: RankFiles, progress: Progress, common: Mapping[str, Any], settings: SaveSettings) -> Outcome:
        """Rank 0's part in one save."""
        attempt, folder = own.attempt, self._root / paths.step_folder(progress.step)
        catalog: Catalog
        entry: Entry

        def prepare() -> None:
            nonlocal catalog
            self.claim(keep=(attempt.id,))
            catalog = read_catalog(self._fs, self._root)
            check_replaceable(catalog, progress, self._parent.run_id, own.plan.assignment)

        def seal(gathered: Gathered) -> int:
            nonlocal entry
            self._sequence = max(self._sequence, self._parent.sequence, catalog.last_sequence) + 1
            summary = self._index_writer(own.plan.assignment, settings).write(
                attempt.data,
                folder,
                replace(progress, metrics=gathered.metrics),
                self._parent.child(self._sequence),
                attempt.id,
                gathered.files,
                differing=gathered.differing,
                extra=gathered.extra,
                common=common,
            )
            entry = Entry(progress.step, folder, summary)
            self._warn_of_copies(own.plan.assignment, gathered)
            return summary.nbytes

        def publish() -> None:
            if not self._lock.is_held():
                raise RootInUseError(f"this job has lost its lock on {self._root}")
            commit.publish(self._fs, self._root, progress.step, attempt.data, catalog.tracked_step)
            self._parent = self._parent.child(self._sequence)

        leader = Leader(own, settings.timeout)
        outcome = leader.run(prepare, seal, publish)
        if outcome.failure:
            with suppress(OSError):
                commit.discard(self._fs, self._root, [attempt.data])
        outcome = leader.announce(outcome)
        if not outcome.failure:
            self._tidy(catalog, entry, settings)
        return outcome

    def _index_writer(self, assignment: Assignment, settings: SaveSettings) -> IndexWriter:
        key = assignment, settings.prefix, settings.mindformers_metadata
        if self._index is None or self._index[0] != key:
            self._index = key, IndexWriter(self._fs, assignment, key[1], metadata=key[2])
        return self._index[1]

    def _tidy(self, catalog: Catalog, latest: Entry, settings: SaveSettings) -> None:
        try:
            if latest.summary and _is_fork(catalog, latest.summary.lineage):
                record_branch(self._fs, self._root, latest.summary.lineage)
            preserve_milestone(self._fs, catalog, latest, settings.keep)
            commit.settle_replaced_steps(self._fs, self._root)
            catalog = catalog.after_commit(latest)
            self._warn_of_absent_metrics(catalog, settings.keep)
            doomed = without_bases(self._fs, steps_to_prune(catalog, latest, settings.keep))
            commit.remove_steps(self._fs, self._root, [entry.folder for entry in doomed])
        except Exception as error:
            logger.warning("Step %d is committed, but older steps could not be removed: %s", latest.step, error)

    def _warn_of_absent_metrics(self, catalog: Catalog, policies: Sequence[KeepPolicy]) -> None:
        for policy in policies:
            if isinstance(policy, KeepBest) and not policy.applies_to(catalog.summaries):
                logger.warning("No step has the metric %r yet, so nothing is pruned", policy.metric)

    def _warn_of_copies(self, assignment: Assignment, gathered: Gathered) -> None:
        differing = set(gathered.differing) - self._warned
        names = [t.name for t in assignment.job.tensors if t.name in differing and not t.scratch] if differing else []
        keys = [f"extra.{key}" for key, ranks in gathered.extra.items() if len(ranks) > 1]
        if names := names + [key for key in keys if key not in self._warned]:
            logger.warning(
                "Ranks hold different values of %s. All are kept, and each rank gets its own back on the same "
                "layout; another layout will be refused. If these are shards, declare them with mark_sharded; if "
                "they are different layers, see renumber_layers.",
                some_of(names),
            )
        self._warned.update(differing, keys)


def _is_fork(before: Catalog, lineage: Lineage) -> bool:
    if lineage.parent is None and lineage.adopted_step is None:
        return bool(before.entries)
    return (lineage.parent or 0) != before.last_sequence
