"""A state of NumPy arrays whose every value follows from a seed, so that any process can check a resume."""

import zlib

import numpy as np

from mindformers_ckpt import mark_sharded


class Weight(np.ndarray):
    """An array that can take marks."""

    requires_grad = True


class Model:
    """A weight and its moment that are sharded over all ranks, and a weight that all of them hold."""

    def __init__(self, group, rows=12, columns=1024):
        self.shape, self.rank, self.size = (rows, columns), group.rank, group.size
        shard = np.zeros(self._own(np.empty(self.shape, np.uint8)).shape, np.float32)
        self.weights = {"shared": np.zeros(100, np.float32), "w": self._marked(shard)}
        self.optimizer = {"adam_m.w": self._marked(shard)}
        self.state = self.weights, self.optimizer

    def become(self, seed):
        for name, array in (self.weights | self.optimizer).items():
            array[:] = self._expected(name, seed)
        return self.state

    def holds(self, seed):
        arrays = self.weights | self.optimizer
        return all(np.array_equal(array, self._expected(name, seed)) for name, array in arrays.items())

    def _expected(self, name, seed):
        first = zlib.crc32(f"{name} {seed}".encode()) % 1_000_000
        if name == "shared":
            return first + np.arange(100, dtype=np.float32)
        rows = self._own(np.arange(self.shape[0], dtype=np.float32))
        return first + 7 * rows[:, None] + np.arange(self.shape[1], dtype=np.float32)

    def _own(self, whole):
        return np.array_split(whole, self.size)[self.rank]

    def _marked(self, shard):
        return mark_sharded(shard.copy().view(Weight), self.shape, (self.size,), (0, -1))
