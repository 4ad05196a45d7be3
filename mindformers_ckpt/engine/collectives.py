"""The collectives that the engine is written in. If a rank brings an error, every rank leaves with it.

Everything is built on one all-reduce in which each rank fills its own part of a zeroed array, so
parts of any size cost no padding and the number of collectives is fixed.
"""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from mindformers_ckpt import errors
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.errors import (
    CheckpointError,
    CommunicationError,
    DamagedCheckpointError,
    InvalidArgumentError,
    StorageError,
    some_of,
)
from mindformers_ckpt.layout.dtypes import Array

_T = TypeVar("_T")
_KEY_WIDTH = 3  # a blob's 128-bit digest, and its length
USUAL_BLOBS = 4


class Shared(NamedTuple):
    blobs: list[bytes]  # each distinct one once
    by_rank: list[list[int]]  # indexes into `blobs`


def gather(group: Group, produce: Callable[[], Sequence[int]], width: int) -> Array:
    """Each rank's `width` unsigned 64-bit numbers, as rows. One collective, unless a rank fails."""
    return gather_with(group, lambda: (None, produce()), width)[1]


def gather_with(group: Group, produce: Callable[[], tuple[_T, Sequence[int]]], width: int) -> tuple[_T, Array]:
    """The same, for a `produce` that also has a result for this rank alone."""
    table = np.zeros((group.size, width + 1), np.uint64)
    failure = None
    try:
        result, table[group.rank, 1:] = produce()
    except BaseException as error:
        failure = error
        table[group.rank, 0] = 1
    table = sum_over_ranks(group, table)
    if table[:, 0].any():
        raise _common_error(group, failure)
    return result, table[:, 1:]


def agree(
    group: Group, produce: Callable[[], tuple[_T, Sequence[int]]], width: int, complaint: str
) -> tuple[_T, Array]:
    """`gather_with`, where the first number must be the same on all ranks."""
    result, table = gather_with(group, produce, width)
    if others := (table[:, 0] != table[0, 0]).nonzero()[0].tolist():
        raise InvalidArgumentError(f"rank {some_of(others)} {complaint}", rank=others[0])
    return result, table


class Together:
    """A `with` block that every rank runs. The code after it runs only if the block has succeeded on all."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        if sum_over_ranks(self._group, np.array([failure is not None], np.int32)):
            raise _common_error(self._group, failure)


def together(group: Group, action: Callable[[], _T]) -> _T:
    """Run `action` on every rank, and return its result only if it succeeded on all."""
    with Together(group):
        return action()


def share(group: Group, produce: Callable[[], Sequence[bytes]]) -> Shared:
    """Every rank's blobs, in two collectives: digests, then each distinct blob once.

    A third is needed only if some rank has more blobs than the first makes room for.
    """
    return share_with(group, lambda: (None, produce()))[1]


def share_with(group: Group, produce: Callable[[], tuple[_T, Sequence[bytes]]]) -> tuple[_T, Shared]:
    """The same, for a `produce` that also has a result for this rank alone."""

    def announce(blobs: Sequence[bytes], room: int) -> list[int]:
        keys = [n for blob in blobs[:room] for n in (*divmod(xxhash.xxh3_128_intdigest(blob), 1 << 64), len(blob))]
        return [len(blobs), *keys, *[0] * (_KEY_WIDTH * room - len(keys))]

    def begin() -> tuple[tuple[_T, Sequence[bytes]], list[int]]:
        produced = produce()
        return produced, announce(produced[1], USUAL_BLOBS)

    (result, own), table = gather_with(group, begin, 1 + _KEY_WIDTH * USUAL_BLOBS)
    if (most := int(table[:, 0].max())) > USUAL_BLOBS:
        table = gather(group, lambda: announce(own, most), 1 + _KEY_WIDTH * most)

    numbers: dict[tuple[int, ...], int] = {}
    extents, sent, by_rank, total = [], {}, [], 0
    for rank, (count, *keys) in enumerate(table.tolist()):
        indexes = []
        for position in range(count):
            key = tuple(keys[position * _KEY_WIDTH : (position + 1) * _KEY_WIDTH])
            if key not in numbers:
                numbers[key] = len(numbers)
                extents.append(slice(total, total + key[-1]))
                if rank == group.rank:
                    sent[total] = own[position]
                total += -(-key[-1] // 4) * 4
            indexes.append(numbers[key])
        by_rank.append(indexes)
    data = _assemble(group, total, sent)
    return result, Shared([data[extent] for extent in extents], by_rank)


def from_first_rank(group: Group, produce: Callable[[], _T], kind: type[_T]) -> _T:
    shared = share(group, lambda: [] if group.rank else [msgspec.msgpack.encode(produce())])
    return msgspec.msgpack.decode(shared.blobs[0], type=kind)


def as_checkpoint_error(error: BaseException) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    wrapped = StorageError(str(error)) if isinstance(error, OSError) else CheckpointError(text)
    wrapped.__cause__ = error
    return wrapped


def _assemble(group: Group, nbytes: int, parts: dict[int, bytes]) -> bytes:
    whole = np.zeros(nbytes, np.uint8)
    for offset, part in parts.items():
        whole[offset : offset + len(part)] = np.frombuffer(part, np.uint8)
    return sum_over_ranks(group, whole).tobytes() if nbytes else b""


def sum_over_ranks(group: Group, array: Array) -> Array:
    """The sum of all ranks' arrays, taken as int32. It carries no error."""
    try:
        return np.reshape(group.all_reduce(array.ravel().view(np.int32)).view(array.dtype), array.shape)
    except Exception as error:
        raise CommunicationError(f"rank {group.rank} lost contact with the other ranks: {error}") from error


def _common_error(group: Group, raised: BaseException | None) -> BaseException:
    """An interrupted rank tells the others too, and then leaves with its own interrupt."""
    common = _common_failure(group, None if raised is None else as_checkpoint_error(raised))
    return common if raised is None or isinstance(raised, Exception) else raised


def _public_kind(error: CheckpointError) -> str:
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)


def _common_failure(group: Group, failure: CheckpointError | None) -> CheckpointError:
    if failure and group.size == 1:
        failure.rank = 0
        return failure
    own = [_public_kind(failure), str(failure), failure.step, failure.file, failure.tensor] if failure else None
    shared = share(group, lambda: [json.dumps(own).encode()] if own else [])
    reports = [json.loads(blob) for blob in shared.blobs]
    # Damage leads to a fallback, so any other kind of error takes precedence.
    chosen = min(range(len(reports)), key=lambda number: reports[number][0] == DamagedCheckpointError.__name__)
    kind, message, step, file, tensor = reports[chosen]
    ranks = [rank for rank, indexes in enumerate(shared.by_rank) if chosen in indexes]
    others = [rank for rank, indexes in enumerate(shared.by_rank) if indexes and chosen not in indexes]
    if len(ranks) < group.size:
        message = f"on rank {some_of(ranks)}: {message}" + (f" (rank {some_of(others)} failed too)" if others else "")
    error: CheckpointError = getattr(errors, kind, CheckpointError)(message, step=step, file=file, tensor=tensor)
    error.rank = failure.rank if failure and failure.rank is not None else ranks[0]
    error.__cause__ = failure and failure.__cause__
    return error
