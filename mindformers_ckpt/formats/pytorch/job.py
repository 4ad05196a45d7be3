"""What a load knows of its job. Another program's checkpoint is named to suit that."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from mindformers_ckpt.layout.box import Shape


class OptimizerGroups(NamedTuple):
    """One of a rank's optimizers."""

    kind: str  # as in the names of its settings
    groups: list[list[str]]  # the names of each group's weights, in the optimizer's order
    settings: frozenset[str]  # the keys of its groups


class Job(NamedTuple):
    """Names are the job's own, and `renamed` turns a stored name into one of them."""

    weights: Mapping[str, Shape]  # of all ranks, with the buffers
    buffers: Container[str]
    has: Callable[[str], bool]  # whether a stored name is that of one of the weights
    renamed: Callable[[str], str]
    wants_optimizer: bool
    optimizers: Sequence[OptimizerGroups]  # of this rank
    extra: Mapping[str, Any] | None  # what is to be restored, with objects behind `state_dict`; None for no `extra`
    strict: bool
