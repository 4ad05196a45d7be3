"""What is in one checkpoint: totals, who wrote what, and on request a look at the values."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from mindformers_ckpt.engine.load.options import LoadOptions, Patterns
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.pytorch.trainer import with_trainer_state
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import Array, count_bytes
from mindformers_ckpt.layout.shard import Role
from mindformers_ckpt.offline import arrays
from mindformers_ckpt.offline.selection import differing_copies, nothing_selected, open_stored, select
from mindformers_ckpt.offline.streaming import Meter, OnProgress, Origin, stream
from mindformers_ckpt.offline.survey import SavedLayout, bytes_by_rank, survey_opened
from mindformers_ckpt.store.location import PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions


class Stats(Struct):
    """Over all copies, where they differ."""

    nan: int = 0
    inf: int = 0
    largest: float = 0.0  # of the finite magnitudes
    all_zero: bool = False


class TensorRow(Struct):
    name: str
    role: Role
    dtype: str
    shape: Shape
    nbytes: int
    fragments: Shape  # how many pieces along each dim
    copies_differ: bool
    stats: Stats | None = None


class Total(Struct, frozen=True):
    role: Role
    dtype: str
    tensors: int
    elements: int
    nbytes: int


class Inspection(Struct, frozen=True):
    """The result of `inspect`. The command's `--json` prints these fields.

    Attributes:
        path: The checkpoint.
        format: Its format, as in `Source.format`.
        step: Its training step.
        consumed_samples: The samples that the run has trained on.
        skipped_samples: Those that it has skipped. The sum of the two is its position in the data.
        global_batch_size: The batch size of the job that saved it.
        base: The base of a trainable-only checkpoint.
        extra_keys: The keys of its `extra`.
        layout: The `world_size`, `stages` and `mesh` of the job that saved it.
        bytes_by_rank: The bytes that each rank wrote.
        missing_files: The tensor files that are not there.
        totals: The count and the size of the selected tensors, by role and dtype.
        tensors: The `name`, `role`, `dtype`, `shape` and `stats` of each selected tensor. `not_finite` lists those that
            hold NaN or infinity.
    """

    path: PublicPath
    format: str
    step: int | None
    consumed_samples: int | None
    skipped_samples: int
    global_batch_size: int | None
    base: str | None
    extra_keys: list[str]
    layout: SavedLayout
    bytes_by_rank: list[int]
    missing_files: list[str]
    totals: list[Total]
    tensors: list[TensorRow]

    @property
    def not_finite(self) -> list[TensorRow]:
        return [row for row in self.tensors if row.stats and (row.stats.nan or row.stats.inf)]


def inspect(
    checkpoint: PathLike,
    *,
    include: Patterns | None = None,
    exclude: Patterns = (),
    stats: bool = False,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
) -> Inspection:
    """Describe one checkpoint's totals, stages and tensors.

    Args:
        checkpoint: A checkpoint, or a checkpoint directory for its latest healthy one.
        include: Take only the tensors whose whole names match these shell patterns. A weight's pattern also selects its
            optimizer state.
        exclude: Leave out the tensors that match these patterns.
        stats: Read the values, to find the tensors that hold NaN or infinity or are all zero.
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.

    Raises:
        DamagedCheckpointError: The index, or with `stats` the data, is damaged.

    Example:
        >>> bool(offline.inspect("saved", stats=True).not_finite)
        False
    """
    source = with_trainer_state(open_stored(locate(checkpoint, storage_options=storage_options)))
    options = LoadOptions(include=include, exclude=exclude)
    rows = sorted((_row(source, name) for name in select(source, options)), key=_reading_order)
    if not rows and not options.selects_all:
        raise nothing_selected(source)
    if stats:
        _measure(source, rows, progress)
    found = survey_opened(source)
    manifest = source.manifest if isinstance(source, NativeCheckpoint) else None
    base = manifest.summary.progress.base if manifest else None
    return Inspection(
        source.path,
        source.format,
        source.step,
        source.consumed_samples,
        source.skipped_samples,
        source.global_batch_size,
        base.path if base else None,
        list(manifest.files.extra if manifest else source.extra_blobs()),
        found.layout,
        bytes_by_rank(source.location, found),
        found.missing,
        _totals(rows),
        rows,
    )


def _row(source: Source, name: str) -> TensorRow:
    info = source.tensors[name]
    nbytes = count_bytes(info.dtype, info.plain_shape)
    return TensorRow(
        name, info.role, info.dtype, info.plain_shape, nbytes, source.fragments(name), name in source.differing
    )


def _reading_order(row: TensorRow) -> tuple[Role, str]:
    """Weights first, and layer 2 before layer 10."""
    return row.role, re.sub("[0-9]+", lambda digits: digits[0].zfill(12), row.name)


def _totals(rows: Iterable[TensorRow]) -> list[Total]:
    groups: dict[tuple[Role, str], list[TensorRow]] = defaultdict(list)
    for row in rows:
        groups[row.role, row.dtype].append(row)
    totals = [
        Total(*key, len(group), sum(math.prod(row.shape) for row in group), sum(row.nbytes for row in group))
        for key, group in groups.items()
    ]
    return sorted(totals, key=lambda total: (total.role, -total.nbytes))


def _measure(source: Source, rows: list[TensorRow], progress: OnProgress | None) -> None:
    copies = differing_copies(source)
    wanted = []
    for row in rows:
        row.stats = Stats(all_zero=row.nbytes > 0)
        wanted += [
            (row.stats, Box.whole(row.shape), [Origin(source, row.name, r)]) for r in copies.get(row.name, [None])
        ]
    meter = Meter(progress, sum(count_bytes(origins[0].dtype, box.shape) for _, box, origins in wanted))
    for stats, (array,) in stream(wanted):
        _count(stats, array)
        meter.add(array.nbytes)


def _count(stats: Stats, array: Array) -> None:
    peak = arrays.peak(array)
    stats.all_zero &= peak == 0
    if math.isfinite(peak):
        stats.largest = max(stats.largest, peak)
        return
    for values in map(arrays.widened, arrays.chunks(array)):
        stats.nan += int(np.isnan(values).sum())
        stats.inf += int(np.isinf(values).sum())
        stats.largest = float(np.abs(values).max(initial=stats.largest, where=np.isfinite(values)))
