"""Writes the root's record of the local tier for one job."""

import secrets
from contextlib import suppress

from msgspec.structs import replace

from mindformers_ckpt.errors import CheckpointError, RootInUseError
from mindformers_ckpt.formats.native.manifest import Base, Lineage, Summary
from mindformers_ckpt.root.catalog import read_recent
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.local_record import Head, LocalRecord, intact_local_record
from mindformers_ckpt.root.writer import RootWriter


class LocalRecorder:
    """Keeps the record that makes one job's local steps count. Its `Run` makes the calls, from one thread at a time.

    1. `store` writes it, before the job's first local step is committed.
    2. `before_commit` and `after_commit` surround each healthy commit to the root, so that a crash between any two of
       those writes costs no local step.
    3. `remove` ends it, once the root has all that the local steps had.

    Attributes:
        record: As it is stored, or is about to be.
        is_in_force: Whether a local step that is committed now counts.
        next_upload: The id and the number of the save that is on its way to the root.
    """

    def __init__(self, writer: RootWriter, parent: Lineage, place: str, inherited: Summary | None) -> None:
        base = inherited.progress.base if inherited else None
        self.record = LocalRecord(
            job=secrets.token_hex(8),
            inherited=inherited.attempt if inherited else None,
            parent=parent,
            head=Head(),
            least=0,
            upload=None,
            bases=(base,) if base else (),
            place=place,
        )
        self.is_in_force = False
        self.next_upload: tuple[str, int] | None = None
        self._writer = writer
        self._was_written = False
        self._is_upload_stored = False

    @property
    def needs_stored_record(self) -> bool:
        """Whether the record in the root is this job's, or admits the step that it has resumed from."""
        return self._was_written or self.record.inherited is not None

    def add_base(self, base: Base) -> None:
        """Note a base that local steps are going to rest on. They do not count until the record is stored again."""
        if base not in self.record.bases:
            self.record, self.is_in_force = replace(self.record, bases=(*self.record.bases, base)), False

    def store(self, parent: Lineage) -> None:
        head = run_history(read_recent(self._writer.root)).head
        self.record = replace(self.record, parent=parent, head=Head.of(head), has_notice=head is None)
        self._write()

    def before_commit(self, parent: Lineage) -> None:
        self.record, self._is_upload_stored = replace(self.record, upload=self.next_upload), False
        with suppress(CheckpointError):  # it matters only if the next write fails too
            self.store(parent)
            self._is_upload_stored = True

    def after_commit(self, committed: Summary) -> None:
        self.record = self.record.after_upload(committed)
        if not self._is_upload_stored:  # so the commit has made the stored record void
            self.is_in_force = False
        self._write()
        self.is_in_force = True

    def remove(self) -> None:
        stored = intact_local_record(self._writer.root)
        if stored and stored.job == self.record.job:
            self._writer.write_local_record(None)

    def _write(self) -> None:
        root = self._writer.root
        stored = intact_local_record(root) if self._was_written else None
        if stored and stored.job != self.record.job:
            raise RootInUseError(f"another job has taken {root} over", file=root)
        self._writer.write_local_record(self.record)
        self._was_written = True
