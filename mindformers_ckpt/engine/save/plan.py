"""The plan of a save, kept until the layout changes on some rank."""

from collections.abc import Mapping, Sequence

import xxhash

from mindformers_ckpt.engine.collectives import share
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.formats.native.rank_writer import FileKey, file_layout
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.layout.merge import JobLayout, describe, merge
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.layout.shard import Shard
from mindformers_ckpt.layout.writes import plan_writes


def merge_ranks(group: Group, description: Sequence[bytes]) -> JobLayout:
    """Every rank computes the same result, or raises the same error."""
    return merge(*share(group, lambda: description))


class Description:
    """A rank's shards as it tells the others, with a digest that shows when they change."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.blobs = describe(shards)
        self.digest = xxhash.xxh3_64_intdigest(b"".join(self.blobs))


class RankPlan:
    """Which of a rank's tensors go where in which of its files."""

    def __init__(self, assignment: Assignment, rank: int, shards: Sequence[Shard]) -> None:
        self.assignment = assignment
        self.writes = plan_writes(assignment, rank)
        self.layouts: dict[FileKey, FileLayout] = {key: file_layout(items) for key, items in self.writes.files.items()}
        self.indexes = {shard.name: index for index, shard in enumerate(shards)}
        self.watched: Mapping[str, bool] = {}
        self._largest = max(range(len(shards)), key=lambda index: shards[index].box.size, default=None)

    def watch(self, names: Mapping[str, bool]) -> None:
        """Have these tensors checked for NaN and infinity as they are written."""
        if names is not self.watched:
            for layout in self.layouts.values():
                layout.watch(names)
            self.watched = names

    def is_on_device(self, state: LocalState) -> bool:
        """Judged by the largest tensor. The answer decides only how quickly the bytes move."""
        return self._largest is not None and state.transfer.alias(state.tensors[self._largest]) is None
