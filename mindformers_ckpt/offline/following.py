"""Reading each step of a root as the running job commits it."""

import logging
import math
from collections.abc import Generator
from contextlib import ExitStack

from mindformers_ckpt.arguments import check_flags, seconds, whole_number
from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DamagedCheckpointError,
    InvalidArgumentError,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.offline.holding import held
from mindformers_ckpt.root.catalog import Entry, read_branch, read_catalog, read_latest, read_tracker
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.holds import step_key
from mindformers_ckpt.root.opening import other_checkpoint_in
from mindformers_ckpt.store.location import Location, PathLike, locate
from mindformers_ckpt.store.urls import StorageOptions
from mindformers_ckpt.store.waiting import polls

logger = logging.getLogger("mindformers_ckpt")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


def follow(
    root: PathLike,
    *,
    timeout: float | None = None,
    after: int | None = None,
    latest_only: bool = False,
    with_base: bool | PathLike = False,
    required: bool = True,
    storage_options: StorageOptions | None = None,
) -> Generator[Source, None, None]:
    """Yield a reader of the latest checkpoint, and then of each new one as it is committed.

    The checkpoint in hand and its base are not pruned until you ask for the next one, leave the loop, or your process
    dies. A follower on the job's host is known to be dead at once, and one elsewhere after a few minutes of silence.

    Checkpoints that are diverged, have a damaged manifest, or are pruned or rolled back before you come to them, are
    passed over. After a rollback the job saves some steps again, and those are yielded too. If it saves the step in
    hand again, the reader goes on reading the earlier checkpoint, whose new folder `reader.path` then names.

    Args:
        root: The checkpoint directory. It need not exist yet.
        timeout: End the loop after waiting this many seconds for a new checkpoint. By default it never ends.
        after: Yield only the steps above this one, from the oldest that is there. -1 means all.
        latest_only: If several checkpoints have come meanwhile, yield only the newest.
        with_base: Add the frozen weights of a trainable-only checkpoint. A path says where its base is now.
        required: With False, a directory that cannot be written to is followed without holds. A read of a checkpoint
            that has gone then raises `CheckpointPrunedError`.
        storage_options: How to reach a bucket.

    Raises:
        InvalidArgumentError: The folder holds another kind of checkpoint, and no job has opened it.
        CheckpointNotFoundError: The time ran out, and the directory has never had a healthy checkpoint.
        StorageError: The directory cannot be read, or the hold cannot be written to it.

    Example:
        >>> [reader.step for reader in follow("saved", after=0, timeout=0)]
        [1, 2]
    """
    path = locate(root, storage_options=storage_options)
    check_flags(latest_only=latest_only, required=required)
    if (path / paths.MANIFEST).exists() or paths.any_step_of(path.name) is not None:
        raise InvalidArgumentError(f"{path} is one step; give its root, {path.parent}, or use `hold`")
    if path.exists():
        if not path.is_folder():
            raise InvalidArgumentError(f"{path} is a file; give the folder of a checkpoint root")
        if found := other_checkpoint_in(path):  # or it would wait for ever
            raise InvalidArgumentError(
                f"{path} is not a root, but holds {found}. Give the folder that has the run's iteration_* folders; if "
                "this is the one, start its job first"
            )
    base = with_base if isinstance(with_base, bool) else path.locate(with_base)
    unseen = _UnseenSteps(path, None if after is None else whole_number("after", after, least=-1), latest_only)
    return _follow(unseen, math.inf if timeout is None else seconds("timeout", timeout), base, required)


class _UnseenSteps:
    """The steps of a root that a follower has yet to see. While there are none, a look takes three small reads."""

    def __init__(self, root: Location, after: int | None, latest_only: bool) -> None:
        self.root, self.has_had_step = root, False
        self._after, self._latest_only = after, latest_only
        self._is_first_look = True
        self._seen: set[object] = set()
        self._state: object = None  # of the tracker and its step, at the last look
        self._head: Entry | None = None  # the latest step at that look
        self._waiting: list[Entry] = []

    def pop(self) -> Entry | None:
        _, step = read_tracker(self.root)
        branch = read_branch(self.root)
        state = step, StepIdentity(self.root / paths.step_folder(step or 0)).opening, branch
        has_step = step is not None or bool(branch and branch.overrules)
        if has_step and state != self._state:
            self._state, self._waiting = state, self._look()
        self._is_first_look = False
        if self._latest_only:
            self._seen.update(step_key(entry.step, entry.summary) for entry in self._waiting[:-1])
            del self._waiting[:-1]
        if not self._waiting:
            return None
        self._seen.add(step_key((entry := self._waiting.pop(0)).step, entry.summary))
        return entry

    def _look(self) -> list[Entry]:
        """Return the unseen steps, oldest first. In a steady run this reads one manifest, however many there are."""
        previous, self._head = self._head, read_latest(self.root)
        if previous and self._head and _is_child(self._head, previous):
            line = [*self._waiting, self._head]
        else:
            line = [
                entry for entry in reversed(run_history(read_catalog(self.root)).resumable) if self._is_usable(entry)
            ]
            self._head = line[-1] if line else None
        self.has_had_step |= bool(line)
        if self._is_first_look and self._after is None:
            self._seen.update(step_key(entry.step, entry.summary) for entry in line[:-1])
        wanted = (entry for entry in line if self._after is None or entry.step > self._after)
        return [entry for entry in wanted if step_key(entry.step, entry.summary) not in self._seen]

    def _is_usable(self, entry: Entry) -> bool:
        if entry.problem and not isinstance(entry.problem, DamagedCheckpointError):
            raise entry.problem
        if entry.problem and str(entry.problem) not in self._seen:
            self._seen.add(str(entry.problem))
            logger.warning("Step %s is damaged, and is passed over: %s", entry.step, entry.problem)
        return entry.problem is None


def _is_child(entry: Entry, parent: Entry) -> bool:
    if entry.summary is None or parent.summary is None:
        return False
    return entry.summary.lineage == parent.summary.lineage.child(entry.sequence)


def _follow(
    unseen: _UnseenSteps, timeout: float, base: bool | Location, required: bool
) -> Generator[Source, None, None]:
    while True:
        with ExitStack() as stack:
            if (reader := _await_step(unseen, timeout, base, required, stack)) is None:
                break
            yield reader
    if not unseen.has_had_step:
        raise CheckpointNotFoundError(f"{unseen.root} has no healthy step after {timeout:g} s", file=unseen.root)


def _await_step(
    unseen: _UnseenSteps, timeout: float, base: bool | Location, required: bool, stack: ExitStack
) -> Source | None:
    for _ in polls(timeout, _LONGEST_PAUSE, _SHORTEST_PAUSE):
        while entry := unseen.pop():
            try:
                return stack.enter_context(held(entry, base, required))
            except (CheckpointPrunedError, DamagedCheckpointError) as error:
                logger.warning("Step %s is passed over: %s", entry.step, error)
    return None
