"""The fingerprint by which an adapter that MindFormers saved identifies the folder of its base."""

import hashlib
from collections.abc import Iterator

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import CONFIG, INDEX
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

_INDEXES = (CONFIG, INDEX, paths.METADATA, paths.COMMON)


def base_fingerprint(base: Location) -> str:
    """It covers the indexes' bytes and the tensor files' sizes and times, so a copy of the folder has another."""
    running = hashlib.sha256()
    with reading():
        for part in _parts(base, ""):
            running.update(part)
    return running.hexdigest()


def _parts(folder: Location, within: str) -> Iterator[bytes | bytearray]:
    entries = {name: info for name in sorted(folder.list()) if (info := (folder / name).stat())}
    for name, info in entries.items():
        if name in _INDEXES and not info.is_folder:
            yield f"{within}{name}".encode()
            yield from (folder / name).chunks()
        elif name.endswith(".safetensors") and not info.is_folder:
            yield f"{within}{name}{info.nbytes}{info.modified_ns}".encode()
    for name, info in entries.items():
        if info.is_folder and not info.is_link:
            yield from _parts(folder / name, f"{within}{name}/")
