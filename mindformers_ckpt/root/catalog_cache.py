"""Caches the catalog of a locked root, so that a save reads a few manifests however many steps the root keeps."""

from collections.abc import Iterable
from contextlib import suppress
from heapq import nlargest

import msgspec

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.root.catalog import Catalog, Entry, read_catalog, read_entry
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location

_ALWAYS_READ = 8  # the newest steps are those that a fallback depends on
_MOST_UNCACHED = 24
_MAX_CACHE_BYTES = 1 << 30


class CatalogCache:
    """Remembers steps' summaries, in memory and, once there are many, in one file for the next job.

    One `RootWriter` uses it, from one thread at a time. Nothing is deleted on its word alone: see `confirm`.

    Attributes:
        current: The catalog as the writer's last change left it, or None if it has to be read.
    """

    def __init__(self, root: Location) -> None:
        self.current: Catalog | None = None
        self._root = root
        self._entries: dict[str, Entry] | None = None  # by folder name; None until the file has been read
        self._in_file: set[str] = set()

    def read(self) -> Catalog:
        """List the root, and read the manifests of its newest steps and of those that are not known."""
        known = self._known
        recent = {entry.folder.name: entry for entry in nlargest(_ALWAYS_READ, known.values(), lambda e: e.sequence)}
        catalog = read_catalog(self._root, {name: entry for name, entry in known.items() if name not in recent})
        found = {entry.folder.name: entry for entry in catalog.all_entries if entry.summary}
        if any(found.get(name, entry) != entry for name, entry in recent.items()):
            self._forget_all()  # somebody has put other steps under these names
            return self.read()
        self._entries = found
        return catalog

    def confirm(self, entries: Iterable[Entry]) -> bool:
        """Whether these steps' own manifests still say what was remembered. If not, all is forgotten."""
        if all(self._root.store.each(lambda entry: read_entry(entry.step, entry.folder) == entry, entries)):
            return True
        self._forget_all()
        return False

    def forget(self, *names: str | None) -> None:
        """Have the next `read` take these folders' summaries from their manifests."""
        for name in names:
            self._known.pop(name or "", None)

    def before_commit(self, *names: str | None) -> None:
        """Drop names that are about to mean other steps, from the file too."""
        self.current = None
        self.forget(*names)
        if self._in_file.intersection(names):
            self._remove_file()

    def after_commit(self, entry: Entry) -> None:
        self._known[entry.folder.name] = entry
        if len(self._known.keys() - self._in_file) > _MOST_UNCACHED:
            body = msgspec.msgpack.encode({name: entry.summary for name, entry in self._known.items()})
            self._in_file = self._in_file | self._known.keys()  # if the write fails, either version may be there
            (self._root / paths.SUMMARIES).put(checksums.digest(body).encode() + body)
            self._in_file = set(self._known)

    def _forget_all(self) -> None:
        self.current = None
        self._known.clear()
        self._remove_file()

    def _remove_file(self) -> None:
        if self._in_file:
            (self._root / paths.SUMMARIES).delete()
            self._root.sync()
            self._in_file = set()

    @property
    def _known(self) -> dict[str, Entry]:
        if self._entries is None:
            self._entries = self._read_file()
        return self._entries

    def _read_file(self) -> dict[str, Entry]:
        with suppress(NotFoundError, DamagedCheckpointError, msgspec.DecodeError):
            data = memoryview((self._root / paths.SUMMARIES).get(_MAX_CACHE_BYTES))
            if data[:16] == checksums.digest(data[16:]).encode():
                summaries = msgspec.msgpack.decode(data[16:], type=dict[str, Summary])
                self._in_file = set(summaries)
                return {name: Entry(s.progress.step, self._root / name, s) for name, s in summaries.items()}
        return {}
