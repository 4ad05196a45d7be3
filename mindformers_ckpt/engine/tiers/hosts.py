"""Which ranks share a local folder, who keeps whose copy, and how they reach each other."""

import secrets
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from mindformers_ckpt.engine.collectives import from_first_rank, share, together
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.link import make_room_for_sockets
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, RootInUseError, StorageError, some_of
from mindformers_ckpt.root.local_folder import LocalFolder
from mindformers_ckpt.root.local_part import RECORD, PartName, read_record
from mindformers_ckpt.store.addresses import ADDRESS_VARIABLE, own_address
from mindformers_ckpt.store.host_files import place_of, this_network
from mindformers_ckpt.store.interface import FullError, NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import this_kernel

if TYPE_CHECKING:  # a job of one rank has no peers, and is spared the imports of ZeroMQ and cryptography
    from mindformers_ckpt.store.peer import PeerClient, PeerServer

PATIENCE = 30.0  # seconds, after which a peer that has not answered counts as unreachable


class _Place(Struct, frozen=True, array_like=True):
    """Host names would not do: containers may share a name but no folder, or a folder but no name."""

    kernel: bytes
    network: int
    folder: tuple[int, int]


class Offers:
    """All that a rank serves: the record of a part, and the files that it names."""

    def __init__(self, folder: LocalFolder) -> None:
        self._folder = folder
        self._files_of = lru_cache(maxsize=64)(self._read_names)

    def __call__(self, key: str) -> Location:
        first, _, name = key.partition("/")
        with suppress(CheckpointError):
            if (part := PartName.parse(first)) and (name == RECORD or name in self._files_of(part)):
                return self._folder.path / first / name
        raise NotFoundError("no part has this file")

    def _read_names(self, part: PartName) -> frozenset[str]:
        return frozenset(read_record(self._folder.path / str(part), part).sizes)


class Hosts:
    """A host is a set of ranks that see the same local folder. Construction is collective; close it in the end."""

    def __init__(self, group: Group, folder: LocalFolder, root: Location, timeout: float) -> None:
        self.group, self.folder = group, folder
        self.patience = min(timeout, PATIENCE)
        self._offers = Offers(folder)
        self._client: PeerClient | None = None
        self._server: PeerServer | None = None
        self._endpoints: list[str] = []
        self.job = from_first_rank(group, lambda: secrets.token_hex(4), str)  # in the names of its drafts and locks
        with ExitStack() as stack:
            blobs, by_rank = share(group, lambda: [msgspec.msgpack.encode(self._move_in(root, stack))])
            kinds = [msgspec.msgpack.decode(blob, type=_Place) for blob in blobs]
            numbers: dict[object, int] = {}
            places = (kinds[index] for (index,) in by_rank)
            self.host_of = [numbers.setdefault((place.kernel, place.folder), len(numbers)) for place in places]
            self.ranks_on: list[list[int]] = [[] for _ in numbers]
            for rank, host in enumerate(self.host_of):
                self.ranks_on[host].append(rank)
            self.host = self.host_of[group.rank]
            self.is_first_on_host = self.ranks_on[self.host][0] == group.rank
            self.replica_peers = replica_peers_of(group.rank, self.ranks_on)
            together(group, self._check_folder)
            if group.size > 1:
                self._connect(len({(place.kernel, place.network) for place in kinds}) == 1, stack)
            self._resources = stack.pop_all()

    def at(self, rank: int, stop: threading.Event | None = None) -> Location:
        """The local folder of another rank's host, as that rank serves it."""
        assert self._client
        return Location(self._client.store_at(self._endpoints[rank], stop), "")

    def check_folder_is_own(self) -> None:
        if others := sorted(self.folder.ranks_at_work(self.job).difference(self.ranks_on[self.host])):
            raise InvalidArgumentError(
                f"{self.folder.path.parent} is shared with rank {some_of(others)} on another host. `local` has to be "
                "on each host's own tmpfs or disk."
            )

    def hang_up(self) -> None:
        """After a load, which may have connected to every host."""
        if self._client:
            self._client.hang_up()

    def close(self) -> None:
        self._resources.close()

    def _move_in(self, root: Location, stack: ExitStack) -> _Place:
        with suppress(FullError):  # a job has to be able to resume all the same
            self.folder.make(root)
            stack.callback(self.folder.hold(self.job, self.group.rank).close)
        return _Place(this_kernel(), this_network(), place_of(self.folder.path))

    def _check_folder(self) -> None:
        if self.is_first_on_host:
            self.check_folder_is_own()
            if self.folder.is_in_use(self.job):
                message = f"a process of another job is still at work in {self.folder.path}. End it first."
                raise RootInUseError(message, file=self.folder.path)

    def _connect(self, is_one_machine: bool, stack: ExitStack) -> None:
        from mindformers_ckpt.store.curve import JobKey
        from mindformers_ckpt.store.peer import PeerClient, PeerServer

        key = from_first_rank(self.group, JobKey.generate, JobKey)

        def listen() -> list[bytes]:
            with suppress(StorageError):  # only a resume in which every rank reads from this one needs so many
                make_room_for_sockets(2 * self.group.size)
            address = "127.0.0.1" if is_one_machine else own_address()
            self._server = server = PeerServer(address, key, self._offers, self.patience)
            stack.callback(server.close)
            self._client = PeerClient(key, self.patience)
            stack.callback(self._client.close)
            return [server.endpoint.encode()]

        def greet() -> None:
            for rank in self.replica_peers:
                try:
                    (self.at(rank) / RECORD).stat()
                except StorageError as error:
                    raise StorageError(
                        f"{error}. That is rank {rank}. With `local`, the hosts have to reach each other by TCP; set "
                        f"{ADDRESS_VARIABLE} on each to the address that the others should use."
                    ) from None

        blobs, by_rank = share(self.group, listen)
        self._endpoints = [blobs[index].decode() for (index,) in by_rank]
        together(self.group, greet)


def replica_peers_of(rank: int, ranks_on: Sequence[Sequence[int]]) -> list[int]:
    """The ranks whose copies this one keeps. The hosts form a ring, and each keeps those of the one before it."""
    host = next(number for number, ranks in enumerate(ranks_on) if rank in ranks)
    own = ranks_on[host]
    return list(ranks_on[host - 1][own.index(rank) :: len(own)]) if len(ranks_on) > 1 else []
