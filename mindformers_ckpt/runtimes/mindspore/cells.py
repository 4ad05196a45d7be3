"""Finding the named tensors in a tree of Cells.

This reads a Cell's own tables, because `parameters_dict` hides tensors that share a name, leaves
out buffers, and is slow enough to show in the stall of a model with many small tensors.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError

_BUFFER_PREFIX = "_mindformers_ckpt_prefix"
_RENUMBERED = "_mindformers_ckpt_renumbered"
_MAX_SEARCH_DEPTH = 8  # cells may refer back to their parents


def all_cells(root: Any, is_skipped: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    cells, seen = [root], {id(root)}
    for cell in cells:
        for child in cell._cells.values():
            if child is not None and id(child) not in seen and not is_skipped(child):
                seen.add(id(child))
                cells.append(child)
    return cells


def reshard(cells: Sequence[Any]) -> None:
    """An FSDP cell that was left unsharded holds temporary full-size parameters under the same names."""
    kinds = {kind for kind in set(map(type, cells)) if callable(getattr(kind, "reshard", None))}
    for cell in cells:
        if type(cell) in kinds or callable(vars(cell).get("reshard")):
            cell.reshard()


def parameters(cells: Sequence[Any]) -> list[Any]:
    return [param for cell in cells for param in cell._params.values() if param is not None]


def persistent_buffers(cells: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Named as a parameter in the same place would be. `cells` is a result of `all_cells`."""
    if not any(cell._buffers for cell in cells):
        return
    for cell, prefix in _prefixes(cells):
        for key, buffer in cell._buffers.items():
            if buffer is not None and key not in cell._non_persistent_buffers_set:
                yield prefix + key, buffer


def renumber_layers(stage: Any, first_layer: int, *, container: str = "layers") -> Any:
    """Rename a stage's `layers.0`, `layers.1`... to count from `first_layer`. Returns the stage.

    Call it before building the optimizer, whose state is named after the weights.
    """
    if not isinstance(stage, ms.nn.Cell):
        raise InvalidArgumentError(f"renumber_layers takes one stage Cell, not a {type(stage).__name__}")
    first_layer, done = whole_number("first_layer", first_layer), vars(stage).setdefault(_RENUMBERED, set())
    if container in done:
        raise InvalidArgumentError(f"the {container!r} of this stage are already renumbered")
    pattern = re.compile(rf"(?<![^.])({re.escape(container)}\.)(\d+)(?=\.)")

    def renumbered(name: str) -> str:
        return pattern.sub(lambda found: f"{found[1]}{int(found[2]) + first_layer}", name, count=1)

    cells = all_cells(stage)
    params = {id(param): param for param in parameters(cells)}.values()
    prefixes = [(cell, prefix) for cell, prefix in _prefixes(cells) if cell._buffers]
    names = [param.name for param in params] + [prefix for _, prefix in prefixes]
    if not any(map(pattern.search, names)) and (
        numbered := next(filter(re.compile(r"(^|\.)\d+\.").search, names), None)
    ):
        raise InvalidArgumentError(f"no name has {container + '.N.'!r}; pass the `container` that {numbered!r} has")
    for cell, prefix in prefixes:
        vars(cell)[_BUFFER_PREFIX] = renumbered(prefix)
    for param in params:
        param.name = renumbered(param.name)
    done.add(container)
    return stage


def _prefixes(cells: Sequence[Any]) -> Iterator[tuple[Any, str]]:
    """A cell's path can differ from its parameters' names, so those decide where there are any."""
    paths = {id(cells[0]): ""}
    for cell in cells:
        prefix = vars(cell).get(_BUFFER_PREFIX, _prefix_of_parameters(cell, "", 0))
        prefix = paths[id(cell)] if prefix is None else prefix
        for key, child in cell._cells.items():
            paths.setdefault(id(child), f"{prefix}{key}.")
        yield cell, prefix


def _prefix_of_parameters(cell: Any, path: str, depth: int) -> str | None:
    for key, param in cell._params.items():
        if param is not None and f".{param.name}".endswith(f".{path}{key}"):
            return str(param.name.removesuffix(path + key))
    for key, child in cell._cells.items() if depth < _MAX_SEARCH_DEPTH else ():
        if child is not None and (prefix := _prefix_of_parameters(child, f"{path}{key}.", depth + 1)) is not None:
            return prefix
    return None
