"""One rank's share of a save."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import ITEMSIZE, count_bytes
from mindformers_ckpt.layout.merge import GlobalTensor
from mindformers_ckpt.layout.ownership import Assignment, Holders, WriterRule
from mindformers_ckpt.layout.shard import Role


class WriteItem(Struct, frozen=True, gc=False):
    """One piece of a tensor."""

    tensor: GlobalTensor
    piece: int
    box: Box
    nbytes: int


@dataclass(frozen=True)
class WritePlan:
    files: dict[Role, list[WriteItem]]  # each in file order
    compared: list[WriteItem]  # this rank keeps a copy of these, written or not; in job order


def plan_writes(assignment: Assignment, rank: int, holders: Holders | None = None) -> WritePlan:
    """Pass the same `holders` when planning for many ranks."""
    job = assignment.job
    holders = holders or Holders(job, assignment.write_all)
    duties: dict[tuple[Shape, bool, WriterRule], tuple[int, int, bool, bool] | None] = {}
    boxes: dict[tuple[int, Shape, str], tuple[Box, int]] = {}
    files: dict[Role, list[WriteItem]] = {}
    compared = []
    for tensor, rule in zip(job.tensors, assignment.writers, strict=True):
        key = tensor.layouts, tensor.replicas_may_differ, rule
        if key not in duties:
            duties[key] = _duty(holders, tensor, rule, rank, assignment.write_all)
        if (duty := duties[key]) is None:
            continue
        layout, piece, writes, compares = duty
        if (kind := (layout, tensor.shape, tensor.dtype)) not in boxes:
            box = job.layouts[layout].sharding.grid(tensor.shape).box(piece)
            boxes[kind] = box, count_bytes(tensor.dtype, box.shape)
        item = WriteItem(tensor, piece, *boxes[kind])
        if writes:
            files.setdefault(tensor.role, []).append(item)
        if compares:
            compared.append(item)
    return WritePlan({role: in_file_order(items) for role, items in files.items()}, compared)


def in_file_order(items: Iterable[WriteItem]) -> list[WriteItem]:
    """Widest elements first: safetensors allows no gaps, and this keeps every tensor aligned."""
    return sorted(items, key=lambda item: -ITEMSIZE[item.tensor.dtype])


def _duty(
    holders: Holders, tensor: GlobalTensor, rule: WriterRule, rank: int, write_all: bool
) -> tuple[int, int, bool, bool] | None:
    if (seat := holders.seat(tensor, rank)) is None:
        return None
    writes = write_all or rank in holders.writers(tensor, rule)
    compares = holders.has_copies(tensor) and rank in holders.keepers(tensor, rule, seat.layout)
    return (seat.layout, seat.piece, writes, compares) if writes or compares else None
