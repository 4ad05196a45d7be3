"""The types of what a training script hands over. They are protocols, so that naming them imports no framework."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol


class Tensor(Protocol):
    """A framework's tensor, Parameter or DTensor, or a NumPy array."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> object: ...


class Module(Protocol):
    """A MindSpore Cell or a PyTorch Module, or an optimizer of either framework."""

    @property
    def state_dict(self) -> Callable[..., Mapping[str, object]]: ...


class PipelineStage(Protocol):
    """One of PyTorch's pipeline stages."""

    @property
    def submod(self) -> Module: ...


_Part = Module | PipelineStage | Mapping[str, Tensor]
Stages = _Part | Sequence[_Part]  # this rank's part of the model
Optimizers = Module | Mapping[str, Tensor] | Sequence[Module | Mapping[str, Tensor]]
