"""One rank of ours. `task` says what it measures."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Lock

import numpy as np
import xxhash

from benchmarks.tiers.measuring import arrays, holds, report, timed
from mindformers_ckpt import Checkpointer
from mindformers_ckpt.cores import cores_per_rank
from mindformers_ckpt.store.interface import RangeReader
from mindformers_ckpt.store.posix import PosixStore
from tests.engine.tiers.cluster import join_job

SHARED_BYTES_PER_SECOND = 200e6
TURNS = 5


class SlowStorage(PosixStore):
    """Gives this rank its share of the rate of the shared storage."""

    def __init__(self, ranks):
        self._rate, self._free_at, self._lock = SHARED_BYTES_PER_SECOND / ranks, 0.0, Lock()

    def open(self, key):
        return SlowReader(super().open(key), self)

    def pay(self, nbytes):
        with self._lock:
            self._free_at = until = max(self._free_at, time.perf_counter()) + nbytes / self._rate
        time.sleep(max(0, until - time.perf_counter()))


class SlowReader(RangeReader):
    def __init__(self, file, store):
        self._file, self._store = file, store

    def size(self):
        return self._file.size()

    def read_into(self, buffers, offset, *, is_private=False):
        self._store.pay(count := self._file.read_into(buffers, offset))
        return count

    def close(self):
        self._file.close()


def meet(group):
    group.all_reduce(np.zeros(1, np.int32))


def own(state, group):
    return {f"stage{group.rank}.{name}": array for name, array in state.items()}


def stalls(settings, group, state):
    with ExitStack() as stack:
        plain = stack.enter_context(Checkpointer(settings["root"] + "-plain", keep_last=1, group=group))
        tiered = stack.enter_context(Checkpointer(settings["root"], local=settings["local"], group=group))
        for ckpt in (plain, tiered):
            ckpt.prepare(state)
        for step in range(1, 2 * TURNS):
            for name, ckpt in (("stall, no tier", plain), ("stall, local", tiered)):
                with timed(name):
                    ckpt.save(step, state, local_only=ckpt is tiered)
                ckpt.wait()


def save(settings, group, state):
    ckpt = Checkpointer(settings["root"], local=settings["local"], group=group)
    ckpt.save(1, state)
    ckpt.wait()
    ckpt.close(after_error=True)


def restart(settings, group, state):
    tier = settings["tier"]
    local = None if tier == "root" else settings["local"]
    meet(group)
    with timed(settings["name"]):
        ckpt = Checkpointer(settings["root"], local=local, group=group, store=SlowStorage(group.size))
        with timed(f"{settings['name']}: resume() alone"):
            loaded = ckpt.resume(state)
    assert loaded.tier == tier and holds({name.partition(".")[2]: array for name, array in state.items()}, 1)
    ckpt.close(after_error=True)


def copy(settings, group, state):
    """The floor: each block is copied and then hashed, on as many threads as a load has."""

    def copy_and_hash(source, target):
        for start in range(0, len(source), block := 1 << 19):
            np.copyto(part := target[start : start + block], source[start : start + block])
            xxhash.xxh3_64_digest(part.data)

    source = arrays(settings["gigabytes"], 1)
    with timed("copy in memory with hashing"), ThreadPoolExecutor(cores_per_rank()) as threads:
        list(threads.map(copy_and_hash, source.values(), state.values()))


def training(settings, group, state):
    """The same matrix products with and without a local save, until that has been copied."""
    matrix = np.ones((1024, 1024), np.float32)
    with Checkpointer(settings["root"], local=settings["local"], group=group) as ckpt:
        ckpt.prepare(state)
        for step in range(1, TURNS + 1):
            for name in ("training", "training with a local save"):
                meet(group)
                with timed(name):
                    if name != "training":
                        ckpt.save(step, state, local_only=True)
                    for _ in range(round(60 * settings["gigabytes"])):  # long enough for the copy to end
                        matrix @ matrix
                    ckpt.wait()
                    meet(group)


if __name__ == "__main__":
    settings, group = join_job()
    state = arrays(settings["gigabytes"] / group.size, settings["task"] not in ("restart", "copy"))
    globals()[settings["task"]](settings, group, own(state, group))
    report(f"samples{group.rank}.json")
