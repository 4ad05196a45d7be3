"""The files that one rank writes in one save, and the receipts it gives for them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from msgspec import Struct

from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats.native.rank_writer import RankFile, RankWriter
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.writer import FileWriter, WrittenFile
from mindformers_ckpt.layout.copies import summand
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.writes import WriteItem, in_file_order


class Payload(Protocol):
    """Where a save takes its bytes from."""

    def complete(self) -> None:
        """Finish what the training thread left undone."""

    def feed(self, writers: Sequence[FileWriter]) -> None:
        """Hand the data of the plan's files to their writers."""

    def bytes_of(self, name: str) -> Array: ...


class Receipt(Struct, array_like=True):
    """A rank's word that its files are durable, or why they are not."""

    files: list[RankFile] = []
    summands: bytes = b""
    extra: dict[str, str] = {}  # digests
    metrics: dict[str, float | None] = {}
    failure: str | None = None
    non_finite_weight: str | None = None


class CopiesWanted(Struct, frozen=True, array_like=True):
    tensors: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()


@dataclass
class RankFiles:
    """No method raises: a failure becomes a receipt, so that the other ranks hear of it."""

    attempt: Attempt
    rank: int
    prefix: str | None
    plan: RankPlan
    payload: Payload | Exception
    extra: Mapping[str, bytes]
    random_state: bytes
    metrics: dict[str, float | None]
    # Has to return before any file appears in a bucket, and is called while their parts are on their way.
    hide_folder: Callable[[], None] | None = field(default=None, init=False)
    cause: BaseException | None = field(default=None, init=False)

    def complete_payload(self) -> None:
        try:
            self._payload().complete()
        except Exception as error:
            self.payload = error

    def write(self) -> Receipt:
        state_file: dict[RankFile, WrittenFile] = {}

        def write_state() -> None:
            if self.hide_folder:
                self.hide_folder()
            state_file.update(self._writer().write_state(self.random_state, self.extra))

        def feed(writers: Sequence[FileWriter]) -> None:
            self.attempt.data.store.at_once(lambda: payload.feed(writers), write_state)

        try:
            payload, writer, compared = self._payload(), self._writer(), self.plan.writes.compared
            self.attempt.make_folders(self.attempt.data)
            files = writer.write(self.plan.layouts, feed)
            sums: dict[str, bytes] = {}
            for layout, written in zip(self.plan.layouts.values(), files.values(), strict=True) if compared else ():
                sums.update(zip(layout.entries, written.sums, strict=True))
            files |= state_file
            summands = np.array([self._summand(item, sums.get(item.tensor.name)) for item in compared], "<u8")
            digests = {key: checksums.digest(blob) for key, blob in self.extra.items()}
            return Receipt(list(files), summands.tobytes(), digests, self.metrics, None, _non_finite(files))
        except BaseException as error:  # Ctrl-C too: a blocking save writes on the training thread
            return self._failed(error)

    def write_copies(self, wanted: CopiesWanted) -> Receipt:
        try:
            names = set(wanted.tensors)
            items = in_file_order(item for item in self.plan.writes.compared if item.tensor.name in names)
            values = (self._payload().bytes_of(item.tensor.name) for item in items)
            extra = {key: self.extra[key] for key in wanted.extra}
            files = self._writer().write_copies(items, values, extra, self.plan.watched)
            return Receipt(list(files), non_finite_weight=_non_finite(files))
        except BaseException as error:
            return self._failed(error)

    def _payload(self) -> Payload:
        if isinstance(self.payload, Exception):
            raise self.payload
        return self.payload

    def _summand(self, item: WriteItem, sums: bytes | None) -> int:
        data = self._payload().bytes_of(item.tensor.name)
        return summand(item, data, checksums.tensor_sums(data) if sums is None else sums)

    def _failed(self, error: BaseException) -> Receipt:
        self.cause = error
        for key in (*self.plan.layouts, ("state", 0), ("copies", 0)):  # on a full disk, this makes room for the receipt
            with suppress(StorageError):
                self._writer().path(*key).delete()
        return Receipt(failure=str(error) or type(error).__name__)

    def _writer(self) -> RankWriter:
        attempt, world_size = self.attempt, self.plan.assignment.job.world_size
        return RankWriter(attempt.data, attempt.id, attempt.tag, self.prefix, self.rank, world_size)


def _non_finite(files: Mapping[RankFile, WrittenFile]) -> str | None:
    return next(filter(None, (written.non_finite for written in files.values())), None)
