"""MindSpore as a `Runtime`, and the few objects of its own that MindFormers' functions return."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import is_, methodcaller
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.engine.group import FrameworkGroup, Group
from mindformers_ckpt.engine.state import StoredState, Transfer
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import DTYPES, FROM_MINDSPORE
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.layout.sharding import Placement
from mindformers_ckpt.runtimes.columns import column
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, HyperParallelLayouts
from mindformers_ckpt.runtimes.mindspore import cells, rates
from mindformers_ckpt.runtimes.mindspore.cell_state import asked_cells
from mindformers_ckpt.runtimes.mindspore.collect import collect
from mindformers_ckpt.runtimes.mindspore.group import MindSporeGroup, is_communicating
from mindformers_ckpt.runtimes.mindspore.optimizers import OPTIMIZERS
from mindformers_ckpt.runtimes.mindspore.state_owners import clones_of
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
from mindformers_ckpt.runtimes.runtime import Collected, Inspected, NamedTensors, Runtime, Traits


class MindSporeRuntime(Runtime):
    name = "mindspore"
    records_clones = True

    def __init__(self) -> None:
        self._layouts = HyperParallelLayouts()

    @property
    def transfer(self) -> Transfer:
        return MindSporeTransfer()

    def transfer_for(self, tensors: Sequence[Any]) -> Transfer:
        return MindSporeTransfer(tensors)

    def subgroup(self, given: FrameworkGroup) -> Group:
        return MindSporeGroup(given)

    def world(self) -> Group | None:
        return MindSporeGroup() if is_communicating() else None

    def collect(self, stages: Any, optimizer: Any, *, for_load: bool, stored: StoredState | None = None) -> Collected:
        collected = collect(stages, optimizer, for_load=for_load, stored=stored)
        for stage in stages if isinstance(stages, list | tuple) else [stages]:
            if isinstance(stage, Mapping):
                collected.detached.update(name for name, one in stage.items() if not isinstance(one, ms.Parameter))
        for part in [part for part in collected.parts if part.role == OPTIMIZER]:
            if for_load:
                pairs = zip(part.names, map(rates.origin_of, part.tensors), strict=True)
                collected.rate_origins |= {name: origin for name, origin in pairs if origin}
            elif records := rates.records_of_moved_rates(part.names, part.tensors):
                collected.parts.append(NamedTensors(part.origin, OPTIMIZER, list(records), list(records.values())))
        return collected

    def clones_among(self, weights: list[Any]) -> dict[int, Any]:
        return {id(clone): weight for weight in weights for clone in clones_of(weight)}

    def as_stages(self, value: Any) -> Any:
        members = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(one, ms.Parameter) for one in members):
            return [{param.name: param} for param in members]
        for tree in (cells.all_cells(one) for one in members if isinstance(one, ms.nn.Cell)):
            if any(isinstance(cell, OPTIMIZERS) for cell in tree) or asked_cells(tree, for_load=True):
                raise InvalidArgumentError(f"the {type(tree[0]).__name__} has state of its own")
        return value

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, ms.Tensor) or callable(getattr(value, "to_local", None))

    def zeros_like(self, weight: Any, dtype: str) -> Any:
        if hasattr(weight, "to_local"):
            return (
                weight.clone("zeros")
                if self.dtype_name(weight.dtype) == dtype
                else weight.clone("zeros").to(getattr(ms, dtype))
            )
        zeros = self.transfer.to_tensor(np.zeros(weight.shape, DTYPES[dtype].numpy))
        vars(zeros)[ATTRIBUTE] = getattr(weight, ATTRIBUTE, NO_MARKS)
        return zeros

    def inspect(self, name: str, tensor: Any, for_load: bool) -> tuple[Traits, Any]:
        local, marks = tensor, getattr(tensor, ATTRIBUTE, NO_MARKS)
        if (to_local := getattr(tensor, "to_local", None)) is not None:
            local, marks = to_local(), self._layouts.marks_of(name, tensor)
            if not for_load and getattr(local, "init", None) is not None:
                raise LayoutError(f"{name!r} is not initialised yet, so it cannot be saved", tensor=name)
        if not isinstance(local, ms.Tensor):
            return super().inspect(name, tensor, for_load)
        if local.is_meta:
            raise LayoutError(f"{name!r} is on the meta device, and has no storage; call to_empty() first", tensor=name)
        if local.init is None and not local.untyped_storage().nbytes() and 0 not in local.shape:
            message = f"{name!r} has had its storage released, as offloading does; bring it back before this call"
            raise InvalidArgumentError(message, tensor=name)
        return (name, local.shape, local.dtype, marks, _is_trained(tensor)), local

    def inspect_usual(self, names: list[str], tensors: list[Any], for_load: bool) -> Inspected | None:
        if not isinstance(tensors[0], ms.Tensor):
            return super().inspect_usual(names, tensors, for_load)
        if any(map(hasattr, tensors, repeat("to_local"))) or any(column(tensors, "is_meta")):
            return None
        if not all(map(is_, column(tensors, "init"), repeat(None))):
            return None
        if not all(map(methodcaller("nbytes"), map(methodcaller("untyped_storage"), tensors))):
            return None
        shapes, dtypes = column(tensors, "shape"), column(tensors, "dtype")
        marks = map(getattr, tensors, repeat(ATTRIBUTE), repeat(NO_MARKS))
        return Inspected(list(zip(names, shapes, dtypes, marks, map(_is_trained, tensors), strict=True)), tensors)

    def dtype_name(self, dtype: Any) -> str:
        return super().dtype_name(dtype) if isinstance(dtype, np.dtype) else FROM_MINDSPORE.get(str(dtype), str(dtype))

    def note_configuration(self, holder: Any) -> None:
        if isinstance(optimizer := getattr(holder, "optimizer", None), ms.nn.Cell):
            rates.note_origins(optimizer, may_have_trained=False, has_scheduler=True)
        elif isinstance(holder, ms.nn.Cell):
            rates.note_origins(holder, may_have_trained=False)

    def before_step(self, optimizer: Any, hook: Callable[[], None]) -> Callable[[], None] | None:
        if not isinstance(optimizer, ms.nn.Cell):
            return None

        def wait_for_copy(_optimizer: Any, _inputs: Any) -> None:  # `jit` reads this, and fails on a lambda
            hook()

        unhook: Callable[[], None] = optimizer.register_forward_pre_hook(wait_for_copy).remove
        return unhook

    def rename_weights(self, stage: Any, choose: Callable[[list[str]], Callable[[str], str]]) -> None:
        (cells.rename if isinstance(stage, ms.nn.Cell) else super().rename_weights)(stage, choose)


def _is_trained(tensor: Any) -> bool:
    """A Parameter's own property waits for the queued operators each time, which shows in the stall."""
    info = tensor.__dict__.get("_param_info")
    return bool(getattr(tensor, "requires_grad", False) if info is None else info.requires_grad)


def is_pynative_mode() -> bool:
    # The public `get_context` is marked for removal, and nothing public replaces it for the mode.
    return bool(ms.context._get_mode() == ms.PYNATIVE_MODE)


def is_optimizer(cell: object) -> bool:
    return isinstance(cell, ms.nn.Optimizer)


def as_parameter(local: Any, name: str, *, trainable: bool) -> Any:
    return local if isinstance(local, ms.Parameter) else ms.Parameter(local, name=name, requires_grad=trainable)


def as_layout(placement: Placement | None, shape: Shape, axis_names: tuple[str, ...] | None) -> Any:
    if placement is None:
        return None
    mesh_shape = placement.sharding.mesh_shape
    axis_names = axis_names or tuple(f"axis{axis}" for axis in range(len(mesh_shape)))
    layout = ms.Layout(mesh_shape, axis_names, list(placement.ranks))
    layout._tensor_map = placement.sharding.tensor_map(len(shape))  # it has no setter
    return layout
