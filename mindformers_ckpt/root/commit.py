"""Changing a root so that a crash or a power loss at any point leaves whole steps. Hold the root's lock."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from typing import NamedTuple

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.dependents import has_dependents
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import LOCK_FILES


class Placing(NamedTuple):
    """Where a finished step goes, and what becomes of the root's latest."""

    folder: Location
    tracked_step: int | None  # from now on
    previous_step: int | None  # that the tracker has named so far
    keep_replaced_as: str | None = None  # the lasting name of the step that is in `folder` now


def publish(staged: Location, placing: Placing) -> None:
    """Move a durable folder into place, then the tracker. On failure, put things back.

    A step that was there is set aside under a name that says what is to become of it, so that
    `settle_replaced_steps` does the right thing after a crash too.
    """
    folder, root = placing.folder, placing.folder.parent
    aside = root / (paths.REPLACED + (placing.keep_replaced_as or folder.name))
    tracker = None if placing.tracked_step is None else _stage_tracker(root, placing.tracked_step)
    with ExitStack() as undo:
        if folder.exists():
            folder.rename(aside)
            undo.callback(aside.rename, folder)
        staged.rename(folder)
        undo.callback(folder.rename, staged)
        root.sync()
        # From here the folder may be taken back only if the tracker is, or the tracker would dangle.
        folder_undo = undo.pop_all()
        if tracker:
            undo.callback(_take_back, root, tracker, placing.previous_step, folder_undo)
            tracker.rename(root / paths.TRACKER)
            root.sync()
            undo.pop_all()


def point_tracker(root: Location, step: int) -> None:
    _stage_tracker(root, step).rename(root / paths.TRACKER)
    root.sync()


def unused_kept_name(root: Location, sequence: int, step: int) -> str:
    return next(name for number in count(sequence) if not (root / (name := paths.kept_folder(number, step))).exists())


def remove_steps(root: Location, folders: Iterable[Location]) -> dict[Location, StorageError]:
    """Out of sight first, so that no step is ever half deleted. Returns those that are stuck, and why."""
    stuck: dict[Location, StorageError] = {}
    trash: dict[Location, Location] = {}
    for folder in folders:
        name = paths.TRASH + secrets.token_hex(4)
        hidden = root / paths.WORK / name if (root / paths.WORK).exists() else root / name
        try:
            folder.rename(hidden)
            if has_dependents(hidden):  # the note has arrived since the step was chosen
                hidden.rename(folder)
            else:
                trash[hidden] = folder
        except StorageError as error:
            stuck[folder] = error
    return stuck | {trash[hidden]: error for hidden, error in discard(root, list(trash)).items()}


def discard(root: Location, trash: Sequence[Location]) -> dict[Location, StorageError]:
    """Delete what is out of sight, once a power loss can no longer undo the renames that led there."""
    if trash:
        root.sync()
    stuck = {}
    for path in trash:
        try:
            path.delete()
        except StorageError as error:
            stuck[path] = error
    return stuck


def settle_replaced_steps(root: Location) -> None:
    """Keep or delete each step that was set aside, or put it back if its replacement never arrived."""
    listing = root.list()
    for name in (name for name in listing if name.startswith(paths.REPLACED)):
        if (step := paths.replaced_step_of(name)) is None:
            continue
        aside, later_name = root / name, name.removeprefix(paths.REPLACED)
        if paths.step_folder(step) not in listing:
            aside.rename(root / paths.step_folder(step))
        elif later_name != paths.step_folder(step):
            aside.rename(root / later_name)
        else:
            remove_steps(root, [aside])
            if aside.exists():  # left under this name, it would come back once its replacement is pruned
                aside.rename(root / unused_kept_name(root, 0, step))


def leftovers(root: Location, keep: Collection[str] = ()) -> list[Location]:
    """Unfinished saves and trash in the work folder."""
    with suppress(NotFoundError):
        names = (root / paths.WORK).list()
        return [root / paths.WORK / name for name in sorted(names) if name not in LOCK_FILES and name not in keep]
    return []


def stray_trash(root: Location) -> list[Location]:
    """What a removal on a full disk left in the root itself, when it was cut short."""
    return [root / name for name in root.list() if name.startswith(paths.TRASH)]


def clear_leftovers(root: Location, keep: Collection[str] = ()) -> None:
    """Best effort: a rank that was given up on may still be writing there."""
    with suppress(StorageError):
        discard(root, leftovers(root, keep))


def _stage_tracker(root: Location, step: int) -> Location:
    staged = root / paths.WORK / f"tracker-{secrets.token_hex(8)}"
    staged.write([str(step).encode()])
    return staged


def _take_back(root: Location, tracker: Location, previous_step: int | None, folder_undo: ExitStack) -> None:
    if tracker.exists():
        pass  # it never moved
    elif previous_step is None:
        (root / paths.TRACKER).delete()
        root.sync()
    else:
        point_tracker(root, previous_step)
    folder_undo.close()
