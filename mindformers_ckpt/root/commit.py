"""Changing a root so that a crash or a power loss at any point leaves whole steps. Hold the root's lock."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.dependents import has_dependents
from mindformers_ckpt.store.filesystem import FileSystem
from mindformers_ckpt.store.lock import LOCK_FILES


class Placing(NamedTuple):
    """Where a finished step goes, and what becomes of the root's latest."""

    folder: Path
    tracked_step: int | None  # from now on
    previous_step: int | None  # that the tracker has named so far
    keep_replaced_as: str | None = None  # the lasting name of the step that is in `folder` now


def publish(fs: FileSystem, staged: Path, placing: Placing) -> None:
    """Move a durable folder into place, then the tracker. On failure, put things back.

    A step that was there is set aside under a name that says what is to become of it, so that
    `settle_replaced_steps` does the right thing after a crash too.
    """
    folder, root = placing.folder, placing.folder.parent
    aside = root / (paths.REPLACED + (placing.keep_replaced_as or folder.name))
    tracker = None if placing.tracked_step is None else _stage_tracker(fs, root, placing.tracked_step)
    with ExitStack() as undo:
        if fs.exists(folder):
            fs.rename(folder, aside)
            undo.callback(fs.rename, aside, folder)
        fs.rename(staged, folder)
        undo.callback(fs.rename, folder, staged)
        fs.sync_folder(root)
        # From here the folder may be taken back only if the tracker is, or the tracker would dangle.
        folder_undo = undo.pop_all()
        if tracker:
            undo.callback(_take_back, fs, root, tracker, placing.previous_step, folder_undo)
            fs.rename(tracker, root / paths.TRACKER)
            fs.sync_folder(root)
            undo.pop_all()


def point_tracker(fs: FileSystem, root: Path, step: int) -> None:
    fs.rename(_stage_tracker(fs, root, step), root / paths.TRACKER)
    fs.sync_folder(root)


def unused_kept_name(fs: FileSystem, root: Path, sequence: int, step: int) -> str:
    return next(name for number in count(sequence) if not fs.exists(root / (name := paths.kept_folder(number, step))))


def remove_steps(fs: FileSystem, root: Path, folders: Iterable[Path]) -> dict[Path, OSError]:
    """Out of sight first, so that no step is ever half deleted. Returns those that are stuck, and why."""
    stuck: dict[Path, OSError] = {}
    trash: dict[Path, Path] = {}
    for folder in folders:
        name = paths.TRASH + secrets.token_hex(4)
        hidden = root / paths.WORK / name if fs.exists(root / paths.WORK) else root / name
        try:
            fs.rename(folder, hidden)
            if has_dependents(fs, hidden):  # the note has arrived since the step was chosen
                fs.rename(hidden, folder)
            else:
                trash[hidden] = folder
        except OSError as error:
            stuck[folder] = error
    return stuck | {trash[hidden]: error for hidden, error in discard(fs, root, list(trash)).items()}


def discard(fs: FileSystem, root: Path, trash: Sequence[Path]) -> dict[Path, OSError]:
    """Delete what is out of sight, once a power loss can no longer undo the renames that led there."""
    if trash:
        fs.sync_folder(root)
    stuck = {}
    for path in trash:
        try:
            fs.remove_tree(path)
        except OSError as error:
            stuck[path] = error
    return stuck


def settle_replaced_steps(fs: FileSystem, root: Path) -> None:
    """Keep or delete each step that was set aside, or put it back if its replacement never arrived."""
    listing = fs.list_folder(root)
    for name in (name for name in listing if name.startswith(paths.REPLACED)):
        if (step := paths.replaced_step_of(name)) is None:
            continue
        aside, later_name = root / name, name.removeprefix(paths.REPLACED)
        if paths.step_folder(step) not in listing:
            fs.rename(aside, root / paths.step_folder(step))
        elif later_name != paths.step_folder(step):
            fs.rename(aside, root / later_name)
        else:
            remove_steps(fs, root, [aside])
            if fs.exists(aside):  # left under this name, it would come back once its replacement is pruned
                fs.rename(aside, root / unused_kept_name(fs, root, 0, step))


def leftovers(fs: FileSystem, root: Path, keep: Collection[str] = ()) -> list[Path]:
    """Unfinished saves and trash in the work folder."""
    with suppress(FileNotFoundError):
        names = fs.list_folder(root / paths.WORK)
        return [root / paths.WORK / name for name in sorted(names) if name not in LOCK_FILES and name not in keep]
    return []


def stray_trash(fs: FileSystem, root: Path) -> list[Path]:
    """What a removal on a full disk left in the root itself, when it was cut short."""
    return [root / name for name in fs.list_folder(root) if name.startswith(paths.TRASH)]


def clear_leftovers(fs: FileSystem, root: Path, keep: Collection[str] = ()) -> None:
    """Best effort: a rank that was given up on may still be writing there."""
    with suppress(OSError):
        discard(fs, root, leftovers(fs, root, keep))


def _stage_tracker(fs: FileSystem, root: Path, step: int) -> Path:
    staged = root / paths.WORK / f"tracker-{secrets.token_hex(8)}"
    fs.write_bytes(staged, str(step).encode(), durable=True)
    return staged


def _take_back(fs: FileSystem, root: Path, tracker: Path, previous_step: int | None, folder_undo: ExitStack) -> None:
    if fs.exists(tracker):
        pass  # it never moved
    elif previous_step is None:
        fs.remove(root / paths.TRACKER)
        fs.sync_folder(root)
    else:
        point_tracker(fs, root, previous_step)
    folder_undo.close()
