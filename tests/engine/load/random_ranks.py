"""Under msrun: each rank prints its next draws after a save, and again after resuming from it."""

import random
import sys

import mindspore as ms
import numpy as np
from mindspore import communication

from mindformers_ckpt import Checkpointer


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    ms.manual_seed(seed)


def draws():
    # The CPU has no kernel that draws from MindSpore's generator, so take the seed and offset that one would get.
    seed, offset = ms.default_generator._step(ms.Tensor(12))
    return random.gauss(0, 1), np.random.normal(), int(seed), int(offset)


if __name__ == "__main__":
    communication.init("mccl")
    seed_all(100 + communication.get_rank())
    draws()
    with Checkpointer(sys.argv[1]) as ckpt:
        ckpt.save(1, {"w": np.ones(1)})
        print("draws", draws())
        seed_all(0)
        assert ckpt.resume({"w": np.ones(1)}).rng_restored
        print("draws", draws())
