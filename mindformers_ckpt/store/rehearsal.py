"""Trying out, before training, everything that a save will ask of the root's file system."""

import re
from contextlib import closing
from pathlib import Path

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.store.filesystem import FileSystem

MOUNTS = Path("/proc/self/mounts")
# These copy a folder that is renamed, file by file, and acknowledge an fsync before the bytes have left the host.
_BUCKET_MOUNTS = re.compile(r"fuse\.(rclone|s3fs|goofys|geesefs|ossfs2?|cosfs|blobfuse2?)")


def refuse_bucket_mount(root: Path) -> None:
    if _BUCKET_MOUNTS.fullmatch(kind := _mount_type(root.resolve())):
        raise StorageError(
            f"{root} is on a mount of a bucket ({kind}), where a step cannot be committed atomically and could be "
            "lost. Save to a POSIX file system."
        )


def rehearse_file(fs: FileSystem, path: Path, nbytes: int = 2) -> None:
    """As a tensor file is made: sized first, and written out of order."""
    with closing(fs.create(path)) as file:
        file.resize(nbytes)
        file.write(b"1", 1)
        file.write(b"0", 0)
        file.resize(2)
    if fs.read_bytes(path, 2) != b"01":
        raise StorageError(f"{path} does not hold what was written to it")


def _mount_type(path: Path) -> str:
    kind, longest = "", -1
    for line in MOUNTS.read_text(errors="surrogateescape").splitlines():
        _, escaped, mount_type, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
        if path.is_relative_to(point) and len(point) >= longest:
            kind, longest = mount_type, len(point)
    return kind
