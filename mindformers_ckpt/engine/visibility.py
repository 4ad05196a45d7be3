"""Making sure that every rank sees one and the same folder."""

import secrets
from contextlib import suppress
from pathlib import Path

from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.meeting import gather, together
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.storage import paths
from mindformers_ckpt.storage.attempt import once_visible, polls
from mindformers_ckpt.storage.filesystem import FileSystem

_LONGEST_WAIT = 90.0  # NFS clients cache a folder's contents for up to a minute by default


def preflight(fs: FileSystem, root: Path, group: Group, timeout: float) -> None:
    """Rank 0, which holds the lock, makes a folder with a fresh name; every rank must write into it."""
    timeout = min(timeout, _LONGEST_WAIT)

    def folder_of(token: int) -> Path:
        return root / paths.WORK / f"preflight-{token:x}"

    def make() -> list[int]:
        token = secrets.randbits(64)
        if group.rank == 0:
            with suppress(FileExistsError):
                fs.make_folder(folder_of(token))
        return [token]

    folder = folder_of(int(gather(group, make, 1)[0, 0]))

    def write() -> None:
        try:
            once_visible(lambda: fs.write_bytes(folder / str(group.rank), b"probe", durable=False), timeout)
        except FileNotFoundError:
            raise StorageError(
                f"{root} is not the folder that rank 0 sees: what rank 0 put there did not show within {timeout:g} s. "
                "Every rank needs the same path on one shared file system."
            ) from None
        except OSError as error:
            raise StorageError(f"cannot write to {root}: {error.strerror}") from error

    try:
        together(group, write)
    finally:
        if group.rank == 0:
            with suppress(OSError):
                fs.remove_tree(folder)


def count_files(fs: FileSystem, folder: Path) -> int:
    with suppress(OSError):
        return len(fs.list_folder(folder))
    return 0


def await_files(fs: FileSystem, folder: Path, count: int) -> None:
    """Until this rank sees as many as rank 0 did. Otherwise a lagging mount would pass for damage."""
    for _ in polls(_LONGEST_WAIT):
        if count_files(fs, folder) >= count:
            return
