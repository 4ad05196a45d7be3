"""PyTorch as a `Runtime`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import distributed

from mindformers_ckpt.engine.group import FrameworkGroup, Group
from mindformers_ckpt.engine.state import StoredState, Transfer
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.sharding import Sharding
from mindformers_ckpt.runtimes.columns import column
from mindformers_ckpt.runtimes.marks import ATTRIBUTE
from mindformers_ckpt.runtimes.pytorch import dtensors, marked_modules, modules, settings, stateful, wrappers
from mindformers_ckpt.runtimes.pytorch.collect import Collector
from mindformers_ckpt.runtimes.pytorch.group import PyTorchGroup
from mindformers_ckpt.runtimes.pytorch.shortcut import shortcut_to
from mindformers_ckpt.runtimes.pytorch.tensors import Locator, are_storable, check_storable
from mindformers_ckpt.runtimes.pytorch.transfer import PyTorchTransfer
from mindformers_ckpt.runtimes.runtime import Collected, Inspected, Located, Runtime, Shortcut, Traits


class PyTorchRuntime(Runtime):
    name = "pytorch"
    creates_state_lazily = True
    has_stand_ins = True

    def __init__(self) -> None:
        self._locator = Locator()
        self._for_load: Collector | None = None  # a load collects several times, and asks each object only once
        self._records: list[Array] = []  # of the last collection

    @property
    def transfer(self) -> Transfer:
        return PyTorchTransfer()

    def transfer_for(self, tensors: Sequence[torch.Tensor]) -> Transfer:
        return PyTorchTransfer(tensors)

    def subgroup(self, given: FrameworkGroup) -> Group:
        return PyTorchGroup(given)

    def world(self) -> Group | None:
        return PyTorchGroup() if distributed.is_available() and distributed.is_initialized() else None

    def collect(self, stages: Any, optimizer: Any, *, for_load: bool, stored: StoredState | None = None) -> Collected:
        collector = (stored and self._for_load) or Collector(stages, optimizer, self._locator, for_load=for_load)
        if for_load:
            self._for_load = collector
        collected = collector.collect(stored)
        self._records = collector.records
        return collected

    def shortcut(self, stages: Any, optimizer: Any, found: Collected, inspected: Inspected) -> Shortcut | None:
        return shortcut_to(stages, optimizer, found, inspected, self._records)

    def weights_of(self, stages: Any) -> Iterable[Iterable[Any]]:
        for stage in map(modules.module_of, stages if isinstance(stages, list | tuple) else [stages]):
            yield stage.values() if isinstance(stage, Mapping) else chain(stage.parameters(), stage.buffers())

    def as_stages(self, value: Any) -> Any:
        members = value if isinstance(value, list | tuple) else [value]
        for module in (one for one in members if isinstance(one, torch.nn.Module)):
            found = modules.walk(module, for_load=True)
            if found.asked or found.extra_states or found.after_load:
                raise InvalidArgumentError(f"the {type(module).__name__} has state of its own")
        return value

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def inspect(self, name: str, tensor: Any, for_load: bool) -> tuple[Traits, Any]:
        if not isinstance(tensor, (torch.Tensor, Located)):
            return super().inspect(name, tensor, for_load)
        local, marks = self._locator.locate(name, tensor)
        check_storable(name, local)
        return (name, local.shape, local.dtype, marks, tensor.requires_grad), local

    def inspect_usual(self, names: list[str], tensors: list[Any], for_load: bool) -> Inspected | None:
        if not isinstance(tensors[0], (torch.Tensor, Located)):
            return super().inspect_usual(names, tensors, for_load)
        parts, marks = self._locator.locate_alike(names, tensors)
        if not are_storable(parts):
            return None
        shapes, dtypes, are_trained = column(parts, "shape"), column(parts, "dtype"), column(tensors, "requires_grad")
        return Inspected(list(zip(names, shapes, dtypes, marks, are_trained, strict=True)), parts)

    def zeros_like(self, weight: torch.Tensor, dtype: str) -> Any:
        local, marks = self._locator.locate("a weight", weight)
        is_distributed = hasattr(weight, "to_local")
        zeros = torch.zeros_like(weight if is_distributed else local, dtype=getattr(torch, dtype))
        vars(zeros)[ATTRIBUTE] = marks._replace(global_shape=None, placement=None) if is_distributed else marks
        return zeros

    def zeros_on_mesh(self, weights: Sequence[Any], info: TensorInfo, sharding: Sharding) -> Any:
        return dtensors.zeros_on_mesh(weights, info, sharding)

    def keep_marks(self, weight: torch.Tensor) -> None:
        if isinstance(weight, torch.nn.Parameter):
            marked_modules.keep_marks(weight)

    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else super().dtype_name(dtype)

    def note_configuration(self, holder: Any) -> None:
        schedulers = stateful.schedulers_in(holder)
        for optimizer in [one.optimizer for one in schedulers] or [getattr(holder, "optimizer", None), holder]:
            for trainer in wrappers.trainers_in(optimizer) if wrappers.is_optimizer(optimizer) else ():
                configuration = settings.configuration_of(trainer.configured, may_have_trained=False)
                configuration.has_scheduler |= not wrappers.is_optimizer(holder)
                configuration.holds_loaded_rates = False

    def before_step(self, optimizer: Any, hook: Callable[[], None]) -> Callable[[], None] | None:
        if not wrappers.is_optimizer(optimizer := wrappers.stepped_by(optimizer)):
            return None
        trainers = wrappers.trainers_in(optimizer)
        holders = {id(one): one for trainer in trainers for one in (trainer.optimizer, *trainer.wrappers)}
        # A compiled step has to run the wait, not trace it.
        wait = torch.compiler.disable(lambda _optimizer, _args, _kwargs: hook())
        handles = [
            one.register_step_pre_hook(wait) for one in holders.values() if "_optimizer_step_pre_hooks" in vars(one)
        ]

        def unhook() -> None:
            for handle in handles:
                handle.remove()

        return unhook

    def rename_weights(self, stage: torch.nn.Module, choose: Callable[[list[str]], Callable[[str], str]]) -> None:
        module = modules.module_of(stage)
        (modules.rename if isinstance(module, torch.nn.Module) else super().rename_weights)(module, choose)
