"""What is particular to MindSpore's optimizers, loss scalers and schedulers."""

from collections.abc import Iterator, Mapping, Sequence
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
_MANAGER_STATE = ("loss_scale", "cur_iter", "last_overflow_iter", "bad_step")


def weights_of(optimizer: Any) -> list[Any]:
    weights = [] if isinstance(optimizer, Mapping) else getattr(optimizer, "parameters", [])
    return [] if callable(weights) else list(weights)


def unwrapped(optimizer: Any) -> Any:
    """LARS and the like hand each update on to another optimizer, which has the learning rates."""
    inner = (cell for cell in getattr(optimizer, "_cells", {}).values() if isinstance(cell, OPTIMIZERS))
    return next((unwrapped(one) for one in inner if len(weights_of(one)) == len(weights_of(optimizer))), optimizer)


def rates_by_weight(optimizer: Any, *, is_one_of_several: bool) -> Iterator[tuple[Any, Any]]:
    """Each weight with its learning rate, where a rate holds for only some of the weights.

    The rates' own names count the groups of one rank, and so mean other weights on another layout.
    """
    pairs: list[tuple[Any, Any]] = []
    optimizer = unwrapped(optimizer)
    if isinstance(optimizer, optim.Optimizer):
        pairs = [(weight, group["lr"]) for group in optimizer.param_groups for weight in group["params"]]
    elif getattr(optimizer, "is_group_lr", False):
        pairs = list(zip(optimizer.parameters, optimizer.group_lr, strict=True))
    elif is_one_of_several and hasattr(optimizer, LEARNING_RATE):
        pairs = [(weight, optimizer.learning_rate) for weight in weights_of(optimizer)]
    for weight, rate in pairs:
        rate = getattr(rate, LEARNING_RATE, rate)  # a cell may wrap a constant or a table
        if isinstance(rate, ms.Parameter):
            yield weight, rate


def listed_parameters(cells: Sequence[Any]) -> list[Any]:
    """Return the Parameters in plain lists and tuples, where torch-style optimizers keep their state."""
    return [
        item
        for cell in cells
        for name, items in vars(cell).items()
        # `group_lr` is covered by `rates_by_weight`, or else holds a copy of the default rate that nothing reads.
        # FusedAdamW's `continuous_` lists hold the flat memory of which its weights and moments are views.
        if type(items) in (list, tuple) and name != "group_lr" and not name.startswith("continuous_")
        if items and isinstance(items[0], ms.Parameter | None)
        for item in items
        if isinstance(item, ms.Parameter)
    ]


def parameters_in_groups(optimizer: Any) -> list[Any]:
    """With `amsgrad`, the Adams of `mint` keep their third moment in the groups alone."""
    values = [value for group in getattr(optimizer, "param_groups", ()) for value in group.values()]
    return [param for value in values if isinstance(value, ms.ParameterTuple) for param in value]


def loss_scaling_of(cells: Sequence[Any]) -> set[int]:
    """The ids of the loss scale and its counters in a TrainOneStepWithLossScaleCell. They are not weights."""
    return {
        id(param)
        for cell in cells
        if "scale_sense" in cell._params and isinstance(cell, ms.nn.TrainOneStepCell)
        for param in [cell.scale_sense, *getattr(cell.loss_scaling_manager, "_params", {}).values()]
    }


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


class ManagerState:
    """Gives a `LossScaleManager`, whose state is plain numbers, the two methods that `extra` needs."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._manager, name) for name in _MANAGER_STATE if hasattr(self._manager, name)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.keys() != self.state_dict().keys():
            raise ValueError(f"it holds {sorted(self.state_dict())}, but {sorted(state)} were saved")
        vars(self._manager).update(state)


def _held_parameters(holder: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(holder).items():
        if isinstance(value, ms.Parameter):
            yield name, value
        for number, item in enumerate(value) if type(value) is list else ():
            if isinstance(item, PARAMETER_HOLDERS):
                yield from ((f"{name}.{number}.{inner}", param) for inner, param in _held_parameters(item))
