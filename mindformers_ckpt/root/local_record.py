"""The root's record of which local steps are valid to resume from.

Local folders outlive jobs, and a job sees only those of its own hosts. So the record names the one job whose local
steps count, and the root's newest healthy step as that job left it. Whatever else happens to the root, such as a
rollback, another job's save or its removal, makes those local steps void. So a local step is never resumed if:

- it is older than the root's latest step, unless it has an optimizer and the root's newer steps have none;
- a later job has resumed from anything else, on whichever hosts, or a job with no tier has saved to the root;
- the root was rolled back, deleted or emptied. Mending a lost tracker is no rollback;
- it has diverged. Such a step displaces no healthy one.

A job writes the record when it resumes the latest step, prepares or first saves. Apart from that, and from a
trainable-only save's check of its base, a local save touches no shared storage.
"""

from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Base, Lineage, Summary
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.root.catalog import Entry
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location

_MAX_BYTES = 16 << 20


class Head(Struct, frozen=True):
    """The root's newest healthy step, and the save that made it if it is one of ours."""

    step: int | None = None
    attempt: str | None = None

    @staticmethod
    def of(entry: Entry | None) -> "Head":
        return Head(entry.step, entry.summary.attempt if entry.summary else None) if entry else Head()


class LocalRecord(Struct, frozen=True, omit_defaults=True):
    """The contents of `.local.json`. A job numbers its saves from 1, and the step that it resumed from has number 0."""

    job: str  # the `run_id` of its local steps, whose `sequence` is their number
    inherited: str | None  # the save that made the local step from which the job resumed
    parent: Lineage  # of the root's next commit
    head: Head
    least: int  # no earlier save is newer than the root's newest step with an optimizer
    upload: tuple[str, int] | None  # a save that may have become the head since, and its number
    head_number: int = 0  # earlier saves are older than the head
    bases: tuple[Base, ...] = ()  # that the job's trainable-only steps rest on
    place: str = ""  # is part of the name of the job's local folders
    has_notice: bool = False  # the record counts only while the notice beside it is there

    def number_of(self, step: Summary) -> int:
        return step.lineage.sequence if step.lineage.run_id == self.job else 0

    def is_behind_head(self, step: Summary) -> bool:
        return self.number_of(step) < self.head_number

    def counts(self, step: Summary) -> bool:
        """Whether a local step is on the run's line, and has something that the root's steps cannot give."""
        is_own = step.lineage.run_id == self.job or step.attempt == self.inherited
        return is_own and self.is_worth_keeping(self.number_of(step), has_optimizer=step.has_optimizer)

    def is_worth_keeping(self, number: int, *, has_optimizer: bool) -> bool:
        return number >= self.least and (has_optimizer or number >= self.head_number)

    def after_upload(self, committed: Summary) -> "LocalRecord":
        """Return the record as it is once the healthy save that `upload` names has been committed."""
        assert self.upload
        number, least = self.upload[1], self.least
        was_inherited = self.inherited is not None and self.head.attempt == self.inherited
        if committed.has_optimizer:
            least = number
        elif was_inherited or 0 < least == self.head_number:
            least += 1  # that save is in the root too, where it stays for its optimizer
        return replace(
            self,
            parent=committed.lineage,
            head=Head(committed.progress.step, committed.attempt),
            least=least,
            upload=None,
            head_number=number,
            has_notice=False,
        )


class _Checked(Struct):
    record: LocalRecord
    digest: str


def encode_record(record: LocalRecord) -> bytes:
    return msgspec.json.encode(_Checked(record, _digest(record)))


def read_local_record(root: Location) -> LocalRecord | None:
    """Read the record. Returns None if there is none, or if the root has been emptied around it.

    Raises:
        DamagedCheckpointError: The record cannot be understood.
    """
    path = root / paths.LOCAL_RECORD
    try:
        text = path.get(_MAX_BYTES)
    except NotFoundError:
        return None
    with suppress(*JSON_ERRORS):
        checked = msgspec.json.decode(text, type=_Checked)
        if checked.digest == _digest(checked.record):
            is_emptied = checked.record.has_notice and not (root / paths.LOCAL_NOTICE).exists()
            return None if is_emptied else checked.record
    raise DamagedCheckpointError(f"{path} is damaged", file=path)


def intact_local_record(root: Location) -> LocalRecord | None:
    """Read the record, and take a damaged one for none."""
    with suppress(DamagedCheckpointError):
        return read_local_record(root)
    return None


def _digest(record: LocalRecord) -> str:
    return checksums.digest(msgspec.json.encode(record))
