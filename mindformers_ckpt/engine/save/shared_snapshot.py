"""One snapshot for both the local step and the save to the root."""

import threading
from collections.abc import Sequence

from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.formats.tensor_file.writer import FileWriter
from mindformers_ckpt.layout.dtypes import Array


class SharedSnapshot:
    """A snapshot that two saves read. Its copy is completed once, and if that fails, it fails both."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.error: Exception | None = None
        self._is_complete, self._turn = False, threading.Lock()

    def complete(self) -> None:
        with self._turn:
            try:
                if not self._is_complete:
                    self.snapshot.complete()
            except Exception as error:
                self.error = error
            self._is_complete = True
        if self.error:
            raise self.error

    def feed(self, writers: Sequence[FileWriter]) -> None:
        self.snapshot.feed(writers)

    def bytes_of(self, name: str) -> Array:
        return self.snapshot.bytes_of(name)
