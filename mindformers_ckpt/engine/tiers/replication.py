"""Fetching another host's part of a committed step into this host's local folder."""

import threading
from collections.abc import Collection
from functools import partial

from msgspec.structs import replace

from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.engine.tiers.slot import keep_only
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.root.local_part import PartName, read_record, write_record
from mindformers_ckpt.store.host_files import map_file, mapping_of
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import run_all, thread_count

_RANGE_BYTES = 64 << 20
_FEWEST_CONNECTIONS, _MOST_CONNECTIONS = 2, 4  # with two, one has bytes on their way while the other asks for more


class Copies:
    """The copies that one rank keeps of other ranks' parts. They stay mapped, so bytes are decrypted into their place.

    A copy is not hashed: the cipher's tags cover the wire, and a resume checks whatever it reads.
    """

    def __init__(self, hosts: Hosts) -> None:
        self._hosts, self._folder = hosts, hosts.folder
        self._mapped: dict[PartName, list[Array]] = {}

    def fetch(self, peer: int, summary: Summary, kept: Collection[str], stop: threading.Event) -> None:
        """Copy a peer's part over the pages of an earlier copy, unless those are of a save that has to be `kept`."""
        part = PartName(summary.progress.step, summary.attempt, peer)
        source = self._hosts.at(peer, stop) / str(part)
        record = read_record(source, part)
        self._hosts.check_folder_is_own()  # or this would overwrite the peer's own snapshot
        draft = self._folder.new_draft(self._hosts.job, self._one_spare(peer, kept))
        try:
            keep_only(draft, record.sizes)
            files = {name: _mapped(draft / name, nbytes) for name, nbytes in record.sizes.items()}
            ranges = (
                partial(_fetch_range, source / name, start, file[start : start + _RANGE_BYTES])
                for name, file in files.items()
                for start in range(0, len(file), _RANGE_BYTES)
            )
            run_all(ranges, lambda: min(_MOST_CONNECTIONS, thread_count(_FEWEST_CONNECTIONS, spare_cores=1)))
            write_record(draft, replace(record, summary=summary))
            draft.rename(draft.parent / str(part))
            self._mapped[part] = list(files.values())
        finally:
            draft.delete()
            self._unmap_removed()

    def sweep(self, kept: Collection[str]) -> None:
        """Remove all but one spare for each peer. It may have run on this host before, and left more."""
        for peer in self._hosts.replica_peers:
            self._one_spare(peer, kept)
        self._unmap_removed()

    def release(self) -> None:
        self._mapped.clear()

    def _one_spare(self, peer: int, kept: Collection[str]) -> Location | None:
        """Return a part of the peer whose pages the next copy can use, and remove any others that are not kept."""
        spares = [part for part in self._folder.part_names() if part.rank == peer and part.attempt not in kept]
        for part in spares[1:]:
            self._folder.discard(part)
        return self._folder.path / str(spares[0]) if spares else None

    def _unmap_removed(self) -> None:
        """A mapping would keep the memory of a file that has gone."""
        if self._mapped:
            self._mapped = {part: self._mapped[part] for part in self._folder.part_names() if part in self._mapped}


def _mapped(path: Location, nbytes: int) -> Array:
    mapped = mapping_of(path)
    return mapped if mapped is not None and len(mapped) == nbytes else map_file(path, nbytes)


def _fetch_range(source: Location, start: int, target: Array) -> None:
    if source.open().read_into([target], start) < len(target):
        raise StorageError(f"{source} is shorter than its record says", file=source)
