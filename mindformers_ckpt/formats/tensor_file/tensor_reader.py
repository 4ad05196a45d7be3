"""The tensor files of one folder."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats.identity import StepIdentity
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.file_reader import FileReader, OwnCheck
from mindformers_ckpt.formats.tensor_file.header import Header, read_header
from mindformers_ckpt.formats.tensor_file.read_job import ReadJob, Task
from mindformers_ckpt.formats.tensor_file.small_pieces import FEWEST_IN_A_REQUEST
from mindformers_ckpt.layout.reads import ReadItem, SmallReads
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

_OPEN_FILES = 32


class TensorFiles:
    """The tensor files of one folder. Headers are read once; no file stays open between calls.

    Several threads may read at once.
    """

    def __init__(
        self,
        folder: Location,
        digest_of: Callable[[str], str | None] = lambda _: None,
        identity: StepIdentity | None = None,
    ) -> None:
        self._folder, self._requests = folder, folder.store.limits.requests
        self._digest_of = digest_of
        self._headers: dict[str, Header] = {}
        self.identity = identity or StepIdentity(folder)
        self.bytes_read = 0
        self._lock = threading.RLock()

    def header(self, name: str) -> Header:
        if name not in self._headers:
            self.read_headers([name])
        return self._headers[name]

    def read_headers(self, names: Iterable[str]) -> None:
        with self._lock, self.identity.unless_pruned(), reading():
            unread = [name for name in names if name not in self._headers]
            headers = self._folder.store.each(self._read_header, unread)
            self._headers.update(zip(unread, headers, strict=True))
            self.bytes_read += sum(header.data_start for header in headers)

    def read(self, items_by_file: Mapping[str, Sequence[ReadItem]], *, shared: bool = False) -> None:
        """`shared` says that other processes read the same bytes."""
        job = ReadJob(self._requests, items_by_file.values(), shared=shared)
        self._run(job, list(items_by_file), lambda name, reader: reader.tasks(items_by_file[name]))

    def read_small(self, reads: SmallReads, rows_by_file: Mapping[str, list[int]]) -> None:
        """Fill those of the rows that `SmallPieces` can."""
        names = [name for name, rows in rows_by_file.items() if len(rows) >= FEWEST_IN_A_REQUEST]
        self._run(ReadJob(self._requests), names, lambda name, reader: reader.small_tasks(reads, rows_by_file[name]))

    def check(self, name: str, tensors: Iterable[str]) -> None:
        """Read and verify whole tensors on this thread, through a buffer that stays in the processor's cache."""
        with self.identity.unless_pruned(), self._open(name, ReadJob(self._requests)) as reader:
            reader.check(tensors)

    def digest_contents(self, names: Sequence[str]) -> str:
        """Hash whole files. For foreign ones, whose headers say nothing about their data."""
        self.read_headers(names)
        with self.identity.unless_pruned():
            return checksums.digest_files(self._folder / name for name in names)

    def _run(self, job: ReadJob, names: list[str], tasks_of: Callable[[str, FileReader], Iterator[Task]]) -> None:
        self.read_headers(names)
        for first in range(0, len(names), _OPEN_FILES):
            with self.identity.unless_pruned(), ExitStack() as stack:
                readers = {
                    name: stack.enter_context(self._open(name, job)) for name in names[first : first + _OPEN_FILES]
                }
                nbytes = job.run(task for name, reader in readers.items() for task in tasks_of(name, reader))
            with self._lock:
                self.bytes_read += nbytes

    def _read_header(self, name: str) -> Header:
        if "/" in name or "\0" in name or name in ("", ".", ".."):
            raise DamagedCheckpointError(
                f"{self._folder} names the file {name!r}, which is not within it", file=self._folder
            )
        with closing((path := self._folder / name).open()) as file:
            return read_header(file, path, self._digest_of(name))

    def _open(self, name: str, job: ReadJob) -> "closing[FileReader]":
        return closing(FileReader(self._folder / name, self.header(name), job, self._own_check(name)))

    def _own_check(self, name: str) -> OwnCheck | None:
        """For a format whose checksums are not in a header."""
        return None
