"""Reading our own checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError, MismatchError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity
from mindformers_ckpt.formats.native.manifest import identify, read_manifest
from mindformers_ckpt.formats.source import FileSource, TensorInfo
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.layout.box import Box, Grid, Shape
from mindformers_ckpt.layout.merge import GlobalTensor
from mindformers_ckpt.layout.ownership import Holders, WriterRule
from mindformers_ckpt.layout.reads import ReadItem, SmallReads
from mindformers_ckpt.store.location import Location

# Entries of the state and copies files. No tensor's name may start like these.
RESERVED = "__mindformers_ckpt__."
RANDOM_STATE = RESERVED + "random_state"
EXTRA = RESERVED + "extra."


class NativeCheckpoint(FileSource):
    format = "mindformers_ckpt"

    def __init__(self, folder: Location, manifest_text: bytes | bytearray = b"") -> None:
        """`manifest_text` spares a request if `identify` has read it."""
        self.location = folder
        identity, text = (StepIdentity(folder, manifest_text), manifest_text) if manifest_text else identify(folder)
        self.files = TensorFiles(folder, self._digest_of, identity)
        self.manifest = read_manifest(folder, text)
        assignment, progress = self.manifest.assignment, self.manifest.summary.progress
        self.step, self.runtime = progress.step, progress.runtime
        self.divergence = self.manifest.summary.divergence
        self.consumed_samples = progress.consumed_samples
        self.skipped_samples = progress.skipped_samples
        self.global_batch_size = progress.global_batch_size
        if progress.consumed_samples is None and progress.global_batch_size:
            self.consumed_samples = progress.step * progress.global_batch_size
        self.job = self._job = assignment.job
        self.tensors = {t.name: TensorInfo(t.dtype, t.shape, t.role, t.packing) for t in self._job.tensors}
        self.differing = frozenset(self.manifest.files.differing)
        self.differing_extra = frozenset(key for key, ranks in self.manifest.files.extra.items() if len(ranks) > 1)
        self._records = self.manifest.records()
        self._names = {(file.kind, file.rank, file.part): name for name, file in self._records.items()}
        self._numbers = dict(zip(self.tensors, range(len(self.tensors)), strict=True))
        self._holders = Holders(self._job, assignment.write_all)
        self._piece_files: dict[tuple[int, bool, str, WriterRule, int], list[str]] = {}

    def file_names(self, *, optimizer: bool = True) -> list[str]:
        return [name for name, file in self._records.items() if optimizer or file.kind != "optimizer"]

    def weights_digest(self) -> str:
        return self.manifest.summary.weights_digest

    def fragments(self, name: str) -> Shape:
        tensor = self._job.tensors[self._numbers[name]]
        return self._job.layouts[tensor.layouts[0]].sharding.grid(tensor.shape).fragments

    def pieces(self, name: str, rank: int | None = None) -> tuple[Grid | None, Sequence[str]]:
        number = self._numbers[name]
        tensor, rule = self._job.tensors[number], self.manifest.assignment.writers[number]
        if name in self.differing and (own := self._own_copy(tensor, rule, rank)):
            return own
        key = tensor.layouts[0], tensor.replicas_may_differ, tensor.role, rule, self.manifest.assignment.part(number)
        if (files := self._piece_files.get(key)) is None:
            writers = self._holders.writers(tensor, rule).tolist()
            files = self._piece_files[key] = [self._file(tensor.role, writer, key[-1]) for writer in writers]
        sharding = self._job.layouts[key[0]].sharding
        return sharding.grid(tensor.shape) if len(files) > 1 or sharding.flat else None, files

    def fill_small(self, reads: SmallReads) -> None:
        tensors, assignment = self._job.tensors, self.manifest.assignment
        parts = assignment.parts or [0] * len(tensors)
        rows_by_file: dict[str | None, list[int]] = defaultdict(list)
        rows_by_kind: dict[object, list[int]] = {}  # tensors that are alike lie in the same file
        for row, shard in enumerate(reads.shards):
            if (number := self._numbers.get(shard.name)) is None or shard.name in self.differing:
                continue
            tensor = tensors[number]
            cut = tensor.shape, tensor.layouts, tensor.scratch or tensor.unequal
            kind = shard.box, cut, tensor.role, assignment.writers[number], parts[number]
            if (rows := rows_by_kind.get(kind)) is None:
                rows = rows_by_kind[kind] = rows_by_file[self._file_of_piece(tensor, shard.box)]
            rows.append(row)
        self.files.read_small(reads, {file: rows for file, rows in rows_by_file.items() if file})

    def extra_blobs(self, rank: int | None = None, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        return {
            key: self._blob(rank if rank is not None and rank in ranks else ranks[0], EXTRA + key)
            for key, ranks in self.manifest.files.extra.items()
            if wanted(key)
        }

    def random_state_blob(self, rank: int) -> bytes | None:
        if ("state", rank, 0) not in self._names:
            return None
        file = self._file("state", rank)
        return self._read_blob(file, RANDOM_STATE) if RANDOM_STATE in self.files.header(file).entries else None

    def _file_of_piece(self, tensor: GlobalTensor, box: Box) -> str | None:
        """The file that holds just this box of a tensor as one piece, if there is one."""
        grid, files = self.pieces(tensor.name)
        if grid is None:
            return files[0] if box == Box.whole(tensor.shape) else None
        if grid.flattens or not box.size or len(box.shape) != len(tensor.shape):
            return None
        return next((files[piece] for piece in grid.pieces_touching(box) if grid.box(piece) == box), None)

    def _own_copy(self, tensor: GlobalTensor, rule: WriterRule, rank: int | None) -> tuple[Grid, list[str]] | None:
        """The side files of a rank's copy, or None if it equals the one in the main files."""
        if rank is None:
            if tensor.scratch:
                return None
            raise MismatchError(
                f"the copies of {tensor.name!r} in {self.path} differ between ranks; name the rank",
                file=self.path,
                tensor=tensor.name,
            )
        if (seat := self._holders.seat(tensor, rank)) is None:
            raise InvalidArgumentError(f"rank {rank} held no copy of {tensor.name!r} in {self.path}")
        keepers = self._holders.keepers(tensor, rule, seat.layout)[seat.copy].tolist()
        files = [self._file("copies", keeper) for keeper in keepers]
        if files[seat.piece] not in self._records or tensor.name not in self.files.header(files[seat.piece]).entries:
            return None
        return self._job.layouts[seat.layout].sharding.grid(tensor.shape), files

    def _blob(self, rank: int, entry: str) -> bytes:
        return self._read_blob(self._file("copies" if rank else "state", rank), entry)

    def _read_blob(self, file: str, entry: str) -> bytes:
        if (found := self.files.header(file).entries.get(entry)) is None:
            raise DamagedCheckpointError(
                f"{self.path / file} should hold {entry!r}, but does not", file=self.path / file
            )
        out = np.empty(found.data_offsets[1] - found.data_offsets[0], np.uint8)
        self.files.read({file: [ReadItem(entry, "uint8", out.shape, Box.whole(out.shape), out)]}, shared=True)
        return out.tobytes()

    def _file(self, kind: paths.FileKind, rank: int, part: int = 0) -> str:
        """A file that the table lacks gets its usual name, for the error that reading it raises."""
        return self._names.get((kind, rank, part)) or self.manifest.usual_name(kind, rank, part)

    def _digest_of(self, file: str) -> str:
        if file not in self._records:
            raise DamagedCheckpointError(
                f"the manifest of {self.path} needs {file}, but does not list it", file=self.path
            )
        return self._records[file].digest
