"""Making sure that every rank sees one and the same folder."""

import secrets
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from mindformers_ckpt import interrupts
from mindformers_ckpt.engine.attempt import once_visible, polls
from mindformers_ckpt.engine.collectives import gather, together
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.catalog import read_latest
from mindformers_ckpt.store.filesystem import FileSystem, is_full, reading
from mindformers_ckpt.store.rehearsal import rehearse_file
from mindformers_ckpt.store.retrying import retried

_LONGEST_WAIT = 90.0  # NFS clients cache a folder's contents for up to a minute by default


def preflight(fs: FileSystem, root: Path, group: Group, timeout: float, file_bytes: int | None = None) -> None:
    """Rank 0 makes a folder with a fresh name, every rank writes a file into it, and rank 0 commits it.

    A full disk is an error only if `file_bytes`, the size of this rank's largest file, is given.
    """
    timeout = min(timeout, _LONGEST_WAIT)

    def folder_of(token: int) -> Path:
        return root / paths.WORK / f"preflight-{token:x}"

    def make() -> list[int]:
        token = secrets.randbits(64)
        try:
            if group.rank == 0:
                for path in (root / paths.WORK, folder_of(token)):
                    with suppress(FileExistsError):
                        fs.make_folder(path)
        except OSError as error:
            _raise_unless_tolerated(root, error, file_bytes)
            return [0]
        return [token]

    if not (token := int(gather(group, make, 1)[0, 0])):
        return
    folder, moved = folder_of(token), folder_of(token + 1)

    def write() -> None:
        try:
            once_visible(lambda: rehearse_file(fs, folder / str(group.rank), max(2, file_bytes or 0)), timeout)
        except FileNotFoundError:
            raise StorageError(
                f"{root} is not the folder that rank 0 sees: what rank 0 put there did not show within {timeout:g} s. "
                "Every rank needs the same path on one shared file system."
            ) from None
        except OSError as error:
            _raise_unless_tolerated(root, error, file_bytes)

    def move() -> None:
        try:
            if group.rank == 0:
                fs.rename(folder, moved)
        except OSError as error:
            _raise_unless_tolerated(root, error, file_bytes)

    try:
        together(group, write)
        together(group, move)
    finally:
        for path in (folder, moved) if group.rank == 0 else ():
            with suppress(OSError):
                fs.remove_tree(path)


def _raise_unless_tolerated(root: Path, error: OSError, file_bytes: int | None) -> None:
    if file_bytes is not None or not is_full(error):
        raise StorageError(f"cannot write to {root} as a save has to: {error.strerror}") from error


class Sighting(Struct, frozen=True):
    """What rank 0 saw of a step."""

    file_count: int = 0
    last_sequence: int = 0  # of the latest step in its root, or that step's number if MindFormers wrote it


def sight(fs: FileSystem, folder: Path) -> Sighting:
    last_sequence = _last_sequence(fs, folder.parent)  # first, so that it is from before any pruning of the step
    return Sighting(_count_files(fs, folder), last_sequence)


def await_files(fs: FileSystem, folder: Path, seen: Sighting) -> None:
    """Until this rank sees what rank 0 did. Otherwise a lagging mount would pass for damage.

    A rank that sees a later commit than rank 0 did is not lagging: the step has been pruned.
    """
    for _ in polls(_LONGEST_WAIT):
        if _count_files(fs, folder) >= seen.file_count or _last_sequence(fs, folder.parent) > seen.last_sequence:
            return
        interrupts.allow()


def _count_files(fs: FileSystem, folder: Path) -> int:
    with reading(folder), suppress(FileNotFoundError, NotADirectoryError):
        return len(retried(fs.list_folder, folder))
    return 0


def _last_sequence(fs: FileSystem, root: Path) -> int:
    with suppress(CheckpointError):
        return (latest.sequence or latest.step) if (latest := read_latest(fs, root)) else 0
    return 0
