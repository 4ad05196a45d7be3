"""Where the callbacks' lines and numbers go."""

import importlib.util
import logging
import secrets
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from mindformers_ckpt.config.callback_options import OutputOptions
from mindformers_ckpt.errors import InvalidArgumentError, StorageError
from mindformers_ckpt.runtime.group import world
from mindformers_ckpt.storage.filesystem import LOCAL
from mindformers_ckpt.storage.paths import as_path

logger = logging.getLogger("mindformers_ckpt")

Values = Mapping[str, float | list[float] | None]


class _Console(logging.Handler):
    """Prints for as long as the program has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.getLogger().handlers):
            print(self.format(record), flush=True)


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
        if options.tensorboard_dir and not importlib.util.find_spec("tensorboardX"):
            raise InvalidArgumentError("tensorboard_dir needs the tensorboardX package; run `pip install tensorboardX`")
        self._jsonl = as_path(options.jsonl_path) if options.jsonl_path else None
        self._board_folder = as_path(options.tensorboard_dir) if options.tensorboard_dir else None
        self._board: Any = None
        show_log_lines()

    def record(self, state: Any, values: Values) -> None:
        step, samples = state.global_step, getattr(state, "consumed_samples", None)
        present = {name: value for name, value in values.items() if value is not None}
        scalars = {name: value for name, value in present.items() if not isinstance(value, list)}
        try:
            if self._jsonl:
                _append(_own(self._jsonl), msgspec.json.encode({"step": step, "consumed_samples": samples, **present}))
            if self._board_folder:
                self._board = self._board or _open_board(self._board_folder)
                for name, value in scalars.items():
                    self._board.add_scalar(name, value, step)
        except OSError as error:
            raise StorageError(f"cannot record the metrics of step {step}: {error}") from error
        if monitor := sys.modules.get("mindformers.pynative.tools.monitor_utils"):
            for name, value in scalars.items():
                monitor.save_monitor_data(name, value, step=step, consumed_samples=samples)

    def close(self) -> None:
        if self._board:
            self._board.close()
            self._board = None


def _own(path: Path) -> Path:
    """Appends from several hosts to one file can tear, so each rank has its own."""
    group = world()
    return path if group.size == 1 else path.with_name(f"{path.stem}.rank{group.rank}{path.suffix}")


def _append(path: Path, line: bytes) -> None:
    LOCAL.make_durable_folder(path.parent)
    with closing(LOCAL.create(path, exclusive=False)) as file:
        size = file.size()
        is_torn = size > 0 and file.read(size - 1, 1) != b"\n"  # by a job that was killed
        file.write(b"\n" * is_torn + line + b"\n", size)


def _open_board(folder: Path) -> Any:
    group = world()
    folder = folder if group.size == 1 else folder / f"rank{group.rank}"
    # Event files are named by the second, so two callbacks in one folder need different suffixes.
    return importlib.import_module("tensorboardX").SummaryWriter(
        str(folder), filename_suffix=f".{secrets.token_hex(4)}"
    )
