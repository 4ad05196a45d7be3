"""From what the user passes (Cells, lists, mappings) to named tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import mindspore as ms
from mindspore.parallel.auto_parallel import AutoParallel

from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Role
from mindformers_ckpt.runtime import cells


class Found(NamedTuple):
    """Tensors of one kind from one place."""

    origin: str
    role: Role
    names: list[str]
    tensors: list[Any]
    are_buffers: bool = False


def collect(stages: Any, optimizer: Any) -> list[Found]:
    if ms.get_auto_parallel_context("parallel_mode") in ("semi_auto_parallel", "auto_parallel"):
        raise _graph_mode_error()
    found: list[Found] = []
    for number, stage in enumerate(_as_list(stages, "stages")):
        found += _tensors_of(stage, f"stage {number}", MODEL)
    if optimizer is None:
        return found
    seen = {id(tensor) for part in found for tensor in part.tensors}
    optimizers = _as_list(optimizer, "optimizer")
    for number, one in enumerate(optimizers):
        origin = f"optimizer {number}" if len(optimizers) > 1 else "the optimizer"
        # An optimizer also holds the weights, even those of stages that were not passed.
        weights = [] if isinstance(one, Mapping) else getattr(one, "parameters", [])
        parts = [
            _named(origin, MODEL, [] if callable(weights) else list(weights)),
            *_tensors_of(one, origin, OPTIMIZER),
        ]
        for part in parts:
            fresh = [index for index, tensor in enumerate(part.tensors) if id(tensor) not in seen]
            found.append(part._replace(names=[part.names[i] for i in fresh], tensors=[part.tensors[i] for i in fresh]))
            seen.update(map(id, part.tensors))
    return found


def _as_list(given: Any, name: str) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, ms.nn.Cell | Mapping):
            raise InvalidArgumentError(
                f"{name} must be a Cell, a list of Cells or a mapping of names to tensors, not a {type(item).__name__}"
            )
    return items


def _tensors_of(holder: Any, origin: str, role: Role) -> Iterator[Found]:
    if isinstance(holder, Mapping):
        yield Found(origin, role, list(holder), list(holder.values()))
        return
    if holder.parameter_layout_dict or isinstance(holder, AutoParallel):
        raise _graph_mode_error()
    tree = cells.all_cells(holder)
    cells.reshard(tree)
    yield _named(origin, role, cells.parameters(tree))
    if buffers := list(cells.persistent_buffers(tree)):
        yield Found(origin, role, [name for name, _ in buffers], [buffer for _, buffer in buffers], are_buffers=True)
    if role == OPTIMIZER:
        # Parameters appended to a list after it was assigned, as torch-style optimizers do, are in no table.
        lists = [value for value in vars(holder).values() if type(value) is list]
        yield _named(origin, role, [item for value in lists for item in value if isinstance(item, ms.Parameter)])


def _named(origin: str, role: Role, params: list[Any]) -> Found:
    return Found(origin, role, [param.name for param in params], params)


def _graph_mode_error() -> LayoutError:
    return LayoutError(
        "graph-mode auto-parallel is not supported, because its parameters do not say how they are sharded. "
        "Use PyNative mode with DTensors or mark_sharded."
    )
