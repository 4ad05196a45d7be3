"""What is particular to MindSpore's optimizers, loss scalers and schedulers."""

from collections.abc import Iterator, Mapping
from typing import Any

import mindspore as ms
from mindspore.experimental import optim

from mindformers_ckpt.runtimes.conventions import LEARNING_RATE

OPTIMIZERS = (ms.nn.Optimizer, optim.Optimizer)
# These keep their state in Parameters, and have no state_dict.
PARAMETER_HOLDERS = (
    ms.amp.LossScaler,
    optim.lr_scheduler.LRScheduler,
    optim.lr_scheduler.SequentialLR,
    optim.lr_scheduler.ReduceLROnPlateau,
)


def weights_of(optimizer: Any) -> list[Any]:
    weights = [] if isinstance(optimizer, Mapping) else getattr(optimizer, "parameters", [])
    return [] if callable(weights) else list(weights)


def rates_by_weight(optimizer: Any, *, is_one_of_several: bool) -> Iterator[tuple[str, Any]]:
    """Learning rates that hold for only some of the weights, under one name for each of those.

    Their own names count the groups of one rank, and so mean other weights on another layout.
    """
    pairs: list[tuple[Any, Any]] = []
    if isinstance(optimizer, optim.Optimizer):
        pairs = [(weight, group["lr"]) for group in optimizer.param_groups for weight in group["params"]]
    elif getattr(optimizer, "is_group_lr", False):
        pairs = list(zip(optimizer.parameters, optimizer.group_lr, strict=True))
    elif is_one_of_several and hasattr(optimizer, LEARNING_RATE):
        pairs = [(weight, optimizer.learning_rate) for weight in weights_of(optimizer)]
    for weight, rate in pairs:
        rate = getattr(rate, LEARNING_RATE, rate)  # a cell may wrap a constant or a table
        if isinstance(rate, ms.Parameter):
            yield f"{LEARNING_RATE}.{weight.name}", rate


def listed_parameters(optimizer: Any) -> list[Any]:
    """Those appended to a list after it was assigned, as torch-style optimizers do, are in no table of the Cell."""
    # `group_lr` is covered by `rates_by_weight`, or else holds a copy of the default rate that nothing reads.
    lists = [value for name, value in vars(optimizer).items() if type(value) is list and name != "group_lr"]
    return [item for value in lists for item in value if isinstance(item, ms.Parameter)]


class ParameterState:
    """Gives one of the `PARAMETER_HOLDERS` the two methods that `extra` needs."""

    def __init__(self, holder: Any) -> None:
        self._parameters = dict(_held_parameters(holder))

    def state_dict(self) -> dict[str, Any]:
        return self._parameters

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.keys() != self._parameters.keys():
            raise ValueError(f"it holds {sorted(self._parameters)}, but {sorted(state)} were saved")
        for name, param in self._parameters.items():
            param.set_data(state[name])


def _held_parameters(holder: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(holder).items():
        if isinstance(value, ms.Parameter):
            yield name, value
        for number, item in enumerate(value) if type(value) is list else ():
            if isinstance(item, PARAMETER_HOLDERS):
                yield from ((f"{name}.{number}.{inner}", param) for inner, param in _held_parameters(item))
