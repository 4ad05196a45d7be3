"""Block checksums: each tensor is cut into equal blocks, so a ranged read can verify what it reads."""

from collections.abc import Iterable

from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from mindformers_ckpt.store.interface import Buffer, reading
from mindformers_ckpt.store.location import Location

SUM_BYTES = 8
MAX_BLOCK_BYTES = 16 << 20

# Cuts into 2, 3, 4, 6, 8, 12 or 16 parts fall on block edges, and so read nothing twice.
_BLOCKS_PER_ROUND = 48
_SMALLEST_BLOCK = 16 << 10
# xxhash drops the GIL above 64 KiB, and a busy trainer then keeps it for 5 ms. So blocks are
# either small enough to hash without dropping it or large enough to be worth the wait.
_SMALL_BLOCK = 64 << 10
_LARGE_BLOCK = 2 << 20


def block_count(nbytes: int) -> int:
    """The writer's choice. Readers take the count from the file."""
    if nbytes < _BLOCKS_PER_ROUND * _SMALLEST_BLOCK:
        return min(nbytes, 1 << max(0, (nbytes // _SMALLEST_BLOCK).bit_length() - 1))
    largest = _LARGE_BLOCK if nbytes >= _BLOCKS_PER_ROUND * _LARGE_BLOCK // 2 else _SMALL_BLOCK
    return _BLOCKS_PER_ROUND * -(-nbytes // (_BLOCKS_PER_ROUND * largest))


def block_bytes(nbytes: int, count: int) -> int:
    return -(-nbytes // count) if count else 1


def block_sums(data: Buffer, block: int) -> bytes:
    if 0 < len(data) <= block:
        return xxh3_64_digest(data)  # type: ignore[arg-type]
    view = memoryview(data)  # type: ignore[arg-type]
    return b"".join([xxh3_64_digest(view[start : start + block]) for start in range(0, len(view), block)])


def running_sum(data: Buffer = b"") -> xxh3_64:
    """For bytes that come in parts."""
    return xxh3_64(data)  # type: ignore[arg-type]


def tensor_sums(data: Buffer) -> bytes:
    return block_sums(data, block_bytes(len(data), block_count(len(data))))


def digest(data: Buffer) -> str:
    return xxh3_64_hexdigest(data)  # type: ignore[arg-type]


def digest_parts(parts: Iterable[bytes | bytearray]) -> str:
    running = running_sum()
    for part in parts:
        running.update(part)
    return running.hexdigest()


def digest_files(paths: Iterable[Location]) -> str:
    """Of their bytes, one file after the other."""
    with reading():
        return digest_parts(chunk for path in paths for chunk in path.chunks())
