"""Finding the named tensors in a tree of Cells.

This reads a Cell's own tables, because `parameters_dict` hides tensors that share a name, leaves
out buffers, and is slow enough to show in the stall of a model with many small tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

_BUFFER_PREFIX = "_mindformers_ckpt_prefix"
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


def rename(stage: Any, choose: Callable[[list[str]], Callable[[str], str]]) -> None:
    cells = all_cells(stage)
    params = {id(param): param for param in parameters(cells)}.values()
    prefixes = [(cell, prefix) for cell, prefix in _prefixes(cells) if cell._buffers]
    renamed = choose([param.name for param in params] + [prefix for _, prefix in prefixes])
    for cell, prefix in prefixes:
        vars(cell)[_BUFFER_PREFIX] = renamed(prefix)
    for param in params:
        param.name = renamed(param.name)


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
