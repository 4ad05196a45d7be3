"""The catalog of the root that a job writes to, without reading thousands of old manifests at every save."""

from contextlib import suppress
from functools import cached_property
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


class History:
    """Remembers steps' summaries, in memory and, once there are many, in one file for the next job.

    Only the holder of the root's lock uses it. It is a cache: nothing is deleted on its word alone.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._in_file: set[str] = set()
        self._unwritten = 0

    def catalog(self) -> Catalog:
        known = self._known
        recent = {entry.folder.name: entry for entry in nlargest(_ALWAYS_READ, known.values(), lambda e: e.sequence)}
        catalog = read_catalog(self._root, {name: e for name, e in known.items() if name not in recent})
        found = {entry.folder.name: entry for entry in catalog.all_entries if entry.summary}
        if any(found.get(name, entry) != entry for name, entry in recent.items()):
            self.forget()  # somebody has put other steps under these names
            return self.catalog()
        self._known, self._unwritten = found, len(found.keys() - self._in_file)
        return catalog

    def is_current(self, entry: Entry) -> bool:
        """Whether the step's own manifest still says what was remembered of it."""
        if read_entry(entry.step, entry.folder) == entry:
            return True
        self.forget()
        return False

    def read_again(self, name: str | None) -> None:
        """Have the next catalog take this folder's summary from its manifest."""
        self._known.pop(name or "", None)

    def before_commit(self, *names: str | None) -> None:
        """Names that are about to mean other steps must leave the cache first."""
        for name in names:
            self.read_again(name)
        if self._in_file.intersection(names):
            self._remove_cache()

    def after_commit(self, entry: Entry) -> None:
        self._known[entry.folder.name] = entry
        self._unwritten += 1
        if self._unwritten > _MOST_UNCACHED:
            body = msgspec.msgpack.encode({name: entry.summary for name, entry in self._known.items()})
            self._in_file, self._unwritten = self._in_file | self._known.keys(), 0
            (self._root / paths.SUMMARIES).put(checksums.digest(body).encode() + body)
            self._in_file = set(self._known)

    def forget(self) -> None:
        self._known.clear()
        self._remove_cache()

    def _remove_cache(self) -> None:
        if self._in_file:
            (self._root / paths.SUMMARIES).delete()
            self._root.sync()
            self._in_file = set()

    @cached_property
    def _known(self) -> dict[str, Entry]:
        with suppress(NotFoundError, DamagedCheckpointError, msgspec.DecodeError):
            data = memoryview((self._root / paths.SUMMARIES).get(_MAX_CACHE_BYTES))
            if data[:16] == checksums.digest(data[16:]).encode():
                summaries = msgspec.msgpack.decode(data[16:], type=dict[str, Summary])
                self._in_file = set(summaries)
                return {name: Entry(s.progress.step, self._root / name, s) for name, s in summaries.items()}
        return {}
