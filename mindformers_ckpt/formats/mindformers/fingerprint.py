"""The fingerprint by which an adapter that MindFormers saved identifies the folder of its base."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import CONFIG, INDEX
from mindformers_ckpt.store.filesystem import FileSystem, reading

_INDEXES = (CONFIG, INDEX, paths.METADATA, paths.COMMON)


def base_fingerprint(fs: FileSystem, base: Path) -> str:
    """It covers the indexes' bytes and the tensor files' sizes and times, so a copy of the folder has another."""
    running = hashlib.sha256()
    with reading(base):
        for part in _parts(fs, base, base):
            running.update(part)
    return running.hexdigest()


def _parts(fs: FileSystem, base: Path, folder: Path) -> Iterator[bytes | bytearray]:
    entries = [folder / name for name in sorted(fs.list_folder(folder))]
    subfolders = [entry for entry in entries if fs.is_folder(entry)]
    for file in (entry for entry in entries if entry not in subfolders):
        if file.name in _INDEXES:
            yield str(file.relative_to(base)).encode()
            yield from fs.read_chunks(file)
        elif file.name.endswith(".safetensors"):
            status = fs.stat(file)
            yield f"{file.relative_to(base)}{status.st_size}{status.st_mtime_ns}".encode()
    for subfolder in subfolders:
        if not subfolder.is_symlink():
            yield from _parts(fs, base, subfolder)
