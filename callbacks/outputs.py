"""Where the callbacks' lines and numbers go."""

import importlib.util
import logging
import secrets
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from mindformers_ckpt.config.callback_options import OutputOptions
from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.errors import InvalidArgumentError, StorageError
from mindformers_ckpt.runtimes.runtime import world
from mindformers_ckpt.store.location import local_path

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
        self._jsonl = local_path(options.jsonl_path) if options.jsonl_path else None
        self._board_folder = local_path(options.tensorboard_dir) if options.tensorboard_dir else None
        self._board: _Board | None = None
        self._failed: set[Path | None] = set()
        show_log_lines()

    def open(self) -> None:
        """Collective. A path that one rank cannot write to is raised on all, before any training is at stake."""

        def probe() -> None:
            try:
                if self._jsonl:
                    _append(_own(self._jsonl), b"")
                if self._board_folder:
                    self._board = self._board or _Board(self._board_folder)
            except OSError as error:
                raise StorageError(f"cannot record metrics (see jsonl_path and tensorboard_dir): {error}") from error

        together(world(), probe)

    def record(self, state: Any, values: Values) -> None:
        step, samples = state.global_step, getattr(state, "consumed_samples", None)
        present = {name: value for name, value in values.items() if value is not None}
        scalars = {name: value for name, value in present.items() if not isinstance(value, list)}
        if self._jsonl:
            line = msgspec.json.encode({"step": step, "consumed_samples": samples, **present})
            with self._carrying_on(self._jsonl):
                _append(_own(self._jsonl), line + b"\n")
        if self._board_folder:
            with self._carrying_on(self._board_folder):
                self._board = self._board or _Board(self._board_folder)
                self._board.add(step, scalars)
        if monitor := sys.modules.get("mindformers.pynative.tools.monitor_utils"):
            for name, value in scalars.items():
                monitor.save_monitor_data(name, value, step=step, consumed_samples=samples)

    def close(self) -> None:
        if self._board:
            with self._carrying_on(self._board_folder):
                self._board.close()
            self._board = None

    @contextmanager
    def _carrying_on(self, path: Path | None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if path not in self._failed:
                self._failed.add(path)
                logger.warning("Training carries on, but %s will lack some metrics: %s", path, error)


def _own(path: Path) -> Path:
    """Appends from several hosts to one file can tear, so each rank has its own."""
    group = world()
    return path if group.size == 1 else path.with_name(f"{path.stem}.rank{group.rank}{path.suffix}")


def _append(path: Path, line: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        is_torn = file.read(1) not in (b"", b"\n")  # by a job that was killed
        file.write(b"\n" * is_torn + line)


class _Board:
    """Writes in the caller's thread. SummaryWriter's own thread dies on a full disk, and its queue then blocks."""

    def __init__(self, folder: Path) -> None:
        group = world()
        folder = folder if group.size == 1 else folder / f"rank{group.rank}"
        folder.mkdir(parents=True, exist_ok=True)
        self._events = importlib.import_module("tensorboardX.event_file_writer")
        self._scalar = importlib.import_module("tensorboardX.summary").scalar
        # Event files are named by the second, so two callbacks in one folder need different suffixes.
        self._writer = self._events.EventsWriter(str(folder / "events"), f".{secrets.token_hex(4)}")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            summary = self._scalar(name, value)
            self._writer.write_event(self._events.event_pb2.Event(summary=summary, step=step, wall_time=time.time()))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
