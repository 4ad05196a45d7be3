"""What one host's local folder holds for one root. See docs/tiers.md.

A part is made under the name of a draft, and gets its own name only once it is whole. It loses that name before any of
its bytes is used again.
"""

import os
import re
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.root.local_part import PartName, read_record
from mindformers_ckpt.root.local_record import intact_local_record
from mindformers_ckpt.store.host_files import hold_lock, is_locked
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.posix import PosixStore, typed_errors
from mindformers_ckpt.store.system_calls import File

_FOLDER = re.compile(r"root-[0-9a-f]{16}")
_DRAFT, _LOCK, _ROOT = "draft-", "lock-", "root.txt"


class Part(Struct, frozen=True, array_like=True):
    """A part as it was found. It has no summary if it is damaged, or if its rank never heard of the commit."""

    name: PartName
    summary: Summary | None = None
    files: tuple[str, ...] = ()
    is_damaged: bool = False  # its record cannot be used


class LocalFolder(NamedTuple):
    """The folder within `local` that belongs to one root and one user, so that jobs may share `local` without harm."""

    path: Location

    @staticmethod
    def of(local: Location, root: Location, place: str = "") -> "LocalFolder":
        """`place` is from `place_of_root`. It tells apart roots that have the same name."""
        identity = " ".join(filter(None, (str(root.resolve()), place)))
        return LocalFolder(local / f"root-{checksums.digest(identity.encode(errors='surrogateescape'))}")

    @staticmethod
    def all_in(local: Location) -> list["LocalFolder"]:
        """List the folders that this user may look into."""
        folders = (local / name for name in sorted(local.list()) if _FOLDER.fullmatch(name))
        return [LocalFolder(folder) for folder in folders if os.access(str(folder), os.R_OK, effective_ids=True)]

    def belongs_to(self, root: Location) -> bool:
        """Whether the folder was made for this very root, and not for another of its name."""
        with typed_errors("read", self.path):
            owner = os.stat(str(self.path)).st_uid
        return any(LocalFolder.of(self.path.parent, root, place) == self for place in (place_of_root(root, owner), ""))

    def make(self, root: Location) -> None:
        self._make_private()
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
        self._make_private()  # it may have been removed, and made again by anyone
        draft = self._draft_name(job)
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
            draft = self._draft_name("")
            (self.path / str(name)).rename(draft)
            draft.delete()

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

    def _draft_name(self, job: str) -> Location:
        return self.path / f"{_DRAFT}{job}-{secrets.token_hex(4)}"

    def _make_private(self) -> None:
        """Make the folder if need be, and raise unless it is this user's own. Nobody else can then get into it."""
        path = Path(str(self.path))
        with typed_errors("write to", path):
            if not os.path.lexists(path):
                _make_shared(self.path.parent)
                self.path.make_folder()
            status = path.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                raise StorageError(
                    f"{path} is not a folder of this user, so no weights are put there. Remove it, or choose another "
                    "`local`.",
                    file=path,
                )
            if stat.S_IMODE(status.st_mode) != stat.S_IRWXU:
                path.chmod(stat.S_IRWXU)

    def _names(self) -> list[str]:
        return list(self.path.list()) if self.path.is_folder() else []

    def _read(self, name: PartName) -> Part:
        with suppress(CheckpointError):
            record = read_record(folder := self.path / str(name), name)
            return Part(name, record.summary, tuple(file for file in folder.list() if file in record.sizes))
        return Part(name, is_damaged=True)


def place_of_root(root: Location, user: int | None = None) -> str:
    """Say whose the root's local folders are, and which server or volume it is on: many may have one path.

    Hosts may know either by different names, so the answer in the root's record stands for as long as that does.
    """
    owner = f"{os.geteuid() if user is None else user} "
    record = intact_local_record(root)
    if record and (not record.place or record.place.startswith(owner)):
        return record.place
    if isinstance(root.store, PosixStore):
        return owner + _volume_of(Path(str(root.resolve())))
    return owner + checksums.digest(root.store.endpoint.encode())


def _volume_of(path: Path) -> str:
    """Return a digest of the source of the mount that a path is on, and of the folder there that is mounted."""
    source, deepest = "", -1
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[4])
        if path.is_relative_to(point) and len(point) >= deepest:
            source, deepest = f"{fields[fields.index('-') + 2]} {fields[3]}", len(point)
    return checksums.digest(source.encode(errors="surrogateescape"))


def _make_shared(folder: Location) -> None:
    """Make a folder and its parents. Within one that is open to all users, such as /dev/shm, they are open too."""
    if folder.exists():
        return
    _make_shared(folder.parent)
    folder.make_folder()
    open_to_all = stat.S_ISVTX | 0o777
    if os.stat(str(folder.parent)).st_mode & open_to_all == open_to_all:
        with suppress(PermissionError):  # another user has made it first
            os.chmod(str(folder), open_to_all)
