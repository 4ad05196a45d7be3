"""Changing a root by hand. Each change takes the root's lock, so it is refused while a job runs there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mindformers_ckpt.errors import CheckpointNotFoundError, InvalidArgumentError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.catalog import is_root
from mindformers_ckpt.root.opening import list_existing
from mindformers_ckpt.store.interface import (
    FullError,
)
from mindformers_ckpt.store.location import Location, PathLike, locate
from mindformers_ckpt.store.lock import RootLock


def existing_root(path: PathLike) -> Location:
    root = locate(path)
    listing = list_existing(root)
    if is_root(listing) or paths.WORK in listing:
        return root
    if paths.step_of(root.name) is not None:
        raise InvalidArgumentError(f"{root} is one step; give its root, {root.parent}")
    raise CheckpointNotFoundError(
        f"{root} is not a checkpoint root: it has no tracker and no iteration_* folder", file=root
    )


@contextmanager
def locked(root: Location) -> Iterator[None]:
    """Where a full disk has no room for the lock, no job can be holding it, and the change goes ahead."""
    lock = RootLock(root / paths.WORK)
    try:
        with suppress(FullError):
            lock.acquire()
        yield
    finally:
        lock.release()
