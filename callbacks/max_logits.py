"""The largest attention logit of each head, which warns of a diverging run and drives Muon's QK-clip."""

import logging
from typing import Any

import numpy as np

from mindformers_ckpt.arguments import checks_keywords
from mindformers_ckpt.callbacks.base import TrainerCallback
from mindformers_ckpt.callbacks.outputs import Outputs
from mindformers_ckpt.callbacks.stages import hooks, numbers, stages_of
from mindformers_ckpt.callbacks.state import Progress
from mindformers_ckpt.config.callback_options import MaxLogitsOptions, read_arguments
from mindformers_ckpt.engine.collectives import gather_with
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.runtime import world
from mindformers_ckpt.store.location import PathLike

logger = logging.getLogger("mindformers_ckpt")

_TAG = "max_attention_logit"


class MaxLogitsMonitor(TrainerCallback):
    """Logs the largest attention logit of each of the rank's heads, and their mean and maximum over the whole job.

    It calls each stage's `get_max_attention_logit()`, which maps layer names to one value for each local head, and on
    every step its `reset_max_attention_logit()`. Every rank needs a monitor, with the same interval. MindFormers turns
    tracking on when it sees this class's name.

    Args:
        step_interval: Log the steps that are multiples of this.
        enable_logging: With False, the stages' records are only reset after each step.
        jsonl_path: As for `LossCallback`.
        tensorboard_dir: As for `LossCallback`.

    Raises:
        InvalidArgumentError: An argument is unknown or out of range.

    Example:
        >>> monitor = MaxLogitsMonitor(step_interval=50)
    """

    @checks_keywords
    def __init__(
        self,
        step_interval: int = 1,
        enable_logging: bool = True,
        *,
        jsonl_path: PathLike | None = None,
        tensorboard_dir: PathLike | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        checked = read_arguments(arguments, MaxLogitsOptions, "MaxLogitsMonitor")
        self.step_interval, self.enable_logging = checked.step_interval, checked.enable_logging
        self._outputs = Outputs(checked)

    def on_train_begin(self, args: object, state: Progress, **kwargs: Any) -> None:
        self._outputs.open()

    def on_step_end(self, args: object, state: Progress, **kwargs: Any) -> None:
        stages = stages_of(kwargs.get("model"))
        try:
            if self.enable_logging and state.global_step % self.step_interval == 0:
                self._report(state, stages)
        finally:
            for reset in hooks(stages, "reset_max_attention_logit"):
                reset()

    def on_train_end(self, args: object, state: Progress, **kwargs: Any) -> None:
        self._outputs.close()

    def _report(self, state: Progress, stages: list[Any]) -> None:
        layers, table = gather_with(world(), lambda: _own_logits(stages), 3)
        counts, sums, maxima = table.view(np.float64).T
        if not counts.any():
            return
        summary = {f"{_TAG}/mean": sum(sums.tolist()) / float(counts.sum()), f"{_TAG}/max": float(maxima.max())}
        texts = {tag: f"[{', '.join(f'{value:.4g}' for value in heads)}]" for tag, heads in layers.items()}
        for tag, text in (texts | {tag: f"{value:.4g}" for tag, value in summary.items()}).items():
            logger.info("step:[%5d/%5d] %s: %s", state.global_step, state.max_steps, tag, text)
        peaks = {f"{tag}/max": float(np.max(heads)) for tag, heads in layers.items() if heads}
        self._outputs.record(state, {**layers, **peaks, **summary})


def _own_logits(stages: list[Any]) -> tuple[dict[str, list[float]], list[int]]:
    """Return each layer's logits, and their count, sum and maximum as the words of a collective."""
    layers: dict[str, list[float]] = {}
    for get in hooks(stages, "get_max_attention_logit"):
        for name, heads in (get() or {}).items():
            layers.setdefault(f"{_TAG}/{name}", []).extend(numbers(heads).tolist())
    values = [value for heads in layers.values() for value in heads]
    totals: Array = np.array([len(values), sum(values), np.max(values, initial=-np.inf)], np.float64)
    return layers, totals.view(np.uint64).tolist()
