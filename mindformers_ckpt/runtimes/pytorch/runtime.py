"""PyTorch as a `Runtime`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import distributed

from mindformers_ckpt.engine.group import FrameworkGroup, Group
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import StoredState, Transfer
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, HyperParallelLayouts
from mindformers_ckpt.runtimes.pytorch import modules, settings
from mindformers_ckpt.runtimes.pytorch.dtensors import DTensorLayouts
from mindformers_ckpt.runtimes.pytorch.group import PyTorchGroup
from mindformers_ckpt.runtimes.pytorch.optimizers import OptimizerState
from mindformers_ckpt.runtimes.pytorch.transfer import PyTorchTransfer
from mindformers_ckpt.runtimes.runtime import Collected, NamedTensors, Runtime, Traits, listed

# FSDP1 and DeepSpeed's ZeRO-3 set these on parameters whose values are a slice of some flat buffer.
_SIGNS_OF_FLATTENING = frozenset({"_is_flat_param", "_fsdp_flattened", "ds_id"})


class PyTorchRuntime(Runtime):
    name = "pytorch"
    creates_state_lazily = True

    def __init__(self) -> None:
        self._dtensors, self._hyper_parallel = DTensorLayouts(), HyperParallelLayouts()

    @property
    def transfer(self) -> Transfer:
        return PyTorchTransfer()

    def transfer_for(self, tensors: Sequence[Any]) -> Transfer:
        return PyTorchTransfer(tensors)

    def subgroup(self, given: FrameworkGroup) -> Group:
        return PyTorchGroup(given)

    def world(self) -> Group | None:
        return PyTorchGroup() if distributed.is_available() and distributed.is_initialized() else None

    def collect(self, stages: Any, optimizer: Any, *, for_load: bool, stored: StoredState | None = None) -> Collected:
        parts: list[NamedTensors] = []
        detached: set[str] = set()
        given = [modules.module_of(one) for one in (stages if isinstance(stages, list | tuple) else [stages])]
        for number, stage in enumerate(listed(given, "stages", (torch.nn.Module,))):
            weights, buffers = (stage, {}) if isinstance(stage, Mapping) else modules.named_tensors(stage)
            if weights is stage:
                detached.update(name for name, one in stage.items() if not isinstance(one, torch.nn.Parameter))
            parts.append(NamedTensors(f"stage {number}", MODEL, list(weights), list(weights.values())))
            parts.append(NamedTensors(f"stage {number}", MODEL, list(buffers), list(buffers.values()), True))
        weight_names: dict[int, dict[str, None]] = defaultdict(dict)  # a tied weight has several
        for part in parts if optimizer is not None else ():
            for name, tensor in zip(part.names, part.tensors, strict=True):
                weight_names[id(tensor)][name] = None
        states = []
        optimizers = {id(one): one for one in listed(optimizer, "optimizer", (torch.optim.Optimizer,))}
        for number, one in enumerate(optimizers.values()):
            if not isinstance(one, Mapping):
                states.append(OptimizerState(one, weight_names, for_load=for_load))
                one = states[-1].to_load(stored) if for_load else states[-1].to_save()
            parts.append(NamedTensors(f"optimizer {number}", OPTIMIZER, list(one), list(one.values())))

        def after_load(report: LoadReport) -> None:
            for state in states:
                state.hand_over(report)

        return Collected(parts, detached, after_load=after_load)

    def inspect(self, name: str, tensor: Any, for_load: bool) -> tuple[Traits, Any]:
        if not isinstance(tensor, torch.Tensor):
            return super().inspect(name, tensor, for_load)
        local, marks = tensor, NO_MARKS
        if not _is_plain(tensor.__class__):
            if hasattr(tensor, "_spec"):
                local, marks = tensor._local_tensor, self._dtensors.marks_of(name, tensor)
            elif hasattr(tensor, "to_local"):
                local, marks = tensor.to_local(), self._hyper_parallel.marks_of(name, tensor)
            if not _is_plain(local.__class__):
                raise _unstorable(name, f"is a {type(local).__name__}, a subclass whose bytes may not be its values")
        elif attributes := tensor.__dict__:
            marks = attributes.get(ATTRIBUTE, NO_MARKS)
            if not _SIGNS_OF_FLATTENING.isdisjoint(attributes):
                raise _unstorable(name, "has been flattened by FSDP1 or ZeRO-3; shard it with fully_shard instead")
        if local.is_meta:
            raise LayoutError(f"{name!r} is on the meta device, and has no storage; call to_empty() first", tensor=name)
        if local.layout is not torch.strided or local.is_nested or local.is_conj() or local.is_neg():
            raise _unstorable(name, "is sparse, nested or lazily conjugated; only dense tensors can be stored")
        return (name, local.shape, local.dtype, marks, tensor.requires_grad), local

    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else super().dtype_name(dtype)

    def note_configuration(self, holder: Any) -> None:
        if isinstance(holder, torch.optim.Optimizer):
            settings.configuration_of(holder, may_have_trained=False)
        elif isinstance(optimizer := getattr(holder, "optimizer", None), torch.optim.Optimizer):
            settings.configuration_of(optimizer, may_have_trained=False).has_scheduler = True

    def before_step(self, optimizer: Any, hook: Callable[[], None]) -> Callable[[], None] | None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            return None
        # A compiled step has to run the wait, not trace it.
        handle = optimizer.register_step_pre_hook(torch.compiler.disable(lambda _optimizer, _args, _kwargs: hook()))
        unhook: Callable[[], None] = handle.remove
        return unhook

    def rename_weights(self, stage: Any, choose: Callable[[list[str]], Callable[[str], str]]) -> None:
        module = modules.module_of(stage)
        (modules.rename if isinstance(module, torch.nn.Module) else super().rename_weights)(module, choose)


@lru_cache(maxsize=64)
def _is_plain(kind: Any) -> bool:
    """Whether a class of tensors leaves every operator to PyTorch, as Parameter does."""
    if kind is torch.Tensor:
        return True
    hooks = ("__torch_function__", "__torch_dispatch__")
    own_bases = [base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
    return issubclass(kind, torch.nn.Parameter) and not any(hook in vars(base) for base in own_bases for hook in hooks)


def _unstorable(name: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name!r} {reason}", tensor=name)
