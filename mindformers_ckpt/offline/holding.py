"""Reading one step beside the job that writes to its root, which leaves that step alone meanwhile."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TypeVar

from mindformers_ckpt.arguments import check_flags
from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.errors import (
    CheckpointPrunedError,
    StorageError,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity, retry_if_pruned
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.root.catalog import Entry, read_entry
from mindformers_ckpt.root.holding import Hold, await_safety, find_moved_step
from mindformers_ckpt.root.opening import find_step, open_step
from mindformers_ckpt.store.location import Location, PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions

_T = TypeVar("_T")


def hold(
    path: PathLike,
    *,
    with_base: bool | PathLike = False,
    required: bool = True,
    storage_options: StorageOptions | None = None,
) -> AbstractContextManager[Source]:
    """Open a checkpoint in a `with` block, and keep it and its base from being pruned until the block or process ends.

    Args:
        path: A checkpoint, or a checkpoint directory for its latest healthy one. One outside such a directory is only
            opened.
        with_base: Add the frozen weights of a trainable-only checkpoint. A path says where its base is now.
        required: With False, a checkpoint in a directory that cannot be written to is opened without a hold.
        storage_options: How to reach a bucket.

    Raises:
        CheckpointNotFoundError: The path holds no checkpoint, or it was pruned just before the hold.
        StorageError: The hold cannot be written to the directory.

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
        folder = find_step(path, must_be_healthy=True)
        if paths.any_step_of(folder.name) is None:
            folder = folder.resolve()  # it may be a link such as `best`
        if (step := paths.any_step_of(folder.name)) is None:
            return _open(path, base)
        if (entry := read_entry(step, folder)).problem:
            raise entry.problem
        return stack.enter_context(held(entry, base, required))

    with ExitStack() as stack:
        yield enter() if paths.any_step_of(path.name) is not None else retry_if_pruned(enter)


@contextmanager
def held(entry: Entry, base: bool | Location, required: bool) -> Iterator[Source]:
    """Hold a step of a root and open it. `base` says whether to add its base, or where that is."""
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

    @property
    def path(self) -> PublicPath:
        """Where the step is now, so that a load of this path does not get the step that has taken its number."""
        if self.files.identity.has_gone():
            with suppress(StorageError):
                self._find_again()
        return super().path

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
                if not self._find_again():
                    raise

    def _find_again(self) -> bool:
        """Go on to the folder that the step has been moved to, and return whether there is one."""
        if (found := find_moved_step(self._entry)) is None or found.folder == self.location:
            return False
        self.location, self.files = found.folder, TensorFiles(found.folder, self._digest_of)
        return True
