"""Changing a root so that a crash or a power loss at any point leaves whole steps. Hold the root's lock."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from mindformers_ckpt.storage import paths
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.lock import LOCK_FILES


def publish(fs: FileSystem, root: Path, step: int, staged: Path, previous_step: int | None) -> None:
    """Move a durable folder into place and point the tracker at it. On failure, put things back."""
    folder = root / paths.step_folder(step)
    aside = root / (paths.REPLACED + folder.name)
    tracker = _stage_tracker(fs, root, step)
    with ExitStack() as undo:
        if fs.exists(folder):
            fs.rename(folder, aside)
            undo.callback(fs.rename, aside, folder)
        fs.rename(staged, folder)
        undo.callback(fs.rename, folder, staged)
        fs.sync_folder(root)
        fs.rename(tracker, root / paths.TRACKER)
        # From here the folder may be taken back only if the tracker is, or the tracker would dangle.
        folder_undo = undo.pop_all()
        undo.callback(_take_back, fs, root, previous_step, folder_undo)
        fs.sync_folder(root)
        undo.pop_all()


def point_tracker(fs: FileSystem, root: Path, step: int) -> None:
    fs.rename(_stage_tracker(fs, root, step), root / paths.TRACKER)
    fs.sync_folder(root)


def remove_steps(fs: FileSystem, root: Path, folders: Iterable[Path]) -> None:
    """Out of sight first, so that no step is ever half deleted."""
    trash = []
    for folder in folders:
        trash.append(root / paths.WORK / f"trash-{secrets.token_hex(8)}")
        fs.rename(folder, trash[-1])
    discard(fs, root, trash)


def discard(fs: FileSystem, root: Path, trash: Sequence[Path]) -> None:
    """Delete from the work folder, once a power loss can no longer undo the renames that led there."""
    if trash:
        fs.sync_folder(root)
    for path in trash:
        fs.remove_tree(path)


def settle_replaced_steps(fs: FileSystem, root: Path) -> None:
    """Delete each step that was set aside, or put it back if its replacement never arrived."""
    listing = fs.list_folder(root)
    aside = [n for n in listing if n.startswith(paths.REPLACED) and paths.step_of(n[len(paths.REPLACED) :]) is not None]
    for name in aside:
        if (original := name.removeprefix(paths.REPLACED)) in listing:
            remove_steps(fs, root, [root / name])
        else:
            fs.rename(root / name, root / original)


def preserve_replaced_step(fs: FileSystem, root: Path, step: int, name: str) -> None:
    """Right after a commit: give the folder that it replaced a name that nothing prunes."""
    fs.rename(root / (paths.REPLACED + paths.step_folder(step)), root / name)


def leftovers(fs: FileSystem, root: Path, keep: Collection[str] = ()) -> list[Path]:
    """Unfinished saves and trash."""
    with suppress(FileNotFoundError):
        names = fs.list_folder(root / paths.WORK)
        return [root / paths.WORK / name for name in sorted(names) if name not in LOCK_FILES and name not in keep]
    return []


def clear_leftovers(fs: FileSystem, root: Path, keep: Collection[str] = ()) -> None:
    """Best effort: a rank that was given up on may still be writing there."""
    with suppress(OSError):
        discard(fs, root, leftovers(fs, root, keep))


def _stage_tracker(fs: FileSystem, root: Path, step: int) -> Path:
    staged = root / paths.WORK / f"tracker-{secrets.token_hex(8)}"
    fs.write_bytes(staged, str(step).encode(), durable=True)
    return staged


def _take_back(fs: FileSystem, root: Path, previous_step: int | None, folder_undo: ExitStack) -> None:
    if previous_step is None:
        fs.remove(root / paths.TRACKER)
        fs.sync_folder(root)
    else:
        point_tracker(fs, root, previous_step)
    folder_undo.close()
