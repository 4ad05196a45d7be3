"""Reading a root's steps beside the job that writes and prunes them."""

import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

from mindformers_ckpt.arguments import check_flags, seconds, whole_number
from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DamagedCheckpointError,
    InvalidArgumentError,
    StorageError,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity, moving_on
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.root.catalog import Entry, read_catalog, read_entry, read_latest, read_tracker
from mindformers_ckpt.root.holding import Hold, await_safety, whereabouts
from mindformers_ckpt.root.holds import step_key
from mindformers_ckpt.root.opening import find_step, open_step, other_checkpoint_in
from mindformers_ckpt.store.location import Location, PathLike, locate
from mindformers_ckpt.store.urls import StorageOptions
from mindformers_ckpt.store.waiting import polls

logger = logging.getLogger("mindformers_ckpt")

_T = TypeVar("_T")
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
    """Yield a reader of the root's latest step, and then of each new step as it is committed.

    The step in hand and its base are not pruned until you ask for the next one, leave the loop, or your process dies.
    Steps that are diverged, or that are pruned or rolled back before you come to them, are passed over. After a
    rollback the job saves some numbers again, and those steps are yielded too.

    Args:
        root: The folder or the URL of a run. It need not exist yet.
        timeout: End the loop after waiting this many seconds for a new step. By default it never ends.
        after: Yield only the steps whose number is above this one, from the oldest that is there. -1 means all.
        latest_only: If several steps have come meanwhile, yield only the newest.
        with_base: Add a trainable-only step's frozen weights. A path says where its base is now.
        required: With False, a root that cannot be written to is followed without holding its steps.
        storage_options: How to reach a bucket.

    Raises:
        InvalidArgumentError: The folder is no root, but holds another kind of checkpoint.
        CheckpointNotFoundError: The time ran out, and the root has never had a healthy step.
        StorageError: The root cannot be read, or the hold cannot be written to it.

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
    news = _News(path, None if after is None else whole_number("after", after, least=-1), latest_only)
    return _follow(news, math.inf if timeout is None else seconds("timeout", timeout), base, required)


def hold(
    path: PathLike,
    *,
    with_base: bool | PathLike = False,
    required: bool = True,
    storage_options: StorageOptions | None = None,
) -> AbstractContextManager[Source]:
    """Open a checkpoint in a `with` block, and keep it and its base from being pruned until the block or process ends.

    Args:
        path: A step, or a root for its latest healthy step. A checkpoint outside a root is only opened.
        with_base: Add a trainable-only step's frozen weights. A path says where its base is now.
        required: With False, a step in a root that cannot be written to is opened without a hold.
        storage_options: How to reach a bucket.

    Raises:
        CheckpointNotFoundError: The path holds no checkpoint, or its step was pruned just before the hold.
        StorageError: The hold cannot be written to the root.

    Example:
        >>> with hold("saved") as reader:
        ...     reader.read("layers.0.bias").shape
        (4,)
    """
    check_flags(required=required)
    where = locate(path, storage_options=storage_options)
    return _hold(where, with_base if isinstance(with_base, bool) else where.locate(with_base), required)


@contextmanager
def _hold(path: Location, base: bool | Location, required: bool) -> Iterator[Source]:
    def enter() -> Source:
        folder = find_step(path)
        if paths.any_step_of(folder.name) is None:
            folder = folder.resolve()  # it may be a link such as `best`
        if (step := paths.any_step_of(folder.name)) is None:
            return _open(path, base)
        if (entry := read_entry(step, folder)).problem:
            raise entry.problem
        return stack.enter_context(_held(entry, base, required))

    with ExitStack() as stack:
        yield enter() if paths.any_step_of(path.name) is not None else moving_on(enter)


@contextmanager
def _held(entry: Entry, base: bool | Location, required: bool) -> Iterator[Source]:
    with ExitStack() as stack:
        stack.callback((note := Hold(entry)).release)
        try:
            note.take()
        except StorageError as error:
            if required:
                raise type(error)(
                    f"step {entry.step} cannot be kept from being pruned: {error}. With required=False it is read "
                    "all the same, and a read raises CheckpointPrunedError if it has gone.",
                    step=entry.step,
                    file=error.file,
                ) from error
        entry = await_safety(entry)
        reader = _HeldCheckpoint(entry) if entry.summary else _open(entry.folder, base)
        if base and entry.summary and entry.summary.progress.base:
            layered = _open(reader.location, base)
            if not isinstance(layered, LayeredSource) or layered.adapter.weights_digest() != reader.weights_digest():
                raise StepIdentity(entry.folder).pruned()
            layered.adapter, reader = reader, layered
        yield reader


def _open(path: Location, base: bool | Location) -> Source:
    return open_source(path, None if base is True else base) if base else open_step(path)


class _HeldCheckpoint(NativeCheckpoint):
    """If the job saves its number again, a held step is moved aside. This reader then goes on reading it there."""

    def __init__(self, entry: Entry) -> None:
        with (identity := StepIdentity(entry.folder)).unless_pruned():
            super().__init__(entry.folder)
        if self.manifest.summary != entry.summary:
            raise identity.pruned()
        self._entry = entry

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        requests, fill = list(requests), super().fill
        self._wherever_it_is(lambda: fill(requests, shared=shared))

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        check_files = super().check_files
        self._wherever_it_is(lambda: check_files(optimizer=optimizer, part=part, parts=parts))

    def extra_blobs(self, rank: int | None = None, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        extra_blobs = super().extra_blobs
        return self._wherever_it_is(lambda: extra_blobs(rank, wanted))

    def _wherever_it_is(self, read: Callable[[], _T]) -> _T:
        while True:
            try:
                return read()
            except CheckpointPrunedError:
                if (found := whereabouts(self._entry)) is None or found.folder == self.location:
                    raise
                self.location, self.files = found.folder, TensorFiles(found.folder, self._digest_of)


class _News:
    """The steps of a root that a follower has yet to see. While there are none, a look takes two small reads."""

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
        state = step, StepIdentity(self.root / paths.step_folder(step or 0)).opening
        if step is not None and state != self._state:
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
        """Oldest first. In a steady run this reads one manifest, however many steps the root keeps."""
        previous, self._head = self._head, read_latest(self.root)
        if previous and self._head and _is_child(self._head, previous):
            line = [*self._waiting, self._head]
        else:
            line = [entry for entry in reversed(read_catalog(self.root).resume_order()) if self._is_usable(entry)]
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


def _follow(news: _News, timeout: float, base: bool | Location, required: bool) -> Generator[Source, None, None]:
    while True:
        with ExitStack() as stack:
            if (reader := _await_step(news, timeout, base, required, stack)) is None:
                break
            yield reader
    if not news.has_had_step:
        raise CheckpointNotFoundError(f"{news.root} has no healthy step after {timeout:g} s", file=news.root)


def _await_step(news: _News, timeout: float, base: bool | Location, required: bool, stack: ExitStack) -> Source | None:
    for _ in polls(timeout, _LONGEST_PAUSE, _SHORTEST_PAUSE):
        while entry := news.pop():
            try:
                return stack.enter_context(_held(entry, base, required))
            except (CheckpointPrunedError, DamagedCheckpointError) as error:
                logger.warning("Step %s is passed over: %s", entry.step, error)
    return None
