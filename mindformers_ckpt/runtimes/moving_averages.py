"""Finding the copies of the weights in `extra`, such as a moving average, which are then sharded like the weights."""

from collections.abc import Mapping
from itertools import repeat
from math import prod
from typing import Any

from mindformers_ckpt.engine.state import StoredState
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.extra_tensors import PREFIX, StoredTensors, prefix_of
from mindformers_ckpt.layout.names import suffixes
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER
from mindformers_ckpt.runtimes.runtime import NamedTensors, Runtime, framework_of


def copies_of_weights(
    runtime: Runtime, extra: Mapping[str, Any], parts: list[NamedTensors], stored: StoredState | None
) -> dict[str, NamedTensors]:
    """Return the copies by their keys. With `stored`, leave out those that the load will not fill from tensors."""
    found = {}
    for key, value in extra.items():
        if not (isinstance(key, str) and _holds_parameters(value)):
            continue
        prefix = prefix_of(key)
        if stored and not (stored.selects(f"extra.{key}") and any(name.startswith(prefix) for name in stored.tensors)):
            continue
        if (tensors := _copied_weights(runtime, value, parts)) is not None:
            names = [prefix + name for name in tensors]
            found[key] = NamedTensors(f"extra[{key!r}]", OPTIMIZER, names, list(tensors.values()), are_buffers=True)
    return found


def without_copies(stored: StoredState) -> StoredState:
    """Hide the stored copies from a runtime, which would take them for its optimizer's state."""
    if not any(map(str.startswith, stored.tensors, repeat(PREFIX))):
        return stored
    return stored._replace(tensors={name: info for name, info in stored.tensors.items() if not name.startswith(PREFIX)})


def _holds_parameters(value: Any) -> bool:
    """Whether this is a Cell or a Module, or a container of those or of Parameters. A lone tensor stays a tensor."""
    if isinstance(value, StoredTensors):  # a look at its values would read them
        return False
    if not isinstance(value, Mapping | list | tuple):
        return _is_one_of(value, "Cell", "Module")
    members = value.values() if isinstance(value, Mapping) else value
    return bool(members) and all(_is_one_of(one, "Cell", "Module", "Parameter") for one in members)


def _is_one_of(value: Any, *class_names: str) -> bool:
    return bool(framework_of(value.__class__)) and any(kind.__name__ in class_names for kind in type(value).__mro__)


def _copied_weights(runtime: Runtime, value: Any, parts: list[NamedTensors]) -> dict[str, Any] | None:
    """The tensors by name, if each is a copy of a weight or else a single number, such as a count of updates."""
    try:
        own_parts = runtime.collect(runtime.as_stages(value), None, for_load=False).parts
    except InvalidArgumentError:
        return None  # it has state besides its tensors, which only its `state_dict` knows
    weights = {name: one for part in parts if part.role == MODEL for name, one in part.pairs()}
    originals = {id(weight): name for name, weight in weights.items()}
    clones = runtime.clones_among(list(weights.values()))
    tensors: dict[str, Any] = {}
    has_copies = False
    for name, tensor in (pair for part in own_parts for pair in part.pairs() if id(pair[1]) not in originals):
        if not isinstance(name, str):
            return None
        if id(tensor) in clones and not f".{name}".endswith(f".{(original := originals[id(clones[id(tensor)])])}"):
            name = f"{name.partition('.')[0]}.{original}"  # the weight has been renamed since
        if tensors.setdefault(name, tensor) is not tensor:
            return None
        namesakes = (weights[suffix] for suffix in (name, *suffixes(name)) if suffix in weights)
        if id(tensor) in clones or any(tuple(weight.shape) == tuple(tensor.shape) for weight in namesakes):
            has_copies = True
        elif prod(tensor.shape) != 1:
            return None
    return tensors if has_copies else None
