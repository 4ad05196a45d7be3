"""The copy of a base that a root keeps for its trainable-only steps, where the original could be pruned."""

import secrets
from contextlib import closing, suppress
from pathlib import Path

from mindformers_ckpt.errors import CheckpointNotFoundError, DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import FileSource
from mindformers_ckpt.root.opening import open_folder
from mindformers_ckpt.store.filesystem import FileSystem, reading


def copy_name(digest: str) -> str:
    """The name of the copy's folder within the root."""
    return f"base_{digest}"


def keep_copy(fs: FileSystem, root: Path, base: FileSource, digest: str) -> Path:
    """Copy the base's files, without its optimizer's, unless the root has them already. Hold the root's lock.

    The folder appears only once it is durable and has been read back.
    """
    folder = root / copy_name(digest)
    with suppress(DamagedCheckpointError, CheckpointNotFoundError):
        check_copy(fs, folder, digest)
        fs.sync_folder(root)  # an earlier attempt may have failed just before this
        return folder
    staging, damaged = (root / paths.WORK / f"base-{secrets.token_hex(8)}" for _ in range(2))
    indexes = [name for name in (paths.MANIFEST, paths.METADATA, paths.COMMON) if fs.exists(base.path / name)]
    try:
        fs.make_durable_folder(staging)
        for name in [*indexes, *base.file_names(optimizer=False)]:
            _copy_file(fs, base.path / name, staging / name)
        fs.sync_folder(staging)
        check_copy(fs, staging, digest)
        if fs.exists(folder):
            fs.rename(folder, damaged)
        fs.rename(staging, folder)
        fs.sync_folder(root)
    finally:
        with suppress(OSError):  # the next save clears what is left
            fs.remove_tree(staging)
            fs.remove_tree(damaged)
    return folder


def check_copy(fs: FileSystem, folder: Path, digest: str) -> None:
    """Read every weight in the folder, and raise unless they are the ones that `digest` identifies."""
    copy = open_folder(fs, folder)
    if isinstance(copy, NativeCheckpoint):  # its digest comes from the manifest, and reads no data
        for name in copy.file_names(optimizer=False):
            copy.files.check(name, copy.files.header(name).entries)
    if copy.weights_digest() != digest:
        raise DamagedCheckpointError(f"{folder} does not hold the weights of the base that it was copied from")


def _copy_file(fs: FileSystem, origin: Path, target: Path) -> None:
    chunks, offset = fs.read_chunks(origin), 0
    with closing(fs.create(target)) as file:
        while True:
            with reading(origin):
                chunk = next(chunks, None)
            if chunk is None:
                break
            file.write(chunk, offset)
            offset += len(chunk)
        file.sync()
