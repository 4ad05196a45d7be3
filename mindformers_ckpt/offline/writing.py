"""Writing, in one process, the checkpoint that a job on some layout would have saved."""

import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from mindformers_ckpt.formats.native.manifest import FORMAT_VERSION, Lineage, Progress
from mindformers_ckpt.formats.native.rank_writer import RankFile, RankWriter, file_layout
from mindformers_ckpt.formats.tensor_file.writer import feed_arrays
from mindformers_ckpt.layout.dtypes import Array, count_bytes
from mindformers_ckpt.layout.ownership import Assignment, Holders
from mindformers_ckpt.layout.writes import WriteItem, plan_writes
from mindformers_ckpt.offline.streaming import Meter, OnProgress, Origin, stream
from mindformers_ckpt.root.writer import publisher_for
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import Pool


class Contents(NamedTuple):
    assignment: Assignment
    origins: Mapping[str, Origin]  # where each tensor's values come from
    progress: Progress
    prefix: str | None
    common: Mapping[str, Any]
    extra: Mapping[str, bytes]
    random_state: Callable[[int], bytes | None]
    non_finite_weight: str | None = None  # the mark of a diverged step goes with its weights
    version: int = FORMAT_VERSION


Values = Callable[
    [Iterable[WriteItem]], Generator[tuple[object, list[Array]], None, None]
]  # in slabs, as `stream` gives them


def write_root(root: Location, contents: Contents, progress: OnProgress | None, read: Values | None = None) -> None:
    """Fill an empty folder with one step of a new run, and a tracker. `read` takes the place of the origins."""
    assignment, step = contents.assignment, contents.progress.step
    job, folder, attempt = assignment.job, root / paths.step_folder(step), secrets.token_hex(8)
    meter = Meter(progress, sum(count_bytes(tensor.dtype, tensor.shape) for tensor in job.tensors))
    publisher = publisher_for(root)
    tag, holders = publisher.file_tag(attempt), Holders(job)
    files: list[RankFile] = []

    def write_ranks() -> None:
        # One stream serves all the files, so that reading goes on while each is finished.
        plans, ahead = tee(plan_writes(assignment, rank, holders).files for rank in range(job.world_size))
        items = (item for plan in ahead for own in plan.values() for item in own)
        slabs = read(items) if read else stream((i, i.box, [contents.origins[i.tensor.name]]) for i in items)
        with closing(slabs):
            values = meter.values(slabs)
            for rank, plan in enumerate(plans):
                writer = RankWriter(folder, attempt, tag, contents.prefix, rank, job.world_size)
                for key, own in plan.items():
                    layout = file_layout(own)
                    files.extend(writer.write({key: layout}, partial(feed_arrays, _take(values, layout.data_bytes))))
                if (random_state := contents.random_state(rank)) or rank == 0:
                    files.extend(writer.write_state(random_state, contents.extra))
            next(values, None)  # which counts the last of them

    publisher.make_output_step(folder)
    with closing(Pool("rewrite")) as pool:  # or each read would start threads of its own
        pool.lend(write_ranks)
    lineage = Lineage(secrets.token_hex(8), 1)
    extra: dict[str, tuple[int, ...]] = dict.fromkeys(contents.extra, (0,))
    IndexWriter(assignment, contents.prefix).write(
        *(folder, folder, contents.progress, lineage, attempt, files),
        extra=extra,
        common=contents.common,
        non_finite_weight=contents.non_finite_weight,
        tag=tag,
        version=contents.version,
    )
    (root / paths.TRACKER).write([str(step).encode()])


def _take(arrays: Iterator[Array], nbytes: int) -> Iterator[Array]:
    while nbytes > 0:
        yield (array := next(arrays))
        nbytes -= array.nbytes
