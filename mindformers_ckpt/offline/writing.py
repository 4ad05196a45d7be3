"""Writing, in one process, the checkpoint that a job on some layout would have saved."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mindformers_ckpt.engine.save.plan import file_layout
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter, RankFile
from mindformers_ckpt.formats.native.manifest import Lineage, Progress
from mindformers_ckpt.formats.native.reader import EXTRA, RANDOM_STATE
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.formats.tensor_file.tensor_writer import StreamWriter, stamp
from mindformers_ckpt.layout.dtypes import Array, count_bytes
from mindformers_ckpt.layout.ownership import Assignment, Holders
from mindformers_ckpt.layout.writes import WriteItem, plan_writes
from mindformers_ckpt.offline.streaming import Meter, OnProgress, Origin, stream
from mindformers_ckpt.store.location import Location


class Contents(NamedTuple):
    assignment: Assignment
    origins: Mapping[str, Origin]  # where each tensor's values come from
    progress: Progress
    prefix: str | None
    common: Mapping[str, Any]
    extra: Mapping[str, bytes]
    random_state: Callable[[int], bytes | None]
    non_finite_weight: str | None = None  # the mark of a diverged step goes with its weights


def write_root(root: Location, contents: Contents, progress: OnProgress | None) -> None:
    """Fill an empty folder with one step of a new run, and a tracker."""
    assignment, step = contents.assignment, contents.progress.step
    job, folder, attempt = assignment.job, root / paths.step_folder(step), secrets.token_hex(8)
    meter = Meter(progress, sum(count_bytes(tensor.dtype, tensor.shape) for tensor in job.tensors))
    tag, files = None if root.store.renames else attempt, []

    def write(kind: paths.FileKind, rank: int, layout: FileLayout, arrays: Iterable[Array]) -> None:
        path = folder / paths.rank_file(kind, contents.prefix, rank, job.world_size, tag)
        with StreamWriter(path, layout, stamp(attempt, rank)) as writer:
            for array in arrays:
                writer.append(array)
            written = writer.finish()
        files.append(RankFile(kind, rank, written.digest, written.content, written.nbytes))

    def values(items: Iterable[WriteItem]) -> Iterator[Array]:
        for _, (array,) in stream((item, item.box, [contents.origins[item.tensor.name]]) for item in items):
            yield array
            meter.add(array.nbytes)

    folder.make_folder()
    holders = Holders(job)
    for rank in range(job.world_size):
        for role, items in plan_writes(assignment, rank, holders).files.items():
            write(role, rank, file_layout(items), values(items))
        blobs = {EXTRA + key: blob for key, blob in contents.extra.items()} if rank == 0 else {}
        if random_state := contents.random_state(rank):
            blobs[RANDOM_STATE] = random_state
        if blobs or rank == 0:
            layout = FileLayout((name, "uint8", (len(blob),)) for name, blob in blobs.items())
            write("state", rank, layout, (np.frombuffer(blob, np.uint8) for blob in blobs.values()))
    lineage = Lineage(secrets.token_hex(8), 1)
    extra: dict[str, tuple[int, ...]] = dict.fromkeys(contents.extra, (0,))
    IndexWriter(assignment, contents.prefix).write(
        *(folder, folder, contents.progress, lineage, attempt, files),
        extra=extra,
        common=contents.common,
        non_finite_weight=contents.non_finite_weight,
        tag=tag,
    )
    (root / paths.TRACKER).write([str(step).encode()])
