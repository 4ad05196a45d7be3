"""Finding out before training starts that every rank can write to one and the same folder."""

import secrets
from contextlib import suppress
from pathlib import Path

from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.meeting import gather, together
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.storage import paths
from mindformers_ckpt.storage.attempt import once_visible
from mindformers_ckpt.storage.filesystem import FileSystem

LONGEST_WAIT = 90.0  # NFS clients cache a folder's contents for up to a minute by default


def preflight(fs: FileSystem, root: Path, group: Group, timeout: float) -> None:
    """Rank 0, which holds the lock, makes a folder with a fresh name; every rank must write into it."""
    timeout = min(timeout, LONGEST_WAIT)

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
