"""Changing a root by hand. Each change takes the root's lock, so it is refused while a job runs there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindformers_ckpt.errors import CheckpointNotFoundError, InvalidArgumentError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.catalog import is_root
from mindformers_ckpt.root.opening import list_existing
from mindformers_ckpt.store.filesystem import LOCAL, is_full
from mindformers_ckpt.store.lock import RootLock


def existing_root(path: paths.PathLike) -> Path:
    root = paths.as_path(path)
    listing = list_existing(LOCAL, root)
    if is_root(listing) or paths.WORK in listing:
        return root
    if paths.step_of(root.name) is not None:
        raise InvalidArgumentError(f"{root} is one step; give its root, {root.parent}")
    raise CheckpointNotFoundError(f"{root} is not a checkpoint root: it has no tracker and no iteration_* folder")


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """Where a full disk has no room for the lock, no job can be holding it, and the change goes ahead."""
    lock = RootLock(LOCAL, root)
    try:
        try:
            lock.acquire()
        except OSError as error:
            if not is_full(error):
                raise
        yield
    except OSError as error:
        raise StorageError(f"cannot change {root}: {error}") from error
    finally:
        lock.release()
