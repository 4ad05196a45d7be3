"""One rank's share of a save."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from mindformers_ckpt.layout.box import Box, Grid, Shape
from mindformers_ckpt.layout.dtypes import ITEMSIZE, count_bytes
from mindformers_ckpt.layout.merge import GlobalTensor
from mindformers_ckpt.layout.ownership import Assignment, Holders, WriterRule
from mindformers_ckpt.layout.shard import Role

SMALLEST_PART_BYTES = 256 << 20  # a rank that writes no more than this for a role keeps it in one file
SMALL_PIECE_BYTES = 1 << 20


class WriteItem(Struct, frozen=True, gc=False):
    """One piece of a tensor."""

    tensor: GlobalTensor
    piece: int
    box: Box
    nbytes: int
    flattens: Grid | None = None  # if `box` is a flat range


@dataclass(frozen=True)
class WritePlan:
    files: dict[tuple[Role, int], list[WriteItem]]  # by role and part; each in file order
    compared: list[WriteItem]  # this rank keeps a copy of these, written or not; in job order


def plan_writes(assignment: Assignment, rank: int, holders: Holders | None = None) -> WritePlan:
    """Pass the same `holders` when planning for many ranks."""
    job = assignment.job
    holders = holders or Holders(job, assignment.write_all)
    duties: dict[tuple[Shape, bool, WriterRule], tuple[int, int, bool, bool] | None] = {}
    boxes: dict[tuple[int, Shape, str], tuple[Box, int, Grid | None]] = {}
    files: dict[tuple[Role, int], list[WriteItem]] = {}
    compared = []
    for number, (tensor, rule) in enumerate(zip(job.tensors, assignment.writers, strict=True)):
        key = tensor.layouts, tensor.replicas_may_differ, rule
        if key not in duties:
            duties[key] = _duty(holders, tensor, rule, rank, assignment.write_all)
        if (duty := duties[key]) is None:
            continue
        layout, piece, writes, compares = duty
        if (kind := (layout, tensor.shape, tensor.dtype)) not in boxes:
            grid = job.layouts[layout].sharding.grid(tensor.shape)
            box = grid.box(piece)
            boxes[kind] = box, count_bytes(tensor.dtype, box.shape), grid.flattens
        item = WriteItem(tensor, piece, *boxes[kind])
        if writes:
            files.setdefault((tensor.role, assignment.part(number)), []).append(item)
        if compares:
            compared.append(item)
    return WritePlan({key: in_file_order(items) for key, items in files.items()}, compared)


def divide_into_parts(assignment: Assignment, files: int) -> Assignment:
    """Spread the busiest rank's bytes over about this many files, since one file may take only one write at a time.

    All pieces of a tensor go to the same part of their writers' files, so the manifest needs one number a tensor.
    Small pieces come first, because other ranks often need those too, and should find them in few files.
    """
    job, holders = assignment.job, Holders(assignment.job, assignment.write_all)
    first_pieces: dict[object, tuple[int, int]] = {}  # the writer and the bytes
    pieces: dict[int, dict[Role, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for number, (tensor, rule) in enumerate(zip(job.tensors, assignment.writers, strict=True)):
        if (kind := (tensor.layouts, tensor.replicas_may_differ, rule, tensor.shape, tensor.dtype)) not in first_pieces:
            box = job.layouts[tensor.layouts[0]].sharding.grid(tensor.shape).box(0)
            first_pieces[kind] = int(holders.writers(tensor, rule)[0]), count_bytes(tensor.dtype, box.shape)
        writer, nbytes = first_pieces[kind]
        pieces[writer][tensor.role].append((number, nbytes))
    busiest = max(sum(nbytes for own in roles.values() for _, nbytes in own) for roles in pieces.values())
    part_bytes, parts = max(SMALLEST_PART_BYTES, busiest // files), [0] * len(job.tensors)
    for own in (own for roles in pieces.values() for own in roles.values()):
        total, done = sum(nbytes for _, nbytes in own), 0
        for number, nbytes in sorted(own, key=lambda piece: piece[1] > SMALL_PIECE_BYTES):
            parts[number] = done * -(-total // part_bytes) // (total + 1)
            done += nbytes
    return replace(assignment, parts=tuple(parts)) if any(parts) else assignment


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
