"""Pinning and unpinning steps after they were saved. Neither takes the root's lock, so a job may be running."""

from msgspec import Struct

from mindformers_ckpt.errors import CheckpointNotFoundError, CheckpointPrunedError, InvalidArgumentError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import retry_if_pruned
from mindformers_ckpt.offline.maintenance import existing_root, no_such_step, root_and_step
from mindformers_ckpt.root.catalog import Catalog, Entry, read_catalog
from mindformers_ckpt.root.holding import await_safety, find_moved_step
from mindformers_ckpt.root.holds import delete_notes, read_holds, set_pin
from mindformers_ckpt.root.opening import find_step
from mindformers_ckpt.store.location import Location, PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions


class Pin(Struct, frozen=True):
    """The result of `pin` and `unpin`. The commands' `--json` prints these fields.

    Attributes:
        path: The checkpoint's folder.
        step: Its training step.
        pinned: Whether it is pinned now.
        changed: False if it was like that already.
    """

    path: PublicPath
    step: int
    pinned: bool
    changed: bool


def pin(path: PathLike, step: int | None = None, *, storage_options: StorageOptions | None = None) -> Pin:
    """Keep a checkpoint and its base whatever any policy says. Once this returns, no job removes or overwrites it.

    Args:
        path: A checkpoint, or a checkpoint directory.
        step: A step in that directory. By default it is the latest healthy one.
        storage_options: How to reach a bucket.

    Raises:
        CheckpointNotFoundError: There is no such checkpoint, or it was pruned just before the pin.
        StorageError: The directory cannot be written to.

    Example:
        >>> offline.pin("saved", 1).changed
        True
        >>> offline.prune("saved", keep_last=1, delete=True).kept
        [1, 2]
    """
    where = _followed(locate(path, storage_options=storage_options))
    root, number = root_and_step(where, step)
    if number is None:
        return retry_if_pruned(lambda: _pin(root, find_step(existing_root(root)), None))
    return _pin(root, root / paths.step_folder(number) if root == where else where, number)


def unpin(path: PathLike, step: int | None = None, *, storage_options: StorageOptions | None = None) -> Pin:
    """Take back a pin that `pin` or `save` made. The job's next commit, or `prune`, may then remove the checkpoint.

    Args:
        path: A checkpoint, or a checkpoint directory.
        step: A step in that directory. Checkpoints of that step that are kept aside are unpinned too.
        storage_options: How to reach a bucket.

    Raises:
        CheckpointNotFoundError: There is no such checkpoint.
        StorageError: The directory cannot be written to.

    Example:
        >>> offline.unpin("saved", 1).pinned
        False
    """
    where = _followed(locate(path, storage_options=storage_options))
    root, number = root_and_step(where, step)
    catalog = read_catalog(existing_root(root))
    if number is None:
        raise InvalidArgumentError(f"{root} is a root; say which of its steps to unpin")
    found = [e for e in catalog.all_entries if e.step == number] if root == where else [_entry_in(catalog, where)]
    if not found:
        raise no_such_step(catalog, number)
    pinned = [entry for entry in found if catalog.is_pinned(entry)]
    for entry in pinned:
        set_pin(root, number, entry.summary, False)
    if not pinned and found[0].problem:
        raise found[0].problem
    return Pin((pinned or found)[0].folder.public, number, False, bool(pinned))


def _followed(path: Location) -> Location:
    """A link such as `best` stands for the step that it points to."""
    if path.name.isdecimal() and not path.exists():
        raise CheckpointNotFoundError(f"{path} does not exist; give the root and then the number, or the step's folder")
    return real if paths.any_step_of((real := path.resolve()).name) is not None and real.name != path.name else path


def _pin(root: Location, folder: Location, number: int | None) -> Pin:
    catalog = read_catalog(existing_root(root))
    if number is None and not any(entry.folder == folder for entry in catalog.all_entries) and catalog.entries:
        raise CheckpointPrunedError(f"the steps of {root} are pruned faster than they can be pinned", file=root)
    if (entry := _entry_in(catalog, folder)).problem:
        raise entry.problem
    set_pin(root, entry.step, entry.summary, True)
    try:
        safe = await_safety(entry)
    except CheckpointPrunedError:
        if find_moved_step(entry) is None:
            delete_notes(read_holds(root).about(entry.step, entry.summary))
        raise
    return Pin(safe.folder.public, entry.step, True, not catalog.is_pinned(entry))


def _entry_in(catalog: Catalog, folder: Location) -> Entry:
    if entry := next((entry for entry in catalog.all_entries if entry.folder == folder), None):
        return entry
    raise no_such_step(catalog, paths.any_step_of(folder.name))
