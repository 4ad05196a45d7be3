"""Notes in a step that trainable-only steps of other roots rest on it. Its own root could not know otherwise."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.root.catalog import Entry
from mindformers_ckpt.store.filesystem import FileSystem


def note_dependent(fs: FileSystem, base: Path, root: Path) -> Path:
    """Returns the note. There is one for each root, and it holds that root's path for a person to read."""
    text = os.fsencode(root) + b"\n"
    if not fs.exists(note := base / paths.USED_BY / checksums.digest(text)):
        with suppress(FileExistsError):
            fs.make_folder(note.parent)
        fs.replace_file(note, text)
        fs.sync_folder(base)
    return note


def has_dependents(fs: FileSystem, step: Path) -> bool:
    return fs.exists(step / paths.USED_BY) and bool(fs.list_folder(step / paths.USED_BY))


def without_bases(fs: FileSystem, doomed: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in doomed if not has_dependents(fs, entry.folder)]
