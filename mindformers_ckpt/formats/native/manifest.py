"""The manifest: what a step holds, who wrote each piece, and the digest of every file. See docs/format.md."""

from contextlib import suppress
from math import prod
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError, StorageError, UnsupportedFormatError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity, read_manifest_text
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.layout.sharding import MAX_DIMS, MAX_RANKS
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

FORMAT_VERSION = 3
MAX_MANIFEST_BYTES = 256 << 20
MAX_ELEMENTS = 1 << 48
LOSS = "loss"  # the metric that has to be finite in a healthy step

Count = Annotated[int, Meta(ge=0, le=paths.MAX_STEP)]
_T = TypeVar("_T")


class Lineage(Struct, frozen=True):
    """A checkpoint's place in its run. Sequence numbers count the commits in a root."""

    run_id: str
    sequence: Count
    parent: Count | None = None
    # Inclusive ranges left behind by rollbacks. With them, pruning a parent breaks no chain.
    abandoned: tuple[tuple[int, int], ...] = ()
    adopted_step: Count | None = None  # the MindFormers step in this root that the run resumed from

    def child(self, sequence: int) -> "Lineage":
        skipped = ((self.sequence + 1, sequence - 1),) if sequence > self.sequence + 1 else ()
        return Lineage(self.run_id, sequence, self.sequence or None, self.abandoned + skipped, self.adopted_step)

    def descends_from(self, other: "Lineage") -> bool:
        return (
            other.run_id == self.run_id
            and other.sequence < self.sequence
            and not any(first <= other.sequence <= last for first, last in self.abandoned)
        )


class Base(Struct, frozen=True):
    """The weights that a trainable-only checkpoint leaves out."""

    path: str
    digest: str


class Progress(Struct, frozen=True):
    """What the caller says about a step."""

    step: Count
    consumed_samples: Count | None = None
    global_batch_size: Count | None = None
    metrics: dict[str, float | None] = {}  # None stands for a value that is not finite
    pinned: bool = False
    base: Base | None = None
    runtime: str = "mindspore"  # whose names and generators the step has
    skipped_samples: Count = 0  # passed over without training, and not among `consumed_samples`


class Summary(Struct, frozen=True):
    """What retention knows of a checkpoint.

    Attributes:
        progress: Its step, samples, metrics and pin.
        lineage: Its run, and its place among that run's commits.
        attempt: The random id of the save that wrote it.
        created: When it was saved, in Unix time.
        world_size: The number of ranks that saved it.
        has_optimizer: Whether it holds optimizer state.
        nbytes: Its size.
        weights_digest: What identifies its weights by content.
        non_finite_weight: A trainable weight, or optimizer state, that holds NaN or infinity.
    """

    progress: Progress
    lineage: Lineage
    attempt: str
    created: Annotated[float, Meta(ge=0, le=1e11)]
    world_size: int
    has_optimizer: bool
    nbytes: Count
    weights_digest: str
    non_finite_weight: str | None = None

    @property
    def divergence(self) -> str | None:
        """What shows that the run had diverged by this step, or None if the step is healthy."""
        if self.non_finite_weight is not None:
            return f"the tensor {self.non_finite_weight!r} is not finite"
        return "the loss is not finite" if self.progress.metrics.get(LOSS, 0) is None else None


class FileRecord(Struct, frozen=True, array_like=True, gc=False):
    digest: str
    nbytes: Count


class TensorFile(Struct, frozen=True, array_like=True, gc=False):
    """A row in the table of a step's files."""

    name: Annotated[str, Meta(pattern=r"^[^./\0][^/\0]*\Z")]
    kind: paths.FileKind
    rank: Count
    part: Count
    digest: str  # of the header, which holds the checksums of the data
    nbytes: Count


class Files(Struct, frozen=True):
    """The files of a step besides its manifest."""

    prefix: str | None
    sidecars: dict[Literal["common.json", "metadata.json"], FileRecord]  # for MindFormers; we never read them
    table: tuple[TensorFile, ...] = ()
    differing: tuple[str, ...] = ()
    extra: dict[str, Annotated[tuple[int, ...], Meta(min_length=1)]] = {}  # the ranks that store each key
    by_rank: dict[paths.FileKind, dict[int, FileRecord]] | UnsetType = UNSET  # format 1 has this for a table


class Manifest(Struct, frozen=True):
    summary: Summary
    files: Files
    assignment: Assignment
    version: int = FORMAT_VERSION  # the envelope's

    def records(self) -> dict[str, TensorFile]:
        """The tensor files, by name."""
        unnamed = (
            TensorFile(self.usual_name(kind, rank), kind, rank, 0, record.digest, record.nbytes)
            for kind, records in (self.files.by_rank or {}).items()
            for rank, record in records.items()
        )
        return {file.name: file for file in (*self.files.table, *unnamed)}

    def usual_name(self, kind: paths.FileKind, rank: int, part: int = 0) -> str:
        return paths.rank_file(kind, self.files.prefix, rank, self.summary.world_size, part=part)


class _Envelope(Struct):
    """The same in every format version."""

    format: Literal["mindformers_ckpt"]
    version: Annotated[int, Meta(ge=1)]
    digest: str
    body: Raw


class _SummaryOnly(Struct):
    summary: Summary


def encode_assignment(assignment: Assignment) -> Raw:
    """The bulk of a manifest, which stays the same from save to save."""
    return Raw(_within_limit(msgspec.json.encode(assignment)))


def encode_manifest(summary: Summary, files: Files, assignment: Raw, version: int = FORMAT_VERSION) -> bytes:
    body = msgspec.json.encode({"summary": summary, "files": files, "assignment": assignment})
    envelope = _Envelope("mindformers_ckpt", version, checksums.digest(body), Raw(body))
    return _within_limit(msgspec.json.encode(envelope))


def _within_limit(text: bytes) -> bytes:
    if len(text) > MAX_MANIFEST_BYTES:
        raise InvalidArgumentError(f"the manifest would take {len(text)} bytes; the limit is {MAX_MANIFEST_BYTES}")
    return text


def identify(folder: Location) -> tuple[StepIdentity, bytes | bytearray]:
    """Note which step a folder holds, and read its manifest's text, in one request. The text is empty if that fails."""
    text: bytes | bytearray = b""
    try:
        with suppress(StorageError):
            text = (folder / paths.MANIFEST).get(MAX_MANIFEST_BYTES)
    except DamagedCheckpointError:
        return StepIdentity(folder), text
    return StepIdentity(folder, text), text


def read_summary(folder: Location, text: bytes | bytearray = b"") -> Summary:
    """`text` is the manifest's, if `identify` has read it."""
    return _read(folder / paths.MANIFEST, _SummaryOnly, text)[0].summary


def read_manifest(folder: Location, text: bytes | bytearray = b"") -> Manifest:
    path = folder / paths.MANIFEST
    manifest, version = _read(path, Manifest, text)
    try:
        paths.check_prefix(manifest.files.prefix)
        _check_assignment(manifest.assignment, manifest.summary.world_size)
        if not all(0 <= file.rank < manifest.summary.world_size for file in manifest.records().values()):
            raise ValueError("it lists a file of a rank that the job did not have")
    except ValueError as error:
        raise DamagedCheckpointError(f"{path} is not valid: {error}", file=path) from None
    return msgspec.structs.replace(manifest, version=version)


def _read(path: Location, kind: type[_T], text: bytes | bytearray) -> tuple[_T, int]:
    """Return the body, and the format's version."""
    with reading():
        text = text or read_manifest_text(path, MAX_MANIFEST_BYTES)
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
        if envelope.version > FORMAT_VERSION:
            raise UnsupportedFormatError(
                f"{path} has format version {envelope.version}, and this release reads up to version "
                f"{FORMAT_VERSION}; upgrade mindformers_ckpt",
                file=path,
            )
        if checksums.digest(memoryview(envelope.body)) != envelope.digest:
            raise DamagedCheckpointError(f"{path} is damaged: its checksum does not match", file=path)
        return msgspec.json.decode(envelope.body, type=kind), envelope.version
    except JSON_ERRORS as error:
        raise DamagedCheckpointError(f"{path} is damaged: {error}", file=path) from None


def is_sane_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) <= MAX_DIMS and min(shape, default=0) >= 0 and prod(n or 1 for n in shape) < MAX_ELEMENTS


def _check_assignment(assignment: Assignment, world_size: int) -> None:
    job = assignment.job
    if not 0 < world_size == job.world_size <= MAX_RANKS:
        raise ValueError(f"its world size must be between 1 and {MAX_RANKS}")
    for layout in job.layouts:
        size = prod(layout.sharding.mesh_shape)
        if not layout.meshes or any(len(m) != size or min(m) < 0 or max(m) >= world_size for m in layout.meshes):
            raise ValueError("a rank list does not fit its mesh")
    if len({tensor.name for tensor in job.tensors}) != len(job.tensors):
        raise ValueError("a name appears twice")
    if len(assignment.parts) not in (0, len(job.tensors)):
        raise ValueError("it does not give each tensor a part")
    checked: set[Any] = set()
    for tensor, rule in zip(job.tensors, assignment.writers, strict=True):
        if (kind := (tensor.dtype, tensor.shape, tensor.layouts, tensor.packing, rule)) in checked:
            continue
        checked.add(kind)
        if tensor.dtype not in DTYPES or not is_sane_shape(tensor.shape):
            raise ValueError(f"{tensor.name!r} has an unknown dtype or an impossible shape")
        if (
            not tensor.layouts
            or not all(0 <= index < len(job.layouts) for index in tensor.layouts)
            or not all(job.layouts[index].sharding.fits(tensor.shape) for index in tensor.layouts)
            or (tensor.packing and not tensor.packing.fits(tensor.shape))
        ):
            raise ValueError(f"{tensor.name!r} does not fit its layout")
        layout = job.layouts[tensor.layouts[0]]
        pieces = layout.sharding.piece_count
        columns = len(layout.meshes) * len(layout.meshes[0]) // pieces
        choices = (rule,) if isinstance(rule, int) else rule
        if not (isinstance(rule, int) or len(rule) == pieces) or not all(0 <= choice < columns for choice in choices):
            raise ValueError(f"the writer rule of {tensor.name!r} does not fit its layout")
