"""Finding the newest local step that is whole among all hosts, and loading it from the nearest intact copies."""

import gc
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec import Struct

from mindformers_ckpt.engine.collectives import gather, share
from mindformers_ckpt.engine.load.fallback import NearerResult
from mindformers_ckpt.engine.load.loader import Loaded, Loader
from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.engine.visibility import SeenFiles
from mindformers_ckpt.errors import CheckpointError, DamagedCheckpointError, DivergedError, StorageError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.root.local_folder import Part, PartName
from mindformers_ckpt.root.local_line import Standing, read_standing
from mindformers_ckpt.store.interface import Buffer, DeniedError, Info, NotFoundError, RangeReader, Store, Upload
from mindformers_ckpt.store.location import Location

logger = logging.getLogger("mindformers_ckpt")


class _Holdings(Struct):
    parts: list[Part]
    standing: Standing | None = None
    damage: str | None = None  # to the root's record


class _Copy(NamedTuple):
    host: int
    part: PartName


@dataclass
class LocalStep:
    """A local step, and where each of its files is. Every rank has the same."""

    summary: Summary
    copies: dict[str, list[_Copy]] = field(default_factory=lambda: defaultdict(list))
    ranks: set[int] = field(default_factory=set)

    @property
    def lost_ranks(self) -> list[int]:
        return sorted(set(range(self.summary.world_size)) - self.ranks)

    @property
    def is_unfinished_first(self) -> bool:
        """Whether this may be a job's first save, cut short while it was committed."""
        has_no_copies = len(self.copies[paths.MANIFEST]) == len(self.ranks)
        return self.summary.lineage.sequence == 1 and bool(self.lost_ranks) and has_no_copies

    def nearest(self, name: str, host: int) -> _Copy | None:
        """A host takes its own copy. Those that have none spread over the others'."""
        copies = self.copies.get(name)
        return next((copy for copy in copies if copy.host == host), copies[host % len(copies)]) if copies else None


class Survey(NamedTuple):
    """What all hosts hold of a root."""

    steps: list[LocalStep]  # those that carry the root on, whole or not, newest first
    standing: Standing | None
    unreadable: dict[str, str]  # steps that may be newer still, and why that cannot be told

    @property
    def has_work(self) -> bool:
        return bool(self.unreadable) or not all(step.is_unfinished_first for step in self.steps)

    @property
    def step_beyond_root(self) -> int | None:
        """The newest step that is healthy and whole, unless that is the root's latest."""
        usable = (step.summary for step in self.steps if not step.lost_ranks and not step.summary.divergence)
        newest = next(usable, None)
        is_beyond = newest and self.standing and newest.attempt != self.standing.head_attempt
        return newest.progress.step if newest and is_beyond else None


def survey(hosts: Hosts, root: Location) -> Survey:
    """Collective."""

    def holdings() -> list[bytes]:
        parts = hosts.folder.parts() if hosts.is_first_on_host else []
        try:
            held = _Holdings(parts, None if hosts.group.rank else read_standing(root))
        except DamagedCheckpointError as error:
            held = _Holdings(parts, damage=str(error))
        return [msgspec.msgpack.encode(held)]

    blobs, by_rank = share(hosts.group, holdings)
    by_host = [msgspec.msgpack.decode(blobs[by_rank[ranks[0]][0]], type=_Holdings) for ranks in hosts.ranks_on]
    standing, steps = by_host[0].standing, dict[int, LocalStep]()
    for host, held in enumerate(by_host):
        for part in held.parts:
            if standing and part.summary and (number := standing.number_of(part.summary)) is not None:
                step = steps.setdefault(number, LocalStep(part.summary))
                step.ranks.add(part.name.rank)
                for name in part.files:
                    step.copies[name].append(_Copy(host, part.name))
    newest, damage = max((step.summary.progress.step for step in steps.values()), default=-1), by_host[0].damage
    unreadable = {
        (label := f"local step {part.name.step}"): f"{label} cannot be used: {damage or 'its manifest is damaged'}"
        for held in by_host
        for part in held.parts
        if damage or (standing and not part.summary and part.name.step > newest)
    }
    return Survey([steps[number] for number in sorted(steps, reverse=True)], standing, unreadable)


def load_newest(hosts: Hosts, loader: Loader, overwritten: set[str]) -> NearerResult:
    """Collective. Try the local steps that are not older than the root's latest."""
    root = loader.request.path
    steps, standing, unreadable = found = survey(hosts, root)
    skipped = dict(unreadable)
    for position, step in enumerate(steps):
        assert standing
        label, is_in_root = f"local step {step.summary.progress.step}", step.summary.attempt == standing.head_attempt
        if step.summary.divergence:
            skipped[label] = f"{label} has diverged: {step.summary.divergence}"
            continue
        if _gives_way(step, steps[position + 1 :], hosts, loader):
            skipped[label] = f"{label} holds no optimizer state"
            continue
        try:
            if step.lost_ranks:
                raise DamagedCheckpointError(f"no host of this job has the part of rank {some_of(step.lost_ranks)}")
            loaded = _load(step, hosts, loader, overwritten)
        except (DamagedCheckpointError, StorageError) as error:
            if is_in_root:
                break
            if isinstance(error, StorageError):
                raise
            skipped[label] = f"{label} is not whole: {error}"
        else:
            return NearerResult(
                loaded._replace(summary=msgspec.structs.replace(step.summary, lineage=standing.parent)), skipped
            )
        finally:
            hosts.hang_up()
    if not found.has_work:
        return NearerResult(None, skipped)
    kind = (
        DivergedError if not unreadable and all(step.summary.divergence for step in steps) else DamagedCheckpointError
    )
    message = (
        f"{root} has no step yet, and no local step can be resumed: {'; '.join(skipped.values())}. Start the job on "
        f"the hosts that it had, or delete {root / paths.LOCAL_LINE} to start from scratch."
    )
    return NearerResult(None, skipped, kind(message, file=root))


def _gives_way(step: LocalStep, older: Sequence[LocalStep], hosts: Hosts, loader: Loader) -> bool:
    """Collective. Whether the job needs an optimizer's state, which this step lacks and an older one was kept for."""
    if step.summary.has_optimizer or not any(one.summary.has_optimizer for one in older):
        return False
    is_needed = loader.request.state.has_optimizer and not loader.request.options.weights_only
    return bool(gather(hosts.group, lambda: [is_needed], 1).any())


def _load(step: LocalStep, hosts: Hosts, loader: Loader, overwritten: set[str]) -> Loaded:
    """Each failure strikes one copy of one file off, on all ranks alike, until the step loads or a file has none."""
    root = loader.request.path
    unreachable: StorageError | None = None
    while True:
        store = _NearestCopies(step, hosts)
        folder = Location(store, store.folder, root.plain_store, root.storage_options)  # which a base is found by
        try:
            checked = loader.check(folder, SeenFiles(), overwritten)
            overwritten.update(checked.matches)
            loaded = loader.fill(checked)
        except (DamagedCheckpointError, StorageError) as error:
            name = (error.file or "").rpartition("/")[2]
            if copy := step.nearest(name, hosts.host_of[error.rank or 0]):
                step.copies[name].remove(copy)
            unreachable = error if isinstance(error, StorageError) else unreachable
            if not copy or not step.copies[name]:
                raise (unreachable or error) from None  # a copy that could not be read may be intact
            if hosts.group.rank == 0:
                logger.warning("Taking another copy of local step %d: %s", step.summary.progress.step, error)
        except CheckpointError as error:
            error.step = step.summary.progress.step
            raise
        else:
            used_a_peer = gather(hosts.group, lambda: [store.used_a_peer], 1).any()  # noqa: B023
            loaded.report.tier = "peer" if used_a_peer else "local"
            return loaded
        gc.collect()  # the failure's traceback holds that load's buffers, in a cycle


class _NearestCopies(Store):
    """One local step as a folder that can only be read, though its files lie on many hosts."""

    def __init__(self, step: LocalStep, hosts: Hosts) -> None:
        self._step, self._hosts = step, hosts
        self.folder = (hosts.folder.path / paths.step_folder(step.summary.progress.step)).key
        self.limits = hosts.folder.path.store.limits
        self.used_a_peer = False  # for weights or optimizer state

    def url(self, key: str) -> str:
        return str(self._file(key) or f"/{key}")

    def open(self, key: str) -> RangeReader:
        if (file := self._file(key)) is None:
            raise NotFoundError(f"no host has /{key}", file=f"/{key}")
        is_watched = file.store is not self._hosts.folder.path.store and key.endswith(".safetensors")
        return _NotedReader(file.open(), self) if is_watched else file.open()

    def list(self, key: str) -> Sequence[str]:
        if key != self.folder:
            raise NotFoundError(f"/{key} does not exist", file=f"/{key}")
        return [name for name, copies in self._step.copies.items() if copies]

    def stat(self, key: str) -> Info | None:
        return Info(is_folder=True) if key == self.folder else file.stat() if (file := self._file(key)) else None

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        raise self._read_only(key)

    def put(self, key: str, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        raise self._read_only(key)

    def delete(self, key: str) -> None:
        raise self._read_only(key)

    def _read_only(self, key: str) -> DeniedError:
        return DeniedError(f"{self.url(key)} belongs to a local step, which can only be read", file=self.url(key))

    def _file(self, key: str) -> Location | None:
        (folder, _, name), hosts = key.rpartition("/"), self._hosts
        if folder != self.folder or (copy := self._step.nearest(name, hosts.host)) is None:
            return None
        servers = hosts.ranks_on[copy.host]
        holder = hosts.folder.path if copy.host == hosts.host else hosts.at(servers[hosts.group.rank % len(servers)])
        return holder / str(copy.part) / name


class _NotedReader(RangeReader):
    """Notes that tensors were read from a peer. Headers do not count, and are read without `for_range`."""

    def __init__(self, file: RangeReader, store: _NearestCopies) -> None:
        self._file, self._store = file, store

    def size(self) -> int:
        return self._file.size()

    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        return self._file.read_into(buffers, offset)

    def for_range(self, start: int, end: int, *, shared: bool) -> tuple[RangeReader, bool]:
        self._store.used_a_peer = True
        return self._file, True
