"""Which ranks held and wrote what, by MindFormers' metadata.json. Loading needs none of this."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.mindformers.reader import MAX_METADATA_BYTES, read_json
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.sharding import MAX_RANKS
from mindformers_ckpt.store.location import Location

_Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]


class _Layout(Struct, gc=False):
    device_matrix: Shape
    rank_list: tuple[_Rank, ...] | None = None


class _Tensor(Struct, gc=False):
    layout: _Layout | None = None


class _Location(Struct, gc=False):
    file_name: str
    storage_rank: _Rank = 0
    rank_group: tuple[_Rank, ...] | None = None


class _Metadata(Struct):
    state_dict_metadata: dict[str, _Tensor]
    storage_data: dict[str, list[_Location]]


class SavedRanks(NamedTuple):
    holders: dict[str, frozenset[int]]  # of each weight
    meshes: list[Shape]
    writers: dict[str, int]  # of each file, those of replicas included
    lacks_optimizer: bool  # its files are listed, but none is there, as after no_save_optim in 2.0.0


def read_saved_ranks(folder: Location, listing: list[str]) -> SavedRanks:
    metadata = read_json(folder / paths.METADATA, _Metadata, MAX_METADATA_BYTES)
    name_of = {f"({name!r}": name for name in metadata.state_dict_metadata}
    writers: dict[str, int] = {}
    holders: dict[str, set[int]] = {}
    for key, locations in metadata.storage_data.items():
        name = name_of.get(key.rpartition(", (")[0])
        for location in locations:
            writers[location.file_name] = location.storage_rank
            if name is not None and not paths.is_optimizer_file(location.file_name):
                holders.setdefault(name, set()).update(location.rank_group or (), (location.storage_rank,))
    layouts = {name: tensor.layout for name, tensor in metadata.state_dict_metadata.items() if tensor.layout}
    for name in holders.keys() & layouts.keys():
        holders[name].update(layouts[name].rank_list or ())
    is_listed, is_there = (any(map(paths.is_optimizer_file, files)) for files in (writers, listing))
    return SavedRanks(
        {name: frozenset(ranks) for name, ranks in holders.items()},
        [layout.device_matrix for layout in layouts.values()],
        {file: rank for file, rank in writers.items() if is_there or not paths.is_optimizer_file(file)},
        is_listed and not is_there,
    )
