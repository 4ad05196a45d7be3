"""Notes in a step that trainable-only steps of other roots rest on it. Its own root could not know otherwise."""

from collections.abc import Iterable
from contextlib import suppress

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.root.catalog import Entry
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location


def note_dependent(base: Location, root: Location) -> Location:
    """Returns the note. There is one for each root, and it holds that root's path for a person to read."""
    text = str(root).encode(errors="surrogateescape") + b"\n"
    if not (note := base / paths.USED_BY / checksums.digest(text)).exists():
        note.parent.make_folder()
        note.put(text)
        base.sync()
    return note


def has_dependents(step: Location) -> bool:
    with suppress(NotFoundError):
        return bool((step / paths.USED_BY).list())
    return False


def without_bases(doomed: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in doomed if not has_dependents(entry.folder)]
