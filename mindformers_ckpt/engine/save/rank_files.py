"""The files that one rank writes in one save, and the receipts it gives for them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from msgspec import Struct

from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import RankFile
from mindformers_ckpt.formats.native.reader import EXTRA, RANDOM_STATE
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.formats.tensor_file.tensor_writer import StreamWriter, WrittenFile, stamp
from mindformers_ckpt.layout.copies import summand
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import Role
from mindformers_ckpt.layout.writes import WriteItem, in_file_order
from mindformers_ckpt.store.location import Location


class Payload(Protocol):
    """Where a save takes its bytes from."""

    def complete(self) -> None:
        """Finish what the training thread left undone."""

    def write(self, paths: dict[Role, Location], metadata: dict[str, str]) -> list[WrittenFile]: ...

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
    cause: BaseException | None = field(default=None, init=False)

    def complete_payload(self) -> None:
        try:
            self._payload().complete()
        except Exception as error:
            self.payload = error

    def write(self) -> Receipt:
        try:
            payload, files = self._payload(), []
            sums: dict[str, bytes] = {}
            self.attempt.make_folders(self.attempt.data)
            all_written = payload.write({role: self._path(role) for role in self.plan.layouts}, self._stamp())
            for (role, layout), written in zip(self.plan.layouts.items(), all_written, strict=True):
                files.append(self._record(role, written))
                if self.plan.writes.compared:
                    sums.update(zip(layout.entries, written.sums, strict=True))
            # The first rank's `extra` is the one that the others' are compared with.
            blobs = {EXTRA + key: blob for key, blob in self.extra.items() if self.rank == 0}
            files.append(
                self._record("state", self._write_small("state", [], {RANDOM_STATE: self.random_state, **blobs}))
            )
            summands = [self._summand(item, sums.get(item.tensor.name)) for item in self.plan.writes.compared]
            digests = {key: checksums.digest(blob) for key, blob in self.extra.items()}
            non_finite = next(filter(None, (written.non_finite for written in all_written)), None)
            return Receipt(files, np.array(summands, "<u8").tobytes(), digests, self.metrics, None, non_finite)
        except BaseException as error:  # Ctrl-C too: a blocking save writes on the training thread
            return self._failed(error)

    def write_copies(self, wanted: CopiesWanted) -> Receipt:
        try:
            names = set(wanted.tensors)
            items = in_file_order(item for item in self.plan.writes.compared if item.tensor.name in names)
            written = self._write_small("copies", items, {EXTRA + key: self.extra[key] for key in wanted.extra})
            return Receipt([self._record("copies", written)], non_finite_weight=written.non_finite)
        except BaseException as error:
            return self._failed(error)

    def _payload(self) -> Payload:
        if isinstance(self.payload, Exception):
            raise self.payload
        return self.payload

    def _summand(self, item: WriteItem, sums: bytes | None) -> int:
        data = self._payload().bytes_of(item.tensor.name)
        return summand(item, data, checksums.tensor_sums(data) if sums is None else sums)

    def _write_small(self, kind: paths.FileKind, items: Sequence[WriteItem], blobs: Mapping[str, bytes]) -> WrittenFile:
        tensors = [(item.tensor.name, item.tensor.dtype, item.box.shape) for item in items]
        layout = FileLayout(tensors + [(name, "uint8", (len(blob),)) for name, blob in blobs.items()])
        layout.watch(self.plan.watched)
        with StreamWriter(self._path(kind), layout, self._stamp(), threaded=False) as writer:
            for item in items:
                writer.append(self._payload().bytes_of(item.tensor.name))
            for blob in blobs.values():
                writer.append(np.frombuffer(blob, np.uint8))
            return writer.finish()

    def _failed(self, error: BaseException) -> Receipt:
        self.cause = error
        # On a full disk, this makes room for the receipt.
        for kind in paths.FILE_KINDS:
            with suppress(StorageError):
                self._path(kind).delete()
        return Receipt(failure=str(error) or type(error).__name__)

    def _stamp(self) -> dict[str, str]:
        return stamp(self.attempt.id, self.rank)

    def _path(self, kind: paths.FileKind) -> Location:
        world_size = self.plan.assignment.job.world_size
        return self.attempt.data / paths.rank_file(kind, self.prefix, self.rank, world_size, self.attempt.tag)

    def _record(self, kind: paths.FileKind, written: WrittenFile) -> RankFile:
        return RankFile(kind, self.rank, written.digest, written.content, written.nbytes)
