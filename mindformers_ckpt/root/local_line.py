"""The root's word on which local steps carry it on.

Local folders outlive jobs, and a job sees only those of its own hosts. So a small record in the root names the one job
whose local steps count, and the root's latest step as that job left it. Whatever else happens to the root, such as a
rollback, another job's save or its removal, makes those local steps void.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from mindformers_ckpt.errors import DamagedCheckpointError, RootInUseError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Lineage, Summary
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.root.catalog import read_catalog, read_entry, read_tracker
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location

_MAX_BYTES = 16 << 20


class _Head(Struct, frozen=True):
    """The step that the tracker names, and the save that made it if it is one of ours."""

    step: int | None = None
    attempt: str | None = None


class _Record(Struct, frozen=True):
    job: str  # the `run_id` of its local steps, whose `sequence` counts its saves
    inherited: str | None  # the save that made the local step from which the job resumed
    parent: Lineage  # of the root's next commit
    head: _Head
    least: int  # the job's first save that is not older than the head
    upload: tuple[str, int] | None  # a save that may have become the head since, and its number


class _Checked(Struct):
    record: _Record
    digest: str


class Standing(Struct, frozen=True):
    """Which local steps are at least as new as the root's latest, and on its line."""

    job: str
    inherited: str | None
    least: int
    parent: Lineage
    head_attempt: str | None

    def number_of(self, summary: Summary) -> int | None:
        """A local step's place among those that count, where higher is newer. None if it does not count."""
        is_own = summary.lineage.run_id == self.job
        number = summary.lineage.sequence if is_own else 0
        return number if (is_own or summary.attempt == self.inherited) and number >= self.least else None


class _Seen(NamedTuple):
    head: _Head
    summary: Summary | None = None
    is_damaged: bool = False


def read_standing(root: Location) -> Standing | None:
    """None if no local step counts. Raises `DamagedCheckpointError` if the record cannot say."""
    if (record := _read_record(root)) is None:
        if (path := root / paths.LOCAL_LINE).exists():
            raise DamagedCheckpointError(f"{path} is damaged", file=path)
        return None
    head, summary, is_damaged = _look_at(root)
    least, parent = record.least, record.parent
    if summary and record.upload and summary.attempt == record.upload[0]:
        least, parent = least if summary.divergence else record.upload[1], summary.lineage
    elif head != record.head and not (is_damaged and head.step in (None, record.head.step)):
        return None
    return Standing(record.job, record.inherited, least, parent, head.attempt)


@contextmanager
def keeping_local_steps(root: Location) -> Iterator[None]:
    """For mending the tracker, which is no rollback: the local steps that counted before still do. Hold the lock."""
    standing = read_standing(root) if _read_record(root) else None
    yield
    if standing:
        head = _look_at(root).head
        _write_record(root, _Record(standing.job, standing.inherited, standing.parent, head, standing.least, None))


class LocalLine:
    """Keeps the record for one job. Only the holder of the root's lock has one, and two threads may use it."""

    def __init__(self, root: Location, inherited: str | None) -> None:
        self.job = secrets.token_hex(8)
        self._root, self._inherited = root, inherited
        self._least = 0
        self._upload: tuple[str, int] | None = None
        self._is_stored = False
        self._turn = threading.Lock()

    def ensure_stored(self, parent: Lineage) -> None:
        """This touches the root only until it has succeeded once."""
        if not self._is_stored:
            self._store(parent)

    def before_upload(self, attempt: str, number: int, parent: Lineage) -> None:
        self._upload = attempt, number
        self._store(parent)

    def after_upload(self, number: int, parent: Lineage, *, is_healthy: bool) -> None:
        self._least, self._upload = number if is_healthy else self._least, None
        self._store(parent)

    def remove(self) -> None:
        if (record := _read_record(self._root)) and record.job == self.job:
            (self._root / paths.LOCAL_LINE).delete()

    def _store(self, parent: Lineage) -> None:
        with self._turn:
            if self._is_stored and (stored := _read_record(self._root)) and stored.job != self.job:
                raise RootInUseError(f"another job has taken {self._root} over", file=self._root)
            head = _look_at(self._root).head
            _write_record(self._root, _Record(self.job, self._inherited, parent, head, self._least, self._upload))
            self._is_stored = True


def _read_record(root: Location) -> _Record | None:
    with suppress(NotFoundError, DamagedCheckpointError, *JSON_ERRORS):
        checked = msgspec.json.decode((root / paths.LOCAL_LINE).get(_MAX_BYTES), type=_Checked)
        return checked.record if checked.digest == _digest(checked.record) else None
    return None


def _write_record(root: Location, record: _Record) -> None:
    (root / paths.LOCAL_LINE).put(msgspec.json.encode(_Checked(record, _digest(record))))


def _digest(record: _Record) -> str:
    return checksums.digest(msgspec.json.encode(record))


def _look_at(root: Location) -> _Seen:
    has_tracker, step = read_tracker(root)
    if step is None or step < 0:  # the head is then the step that a resume of the root would take
        catalog = read_catalog(root) if root.is_folder() else None
        if not (line := catalog and (catalog.resume_order() or catalog.line())):
            return _Seen(_Head(), is_damaged=has_tracker)
        step = line[0].step
    if not (folder := root / paths.step_folder(step)).exists():
        return _Seen(_Head(step), is_damaged=True)
    entry = read_entry(step, folder)
    if entry.problem and not isinstance(entry.problem, DamagedCheckpointError):
        raise entry.problem
    return _Seen(_Head(step, entry.summary.attempt if entry.summary else None), entry.summary, bool(entry.problem))
