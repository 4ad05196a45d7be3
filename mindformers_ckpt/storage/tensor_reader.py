"""The tensor files of one folder, read on several threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.planning.reads import ReadItem
from mindformers_ckpt.storage import checksums
from mindformers_ckpt.storage.buffers import BufferPool
from mindformers_ckpt.storage.file_reader import TASK_BYTES, FileReader, Task
from mindformers_ckpt.storage.filesystem import FileSystem, reading
from mindformers_ckpt.storage.header import Header, read_header

_CACHE_THREADS = min(8, len(os.sched_getaffinity(0)))  # more than the cores would stall each other on the GIL
DISK_THREADS = max(4, _CACHE_THREADS)  # a disk needs several reads in flight
_OPEN_FILES = 32


class TensorFiles:
    """The tensor files of one folder. Headers are read once; no file stays open between calls."""

    def __init__(self, fs: FileSystem, folder: Path, digest_of: Callable[[str], str | None] = lambda _: None) -> None:
        self._fs = fs
        self._folder = folder
        self._digest_of = digest_of
        self._headers: dict[str, Header] = {}
        self._scratch = BufferPool(2 * TASK_BYTES, DISK_THREADS)
        self.bytes_read = 0

    def header(self, name: str) -> Header:
        if name not in self._headers:
            path = self._folder / name
            if "/" in name or "\0" in name or name in ("", ".", ".."):
                raise DamagedCheckpointError(f"{self._folder} names the file {name!r}, which is not within it")
            with reading(path), closing(self._fs.open(path)) as file:
                self._headers[name] = read_header(file, path, self._digest_of(name))
            self.bytes_read += self._headers[name].data_start
        return self._headers[name]

    def read(self, items_by_file: Mapping[str, Sequence[ReadItem]], *, shared: bool = False) -> None:
        """`shared` says that other processes read the same bytes, so they are worth a place in the page cache."""
        names = list(items_by_file)
        for first in range(0, len(names), _OPEN_FILES):
            with ExitStack() as stack:
                readers = {name: self._open(name, stack, shared) for name in names[first : first + _OPEN_FILES]}
                tasks = (task for name, reader in readers.items() for task in reader.tasks(items_by_file[name]))
                ahead = list(islice(tasks, DISK_THREADS))
                needs_disk = any(reader.needs_disk for reader in readers.values())
                self.bytes_read += _run(chain(ahead, tasks), DISK_THREADS if needs_disk else _CACHE_THREADS)

    def check(self, name: str, tensors: Iterable[str]) -> None:
        """Read and verify whole tensors on this thread, through a buffer that stays in the processor's cache."""
        with ExitStack() as stack:
            self._open(name, stack, False).check(tensors)

    def digest_contents(self, names: Sequence[str]) -> str:
        """Hash whole files. For foreign ones, whose headers say nothing about their data."""
        for name in names:
            self.header(name)
        return checksums.digest_files(self._fs, (self._folder / name for name in names))

    def _open(self, name: str, stack: ExitStack, shared: bool) -> FileReader:
        reader = FileReader(self._fs, self._folder / name, self.header(name), self._scratch, shared=shared)
        return stack.enter_context(closing(reader))


def _run(tasks: Iterator[Task], thread_count: int) -> int:
    """Each thread plans its own next task, so none is woken only to hand work out."""
    first = list(islice(tasks, thread_count))
    turn, stop = threading.Lock(), threading.Event()

    def work(task: Task | None) -> int:
        nbytes = 0
        try:
            while task and not stop.is_set():
                nbytes += task()
                with turn:
                    task = next(tasks, None)
        except BaseException:
            stop.set()
            raise
        return nbytes

    with ThreadPoolExecutor(thread_count, "mfckpt-read") as threads:
        others = [threads.submit(work, task) for task in first[1:]]
        return sum([*map(work, first[:1]), *(other.result() for other in others)])
