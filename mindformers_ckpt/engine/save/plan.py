"""The plan of a save, kept until the layout changes on some rank."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import xxhash

from mindformers_ckpt.engine.collectives import share
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.layout.merge import JobLayout, describe, merge
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.layout.shard import Shard
from mindformers_ckpt.layout.writes import WriteItem, plan_writes


def merge_ranks(group: Group, description: Sequence[bytes]) -> JobLayout:
    """Every rank computes the same result, or raises the same error."""
    return merge(*share(group, lambda: description))


def file_layout(items: Sequence[WriteItem]) -> FileLayout:
    return FileLayout((item.tensor.name, item.tensor.dtype, item.box.shape) for item in items)


class Description:
    """A rank's shards as it tells the others, with a digest that shows when they change."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.blobs = describe(shards)
        self.digest = xxhash.xxh3_64_intdigest(b"".join(self.blobs))


class RankPlan:
    def __init__(self, assignment: Assignment, rank: int, shards: Sequence[Shard]) -> None:
        self.assignment = assignment
        self.writes = plan_writes(assignment, rank)
        self.layouts = {role: file_layout(items) for role, items in self.writes.files.items()}
        self.indexes = {shard.name: index for index, shard in enumerate(shards)}
        self.shards = shards
        self.watched: Mapping[str, bool] = {}

    def watch(self, names: Mapping[str, bool]) -> None:
        """Have these tensors checked for NaN and infinity as they are written."""
        if names is not self.watched:
            for layout in self.layouts.values():
                layout.watch(names)
            self.watched = names

    @cached_property
    def only_compared(self) -> list[WriteItem]:
        written = self.layouts.values()
        return [item for item in self.writes.compared if not any(item.tensor.name in w.entries for w in written)]
