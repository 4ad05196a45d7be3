"""Writing one rank's files of a step. Saves and the offline tools both do it here, and then call `IndexWriter`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import TensorFile
from mindformers_ckpt.formats.native.reader import EXTRA, RANDOM_STATE
from mindformers_ckpt.formats.tensor_file.header import ATTEMPT, FileLayout
from mindformers_ckpt.formats.tensor_file.writer import Feed, WrittenFile, feed_arrays, write_files
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.writes import WriteItem
from mindformers_ckpt.store.location import Location

FileKey = tuple[paths.FileKind, int]  # a file's kind, and which part of the rank's files of that kind it is


class RankFile(TensorFile, frozen=True):
    """A durable tensor file, as its writer reports it."""

    content: int  # adds up to the same for equal weights, however they are divided into files


def file_layout(items: Iterable[WriteItem], blobs: Mapping[str, bytes] = {}) -> FileLayout:
    pieces = ((item.tensor.name, item.tensor.dtype, item.box.shape) for item in items)
    return FileLayout(chain(pieces, ((name, "uint8", (len(blob),)) for name, blob in blobs.items())))


def stamp(attempt: str, rank: int) -> dict[str, str]:
    """The metadata of a checkpoint's tensor file. Only files that have it carry checksums."""
    return {"format": "ms", ATTEMPT: f"{attempt}/{rank}"}


class RankWriter(NamedTuple):
    """Names and writes the files of one rank in one attempt at a step."""

    folder: Location
    attempt: str
    tag: str | None
    prefix: str | None
    rank: int
    world_size: int

    def path(self, kind: paths.FileKind, part: int = 0) -> Location:
        return self.folder / paths.rank_file(kind, self.prefix, self.rank, self.world_size, self.tag, part)

    def write(self, layouts: Mapping[FileKey, FileLayout], feed: Feed) -> dict[RankFile, WrittenFile]:
        by_path = {self.path(*key): layout for key, layout in layouts.items()}
        all_written, files = write_files(by_path, stamp(self.attempt, self.rank), feed), {}
        for (kind, part), (path, layout), written in zip(layouts, by_path.items(), all_written, strict=True):
            content = layout.content(written.sums) if kind in ("model", "copies") else 0
            files[RankFile(path.name, kind, self.rank, part, written.digest, written.nbytes, content)] = written
        return files

    def write_state(self, random_state: bytes | None, extra: Mapping[str, bytes]) -> dict[RankFile, WrittenFile]:
        """Only the first rank's `extra` is stored here. Where another's differs, it goes with the copies."""
        blobs = {RANDOM_STATE: random_state} if random_state else {}
        blobs |= {EXTRA + key: blob for key, blob in extra.items() if self.rank == 0}
        return self.write({("state", 0): file_layout((), blobs)}, partial(feed_arrays, _as_arrays(blobs)))

    def write_copies(
        self,
        items: Sequence[WriteItem],
        values: Iterable[Array],
        extra: Mapping[str, bytes],
        watched: Mapping[str, bool],
    ) -> dict[RankFile, WrittenFile]:
        layout = file_layout(items, blobs := {EXTRA + key: blob for key, blob in extra.items()})
        layout.watch(watched)
        return self.write({("copies", 0): layout}, partial(feed_arrays, chain(values, _as_arrays(blobs))))


def _as_arrays(blobs: Mapping[str, bytes]) -> list[Array]:
    return [np.frombuffer(blob, np.uint8) for blob in blobs.values()]
