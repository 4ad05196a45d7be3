"""Writing, in one process, the checkpoint that a job on some layout would have saved."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from mindformers_ckpt.formats.native.manifest import Lineage, Progress
from mindformers_ckpt.formats.native.rank_writer import RankFile, RankWriter, file_layout
from mindformers_ckpt.formats.tensor_file.writer import feed_arrays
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


Values = Callable[[Iterable[WriteItem]], Iterable[tuple[object, list[Array]]]]  # in slabs, as `stream` gives them


def write_root(root: Location, contents: Contents, progress: OnProgress | None, read: Values | None = None) -> None:
    """Fill an empty folder with one step of a new run, and a tracker. `read` takes the place of the origins."""
    assignment, step = contents.assignment, contents.progress.step
    job, folder, attempt = assignment.job, root / paths.step_folder(step), secrets.token_hex(8)
    meter = Meter(progress, sum(count_bytes(tensor.dtype, tensor.shape) for tensor in job.tensors))
    tag, holders = None if root.store.renames else attempt, Holders(job)
    files: list[RankFile] = []

    def values(items: Iterable[WriteItem]) -> Iterator[Array]:
        wanted = ((item, item.box, [contents.origins[item.tensor.name]]) for item in items)
        return meter.values(read(items) if read else stream(wanted))

    folder.make_folder()
    for rank in range(job.world_size):
        writer = RankWriter(folder, attempt, tag, contents.prefix, rank, job.world_size)
        for key, items in plan_writes(assignment, rank, holders).files.items():
            files += writer.write({key: file_layout(items)}, partial(feed_arrays, values(items)))
        if (random_state := contents.random_state(rank)) or rank == 0:
            files += writer.write_state(random_state, contents.extra)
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
