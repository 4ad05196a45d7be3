"""Looking through DTensors and other subclasses to the plain tensor that holds a rank's values."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import chain, repeat
from operator import ge
from typing import Any

import torch

from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.layout.box import span
from mindformers_ckpt.runtimes.columns import column
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, HyperParallelLayouts, Marks
from mindformers_ckpt.runtimes.pytorch import flat_parameters
from mindformers_ckpt.runtimes.pytorch.dtensors import DTensorLayouts
from mindformers_ckpt.runtimes.runtime import Located

CACHES = ("_precomputed_scale",)  # inner tensors of torchao's that follow from the others
USUAL = frozenset({torch.Tensor, torch.nn.Parameter})
_FLATTENED = frozenset({"ds_id", "_fsdp_flattened", "_is_flat_param"})


class Locator:
    """Finds a tensor's local part and its marks, and works each layout out once."""

    def __init__(self) -> None:
        self._dtensors, self._hyper_parallel = DTensorLayouts(), HyperParallelLayouts()

    def locate(self, name: str, tensor: Any) -> tuple[Any, Marks]:
        """The local part is a subclass only if it has several inner tensors, or does not say what it has."""
        if isinstance(tensor, Located):
            return self.locate(name, tensor.tensor)[0], tensor.marks
        attributes = tensor.__dict__
        local, marks = tensor, attributes.get(ATTRIBUTE, NO_MARKS)
        if "ds_id" in attributes:
            return flat_parameters.zero3_shard(name, tensor)
        if is_plain(tensor.__class__):
            if "_fsdp_flattened" in attributes or "_is_flat_param" in attributes:
                raise unstorable(name, "has been flattened by FSDP1; pass the FullyShardedDataParallel module instead")
            return local, marks
        if hasattr(tensor, "_spec"):
            local, marks = tensor._local_tensor, self._dtensors.marks_of(name, tensor)
        elif hasattr(tensor, "to_local"):
            local, marks = tensor.to_local(), self._hyper_parallel.marks_of(name, tensor)
        return local if is_plain(local.__class__) else unwrapped(local), marks

    def locate_alike(self, names: Sequence[str], tensors: list[Any]) -> tuple[list[Any], list[Marks]]:
        """Give what `locate` gives for each of some tensors of one class."""
        if not are_flattened(tensors):
            attributes = column(tensors, "__dict__")
            own_marks: list[Marks] = list(map(dict.get, attributes, repeat(ATTRIBUTE), repeat(NO_MARKS)))
            if type(tensors[0]) in USUAL:
                return tensors, own_marks
            if (parts := usual_parts(tensors)) is not None:
                return parts, self._dtensors.marks_of_all(names, tensors, own_marks)
        pairs = list(map(self.locate, names, tensors))
        return [local for local, _ in pairs], [marks for _, marks in pairs]


def are_flattened(tensors: Sequence[Any]) -> bool:
    """Whether ZeRO-3 or FSDP1 has taken over any of these."""
    return not _FLATTENED.isdisjoint(chain.from_iterable(filter(None, column(tensors, "__dict__"))))


def usual_parts(tensors: Sequence[Any]) -> list[Any] | None:
    """The local parts of some DTensors. None unless all are DTensors, and no part is a subclass."""
    if not all(hasattr(kind, "_spec") for kind in set(map(type, tensors))):
        return None
    parts = column(tensors, "_local_tensor")
    return parts if USUAL.issuperset(map(type, parts)) else None


def are_usual(values: Sequence[Any]) -> bool:
    """Whether each is a tensor of PyTorch's own classes, or a DTensor of one."""
    return usual_parts([one for one in values if type(one) not in USUAL]) is not None


@lru_cache(maxsize=64)
def is_plain(kind: Any) -> bool:
    """Whether a class of tensors leaves every operator to PyTorch, as Parameter does."""
    if kind is torch.Tensor:
        return True
    hooks = ("__torch_function__", "__torch_dispatch__")
    own_bases = [base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
    return issubclass(kind, torch.nn.Parameter) and not any(hook in vars(base) for base in own_bases for hook in hooks)


def local_of(tensor: Any) -> Any:
    """A DTensor's shard, which may be a subclass. Any other tensor is its own."""
    if hasattr(tensor, "_spec"):
        return tensor._local_tensor
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def inner_tensors(tensor: torch.Tensor) -> dict[str, Any]:
    """What a subclass consists of, by attribute. That is nothing unless it can be flattened."""
    attributes = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {attribute: getattr(tensor, attribute) for attribute in attributes if attribute not in CACHES}


def unwrapped(local: torch.Tensor) -> Any:
    """The tensor that a subclass wraps, if that is all it does."""
    inner = list(inner_tensors(local).values())
    if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (local.shape, local.dtype):
        return unwrapped(inner[0])
    return local


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for a tensor and its `detach()`, and for no two tensors that have other values."""
    local = local_of(tensor)
    if inner := inner_tensors(local):
        return tuple(map(memory_of, inner.values()))
    if is_plain(local.__class__) and local.layout is torch.strided and not local.is_nested:
        return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride(), local.dtype
    return id(tensor)


def are_storable(parts: Sequence[Any]) -> bool:
    """A quick test of many local tensors. If it fails, `check_storable` has to judge each."""
    if not USUAL.issuperset(map(type, parts)):
        return False
    try:
        stored_bytes = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, parts))
        if not all(map(ge, stored_bytes, column(parts, "nbytes"))):
            return False
    except RuntimeError:  # a sparse tensor has no storage
        return False
    are_lazy = any(map(torch.Tensor.is_conj, parts)) or any(map(torch.Tensor.is_neg, parts))
    return not (are_lazy or any(column(parts, "is_meta")) or any(column(parts, "is_nested")))


def check_storable(name: str, local: torch.Tensor) -> None:
    """Refuse a local tensor whose memory is not simply its values."""
    if local.is_nested:
        raise unstorable(name, "is nested; call to_padded_tensor() on it")
    if not is_plain(local.__class__):
        if torch.nn.parameter.is_lazy(local):
            raise unstorable(name, "is an UninitializedParameter; call its module once before this call")
        raise unstorable(
            name,
            f"is a {type(local).__name__}, a subclass whose bytes may not be its values. Give it __tensor_flatten__, "
            "and keep it in a stage or in an optimizer's state.",
        )
    if local.is_meta:
        raise LayoutError(f"{name!r} is on the meta device, and has no storage; call to_empty() first", tensor=name)
    if local.layout is not torch.strided:
        raise unstorable(name, "is sparse; call to_dense() on it")
    if local.is_conj() or local.is_neg():
        raise unstorable(name, "is lazily conjugated or negated; call clone() on it")
    if _is_released(local):
        raise unstorable(name, "has had its storage released, as offloading does; bring it back before this call")


def _is_released(local: torch.Tensor) -> bool:
    needed = local.storage_offset() + span(local.shape, local.stride()) if local.numel() else 0
    return bool(local.untyped_storage().nbytes() < needed * local.itemsize)


def unstorable(name: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name!r} {reason}", tensor=name)
