"""Strategy files, in which MindSpore's compiler records how it has cut each parameter of one pipeline stage."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from mindformers_ckpt.errors import DamagedCheckpointError, LayoutError, UnsupportedFormatError
from mindformers_ckpt.formats.mindspore.protobuf import Field, MalformedError, Messages, only
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.sharding import MAX_RANKS, read_sharding
from mindformers_ckpt.store.interface import NotFoundError, reading
from mindformers_ckpt.store.location import Location

FOLDER = "strategy"
MAX_STRATEGY_BYTES = 256 << 20

_FILE = re.compile(r"(?!\.).*\.(ckpt|json)", re.IGNORECASE)
_NAMED_FILE = re.compile(r"(?!\.).*strategy(?!.*-\d+_\d+\.).*\.(ckpt|json)", re.IGNORECASE)
_STAGE_PREFIX = re.compile(r"([0-9]{1,7})-(.+)", re.DOTALL)  # in a file that merges those of several stages


class Cut(Struct, frozen=True):
    """One parameter's entry, under the names that a JSON strategy file uses."""

    dev_matrix: Shape
    tensor_map: tuple[int | Shape, ...]
    opt_weight_shard_size: int = 0  # how many replicas share the first dim out between them; -1 is all of them
    field: int = 0
    indices_offset: Shape = ()
    tensor_shape: Shape = ()  # only JSON files state it


class Pieces(NamedTuple):
    fragments: Shape  # along each dim
    of_rank: list[int]  # the piece, numbered row-major, that each rank of a stage holds
    shape: Shape  # of the whole tensor, or empty if the file does not say


class _Stage(Struct):
    stage: Annotated[int, Meta(ge=0, lt=MAX_RANKS)] = 0


class _StrategyFile(Struct):
    parallel_layout_item: dict[str, Cut]
    parallel_strategy_item: dict[str, _Stage] = {}


def is_strategy_file(name: str) -> bool:
    return _NAMED_FILE.fullmatch(name) is not None


def find_strategy_files(job: Location, rank_folders: Sequence[str]) -> list[Location]:
    """Return those nearest to `job`, which holds the rank folders. MindFormers has them in `strategy` beside it."""

    def listed(folder: Location, pattern: re.Pattern[str]) -> list[Location]:
        with suppress(NotFoundError):
            return [folder / name for name in sorted(folder.list()) if pattern.fullmatch(name)]
        return []

    def in_ranks(folder: Location, pattern: re.Pattern[str]) -> list[Location]:
        found = folder.store.each(lambda name: listed(folder / name, pattern), rank_folders)
        return [path for paths in found for path in paths]

    def places() -> Iterator[list[Location]]:
        for folder in (job, job.parent):
            yield listed(folder / FOLDER, _FILE) or in_ranks(folder / FOLDER, _FILE)
            yield listed(folder, _NAMED_FILE) or (in_ranks(job, _NAMED_FILE) if folder == job else [])

    return next(filter(None, places()), [])


class Strategy:
    """All of a job's strategy files as one. They may be those of its ranks, one that merges them, or both."""

    def __init__(self, files: Sequence[Location]) -> None:
        self.folder = files[0].parent
        self.cuts: dict[str, dict[int, Cut]] = {}  # by name, then by stage
        self.stages: set[int] = set()
        self._pieces: dict[tuple[Cut, int], Pieces] = {}
        distinct: dict[bytes, Location] = {}  # all the ranks of a stage write much the same file
        with reading():
            self.folder.store.each(lambda path: distinct.setdefault(bytes(path.get(MAX_STRATEGY_BYTES)), path), files)
        origins: dict[tuple[str, int], Location] = {}
        for content, path in sorted(distinct.items(), key=lambda item: item[1].key):
            for stage, name, cut in self._entries(content, path):
                first = origins.setdefault((name, stage), path)
                if self.cuts.setdefault(name, {}).setdefault(stage, cut) != cut:
                    raise LayoutError(
                        f"{first} and {path} cut {name!r} differently, so they are from two jobs. Keep only the "
                        "strategy files of the job that saved the checkpoint.",
                        file=path,
                        tensor=name,
                    )

    @cached_property
    def meshes(self) -> list[Shape]:
        return [cut.dev_matrix for by_stage in self.cuts.values() for cut in by_stage.values()]

    @cached_property
    def stage_size(self) -> int:
        """The number of ranks in each stage."""
        if len(sizes := {prod(mesh) for mesh in self.meshes if mesh} or {1}) > 1 or min(sizes) < 1:
            raise LayoutError(
                f"the strategy files in {self.folder} are for stages of {sorted(sizes)} ranks, so they are from "
                "several jobs. Keep only those of the job that saved the checkpoint.",
                file=self.folder,
            )
        return sizes.pop()

    def pieces(self, name: str, stage: int, ndim: int) -> Pieces:
        key = self.cuts[name][stage], ndim
        if key not in self._pieces:
            self._pieces[key] = self._place(_folded(*key), ndim, name)
        return self._pieces[key]

    def _place(self, cut: Cut, ndim: int, name: str) -> Pieces:
        where = f"the strategy of {name!r} in {self.folder}"
        if cut.field or cut.indices_offset:
            raise UnsupportedFormatError(
                f"{where} splits it by hand or by field. Merge it with mindspore.merge_sliced_parameter.",
                file=self.folder,
                tensor=name,
            )
        try:
            sharding = read_sharding(cut.dev_matrix or (self.stage_size,), cut.tensor_map)
        except LayoutError as error:
            raise DamagedCheckpointError(f"{where} is damaged: {error}", file=self.folder, tensor=name) from None
        ranks = sharding.arrange([range(self.stage_size)])[0]  # by piece, then by replica
        replicas, fragments = ranks.shape[1], list(sharding.fragments(ndim))
        shares = replicas if cut.opt_weight_shard_size == -1 else cut.opt_weight_shard_size or 1
        is_cut = shares > 1 or sharding.piece_count > 1
        if shares < 1 or replicas % shares or (is_cut and (not ndim or len(cut.tensor_map) not in (0, ndim))):
            raise LayoutError(
                f"{where} does not fit its {ndim} dims, so it may be from another job", file=self.folder, tensor=name
            )
        if not is_cut:
            return Pieces((1,) * ndim, [0] * self.stage_size, cut.tensor_shape)
        # Optimizer parallelism cuts the first dim once more, among neighbouring replicas.
        row, column = np.divmod(np.arange(len(ranks))[:, None], columns := prod(fragments[1:]))
        of_rank = np.empty(self.stage_size, int)
        of_rank[ranks] = (row * shares + np.arange(replicas) % shares) * columns + column
        return Pieces((fragments[0] * shares, *fragments[1:]), of_rank.tolist(), cut.tensor_shape)

    def _entries(self, content: bytes, path: Location) -> Iterator[tuple[int, str, Cut]]:
        try:
            if path.name.lower().endswith(".json"):
                parsed = msgspec.json.decode(content.decode("utf-8-sig"), type=_StrategyFile, strict=False)
            else:
                parsed = _parse_protobuf(content)
        except (MalformedError, *JSON_ERRORS) as error:
            message = f"{path} is damaged, or is not a strategy file: {error}"
            raise DamagedCheckpointError(message, file=path) from None
        stages = {item.stage for item in parsed.parallel_strategy_item.values()}
        for name, cut in parsed.parallel_layout_item.items():
            if merged := _STAGE_PREFIX.fullmatch(name):
                stage, name = int(merged[1]), merged[2]
            elif len(stages) == 1:
                (stage,) = stages
            else:
                raise DamagedCheckpointError(f"{path} does not say which stage {name!r} is in", file=path, tensor=name)
            self.stages.add(stage)
            yield stage, name, cut


def _folded(cut: Cut, ndim: int) -> Cut:
    """Where several axes cut one dim, a JSON file gives each but the last a dim of its own, which it cuts to 1."""
    if not ndim < len(cut.tensor_shape) == len(cut.tensor_map):
        return cut
    sizes = dict(enumerate(reversed(cut.dev_matrix)))
    dims: list[list[tuple[int, int]]] = [[]]
    for axis, length in zip(cut.tensor_map, cut.tensor_shape, strict=True):
        if not isinstance(axis, int):
            return cut
        dims[-1].append((axis, length))
        dims += [] if sizes.get(axis) == length else [[]]
    dims = list(filter(None, dims))
    tensor_map = tuple(tuple(axis for axis, _ in dim) for dim in dims)
    shape = tuple(prod(length for _, length in dim) for dim in dims)
    return replace(cut, tensor_map=tensor_map, tensor_shape=shape) if len(dims) == ndim else cut


def _parse_protobuf(content: bytes) -> _StrategyFile:
    messages = Messages(lambda start, nbytes: content[start : start + nbytes], len(content), len(content))

    def lists(fields: list[Field]) -> list[Shape]:
        return [messages.numbers(messages.grouped(field).get(1, [])) for field in fields]

    def number(fields: dict[int, list[Field]], key: int) -> int:
        return (0, *messages.numbers(fields.get(key, [])))[-1]

    parsed, known = _StrategyFile({}), dict[bytes, Cut]()
    for kind, item in messages.fields(messages.whole):
        if kind == 1 and isinstance(item, int):  # the format's version
            continue
        if kind not in (2, 3):
            raise MalformedError("it has an entry of an unknown kind")
        pair = messages.grouped(item)
        name, body = messages.text(only(pair, 1, "name")), only(pair, 2, "value")
        if kind == 2:  # an operator, which says what stage this is
            parsed.parallel_strategy_item[name] = _Stage(number(messages.grouped(body), 1))
            continue
        raw = messages.bytes_at(body.start, len(body)) if isinstance(body, range) else b""
        if raw not in known:  # thousands of parameters share a few layouts
            layout = messages.grouped(body)
            mesh, maps = lists([only(layout, 1, "mesh")])[0], lists(layout.get(2, []))
            # Where several axes cut one dim, each dim has a list of its own, and an empty list may follow.
            tensor_map = maps[0] if len(maps) == 1 else tuple(filter(None, maps))
            offsets = sum(lists(layout.get(4, [])), ())
            known[raw] = Cut(mesh, tensor_map, number(layout, 7), number(layout, 5), offsets)
        parsed.parallel_layout_item[name] = known[raw]
    if not content:
        raise MalformedError("it is empty")
    return parsed
