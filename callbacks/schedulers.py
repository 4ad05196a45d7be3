"""Saving and restoring the `lr_scheduler` that the handler passes to its callbacks."""

import logging
from typing import Any

import numpy as np

from mindformers_ckpt.engine.extra import encode_part
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError
from mindformers_ckpt.formats.values import decode_value
from mindformers_ckpt.runtimes.runtime import framework_of, runtime_of

logger = logging.getLogger("mindformers_ckpt")


class Schedulers:
    """Those of one scheduler, or of a list, that have a state. Build it before anything is loaded."""

    def __init__(self, given: Any, saved_elsewhere: list[Any]) -> None:
        runtime = runtime_of(given)
        self._transfer = runtime.transfer
        listed = list(given) if isinstance(given, list | tuple) else [given]
        unsaved = [one for one in listed if not any(one is other for other in saved_elsewhere)]
        self._schedulers = [one for one in unsaved if self._has_state(one)]
        for scheduler in self._schedulers:
            runtime.note_configuration(scheduler)
        self._first_rates = {id(one): self._rates(one) for one in self._schedulers if _is_replayable(one)}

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

    def restore(self, states: list[Any] | None, report: LoadReport) -> None:
        """Load the stored states. Without any that the schedulers can take, do what can be done from the step."""
        if states and not (report.other_runtime and any(framework_of(one.__class__) for one in self._schedulers)):
            self.load_state_dict(states)
            return
        for scheduler in self._schedulers:
            if not (_is_replayable(scheduler) and self._replay(scheduler, report)):
                logger.warning("The checkpoint has no state for the %s, which starts anew", type(scheduler).__name__)

    def _has_state(self, scheduler: Any) -> bool:
        if hasattr(scheduler, "construct") and not scheduler.state_dict():
            return False  # a function of the optimizer's counter, as MindFormers' schedules are
        if self._transfer.stateful(scheduler) is not None:
            return True
        if hasattr(scheduler, "step"):
            raise InvalidArgumentError(
                f"the lr_scheduler, a {type(scheduler).__name__}, would start anew at each resume; give it "
                "state_dict() and load_state_dict()"
            )
        return False

    def _replay(self, scheduler: Any, report: LoadReport) -> bool:
        """Step a fresh scheduler once for each step. That was its pace only if it arrives at the stored rates."""
        stored_rates, holder = self._rates(scheduler), self._transfer.stateful(scheduler)
        fresh = encode_part(scheduler, "lr_scheduler", self._transfer)
        self._set_rates(scheduler, self._first_rates[id(scheduler)])
        for _ in range((report.saved_step or 0) - int(scheduler.last_epoch)):
            scheduler.step()
        # The rates of another framework are not loaded, so there is nothing to compare with.
        if report.other_runtime or np.array_equal(self._rates(scheduler), stored_rates):
            return True
        holder.load_state_dict(decode_value(fresh, "lr_scheduler", self._transfer.to_tensor))
        self._set_rates(scheduler, stored_rates)
        return False

    def _rates(self, scheduler: Any) -> list[Any]:
        rates = (group["lr"] for group in scheduler.optimizer.param_groups)
        return [rate if (array := self._transfer.to_array(rate)) is None else array.copy() for rate in rates]

    def _set_rates(self, scheduler: Any, values: list[Any]) -> None:
        for group, value in zip(scheduler.optimizer.param_groups, values, strict=True):
            if isinstance(value, np.ndarray):
                self._transfer.copy_in([group["lr"]], [value])
            else:
                group["lr"] = value


def _is_replayable(scheduler: Any) -> bool:
    """Whether this is one of a framework's own schedulers, and steps without being told a metric."""
    is_known = framework_of(scheduler.__class__) and hasattr(scheduler, "last_epoch")
    return bool(is_known) and not hasattr(scheduler, "patience")
