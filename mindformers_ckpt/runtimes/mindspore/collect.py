"""From what the user passes (Cells, lists, mappings) to named tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import mindspore as ms
from mindspore.parallel._utils import _get_parallel_mode
from mindspore.parallel.auto_parallel import AutoParallel

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.names import weight_of
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Role
from mindformers_ckpt.runtimes.mindspore import cells, optimizers, rates
from mindformers_ckpt.runtimes.runtime import NamedTensors, listed


def collect(stages: Any, optimizer: Any, *, for_load: bool = False) -> list[NamedTensors]:
    if _get_parallel_mode() in ("semi_auto_parallel", "auto_parallel"):
        raise _graph_mode_error()
    found: list[NamedTensors] = []
    keys: dict[int, str] = {}  # of the tensors that were passed in mappings
    all_optimizers = {id(one): one for one in listed(optimizer, "optimizer", (ms.nn.Cell,))}
    for number, stage in enumerate(listed(stages, "stages", (ms.nn.Cell,))):
        if isinstance(stage, Mapping):
            keys.update((id(tensor), key) for key, tensor in reversed(list(stage.items())))
        found += _tensors_of(stage, f"stage {number}", MODEL, all_optimizers)
    seen = {id(tensor) for part in found for tensor in part.tensors} if all_optimizers else set()
    is_one_of_several = isinstance(optimizer, list | tuple) or len(all_optimizers) > 1
    for number, one in enumerate(all_optimizers.values()):
        origin = f"optimizer {number}" if is_one_of_several else "the optimizer"
        rates.note_origins(one, may_have_trained=not for_load)
        weights = optimizers.weights_of(one)
        renamed = {weight.name: keys.get(id(weight), weight.name) for weight in weights} if keys else {}
        for part in _parts_of_optimizer(one, weights, origin, is_one_of_several):
            fresh = [index for index, tensor in enumerate(part.tensors) if id(tensor) not in seen]
            names = [_after_weight(part.names[index], renamed) for index in fresh]
            found.append(part._replace(names=names, tensors=[part.tensors[index] for index in fresh]))
            seen.update(map(id, part.tensors))
    return found


def _parts_of_optimizer(
    optimizer: Any, weights: list[Any], origin: str, is_one_of_several: bool
) -> Iterator[NamedTensors]:
    # An optimizer also holds the weights, even those of stages that were not passed.
    yield _named(origin, MODEL, weights)
    by_weight = dict(optimizers.rates_by_weight(optimizer, is_one_of_several=is_one_of_several))
    yield NamedTensors(origin, OPTIMIZER, list(by_weight), list(by_weight.values()))
    yield from _tensors_of(optimizer, origin, OPTIMIZER, None)
    if not isinstance(optimizer, Mapping):
        yield _named(origin, OPTIMIZER, optimizers.listed_parameters(optimizer))


def _after_weight(state_name: str, renamed: Mapping[str, str]) -> str:
    """State is named after its weight, so it follows the key that a mapping has given that weight."""
    weight = weight_of(state_name, renamed) if renamed else None
    return state_name if weight is None else state_name.removesuffix(weight) + renamed[weight]


def _tensors_of(holder: Any, origin: str, role: Role, set_apart: dict[int, Any] | None) -> Iterator[NamedTensors]:
    """Optimizers within a stage, such as a TrainOneStepCell, are added to `set_apart` and not walked."""
    if isinstance(holder, Mapping):
        yield NamedTensors(origin, role, list(holder), list(holder.values()))
        return
    if holder.parameter_layout_dict or isinstance(holder, AutoParallel):
        raise _graph_mode_error()

    def is_skipped(cell: Any) -> bool:
        if set_apart is None or not (id(cell) in set_apart or isinstance(cell, optimizers.OPTIMIZERS)):
            return False
        set_apart[id(cell)] = cell
        return True

    tree = cells.all_cells(holder, is_skipped)
    cells.reshard(tree)
    yield _named(origin, role, cells.parameters(tree))
    if buffers := list(cells.persistent_buffers(tree)):
        yield NamedTensors(
            origin, role, [name for name, _ in buffers], [buffer for _, buffer in buffers], are_buffers=True
        )


def _named(origin: str, role: Role, params: list[Any]) -> NamedTensors:
    return NamedTensors(origin, role, [param.name for param in params], params)


def _graph_mode_error() -> LayoutError:
    return LayoutError(
        "graph-mode auto-parallel is not supported, because its parameters do not say how they are sharded. "
        "Use PyNative mode with DTensors or mark_sharded."
    )
