"""A step's files and the layout that wrote them, from its index alone."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.mindformers.ranks import read_saved_ranks
from mindformers_ckpt.formats.mindformers.reader import MindFormersCheckpoint
from mindformers_ckpt.formats.mindspore.reader import MindSporeCheckpoint
from mindformers_ckpt.formats.native.manifest import Manifest, read_manifest
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.pytorch.contents import chunked_part, writers_of
from mindformers_ckpt.formats.pytorch.opening import is_pytorch
from mindformers_ckpt.formats.pytorch.source import ChunkedSource
from mindformers_ckpt.formats.pytorch.trainer import with_trainer_state
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.offline.stages import Stage, find_stages, holders_of
from mindformers_ckpt.root.catalog import is_native
from mindformers_ckpt.root.opening import is_mindspore, list_existing, open_folder
from mindformers_ckpt.store.location import Location


class SavedLayout(Struct, frozen=True):
    world_size: int
    stages: list[Stage]
    mesh: Shape  # the one that most tensors are on; empty if none is sharded


class StoredFile(NamedTuple):
    rank: int | None  # None for the files of the index
    nbytes: int | None  # None if the index does not say


class Survey(NamedTuple):
    format: str
    layout: SavedLayout
    files: dict[str, StoredFile]  # those that should be there
    listing: list[str]  # those that are
    lacks_optimizer: bool = False
    source: Source | None = None  # whose step and optimizer no file's name shows

    @property
    def missing(self) -> list[str]:
        return sorted(self.files.keys() - self.listing)


def survey(folder: Location) -> Survey:
    listing = list_existing(folder)
    if is_native(listing):
        return _survey_native(read_manifest(folder), listing)
    if is_mindspore(folder, listing) or is_pytorch(folder, listing):
        return survey_opened(open_folder(folder))
    # MindFormers cannot resume a step without it.
    files = {paths.COMMON: StoredFile(None, None)} if paths.step_of(folder.name) is not None else {}
    if paths.METADATA in listing:
        saved = read_saved_ranks(folder, listing)
        world_size = 1 + max(
            (rank for ranks in (*saved.holders.values(), saved.writers.values()) for rank in ranks), default=0
        )
        layout = SavedLayout(world_size, find_stages(saved.holders), _commonest(saved.meshes))
        files |= {name: StoredFile(rank, None) for name, rank in saved.writers.items()}
        return Survey(MindFormersCheckpoint.format, layout, files, listing, saved.lacks_optimizer)
    source = open_folder(folder)
    stages = find_stages({name: frozenset([0]) for name, info in source.tensors.items() if info.role == MODEL})
    files |= dict.fromkeys(source.file_names(), StoredFile(0, None))
    whole = with_trainer_state(source)
    if state := chunked_part(whole):
        files |= dict.fromkeys(writers_of(state), StoredFile(0, None))
    return Survey(source.format, SavedLayout(1, stages, ()), files, listing, source=whole if state else None)


def survey_opened(source: Source) -> Survey:
    """Opening MindSpore's files takes long, and has found out all that there is to know."""
    if isinstance(source, ChunkedSource):
        return _survey_pytorch(source)
    if not isinstance(source, MindSporeCheckpoint):
        return survey(source.location)
    holders = {name: source.holders(name) for name, info in source.tensors.items() if info.role == MODEL}
    layout = SavedLayout(1 + max(source.writers.values()), find_stages(holders), _commonest(source.meshes))
    folder = source.files.folder
    sizes = folder.store.each(lambda name: tree_bytes(folder / name), source.writers)
    files = {name: StoredFile(rank, size) for (name, rank), size in zip(source.writers.items(), sizes, strict=True)}
    return Survey(source.format, layout, files, list(files), source=source)


def describe_job(job: JobLayout) -> SavedLayout:
    mesh = _commonest(job.layouts[tensor.layouts[0]].sharding.mesh_shape for tensor in job.tensors)
    return SavedLayout(job.world_size, find_stages(holders_of(job)), mesh)


def bytes_by_rank(folder: Location, found: Survey) -> list[int]:
    written = [0] * found.layout.world_size
    for name, (rank, nbytes) in found.files.items():
        if rank is not None:
            written[rank] += tree_bytes(folder / name) if nbytes is None else nbytes
    return written


def tree_bytes(path: Location) -> int:
    """Zero for what is gone: a running job may remove it at any time."""
    info = path.stat()
    return sum(path.files().values()) if info and info.is_folder and not info.is_link else info.nbytes if info else 0


def _survey_pytorch(source: ChunkedSource) -> Survey:
    """Its index does not say which ranks held a tensor, only which one wrote it."""
    whole, folder = with_trainer_state(source), source.files.folder
    writers = writers_of(source) | writers_of(chunked_part(whole) or source)
    infos = dict(zip(writers, folder.store.each(lambda name: (folder / name).stat(), writers), strict=True))
    files = {name: StoredFile(writers[name], info.nbytes if info else 0) for name, info in infos.items()}
    ranks = frozenset(range(1 + max(writers.values(), default=0)))
    stages = find_stages({name: ranks for name, info in source.tensors.items() if info.role == MODEL})
    layout = SavedLayout(len(ranks), stages, ())
    return Survey(source.format, layout, files, [name for name, info in infos.items() if info], source=whole)


def _survey_native(manifest: Manifest, listing: list[str]) -> Survey:
    job = manifest.assignment.job
    files = {str(name): StoredFile(None, record.nbytes) for name, record in manifest.files.sidecars.items()}
    files |= {name: StoredFile(file.rank, file.nbytes) for name, file in manifest.records().items()}
    return Survey(NativeCheckpoint.format, describe_job(job), files, listing)


def _commonest(meshes: Iterable[Shape]) -> Shape:
    return next((mesh for mesh, _ in Counter(meshes).most_common() if prod(mesh) > 1), ())
