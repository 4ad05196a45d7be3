"""Changing a root by hand. Each change takes the root's lock, so it is refused while a job runs there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindformers_ckpt.errors import CheckpointNotFoundError, InvalidArgumentError, StorageError
from mindformers_ckpt.storage import paths
from mindformers_ckpt.storage.catalog import is_root
from mindformers_ckpt.storage.filesystem import LOCAL
from mindformers_ckpt.storage.lock import RootLock
from mindformers_ckpt.storage.opening import list_existing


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
    try:
        with RootLock(LOCAL, root):
            yield
    except OSError as error:
        raise StorageError(f"cannot change {root}: {error}") from error
