"""What each step records of the loop besides its tensors, and how a resume gives that back to the loop."""

import math
from collections.abc import Mapping, MutableMapping
from typing import Any

from mindformers_ckpt.callbacks.hosts import PlainLoop
from mindformers_ckpt.callbacks.schedulers import Schedulers
from mindformers_ckpt.callbacks.stages import MetricReader
from mindformers_ckpt.callbacks.state import Progress
from mindformers_ckpt.convert.recorded import LORA_KEY
from mindformers_ckpt.engine.load.report import LoadReport

STATE_KEY = "trainer_state"
SCHEDULERS_KEY = "trainer_schedulers"
_KEPT_FIELDS = {"loss_scale": float, "skipped_steps": int}


class LoopState:
    """Belongs to one training run. Build it before anything is loaded."""

    def __init__(self, host: PlainLoop, extra: Mapping[str, Any], lora_config: dict[str, Any], scheduler: Any) -> None:
        self.host = host
        self.first_step = 0
        self._extra, self._lora_config = extra, lora_config
        self._schedulers = Schedulers(scheduler, saved_elsewhere=list(extra.values()))
        self._first_samples = self._skipped_steps = 0
        self._metrics: tuple[int, dict[str, Any], bool] = -1, {}, False  # a step, its numbers, and if it was skipped
        self._reader = MetricReader()

    def restore(self, report: LoadReport, state: Progress) -> None:
        # MindSpore's own files record the loss scale among their numbers.
        scales = [report.extra.get(name) for name in ("scale_sense", "loss_scale") if name not in self._extra]
        foreign = next(({"loss_scale": scale} for scale in scales if isinstance(scale, float)), {})
        for name, value in report.extra.pop(STATE_KEY, foreign).items():
            setattr(state, name, value)
        self._schedulers.restore(report.extra.pop(SCHEDULERS_KEY, None), report)
        if isinstance(self._extra, MutableMapping):  # or the next save would store the fresh numbers again
            self._extra.update({key: report.extra[key] for key in self._extra})
        self.host.continue_from(report, state)

    def begin(self, state: Progress, loaded: LoadReport | None) -> None:
        self._lora_config = self._lora_config or (loaded.extra.get(LORA_KEY, {}) if loaded else {})
        self.first_step, self._skipped_steps = state.global_step, getattr(state, "skipped_steps", 0)
        self._first_samples = getattr(state, "consumed_samples", 0) or state.global_step * state.global_batch_size

    def note_step(self, state: Progress, given: Mapping[str, Any]) -> None:
        """Keeps the step's numbers as they are, since reading one from the card would make every step wait."""
        metrics, skipped_steps = given.get("metrics"), getattr(state, "skipped_steps", 0)
        numbers = {"loss": given.get("loss"), **(metrics if isinstance(metrics, Mapping) else {"metrics": metrics})}
        was_skipped = skipped_steps > self._skipped_steps or self.host.skipped_update(state, given)
        self._metrics, self._skipped_steps = (state.global_step, numbers, was_skipped), skipped_steps

    def extra(self) -> dict[str, Any]:
        # Merging an adapter into its base needs its scale.
        notes = {LORA_KEY: self._lora_config} if self._lora_config else {}
        return {**notes, **self._extra, **({SCHEDULERS_KEY: self._schedulers} if self._schedulers else {})}

    def save_arguments(self, state: Progress) -> dict[str, Any]:
        kept = {name: kind(getattr(state, name)) for name, kind in _KEPT_FIELDS.items() if hasattr(state, name)}
        return {
            "consumed_samples": self._samples(state),
            "skipped_samples": state.skipped_samples,
            "global_batch_size": state.global_batch_size or None,
            "extra": {**self.extra(), **self.host.records(), STATE_KEY: kept},
            "metrics": self._numbers(state.global_step),
            "common": {
                "epoch_num": int(getattr(state, "epoch", 0)) or 1,
                "step_num": state.max_steps,
                "loss_scale": kept.get("loss_scale", 1.0),
            },
        }

    def _numbers(self, step: int) -> dict[str, float | None]:
        noted_step, given, was_skipped = self._metrics
        if noted_step != step:
            return {}
        numbers = {str(name): self._reader.number(name, value) for name, value in given.items()}
        # An overflow that the loop skipped has not reached the weights, so it must not mark them as diverged.
        if was_skipped and not math.isfinite(numbers["loss"] or 0.0):
            numbers["loss"] = None
        return numbers

    def _samples(self, state: Progress) -> int | None:
        """Worked out from the steps for a loop that does not count samples."""
        if (counted := getattr(state, "consumed_samples", 0)) > self._first_samples:
            return int(counted)
        return int(self._first_samples + (state.global_step - self.first_step) * state.global_batch_size) or None
