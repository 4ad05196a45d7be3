"""What a resume has to tell the loop that runs the callbacks. Each trainer keeps its position elsewhere."""

from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.callbacks.state import Progress
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import InvalidArgumentError


class PlainLoop:
    """The loop itself finds its place in the data, from the state's consumed and skipped samples."""

    def check_can_resume(self, state: Progress) -> None: ...

    def batch_size(self, state: Progress) -> int | None:
        """The size to rescale the step to, if any."""
        return state.global_batch_size or None

    def continue_from(self, report: LoadReport, state: Progress) -> None:
        state.global_step, state.skipped_samples = report.step or 0, report.skipped_samples
        if hasattr(state, "consumed_samples"):
            state.consumed_samples = samples_of(report, state)
        if hasattr(state, "update_epoch"):
            state.update_epoch()

    def check_can_skip(self, samples: int, state: Progress) -> None: ...

    def seek(self, state: Progress, dataset: Any) -> None:
        """Move the data to the place that the state gives."""

    def on_first_step(self) -> None: ...

    def skipped_update(self, state: Progress, given: Mapping[str, Any]) -> bool:
        """Whether this step left the weights alone, for a loop that does not count that in `skipped_steps`."""
        return False

    def records(self) -> dict[str, Any]:
        """What each save adds to `extra` for `continue_from`. All ranks call this together."""
        return {}


class MindFormersLoop(PlainLoop):
    """`trainer` is known only through `install`, since MindFormers never passes itself to a callback."""

    def __init__(self, trainer: Any = None) -> None:
        self._trainer = trainer
        self._offset_dataset: Any = None

    def check_can_resume(self, state: Progress) -> None:
        if self._trainer is None and hasattr(state, "consumed_samples"):
            raise InvalidArgumentError(
                "this MindFormers Trainer keeps its data position where a callback cannot reach it; call "
                "mindformers_ckpt.callbacks.install() before you build it"
            )

    def batch_size(self, state: Progress) -> int | None:
        # A ramp-up or a balance plan ties steps to samples by itself.
        is_scheduled = getattr(self._trainer, "dynamic_batch_enabled", False) or self._is_balanced()
        return None if is_scheduled else super().batch_size(state)

    def continue_from(self, report: LoadReport, state: Progress) -> None:
        super().continue_from(report, state)
        if hasattr(state, "consumed_samples"):
            self._trainer._consumed_samples, self._trainer._resumed = state.consumed_samples, True

    def check_can_skip(self, samples: int, state: Progress) -> None:
        self.check_can_resume(state)
        if self._is_balanced():
            raise InvalidArgumentError("skipped_samples cannot be used with balance_enabled, whose plan has no gaps")
        if samples % (batch := self._samples_a_batch(state)):
            raise InvalidArgumentError(
                f"skipped_samples asks for {samples} more samples to be skipped, but this Trainer can only skip whole "
                f"batches of {batch}"
            )

    def seek(self, state: Progress, dataset: Any) -> None:
        trainer = self._trainer
        consumed = getattr(state, "consumed_samples", state.global_step * state.global_batch_size)
        batches = (consumed + state.skipped_samples) // self._samples_a_batch(state)
        if self._is_balanced():
            if trainer._balance_source is not None:
                trainer._balance_source.restore(state.consumed_samples, state.global_step)
        elif dataset is not None:
            # The Trainer starts each epoch on a new iterator, so only the place within the epoch counts.
            dataset.set_init_step(batches % state.epoch_step)
            self._offset_dataset = dataset

    def on_first_step(self) -> None:
        """The first iterator exists by now. Those of later epochs must not skip again."""
        if self._offset_dataset is not None:
            self._offset_dataset.set_init_step(0)
            self._offset_dataset = None

    def skipped_update(self, state: Progress, given: Mapping[str, Any]) -> bool:
        # Release 1.9 shows an overflow only by giving no gradient norm.
        return not hasattr(state, "skipped_steps") and given.get("grad_norm", 0.0) is None

    def _samples_a_batch(self, state: Progress) -> int:
        """From 2.1 on, datasets yield micro-batches."""
        return int(self._trainer._base_units if hasattr(state, "consumed_samples") else state.global_batch_size)

    def _is_balanced(self) -> bool:
        return bool(getattr(self._trainer, "_uses_data_balance", bool)())


def host_of(state: Progress) -> PlainLoop:
    return MindFormersLoop() if type(state).__module__.startswith("mindformers.") else PlainLoop()


def samples_of(report: LoadReport, state: Progress) -> int:
    if report.consumed_samples is not None:
        return report.consumed_samples
    return int((report.saved_step or 0) * (report.global_batch_size or state.global_batch_size))
