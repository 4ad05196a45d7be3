"""Giving a stage's layers the numbers that they have in the whole model."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.model_types import Module, PipelineStage
from mindformers_ckpt.runtimes.runtime import runtime_of

_Stage = TypeVar("_Stage", bound=Module | PipelineStage)
_RENUMBERED = "_mindformers_ckpt_renumbered"


def renumber_layers(stage: _Stage, first_layer: int, *, container: str = "layers") -> _Stage:
    """Rename a stage's `layers.0`, `layers.1`... to count from `first_layer`, and return the stage.

    Under MindSpore the Parameters are renamed. Under PyTorch, only the names in checkpoints change. Optimizer state
    follows in both, whether the optimizer is built before or after this call, and the stage may be wrapped later.

    MindSpore leaves `layers.` out of the names if the list is filled by `append` after it was assigned, or if its
    parent has `auto_prefix=False`. This puts it back, so call it on every layout, even with `first_layer=0`.

    Args:
        stage: One Cell, Module or PipelineStage.
        first_layer: The number that the stage's first layer has in the whole model.
        container: The name of the list that holds the layers.

    Raises:
        InvalidArgumentError: These layers are renumbered already, or are in a container of another name.

    Example:
        >>> from mindspore import nn
        >>> stage = nn.Cell()
        >>> stage.layers = nn.CellList([nn.Dense(8, 8, has_bias=False)])
        >>> [weight.name for weight in renumber_layers(stage, first_layer=4).get_parameters()]
        ['layers.4.weight']
    """
    pattern = re.compile(rf"(?<![^.])({re.escape(container)}\.)(\d+)(?=\.)")
    first_layer, done = whole_number("first_layer", first_layer), getattr(stage, _RENUMBERED, ())
    if container in done:
        raise InvalidArgumentError(f"the {container!r} of this stage are already renumbered")

    def choose(names: list[str]) -> Callable[[str], str]:
        numbered = [name for name in names if re.search(r"(^|\.)\d+\.", name)]
        if numbered and not any(map(pattern.search, numbered)):
            example = max(numbered, key=len)
            message = f"no name has {container + '.N.'!r}; pass the `container` that {example!r} has"
            raise InvalidArgumentError(message, tensor=example)
        return _Shift(pattern, first_layer)

    runtime_of(stage).rename_weights(stage, choose)
    vars(stage)[_RENUMBERED] = (*done, container)
    return stage


@dataclass(frozen=True)
class _Shift:
    """Renames the tensors of one container. It is not a closure, so that the stage can still be pickled."""

    pattern: re.Pattern[str]
    first_layer: int

    def applies_to(self, name: str) -> bool:
        return self.pattern.search(name) is not None

    def __call__(self, name: str) -> str:
        return self.pattern.sub(lambda found: f"{found[1]}{int(found[2]) + self.first_layer}", name, count=1)
