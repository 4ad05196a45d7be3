"""Pinning and holding a step beside the job that prunes its root, without a race.

    the job           records its intent to remove a folder, then reads the notes, and spares a step that has one
    any other process leaves its note, then waits while such an intent stands, and checks that the step is still there

Each writes before it reads, so at least one sees the other. That needs neither a lock nor a conditional put.
"""

import atexit
import logging
import os
import secrets

from mindformers_ckpt import interrupts
from mindformers_ckpt.errors import CheckpointPrunedError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import is_unfinished
from mindformers_ckpt.heartbeat import Heartbeat
from mindformers_ckpt.root import holds
from mindformers_ckpt.root.bases import locate_base
from mindformers_ckpt.root.catalog import Entry, read_entry
from mindformers_ckpt.root.work_folder import being_removed
from mindformers_ckpt.store.lock import own_claim
from mindformers_ckpt.store.waiting import polls

logger = logging.getLogger("mindformers_ckpt")

PATIENCE = 30.0  # seconds to wait for a removal to end, or for a step that is being moved


class Hold:
    """Keeps a step for as long as this process lives and wants it. Call `take`, and always `release`."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._process, self._claim = entry, os.getpid(), own_claim()
        name = f"{holds.HELD}~{holds.step_key(entry.step, entry.summary)}~{secrets.token_hex(8)}"
        self._note = entry.folder.parent / paths.HOLDS / name
        self._heartbeat = Heartbeat("hold", holds.HOLD_SECONDS / 10, self._renew)

    def take(self) -> None:
        """Leave the note. `await_safety` then tells whether it came in time."""
        atexit.register(self.release)  # later, a generator that is finalised could no longer reach a bucket
        self._note.parent.make_folder()
        self._note.put(self._claim, durable=False)
        self._heartbeat.start()

    def release(self) -> None:
        is_owner = os.getpid() == self._process  # a forked worker must not end its parent's hold
        if is_owner and not self._heartbeat.is_stopped:
            self._heartbeat.stop()
            holds.delete_notes([self._note])
            atexit.unregister(self.release)

    def _renew(self) -> bool:
        try:
            self._note.put(self._claim, durable=False)
        except StorageError as error:
            logger.warning("The hold on step %s could not be renewed: %s", self._entry.step, error)
        return True


def await_safety(entry: Entry) -> Entry:
    """Call this after leaving a note. It returns the step once no removal can have missed that note.

    Raises:
        CheckpointPrunedError: The note came too late.
    """
    root, record = entry.folder.parent, entry.summary.progress.base if entry.summary else None
    is_in_root = record is not None and (base := locate_base(root, record, None)).parent.resolve() == root.resolve()
    names = (paths.step_folder(entry.step), *([base.name] if is_in_root else []))
    for _ in polls(PATIENCE):
        interrupts.allow()
        if not any(folder.name.endswith(names) for folder in being_removed(root)):
            if (found := find_moved_step(entry)) and not (is_in_root and not base.exists()):
                return found
            problem = "has been pruned or replaced" if found is None else f"has lost its base, {base}"
            break
    else:
        problem = "is being removed or replaced. If its job has died, `mfckpt prune ROOT --yes` clears that up"
    raise CheckpointPrunedError(f"step {entry.step} of {root} {problem}", step=entry.step, file=entry.folder)


def find_moved_step(entry: Entry) -> Entry | None:
    """Find a step where it is now, which differs if its number has been saved again. None if it is gone."""
    root, key, listed = entry.folder.parent, holds.step_key(entry.step, entry.summary), None
    names = [entry.folder.name]
    while names != listed:  # until nothing has moved between two listings
        for name in names:
            found = read_entry(entry.step, root / name)
            if isinstance(found.problem, StorageError):
                raise found.problem
            is_same = not found.problem and holds.step_key(found.step, found.summary) == key
            if is_same and not is_unfinished(found.folder):
                return found
        listed, names = names, sorted(name for name in root.list() if name.endswith(paths.step_folder(entry.step)))
    return None
