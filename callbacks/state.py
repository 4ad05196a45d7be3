"""How far training has come. The fields are MindFormers', but for the last two."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Protocol

from mindformers_ckpt.errors import InvalidArgumentError, unknown_name


class Progress(Protocol):
    """The fields of a loop's `state` that the callbacks use. `TrainerState` has them all.

    Any object will do that has the first four, as MindFormers' own state does. The callbacks add the others as they
    need them. If the state also has `skipped_steps` or `loss_scale`, a checkpoint stores it and a resume restores it.

    Attributes:
        global_step: The number of steps taken. A resume sets it.
        max_steps: The step at which the loop ends. A callback stops the run by lowering it.
        global_batch_size: The samples in one step, over all ranks, or 0 if that is unknown.
        epoch_step: The steps in one epoch, or 0 if that is unknown.
        consumed_samples: The samples trained on so far. Without this field, it is worked out from the steps.
        skipped_samples: The samples that were passed over without training.
        total_flops: The operations of one step, as `LossCallback` estimates them.
        is_train_begin: Whether training is under way. `LossCallback` sets it.
        is_train_end: Whether training has ended. `LossCallback` sets it.
        was_stopped: Whether the run saved and left early, on SIGTERM or `request_stop`.
    """

    global_step: int
    max_steps: int
    global_batch_size: int
    epoch_step: int
    consumed_samples: int
    skipped_samples: int
    total_flops: float
    is_train_begin: bool
    is_train_end: bool
    was_stopped: bool


@dataclass
class TrainerState:
    """How far a training loop has come. The loop advances it, and a resume restores it.

    Args:
        global_step: The number of steps taken.
        max_steps: The step at which the loop ends.
        global_batch_size: The samples in one step, over all ranks.
        consumed_samples: The samples trained on so far.
        epoch_step: The steps in one epoch, or 0 if that is unknown.
        skipped_steps: The steps whose update a loss scaler skipped.

    Example:
        >>> state = TrainerState(max_steps=100, global_batch_size=8)
        >>> state.advance()
    """

    epoch: float = 0.0
    global_step: int = 0
    max_steps: int = 0  # a callback stops the run by lowering this, so a loop must read it on every step
    eval_steps: int = 0
    save_steps: int = 0
    epoch_step: int = 0
    global_batch_size: int = 0
    num_accumulation_steps: int = 1
    consumed_samples: int = 0
    skipped_steps: int = 0
    loss_scale: float = 1.0
    total_flops: float = 0.0
    best_metric: float | None = None
    best_model_checkpoint: str | None = None
    is_train_begin: bool = False
    is_train_end: bool = False
    was_stopped: bool = False  # saved and left early, on SIGTERM or `request_stop`
    skipped_samples: int = 0  # passed over without training; the data carries on after these and the consumed ones

    def advance(self) -> None:
        """Count one step. Call it between the optimizer's update and `on_step_end`."""
        self.global_step += 1
        self.consumed_samples += self.global_batch_size
        self.update_epoch()

    def update_epoch(self) -> None:
        if self.epoch_step > 0:
            self.epoch = self.global_step / self.epoch_step

    def save_to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if not name.startswith(("is_train_", "was_"))}

    @classmethod
    def load_from_dict(cls, state_dict: Mapping[str, Any]) -> "TrainerState":
        known = [field.name for field in fields(cls)]
        for name in state_dict.keys() - known:
            raise InvalidArgumentError(unknown_name("field of TrainerState", name, known))
        return cls(**state_dict)
