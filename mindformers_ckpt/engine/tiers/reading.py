"""Loads a local step from the nearest intact copies of its files."""

import gc
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from mindformers_ckpt.engine.collectives import gather
from mindformers_ckpt.engine.load.fallback import LocalResult
from mindformers_ckpt.engine.load.loader import Loaded, Loader
from mindformers_ckpt.engine.tiers.discovery import LocalStep, Survey
from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.engine.visibility import SeenFiles
from mindformers_ckpt.errors import CheckpointError, DamagedCheckpointError, DivergedError, StorageError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.store.interface import Buffer, Info, NotFoundError, RangeReader
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.read_only import ReadOnlyStore

logger = logging.getLogger("mindformers_ckpt")


def load_best(found: Survey, hosts: Hosts, loader: Loader) -> LocalResult:
    """Collective. Try the local steps that are at least as good as the root's best, newest first."""
    root, skipped = loader.request.path, dict(found.unreadable)
    for step in found.steps:
        assert found.parent
        label, is_in_root = f"local step {step.summary.progress.step}", step.summary.attempt == found.head_attempt
        if step.summary.attempt not in found.to_try:
            if step.summary.divergence:
                skipped[label] = f"{label} has diverged: {step.summary.divergence}"
            elif not step.summary.has_optimizer and not is_in_root:
                skipped[label] = f"{label} holds no optimizer state"
            continue
        try:
            if step.lost_ranks:
                raise DamagedCheckpointError(f"no host of this job has the part of rank {some_of(step.lost_ranks)}")
            loaded = _load(step, hosts, loader)
        except (DamagedCheckpointError, StorageError) as error:
            if is_in_root:
                break
            if isinstance(error, StorageError):
                raise
            skipped[label] = f"{label} is not whole: {error}"
        else:
            return LocalResult(loaded._replace(summary=replace(step.summary, lineage=found.parent)), skipped)
        finally:
            hosts.hang_up()
    if not found.has_work:
        return LocalResult(None, skipped)
    have_diverged = not found.unreadable and all(step.summary.divergence for step in found.steps)
    message = (
        f"{root} has no step yet, and no local step can be resumed: {'; '.join(skipped.values())}. Start the job on "
        f"the hosts that it had, or delete {root / paths.LOCAL_RECORD} to start from scratch."
    )
    return LocalResult(None, skipped, (DivergedError if have_diverged else DamagedCheckpointError)(message, file=root))


def _load(step: LocalStep, hosts: Hosts, loader: Loader) -> Loaded:
    """Each failure strikes one copy of one file off, on all ranks alike, until the step loads or a file has none."""
    root = loader.request.path
    unreachable: StorageError | None = None
    while True:
        store = _NearestCopies(step, hosts)
        folder = Location(store, store.folder, root.plain_store, root.storage_options)  # which a base is found by
        try:
            loaded = loader.fill(loader.check(folder, SeenFiles()))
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


class _NearestCopies(ReadOnlyStore):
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
