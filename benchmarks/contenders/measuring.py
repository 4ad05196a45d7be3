"""The procedure that every contender goes through."""

import json
import os
import re
import resource
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

REPEATS = 5
SECONDS_PER_MEASURE = 6  # slow contenders repeat less often
TRAINING_MARGIN = 1.3
MOST_PRELOADS = 10


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def sync_tree(folder):
    """For peers that leave their files in the page cache."""
    for path in [*Path(folder).rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(folder):
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def preload(folder):
    """Until a pass needs no disk: on a virtual machine, pages can leave the cache while it is being filled."""
    buffer = bytearray(4 << 20)
    for _ in range(MOST_PRELOADS):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        for path in files_in(folder):
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == before:
            return
    raise RuntimeError(f"{folder} does not stay in the page cache")


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_growth(action):
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return memory("VmHWM") - before


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def repeats():
    start = time.perf_counter()
    for number in range(REPEATS):
        if number and time.perf_counter() - start > SECONDS_PER_MEASURE:
            return
        yield number


def train(steps, matrix=np.ones((96, 96), np.float32)):  # noqa: B008
    """Stands for eager training, the same for all: Python that holds the GIL, between short kernels that do not."""
    for _ in range(steps):
        sum(range(2000))
        matrix @ matrix


def time_blocked(action):
    """How long this thread was neither running nor waiting for a core. For `train`, that is waiting for the GIL."""

    def busy():
        return time.thread_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9

    before = busy()
    return timed(action) - (busy() - before)


def steps_lasting(seconds):
    return round(seconds / (timed(lambda: train(2000)) / 2000))


def report(results):
    print("RESULT", json.dumps(results), flush=True)


class Contender:
    """Subclasses hold the tensors. Every save goes to `self.folder`, which is emptied just before."""

    def start_save(self):
        """Start a background save, and return a call that waits until it is durable."""
        raise NotImplementedError

    def save(self):
        """The contender's blocking save, until durable."""
        self.start_save()()

    def load(self):
        raise NotImplementedError

    def scramble(self):
        """Spoil the last tensor, so that `last_tensor` shows whether a load did anything."""
        raise NotImplementedError

    def last_tensor(self):
        raise NotImplementedError

    def clear(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        os.sync()

    def more(self, results):
        """Measures that only this contender has."""


def measure(build):
    """Arguments: the workload, the folder, and `full` or `brief`."""
    from benchmarks import workloads

    specs, results = workloads.parse(sys.argv[1]), defaultdict(list)
    contender = build(specs, Path(sys.argv[2]))
    is_full = sys.argv[3] == "full"

    def background_save(prefix=""):
        contender.clear()
        start = time.perf_counter()
        wait = contender.start_save()
        results[prefix + "stall"].append(time.perf_counter() - start)
        wait()
        results[prefix + "background"].append(time.perf_counter() - start)

    results["save_memory"].append(peak_growth(lambda: background_save("first_")))
    for _ in repeats():
        background_save()
    if is_full:
        steps = steps_lasting(TRAINING_MARGIN * max(results["background"]))
        for _ in repeats():
            contender.clear()
            alone = timed(lambda: train(steps))
            start = time.perf_counter()
            wait = contender.start_save()
            results["gil"].append(time_blocked(lambda: train(steps)))
            results["lost"].append(time.perf_counter() - start - alone)
            wait()
    for _ in repeats():
        contender.clear()
        results["blocking"].append(timed(contender.save))

    expected = workloads.values(specs[-1], len(specs) - 1).tobytes()
    for cache, prepare in (("warm", preload), ("cold", evict)) if is_full or len(specs) < 1000 else [("warm", preload)]:
        prepare(contender.folder)  # the first time is slow, and should not cost repeats
        for _ in repeats():
            contender.scramble()
            assert contender.last_tensor() != expected
            prepare(contender.folder)
            results[f"load_{cache}"].append(timed(contender.load))
            assert contender.last_tensor() == expected
    contender.more(results)
    contender.clear()
    report(results)
