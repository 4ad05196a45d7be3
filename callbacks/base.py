"""MindFormers' events and call shape: `callback.<event>(args, state, model=, optimizer=, ..., **extra)`."""

import logging
from collections.abc import Iterable
from functools import partialmethod
from typing import Any

from mindformers_ckpt.callbacks.state import TrainerState
from mindformers_ckpt.errors import InvalidArgumentError, unknown_name
from mindformers_ckpt.model_types import Optimizers, Stages

logger = logging.getLogger("mindformers_ckpt")


class TrainerCallback:
    """The base of all callbacks. Override the events that you need.

    Each event gets `args`, which is whatever the loop passed first, and `state`, the loop's `TrainerState`. Its
    keywords are the handler's `model`, `optimizer`, `lr_scheduler`, `train_dataset` and `eval_dataset`, and whatever
    the loop added, such as `loss`. `model` may be one stage or a list of them.

    Example:
        >>> class PrintStep(TrainerCallback):
        ...     def on_step_end(self, args, state, **kwargs):
        ...         print(state.global_step)
    """

    # Callbacks that change the model at the end of a step run before those that save it.
    changes_model = False
    saves_model = False

    def on_begin(self, args: object, state: TrainerState, **kwargs: Any) -> Any: ...
    def on_end(self, args: object, state: TrainerState, **kwargs: Any) -> Any: ...
    def on_train_begin(self, args: object, state: TrainerState, **kwargs: Any) -> Any: ...
    def on_train_end(self, args: object, state: TrainerState, **kwargs: Any) -> Any: ...
    def on_epoch_begin(self, args: object, state: TrainerState, **kwargs: Any) -> Any: ...
    def on_epoch_end(self, args: object, state: TrainerState, **kwargs: Any) -> Any: ...
    def on_step_begin(self, args: object, state: TrainerState, **kwargs: Any) -> Any: ...
    def on_step_end(self, args: object, state: TrainerState, **kwargs: Any) -> Any: ...


EVENTS = tuple(name for name in vars(TrainerCallback) if name.startswith("on_"))


class CallbackHandler:
    """Passes each event of a training loop on to its callbacks. Every rank makes the same calls.

    Args:
        callbacks: Instances, or classes that need no arguments. Those that change the model run before those that save.
        model: This rank's stage, or a list of its stages.
        train_dataset: Passed on to the callbacks.
        eval_dataset: Passed on to the callbacks.
        optimizer: One optimizer, or a list of them.
        lr_scheduler: One scheduler, or a list of them. A `CheckpointCallback` saves and restores their state.

    Raises:
        InvalidArgumentError: One of the callbacks has no event.

    Example:
        >>> handler = CallbackHandler([LossCallback()], model=stages, optimizer=optimizer)
        >>> handler.on_train_begin(None, TrainerState(max_steps=100))
    """

    def __init__(
        self,
        callbacks: Iterable[TrainerCallback | type[TrainerCallback]] | None = None,
        model: Stages | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        optimizer: Optimizers | None = None,
        lr_scheduler: object = None,
    ) -> None:
        self.model = model
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.callbacks: list[TrainerCallback] = []
        for callback in callbacks or ():
            self.add_callback(callback)

    @property
    def callback_list(self) -> str:
        return "\n".join(type(callback).__name__ for callback in self.callbacks)

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Add a callback.

        Args:
            callback: An instance, or a class that needs no arguments.
        """
        callback = callback() if isinstance(callback, type) else callback
        if not any(hasattr(callback, event) for event in EVENTS):
            raise InvalidArgumentError(f"{callback!r} is not a callback: it has no event such as on_step_end")
        if any(type(other) is type(callback) for other in self.callbacks):
            logger.warning("There is already a %s among the callbacks; both will run", type(callback).__name__)
        self.callbacks = in_safe_order([*self.callbacks, callback])

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        """Remove a callback and return it, or return None if there is no such callback.

        Args:
            callback: An instance, or a class whose first instance is meant.
        """
        for index, other in enumerate(self.callbacks):
            if isinstance(other, callback) if isinstance(callback, type) else other is callback:
                return self.callbacks.pop(index)
        return None

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Remove a callback, if it is there.

        Args:
            callback: An instance, or a class whose first instance is meant.
        """
        self.pop_callback(callback)

    def call_event(self, event: str, args: object, state: TrainerState, **kwargs: Any) -> Any:
        """Call an event on each callback, and return what the last one returned.

        Args:
            event: The event's name, such as "on_step_end".
            args: Anything that the callbacks should get first, such as the loop's configuration.
            state: The loop's state.
            **kwargs: Further keywords for the callbacks.
        """
        if event not in EVENTS and not any(hasattr(callback, event) for callback in self.callbacks):
            raise InvalidArgumentError(unknown_name("event", event, EVENTS))
        shared = ("model", "optimizer", "lr_scheduler", "train_dataset", "eval_dataset")
        arguments = {name: getattr(self, name) for name in shared} | kwargs
        result = None
        for callback in tuple(self.callbacks):
            if method := getattr(callback, event, None):
                result = method(args, state, **arguments)
        return result

    on_begin = partialmethod(call_event, "on_begin")
    on_end = partialmethod(call_event, "on_end")
    on_train_begin = partialmethod(call_event, "on_train_begin")
    on_train_end = partialmethod(call_event, "on_train_end")
    on_epoch_begin = partialmethod(call_event, "on_epoch_begin")
    on_epoch_end = partialmethod(call_event, "on_epoch_end")
    on_step_begin = partialmethod(call_event, "on_step_begin")
    on_step_end = partialmethod(call_event, "on_step_end")


def in_safe_order(callbacks: list[Any]) -> list[Any]:
    """A checkpoint taken before the expert-bias update would resume to other losses."""
    first_saver = next((i for i, one in enumerate(callbacks) if getattr(one, "saves_model", False)), len(callbacks))
    rest = sorted(callbacks[first_saver:], key=lambda one: not getattr(one, "changes_model", False))
    return callbacks[:first_saver] + rest
