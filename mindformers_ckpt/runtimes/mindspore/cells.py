"""Finding the named tensors in a tree of Cells.

This reads a Cell's own tables, because `parameters_dict` hides tensors that share a name, leaves
out buffers, and is slow enough to show in the stall of a model with many small tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from mindspore import nn

_BUFFER_PREFIX = "_mindformers_ckpt_prefix"
_RENAMED = "_mindformers_ckpt_renamed"  # a stage's renamings, and the names that they gave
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
    for cell, prefix in prefixes(cells):
        for key, buffer in cell._buffers.items():
            if buffer is not None and key not in cell._non_persistent_buffers_set:
                yield prefix + key, buffer


def rename(stage: Any, choose: Callable[[list[str]], Any]) -> None:
    cells, paths = all_cells(stage), _paths(stage)
    params = list({id(param): param for param in parameters(cells)}.values())
    # Cells that were appended to a list, or are under `auto_prefix=False`, lack the start of their path in their names.
    full = {id(p): path for p in params if (path := paths[id(p)]).endswith(f".{p.name}")}
    buffered = [(cell, prefix) for cell, prefix in prefixes(cells) if cell._buffers]
    renamed = choose([*(param.name for param in params), *full.values(), *(prefix for _, prefix in buffered)])
    for param in params:
        if not renamed.applies_to(param.name) and renamed.applies_to(full.get(id(param), "")):
            param.name = full[id(param)]
    for cell, prefix in [(cell, prefix) for cell, prefix in prefixes(cells) if cell._buffers]:
        vars(cell)[_BUFFER_PREFIX] = renamed(prefix)
    for param in params:
        param.name = renamed(param.name)
    renamings = vars(stage).get(_RENAMED, ((),))[0]
    vars(stage)[_RENAMED] = (*renamings, renamed), {param.name for param in params}


def lasting_names(cells: Sequence[Any], params: list[Any], names: list[str], *, has_optimizer: bool) -> dict[int, str]:
    """The names to store, by id, for those of a tree's parameters whose own `names` will not do.

    MindSpore names parameters after their paths when a Cell is wrapped, which undoes a renumbering. It also does so at
    a Cell's first call if two share a name, which falls between a resume and the next save.
    """
    root, distinct = cells[0], set(names)
    lasting: dict[int, str] = {}
    if not (root._is_check_and_refresh or isinstance(root, nn.CellList | nn.CellDict)):
        with_optimizers = parameters(all_cells(root)) if has_optimizer else params
        if has_optimizer:
            distinct = {param.name for param in with_optimizers}
        if len(distinct) < len(set(map(id, with_optimizers))):
            lasting = _paths(root)
    for cell in [cell for cell in cells if _RENAMED in cell.__dict__]:
        renamings, given = vars(cell)[_RENAMED]
        if cell is root and given <= distinct and not lasting:
            continue
        for path, param in cell.parameters_and_names():
            name = lasting.get(id(param), param.name)
            if f".{name}".endswith(f".{path}"):
                numbered = reduce(lambda result, renamed: renamed(result), renamings, path)
                if numbered != path:
                    lasting[id(param)] = name.removesuffix(path) + numbered
    return lasting


def prefix_from_wrappers(cell: Any, params: Sequence[Any]) -> str:
    """What a parent has put before the names of `params`, which are among a Cell's own."""
    for param in params:
        prefix, dot, key = param.name.rpartition(".")
        if cell._params.get(key) is param:
            return str(prefix + dot)
    return ""


def _paths(root: Any) -> dict[int, str]:
    return {id(param): path for path, param in root.parameters_and_names()}


def prefixes(cells: Sequence[Any]) -> Iterator[tuple[Any, str]]:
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
