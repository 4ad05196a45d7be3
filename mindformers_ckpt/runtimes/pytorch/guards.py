"""Telling whether some tensors are like those of an earlier save, without keeping any of those."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any
from weakref import WeakValueDictionary

import torch

from mindformers_ckpt.runtimes.columns import column
from mindformers_ckpt.runtimes.marks import ATTRIBUTE

_Check = Callable[..., bool]


class Guard:
    """Notes all that `inspect` reads of some distinct plain tensors and DTensors, and of the DTensors' local parts."""

    def __init__(self, plain: list[Any], dtensors: list[Any], parts: list[Any]) -> None:
        self._are_alike = _metadata_check([*plain, *dtensors, *parts])
        self._properties = _properties(plain, dtensors, parts)
        meshes = column(dtensors, "_spec.mesh")
        self._meshes = WeakValueDictionary(dict(zip(map(id, meshes), meshes, strict=True)))
        self._mesh_count = len(self._meshes)

    def passes(self, plain: list[Any], dtensors: list[Any], parts: list[Any]) -> bool:
        are_ids_valid = len(self._meshes) == self._mesh_count  # a new mesh may get the id of one that is gone
        return (
            are_ids_valid
            and not any(column(plain + parts, "is_nested"))  # the compiler's check would abort the process
            and self._are_alike(*plain, *dtensors, *parts)
            and _properties(plain, dtensors, parts) == self._properties
        )


def _properties(plain: list[Any], dtensors: list[Any], parts: list[Any]) -> list[object]:
    """What a tensor's metadata does not show: its marks, its placements and the size of its storage."""
    attributes, specs = list(filter(None, column(plain + dtensors, "__dict__"))), column(dtensors, "_spec")
    keys = set(chain.from_iterable(attributes))
    return [
        keys,
        [getattr(one, ATTRIBUTE, None) for one in plain + dtensors] if ATTRIBUTE in keys else None,
        list(map(id, column(specs, "mesh"))),
        column(specs, "placements"),
        list(map(getattr, specs, repeat("shard_order"), repeat(None))),
        list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, plain + parts))),
    ]


def _metadata_check(tensors: Sequence[Any]) -> _Check:
    """Compares class, device, dtype, shape, strides, `requires_grad`, layout and lazy conjugation or negation.

    PyTorch's compiler has a check for just these, which is ten times as quick as asking from Python. It is private, so
    it is used only if it passes a trial.
    """
    return _compilers_check(tensors) if _HAS_COMPILERS_CHECK else _python_check(tensors)


def _compilers_check(tensors: Sequence[Any]) -> _Check:
    check: _Check = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def _python_check(tensors: Sequence[Any]) -> _Check:
    def metadata(one: Any) -> object:
        is_dense = one.layout is torch.strided and not (one.is_nested or one.is_conj() or one.is_neg())
        return is_dense and (type(one), one.device, one.dtype, one.shape, one.stride(), one.requires_grad)

    known = list(map(metadata, tensors))
    return lambda *others: list(map(metadata, others)) == known


@torch.no_grad()
def _passes_trial() -> bool:
    def new(*shape: int, dtype: torch.dtype = torch.complex64, device: str = "cpu") -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    try:
        check = _compilers_check([new(2, 2)])
        others = [new(3, 2), new(2, 2).t(), new(2, 2, dtype=torch.int64), new(2, 2, device="meta"), new(2, 2).conj()]
        others += [new(2, 2)._neg_view(), new(2, 2).requires_grad_(), torch.nn.Parameter(new(2, 2), False)]
        return check(new(2, 2)) and not any(map(check, others))
    except (AttributeError, TypeError, RuntimeError):
        return False


_HAS_COMPILERS_CHECK = _passes_trial()
