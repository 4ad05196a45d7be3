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

    Attributes:
        global_step: The number of steps taken.
        max_steps: The step at which the loop ends. A callback stops the run by lowering it, so read it on every step.
        global_batch_size: The samples in one step, over all ranks.
        consumed_samples: The samples trained on so far.
        skipped_samples: The samples passed over without training. The data carries on after these and the consumed
            ones. A loop may add to it as it passes over a batch.
        epoch: The epochs so far, as a fraction.
        epoch_step: The steps in one epoch, or 0 if that is unknown.
        num_accumulation_steps: The micro-batches in one step.
        skipped_steps: The steps whose update a loss scaler skipped.
        loss_scale: The loss scale.
        was_stopped: Whether the run saved and ended early, on SIGTERM or `request_stop`.
        eval_steps: A field of MindFormers' state, for your own callbacks.
        save_steps: Likewise.
        total_flops: Likewise.
        best_metric: Likewise.
        best_model_checkpoint: Likewise.
        is_train_begin: Likewise.
        is_train_end: Likewise.

    Example:
        >>> state = TrainerState(max_steps=100, global_batch_size=8)
        >>> state.advance()
    """

    epoch: float = 0.0
    global_step: int = 0
    max_steps: int = 0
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
    was_stopped: bool = False
    skipped_samples: int = 0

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
