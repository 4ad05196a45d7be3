"""What a load knows of its job. Another program's checkpoint is named to suit that."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from mindformers_ckpt.layout.box import Shape


class OptimizerGroups(NamedTuple):
    """One of a rank's optimizers."""

    kind: str  # as in the names of its settings
    groups: list[list[str]]  # the names of each group's weights, in the optimizer's order
    settings: frozenset[str]  # the keys of its groups


class Job(Protocol):
    """Names are the job's own, and `renamed` turns a stored name into one of them."""

    renamed: Callable[[str], str]
    strict: bool
    wants_optimizer: bool
    optimizers: Sequence[OptimizerGroups]  # of this rank

    @property
    def weights(self) -> Mapping[str, Shape]:
        """Those of all ranks, with the buffers."""

    @property
    def buffers(self) -> Container[str]: ...

    @property
    def tied(self) -> Sequence[Sequence[str]]:
        """The names of each tensor of this rank that has several."""

    @property
    def extra(self) -> Mapping[str, Any] | None:
        """What is to be restored, with objects behind `state_dict`. None if the load takes no `extra`."""

    def has(self, stored: str) -> bool:
        """Whether a stored name is that of one of the weights."""

    def respelled(self, stored: str) -> str:
        """Return a stored name with the name of the adapter, which PEFT leaves out of what it saves."""
