"""Where the callbacks' lines and numbers go."""

import logging
import sys
from collections.abc import Callable, Mapping
from functools import cached_property

from mindformers_ckpt.callbacks.state import Progress
from mindformers_ckpt.config.callback_options import OutputOptions
from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.runtimes.runtime import world
from mindformers_ckpt.store.metric_files import MetricFiles

logger = logging.getLogger("mindformers_ckpt")

Values = Mapping[str, float | list[float] | None]


class _Console(logging.Handler):
    """Prints for as long as the program has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.getLogger().handlers):
            print(self.format(record), flush=True)


class _Forwarder(logging.Handler):
    def __init__(self, target: Callable[[], logging.Logger]) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        self._target().handle(record)


def forward_log_lines(target: Callable[[], logging.Logger]) -> None:
    """Send the library's lines to a trainer's own logger, in place of the console. `target` is asked for each line."""
    logger.addHandler(_Forwarder(target))
    show_log_lines()


def show_log_lines() -> None:
    if not any(isinstance(handler, _Console) for handler in logger.handlers):
        console = _Console()
        console.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(console)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class Outputs:
    """A JSON-lines file and TensorBoard on request, and MindFormers' monitor if its trainer is running."""

    def __init__(self, options: OutputOptions) -> None:
        self._given = MetricFiles(options.jsonl_path or None, options.tensorboard_dir or None)
        show_log_lines()

    def open(self) -> None:
        """Collective. A path that one rank cannot write to is raised on all, before any training is at stake."""
        together(world(), lambda: self._own.open())

    def record(self, state: Progress, values: Values) -> None:
        step, samples = state.global_step, getattr(state, "consumed_samples", None)
        present = {name: value for name, value in values.items() if value is not None}
        scalars = {name: value for name, value in present.items() if not isinstance(value, list)}
        self._own.record({"step": step, "consumed_samples": samples, **present}, step, scalars)
        if monitor := sys.modules.get("mindformers.pynative.tools.monitor_utils"):
            for name, value in scalars.items():
                monitor.save_monitor_data(name, value, step=step, consumed_samples=samples)

    def close(self) -> None:
        self._own.close()

    @cached_property
    def _own(self) -> MetricFiles:
        """Appends from several hosts to one file can tear, so each rank has its own. Its rank is known only now."""
        if (group := world()).size == 1:
            return self._given
        jsonl, board, rank = self._given.jsonl, self._given.board_folder, f"rank{group.rank}"
        return MetricFiles(jsonl and jsonl.with_name(f"{jsonl.stem}.{rank}{jsonl.suffix}"), board and board / rank)
