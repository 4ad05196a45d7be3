"""What one host's local folder holds for one root. See docs/tiers.md.

A part is a folder with one rank's files of one step, and that step's manifest. It is made under the name of a draft,
and gets its own name only once it is whole. It loses that name before any of its bytes is used again.
"""

import re
import secrets
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.formats.native.manifest import Summary, read_summary
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.store.host_files import hold_lock, is_locked
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.system_calls import File

_FOLDER = re.compile(r"root-[0-9a-f]{16}")
_PART = re.compile(r"step-([0-9]+)-([0-9a-f]{16})-rank-([0-9]+)")
_DRAFT, _LOCK, _ROOT = "draft-", "lock-", "root.txt"


class PartName(Struct, frozen=True, order=True, array_like=True):
    """The step, the save and the rank that a part belongs to."""

    step: int
    attempt: str
    rank: int

    def __str__(self) -> str:
        return f"step-{self.step}-{self.attempt}-rank-{self.rank}"

    @staticmethod
    def parse(text: str) -> "PartName | None":
        return PartName(int(match[1]), match[2], int(match[3])) if (match := _PART.fullmatch(text)) else None


class Part(Struct, frozen=True, array_like=True):
    """A part as it was found. It has no summary if its manifest cannot be used."""

    name: PartName
    summary: Summary | None = None
    files: tuple[str, ...] = ()


class LocalFolder(NamedTuple):
    """The folder within `local` that belongs to one root, so that jobs may share `local` without harm."""

    path: Location

    @staticmethod
    def of(local: Location, root: Location) -> "LocalFolder":
        return LocalFolder(local / f"root-{checksums.digest(str(root.resolve()).encode(errors='surrogateescape'))}")

    @staticmethod
    def all_in(local: Location) -> list["LocalFolder"]:
        return [LocalFolder(local / name) for name in sorted(local.list()) if _FOLDER.fullmatch(name)]

    def make(self, root: Location) -> None:
        self.path.make_folder(durable=True)
        if self.root() is None:
            (self.path / _ROOT).put(str(root).encode(errors="surrogateescape"), durable=False)

    def root(self) -> str | None:
        """The path or the URL of the root, for people to read."""
        with suppress(CheckpointError):
            return (self.path / _ROOT).get(1 << 16).decode(errors="replace")
        return None

    def part_names(self) -> list[PartName]:
        return sorted(filter(None, map(PartName.parse, self._names())))

    def parts(self) -> list[Part]:
        return [self._read(name) for name in self.part_names()]

    def new_draft(self, job: str, spare: Location | None) -> Location:
        """An empty draft, or a `spare` part or draft under a new name, with its pages."""
        draft = self.path / f"{_DRAFT}{job}-{secrets.token_hex(4)}"
        if spare and spare.exists():
            spare.rename(draft)
        else:
            draft.make_folder(durable=True)
        return draft

    def leftovers(self, job: str) -> list[Location]:
        """The drafts and locks of other jobs."""
        names = (name for name in self._names() if name.startswith((_DRAFT, _LOCK)))
        return [self.path / name for name in names if not name.startswith((_DRAFT + job, _LOCK + job))]

    def discard(self, name: PartName) -> None:
        """Out of sight first, so that no part is ever half deleted."""
        with suppress(StorageError):
            self.new_draft("", self.path / str(name)).delete()

    def nbytes(self) -> int:
        folders = [self.path / name for name in self._names() if name.startswith(_DRAFT) or PartName.parse(name)]
        total = 0
        for folder in folders:
            with suppress(StorageError):  # a job may be at work here
                total += sum(info.nbytes for name in folder.list() if (info := (folder / name).stat()))
        return total

    def hold(self, job: str, rank: int) -> File:
        """Show that a rank is at work here, until the file is closed or the process ends."""
        return hold_lock(self.path / f"{_LOCK}{job}-{rank}")

    def ranks_at_work(self, job: str) -> set[int]:
        return {int(name.rpartition("-")[2]) for name in self._names() if name.startswith(_LOCK + job)}

    def is_in_use(self, own_job: str | None = None) -> bool:
        """Whether a process is at work here that is not of the caller's own job."""
        locks = (name for name in self._names() if name.startswith(_LOCK))
        return any(is_locked(self.path / name) for name in locks if not (own_job and name.startswith(_LOCK + own_job)))

    def _names(self) -> list[str]:
        return list(self.path.list()) if self.path.is_folder() else []

    def _read(self, name: PartName) -> Part:
        with suppress(CheckpointError):
            if (summary := read_summary(folder := self.path / str(name))).attempt == name.attempt:
                return Part(name, summary, tuple(folder.list()))
        return Part(name)
