"""The machine's limits for the same bytes: memcpy, a direct write with its fsync, and plain reads."""

import mmap
import os
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.contenders.measuring import evict, preload, repeats, report, timed

CHUNK = 16 << 20


def buffer(nbytes):
    memory = mmap.mmap(-1, -(-nbytes // 4096) * 4096, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def copy(target, source, threads):
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.copyto, np.array_split(target, threads), np.array_split(source, threads)))


def transfer(call, path, flags, data, threads):
    descriptor = os.open(path, flags)
    if flags & os.O_CREAT:
        os.ftruncate(descriptor, len(data))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda start: call(descriptor, [data[start : start + CHUNK]], start), range(0, len(data), CHUNK)))
    if flags & os.O_CREAT:
        os.fsync(descriptor)
    os.close(descriptor)


def main():
    specs, folder, results = workloads.parse(sys.argv[1]), Path(sys.argv[2]), defaultdict(list)
    folder.mkdir(parents=True, exist_ok=True)
    nbytes, path = sum(spec.nbytes for spec in specs), folder / "data"
    source, target = buffer(nbytes), buffer(nbytes)
    for start in range(0, len(source), CHUNK):
        source[start : start + CHUNK] = start // CHUNK % 250 + 1
    target[:] = 1
    direct = 0 if folder.is_relative_to("/dev/shm") else os.O_DIRECT
    for _ in repeats():
        for threads in (1, 2, 4):
            results[f"memcpy/{threads}"].append(timed(lambda: copy(target, source, threads)))
            path.unlink(missing_ok=True)
            os.sync()
            flags = os.O_WRONLY | os.O_CREAT | direct
            results[f"write/{threads}"].append(timed(lambda: transfer(os.pwritev, path, flags, source, threads)))
    for name, prepare, flags in (("read_cold", evict, direct), ("read_warm", preload, 0)):
        for _ in repeats():
            for threads in (1, 2, 4):
                prepare(folder)
                results[f"{name}/{threads}"].append(timed(lambda: transfer(os.preadv, path, flags, target, threads)))
    one_thread = results["memcpy/1"]
    for name in ("memcpy", "write", "read_cold", "read_warm"):
        results[name] = min((results.pop(f"{name}/{threads}") for threads in (1, 2, 4)), key=np.median)
    results["threaded_memcpy"], results["memcpy"] = results["memcpy"], one_thread
    path.unlink()
    report(results)


if __name__ == "__main__":
    main()
