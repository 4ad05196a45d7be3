"""Pipeline stages as an observer sees them: groups of ranks that hold the same layers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby

from msgspec import Struct

from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.layout.shard import MODEL

_LAYER = re.compile(r"(?:(.*?)\.)??([0-9]{1,9})\.")


class Stage(Struct, frozen=True):
    ranks: list[int]
    layers: dict[str, list[int]]  # by stack, such as "decoder.layers"
    modules: list[str]  # those outside any layer


def layer_of(name: str) -> tuple[str, int] | None:
    """The first number in a name, and the stack that it counts in."""
    found = _LAYER.match(name)
    return (found[1] or "", int(found[2])) if found else None


def holders_of(job: JobLayout) -> dict[str, frozenset[int]]:
    weights = [tensor for tensor in job.tensors if tensor.role == MODEL]
    ranks = {
        layouts: frozenset(rank for index in layouts for mesh in job.layouts[index].meshes for rank in mesh)
        for layouts in {tensor.layouts for tensor in weights}
    }
    return {tensor.name: ranks[tensor.layouts] for tensor in weights}


def find_stages(holders: Mapping[str, frozenset[int]]) -> list[Stage]:
    """Takes the ranks that hold each weight."""
    parts: dict[frozenset[int], set[tuple[str, int]]] = defaultdict(set)
    for name, ranks in holders.items():
        parts[ranks].add(layer_of(name) or (name.rpartition(".")[0] or name, -1))
    groups_of: dict[int, tuple[frozenset[int], ...]] = defaultdict(tuple)
    for ranks in parts:
        for rank in ranks:
            groups_of[rank] += (ranks,)
    held = {groups: frozenset().union(*(parts[ranks] for ranks in groups)) for groups in set(groups_of.values())}
    stages: dict[frozenset[tuple[str, int]], list[int]] = defaultdict(list)
    for rank in sorted(groups_of):
        stages[held[groups_of[rank]]].append(rank)
    return [_stage(ranks, sorted(own)) for own, ranks in stages.items()]


def as_ranges(numbers: Iterable[int]) -> str:
    """Such as "0-3,8", from ascending numbers."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _stage(ranks: list[int], parts: list[tuple[str, int]]) -> Stage:
    layers: dict[str, list[int]] = {}
    for stack, number in parts:
        if number >= 0:
            layers.setdefault(stack, []).append(number)
    return Stage(ranks, layers, [module for module, number in parts if number < 0])
