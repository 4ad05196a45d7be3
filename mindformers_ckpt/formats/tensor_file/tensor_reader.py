"""The tensor files of one folder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats.identity import StepIdentity
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.file_reader import FileReader
from mindformers_ckpt.formats.tensor_file.header import Header, read_header
from mindformers_ckpt.formats.tensor_file.read_job import ReadJob
from mindformers_ckpt.layout.reads import ReadItem
from mindformers_ckpt.store.filesystem import FileSystem, reading
from mindformers_ckpt.store.retrying import retried

_OPEN_FILES = 32


class TensorFiles:
    """The tensor files of one folder. Headers are read once; no file stays open between calls."""

    def __init__(self, fs: FileSystem, folder: Path, digest_of: Callable[[str], str | None] = lambda _: None) -> None:
        self._fs = fs
        self._folder = folder
        self._digest_of = digest_of
        self._headers: dict[str, Header] = {}
        self.identity = StepIdentity(fs, folder)
        self.bytes_read = 0

    def header(self, name: str) -> Header:
        if name not in self._headers:
            path = self._folder / name
            if "/" in name or "\0" in name or name in ("", ".", ".."):
                raise DamagedCheckpointError(f"{self._folder} names the file {name!r}, which is not within it")
            with self.identity.unless_pruned(), reading(path):
                self._headers[name] = retried(self._read_header, path)
            self.bytes_read += self._headers[name].data_start
        return self._headers[name]

    def read(self, items_by_file: Mapping[str, Sequence[ReadItem]], *, shared: bool = False) -> None:
        """`shared` says that other processes read the same bytes."""
        names, job = list(items_by_file), ReadJob(items_by_file.values(), shared=shared)
        for first in range(0, len(names), _OPEN_FILES):
            with self.identity.unless_pruned(), ExitStack() as stack:
                readers = {
                    name: stack.enter_context(self._open(name, job)) for name in names[first : first + _OPEN_FILES]
                }
                self.bytes_read += job.run(
                    task for name, reader in readers.items() for task in reader.tasks(items_by_file[name])
                )

    def check(self, name: str, tensors: Iterable[str]) -> None:
        """Read and verify whole tensors on this thread, through a buffer that stays in the processor's cache."""
        with self.identity.unless_pruned(), self._open(name, ReadJob()) as reader:
            reader.check(tensors)

    def digest_contents(self, names: Sequence[str]) -> str:
        """Hash whole files. For foreign ones, whose headers say nothing about their data."""
        for name in names:
            self.header(name)
        with self.identity.unless_pruned():
            return checksums.digest_files(self._fs, (self._folder / name for name in names))

    def _read_header(self, path: Path) -> Header:
        with closing(self._fs.open(path)) as file:
            return read_header(file, path, self._digest_of(path.name))

    def _open(self, name: str, job: ReadJob) -> "closing[FileReader]":
        return closing(FileReader(self._fs, self._folder / name, self.header(name), job))
