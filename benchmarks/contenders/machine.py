"""The machine's limits for the same bytes: memcpy, a direct write with its fsync, and plain reads.

Writes and reads are also timed with nothing added but the XXH3 of each chunk, in one call that frees the GIL.
"""

import mmap
import os
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest

from benchmarks import workloads
from benchmarks.contenders.measuring import evict, preload, repeats, report, timed

THREADS = (1, 2, 4)
DISK_CHUNK = 16 << 20
CACHE_CHUNK = 2 << 20  # is hashed while the processor still has it


def buffer(nbytes):
    memory = mmap.mmap(-1, -(-nbytes // 4096) * 4096, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def filled(specs):
    data, end = buffer(sum(spec.nbytes for spec in specs)), 0
    for number, spec in enumerate(specs):
        start, end = end, end + spec.nbytes
        data[start:end] = workloads.values(spec, number).ravel().view(np.uint8)
    return data


def direct_flag(folder):
    return 0 if folder.is_relative_to("/dev/shm") else os.O_DIRECT


def copy(target, source, threads):
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.copyto, np.array_split(target, threads), np.array_split(source, threads)))


def transfer(path, flags, data, threads, *, chunk=DISK_CHUNK, hashed=False):
    """Writes if the flags create the file, and else reads."""
    descriptor, is_write = os.open(path, flags), flags & os.O_CREAT
    starts = iter(range(0, len(data), chunk))

    def work(_):
        for start in starts:
            (os.pwritev if is_write else os.preadv)(descriptor, [data[start : start + chunk]], start)
            if hashed:
                xxh3_64_digest(data[start : start + chunk])

    if is_write:
        os.ftruncate(descriptor, len(data))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    if is_write:
        os.fsync(descriptor)
    os.close(descriptor)


def main():
    specs, folder = workloads.parse(sys.argv[1]), Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    source, path, direct = filled(specs), folder / "data", direct_flag(folder)
    target = buffer(len(source))
    target[:] = 1
    samples = defaultdict(lambda: defaultdict(list))

    def delete(_):
        path.unlink(missing_ok=True)
        os.sync()

    def measure(name, prepare, flags, data, chunk):
        prepare(folder)
        for _ in repeats():
            for threads, hashed in product(THREADS, (False, True)):
                prepare(folder)
                seconds = timed(lambda: transfer(path, flags, data, threads, chunk=chunk, hashed=hashed))
                samples[name + "_hashed" * hashed][threads].append(seconds)

    for _ in repeats():
        for threads in THREADS:
            samples["threaded_memcpy"][threads].append(timed(lambda: copy(target, source, threads)))
    measure("write", delete, os.O_WRONLY | os.O_CREAT | direct, source, DISK_CHUNK)
    measure("read_cold", evict, direct, target, DISK_CHUNK)
    measure("read_warm", preload, 0, target, CACHE_CHUNK)
    path.unlink()
    results = {name: min(by_threads.values(), key=np.median) for name, by_threads in samples.items()}
    report({**results, "memcpy": samples["threaded_memcpy"][1]})


if __name__ == "__main__":
    main()
