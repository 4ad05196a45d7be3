"""Appending numbers to a JSON-lines file and to TensorBoard's folder. Both are local paths."""

import importlib
import importlib.util
import logging
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from mindformers_ckpt.errors import InvalidArgumentError, StorageError
from mindformers_ckpt.store.location import PathLike, local_path

logger = logging.getLogger("mindformers_ckpt")

_appending = threading.Lock()  # the losses and the events may share a file


class MetricFiles:
    """Either output may be absent. Once it is open, a write that fails is logged once, and never raised."""

    def __init__(self, jsonl_path: PathLike | None, tensorboard_dir: PathLike | None) -> None:
        if tensorboard_dir and not importlib.util.find_spec("tensorboardX"):
            raise InvalidArgumentError("tensorboard_dir needs the tensorboardX package; run `pip install tensorboardX`")
        self.jsonl = None if jsonl_path is None else local_path(jsonl_path)
        self.board_folder = None if tensorboard_dir is None else local_path(tensorboard_dir)
        self._board: _Board | None = None
        self._failed: set[Path | None] = set()

    def open(self) -> None:
        """Raise for a path that cannot be written to, before any training is at stake."""
        try:
            if self.jsonl:
                _append(self.jsonl, b"")
            if self.board_folder:
                self._board = self._board or _Board(self.board_folder)
        except OSError as error:
            raise StorageError(f"cannot record metrics (see jsonl_path and tensorboard_dir): {error}") from error

    def record(self, line: object, step: int, scalars: Mapping[str, float]) -> None:
        if self.jsonl:
            with self._carrying_on(self.jsonl):
                _append(self.jsonl, msgspec.json.encode(line, enc_hook=str) + b"\n")
        if self.board_folder:
            with self._carrying_on(self.board_folder):
                self._board = self._board or _Board(self.board_folder)
                self._board.add(step, scalars)

    def close(self) -> None:
        if self._board:
            with self._carrying_on(self.board_folder):
                self._board.close()
            self._board = None

    @contextmanager
    def _carrying_on(self, path: Path | None) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            if path not in self._failed:
                self._failed.add(path)
                logger.warning("Training carries on, but %s will lack some metrics: %s", path, error)


def _append(path: Path, line: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _appending, path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        is_torn = file.read(1) not in (b"", b"\n")  # by a job that was killed
        file.write(b"\n" * is_torn + line)


class _Board:
    """Writes in the caller's thread. SummaryWriter's own thread dies on a full disk, and its queue then blocks."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._events = importlib.import_module("tensorboardX.event_file_writer")
        self._scalar = importlib.import_module("tensorboardX.summary").scalar
        # Event files are named by the second, so two writers in one folder need different suffixes.
        self._writer: Any = self._events.EventsWriter(str(folder / "events"), f".{secrets.token_hex(4)}")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            summary = self._scalar(name, value)
            self._writer.write_event(self._events.event_pb2.Event(summary=summary, step=step, wall_time=time.time()))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
