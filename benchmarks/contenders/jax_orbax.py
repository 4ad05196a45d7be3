"""Orbax. JAX arrays are immutable, so on the CPU it copies nothing before it returns."""

import jax
import numpy as np
import orbax.checkpoint as ocp

from benchmarks import workloads
from benchmarks.contenders.measuring import Contender, measure, sync_tree


class Orbax(Contender):
    def __init__(self, specs, folder):
        self.folder, self.last = folder, specs[-1].name
        self.state = {spec.name: jax.device_put(workloads.values(spec, n)) for n, spec in enumerate(specs)}
        self.abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, self.state)
        self.checkpointer = ocp.StandardCheckpointer()

    def start_save(self):
        self.checkpointer.save(self.folder, self.state)
        return lambda: (self.checkpointer.wait_until_finished(), sync_tree(self.folder))

    def load(self):
        self.state = jax.block_until_ready(self.checkpointer.restore(self.folder, self.abstract))

    def scramble(self):
        self.state = {self.last: self.state[self.last] * 0}  # frees the rest, whose memory a load can then reuse

    def last_tensor(self):
        return np.asarray(self.state[self.last]).tobytes()


if __name__ == "__main__":
    measure(Orbax)
