"""What all of this case's processes share."""

import json
import resource
import socket
import time
from collections import defaultdict
from contextlib import contextmanager

import numpy as np

TENSORS = 32
samples = defaultdict(list)


def arrays(gigabytes, value):
    """Their pages are touched, as those of a model that has been initialised are."""
    count = int(float(gigabytes) * 1e9) // 4 // TENSORS
    return {f"layers.{number}.weight": np.full(count, value * (number + 1), np.float32) for number in range(TENSORS)}


def holds(state, value):
    return all((np.asarray(state[f"layers.{n}.weight"]) == value * (n + 1)).all() for n in range(TENSORS))


def fill_from(connection, view):
    while view:
        count = connection.recv_into(view, 0, socket.MSG_WAITALL)
        assert count, "the connection has ended"
        view = view[count:]


@contextmanager
def timed(name):
    def clocks():
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime])

    start = clocks()
    yield
    samples[name].append((clocks() - start).tolist())


def report(path):
    with open(path, "w") as file:
        json.dump(samples, file)
