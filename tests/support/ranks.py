"""Ranks as threads of one process.

MindSpore deadlocks when two threads run operators, so ranks pass a baton whenever they wait. Their
background writers do run side by side.
"""

import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from unittest.mock import patch

import numpy as np

PATIENCE = 120
_this_rank = threading.local()


def without_baton(wait):
    def call(*args, **kwargs):
        baton = getattr(_this_rank, "baton", None)
        if baton is None:
            return wait(*args, **kwargs)
        baton.release()
        try:
            return wait(*args, **kwargs)
        finally:
            baton.acquire()

    return call


class World:
    def __init__(self, size):
        self.size = size
        self.barrier = threading.Barrier(size, timeout=PATIENCE)
        self.contributions = [None] * size
        self.mail = defaultdict(SimpleQueue)
        self.lock = threading.Lock()
        self.baton = threading.Lock()


class ThreadGroup:
    def __init__(self, world, rank):
        self.world, self.rank, self.size = world, rank, world.size
        self.collectives = 0
        self.thread = threading.current_thread()

    @without_baton
    def all_reduce(self, values):
        assert threading.current_thread() is self.thread, "collectives belong on the training thread"
        self.collectives += 1
        self.world.contributions[self.rank] = values.copy()
        self.world.barrier.wait()
        total = np.sum(self.world.contributions, axis=0, dtype=np.int32)
        self.world.barrier.wait()
        return total

    @without_baton
    def broadcast(self, values, source, ranks):
        with self.world.lock:
            boxes = {rank: self.world.mail[source, rank] for rank in ranks}
        if self.rank != source:
            values[:] = boxes[self.rank].get(timeout=PATIENCE)
            return
        for rank in set(ranks) - {source}:
            boxes[rank].put(values.copy())


def outcomes(size, body):
    """What `body(group)` returned or raised on each rank."""
    world = World(size)

    def run(rank):
        try:
            with world.baton:
                _this_rank.baton = world.baton
                return body(ThreadGroup(world, rank))
        except BaseException as error:
            if not type(error).__module__.startswith("mindformers_ckpt"):
                world.barrier.abort()
            return error

    with (
        patch.object(time, "sleep", without_baton(time.sleep)),
        patch.object(Future, "result", without_baton(Future.result)),
        ThreadPoolExecutor(size) as threads,
    ):
        return list(threads.map(run, range(size)))


def run_ranks(size, body):
    results = outcomes(size, body)
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors:
        raise next((error for error in errors if "lost contact" not in str(error)), errors[0])
    return results


def raises_everywhere(size, body, kind, *fragments):
    errors = outcomes(size, body)
    for error in errors:
        assert isinstance(error, kind), errors
        assert all(fragment in str(error) for fragment in fragments), error
    return errors
