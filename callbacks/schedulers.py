"""Saving and restoring the `lr_scheduler` that the handler passes to its callbacks."""

import logging
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.experimental.optim import lr_scheduler

from mindformers_ckpt.engine.extra import encode_part
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError
from mindformers_ckpt.runtimes.mindspore.rates import note_scheduler
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer

logger = logging.getLogger("mindformers_ckpt")

_REPLAYABLE = (lr_scheduler.LRScheduler, lr_scheduler.SequentialLR)


class Schedulers:
    """Those of one scheduler, or of a list, that have a state. Build it before anything is loaded."""

    def __init__(self, given: Any, saved_elsewhere: list[Any]) -> None:
        self._transfer = MindSporeTransfer()
        listed = list(given) if isinstance(given, list | tuple) else [given]
        unsaved = [one for one in listed if not any(one is other for other in saved_elsewhere)]
        self._schedulers = [one for one in unsaved if self._has_state(one)]
        for scheduler in self._schedulers:
            note_scheduler(scheduler)
        self._first_rates = {id(one): _rates_of(one) for one in self._schedulers if isinstance(one, _REPLAYABLE)}

    def __bool__(self) -> bool:
        return bool(self._schedulers)

    def state_dict(self) -> list[Any]:
        """Equal states are stored once, so that a layout with another number of optimizers a rank can load them."""
        states = [self._transfer.stateful(scheduler).state_dict() for scheduler in self._schedulers]
        distinct = {encode_part(state, "lr_scheduler", self._transfer) for state in states}
        return states[:1] if len(distinct) == 1 else states

    def load_state_dict(self, states: list[Any]) -> None:
        if self._schedulers and len(states) not in (1, len(self._schedulers)):
            raise MismatchError(f"{len(states)} schedulers were saved, but lr_scheduler has {len(self._schedulers)}")
        for number, scheduler in enumerate(self._schedulers):
            try:
                self._transfer.stateful(scheduler).load_state_dict(states[number % len(states)])
            except Exception as error:
                raise MismatchError(f"lr_scheduler refused its stored state: {error!r}") from error

    def catch_up(self, saved_step: int) -> None:
        """Do what can be done after loading a checkpoint that holds no scheduler's state."""
        for scheduler in self._schedulers:
            if not (isinstance(scheduler, _REPLAYABLE) and self._replay(scheduler, saved_step)):
                logger.warning("The checkpoint has no state for the %s, which starts anew", type(scheduler).__name__)

    def _has_state(self, scheduler: Any) -> bool:
        if isinstance(scheduler, ms.nn.Cell) and not scheduler.state_dict():
            return False  # a function of the optimizer's counter, as MindFormers' schedules are
        if self._transfer.stateful(scheduler) is not None:
            return True
        if hasattr(scheduler, "step"):
            raise InvalidArgumentError(
                f"the lr_scheduler, a {type(scheduler).__name__}, would start anew at each resume; give it "
                "state_dict() and load_state_dict()"
            )
        return False

    def _replay(self, scheduler: Any, steps: int) -> bool:
        """Step a fresh scheduler once for each step. That was its pace only if it arrives at the stored rates."""
        stored_rates, holder = _rates_of(scheduler), self._transfer.stateful(scheduler)
        fresh = {name: ms.Tensor(value.asnumpy().copy()) for name, value in holder.state_dict().items()}
        self._set_rates(scheduler, self._first_rates[id(scheduler)])
        for _ in range(steps - int(scheduler.last_epoch)):
            scheduler.step()
        if np.array_equal(_rates_of(scheduler), stored_rates):
            return True
        holder.load_state_dict(fresh)
        self._set_rates(scheduler, stored_rates)
        return False

    def _set_rates(self, scheduler: Any, values: list[Any]) -> None:
        self._transfer.copy_in([group["lr"] for group in scheduler.optimizer.param_groups], values)


def _rates_of(scheduler: Any) -> list[Any]:
    return [group["lr"].asnumpy().copy() for group in scheduler.optimizer.param_groups]
