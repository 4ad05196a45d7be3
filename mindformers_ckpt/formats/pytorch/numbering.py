"""Telling which weight is meant by each number in an optimizer's state dict.

`Optimizer.load_state_dict` goes by position, and so does this where the job's optimizer has all of the weights. A stage
of a pipeline has only some, and a tool has no optimizer. Then each stored group is taken to follow the model's order,
and the shapes of its state have to leave no choice.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from mindformers_ckpt.formats.pytorch.job import OptimizerGroups
from mindformers_ckpt.formats.pytorch.optimizers import Parameter, SavedOptimizer
from mindformers_ckpt.layout.box import Shape

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def by_position(saved: SavedOptimizer, own: OptimizerGroups, shapes: Mapping[str, Shape]) -> list[str] | None:
    """Return the job's name for each parameter, if its optimizer has the same groups."""
    if list(map(len, saved.groups)) != list(map(len, own.groups)):
        return None
    names = [name for group in own.groups for name in group]
    pairs = zip(saved.parameters, names, strict=True)
    return names if all(name not in shapes or _fits(one, shapes[name]) for one, name in pairs) else None


def by_shapes(saved: SavedOptimizer, shapes: Mapping[str, Shape]) -> list[str] | None:
    """Return the name of each parameter if only one choice fits. `shapes` are the weights', in the model's order."""
    free, named = dict(shapes), dict[int, list[str]]()
    while len(named) < len(saved.groups):
        count = len(named)
        for number, group in enumerate(saved.groups):
            if number not in named and (names := _only_choice(group, free)) is not None:
                named[number] = names
                for name in names:
                    del free[name]
        if len(named) == count:
            return None
    return [name for number in sorted(named) for name in named[number]]


def agrees_with(saved: SavedOptimizer, names: Sequence[str], own: OptimizerGroups) -> bool:
    """Whether weights that share a group both there and in the job's optimizer have the same order in both."""
    rest = iter(names)
    for group in saved.groups:
        places = {name: place for place, name in enumerate(islice(rest, len(group)))}
        orders = ([places[name] for name in own_group if name in places] for own_group in own.groups)
        if any(order != sorted(order) for order in orders):
            return False
    return True


def in_model_order(names: Iterable[str]) -> list[str]:
    """Put the layers in the order of their numbers. Ranks list theirs in turn, which an interleaved pipeline mixes."""
    first_seen: dict[str, int] = {}

    def place(name: str) -> tuple[int, int]:
        number = _NUMBER.search(name)
        stem = name[: number.start()] if number else name
        return first_seen.setdefault(stem, len(first_seen)), int(number[0]) if number else 0

    return sorted(names, key=place)


def _only_choice(group: list[Parameter], free: dict[str, Shape]) -> list[str] | None:
    """There is one choice if taking the first weight that fits gives the same as taking the last."""
    first = _first_choice(group, free.items())
    last = _first_choice(group[::-1], reversed(free.items()))
    return first if len(first) == len(group) and first == last[::-1] else None


def _first_choice(group: list[Parameter], weights: Iterable[tuple[str, Shape]]) -> list[str]:
    names: list[str] = []
    for name, shape in weights:
        if len(names) < len(group) and _fits(group[len(names)], shape):
            names.append(name)
    return names


def _fits(parameter: Parameter, shape: Shape) -> bool:
    return parameter.shape in (None, shape)
