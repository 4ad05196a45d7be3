"""Finding the weight that each Parameter of an optimizer belongs to, whatever either is called by now.

MindSpore names state after its weight once, when the optimizer is built. Wrapping or renumbering later renames one and
not the other. So this goes by what does not change: which weight a Parameter was cloned from, its place in a tuple that
has one entry for each weight, and the keys under which the optimizer first filed both.
"""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mindspore as ms

from mindformers_ckpt.layout.names import weight_of
from mindformers_ckpt.runtimes.mindspore import cells, optimizers

_CACHE = "_mindformers_ckpt_owners"
_REDUCED_DIMS = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}  # AdaFactor's means over one dim of a weight


class Owner(NamedTuple):
    weight: Any
    kind: str  # such as "adam_m"
    reduced_dim: int | None  # counted from the end, if the state is a mean over that dim of the weight


def owners_of(optimizer: Any, state: Sequence[Any]) -> dict[int, Owner]:
    """The owner of each of the `state` Parameters that has one, by that Parameter's id."""
    weights = optimizers.weights_of(optimizer)
    key = [*map(id, weights), *map(id, state)]
    cached: tuple[list[int], dict[int, Owner]] = vars(optimizer).get(_CACHE, ([], {}))
    if cached[0] != key:
        cached = vars(optimizer)[_CACHE] = key, _find(optimizer, weights, state)
    return cached[1]


def private_tensors(optimizer: Any, known: Container[int] = ()) -> Iterator[tuple[str, Any, Any]]:
    """State that is no Parameter: plain tensors in a list beside the weights. Each comes after its list and weight."""
    weights = optimizers.weights_of(optimizer)
    for attribute, items in vars(optimizer).items():
        if type(items) in (list, tuple) and len(items) == len(weights) and "grad" not in attribute:
            plain = [pair for pair in zip(weights, items, strict=True) if type(pair[1]) is ms.Tensor]
            if plain and all(weight.shape == item.shape for weight, item in plain) and any(w.shape for w, _ in plain):
                yield from ((attribute.strip("_"), weight, item) for weight, item in plain if id(item) not in known)


def copies_in(optimizer: Any) -> Iterator[tuple[str, Any, Any]]:
    """All that an optimizer has for each weight, after its kind and that weight."""
    tree, weights = cells.all_cells(optimizer), set(map(id, optimizers.weights_of(optimizer)))
    held = {id(one): one for one in (*cells.parameters(tree), *optimizers.listed_parameters(tree))}
    state = [one for key, one in held.items() if key not in weights]
    cached = vars(optimizer).get(_CACHE)
    owners = cached[1] if cached else _find(optimizer, optimizers.weights_of(optimizer), state)
    yield from ((owner.kind, owner.weight, held[key]) for key, owner in owners.items() if key in held)
    yield from private_tensors(optimizer)


def clones_of(weight: Any) -> list[Any]:
    return getattr(getattr(weight, "param_info", None), "cloned_obj", [])


def _find(optimizer: Any, weights: list[Any], state: Sequence[Any]) -> dict[int, Owner]:
    tree = cells.all_cells(optimizer)
    first_names = {id(param): param.name for param in [*weights, *state]}
    # The optimizer's own table decides, since it may also hold the model.
    first_names |= {id(param): key for cell in reversed(tree) for key, param in cell._params.items()}
    by_first_name = {first_names[id(weight)]: weight for weight in weights}
    sources = {id(clone): weight for weight in weights for clone in clones_of(weight)}
    places = {id(param): (attribute, beside) for cell in tree for param, attribute, beside in _listed(cell, weights)}
    owners = {}
    for param in state:
        names = first_names[id(param)], param.name  # the first is only an attribute's, unless it was in a tuple
        name = next((name for name in names if weight_of(name, by_first_name)), names[0])
        attribute, beside = places.get(id(param), (None, None))
        weight = sources.get(id(param))
        named = by_first_name.get(weight_of(name, by_first_name) or "")
        if weight is not None and named is not None and not _kind(name, first_names[id(weight)]):
            weight = named  # the other only lent its shape
        if weight is None and beside is not None:
            is_named_after_it = _kind(name, first_names[id(beside)]) and (named is None or named is beside)
            # A tuple of the right length may still be in another order, or hold something else.
            if is_named_after_it or (named is None and param.shape == beside.shape):
                weight = beside
        weight = named if weight is None else weight
        if weight is not None and (kind := _kind(name, first_names[id(weight)]) or attribute):
            owners[id(param)] = Owner(weight, kind, _REDUCED_DIMS.get(kind))
    # Two that would get the same name keep their own.
    counts = Counter((id(owner.weight), owner.kind) for owner in owners.values())
    return {key: owner for key, owner in owners.items() if counts[id(owner.weight), owner.kind] == 1}


def _kind(state_name: str, weight_name: str) -> str | None:
    """What comes before the weight's name and the dot or underscore that joins them."""
    prefix = state_name.removesuffix(weight_name)
    return prefix[:-1] if prefix != state_name and prefix.endswith((".", "_")) else None


def _listed(cell: Any, weights: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Each Parameter in a tuple or a list, with that one's name and the weight in the same place, if any."""
    tables: list[tuple[Mapping[str, Any], Sequence[Any]]] = [(vars(cell), weights)]
    tables += [(group, group["params"]) for group in getattr(cell, "param_groups", ())]
    for table, own_weights in tables:
        for attribute, items in table.items():
            if isinstance(items, list | tuple) and items and isinstance(items[0], ms.Parameter):
                has_one_each = len(set(map(id, items))) == len(items) == len(own_weights)
                for number, item in enumerate(items):
                    yield item, attribute, own_weights[number] if has_one_each else None
