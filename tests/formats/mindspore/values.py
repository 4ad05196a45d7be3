"""What the graph-mode jobs in tests/data/mindspore hold. Every value follows from its name, its place and the step."""

import zlib
from math import prod

import numpy as np

from tests.support.paths import DATA

JOBS = DATA / "mindspore"
BATCH_SIZE = 16
_BLOCK = {"up": (8, 16), "bias": (16,), "down": (16, 8), "gain": (8,)}
WEIGHTS = {f"blocks.{block}.{name}": shape for block in range(2) for name, shape in _BLOCK.items()}
MOMENTS = {f"{moment}.{name}": shape for moment in ("adam_m", "adam_v") for name, shape in WEIGHTS.items()}


def values(name, step=0):
    shape = (WEIGHTS | MOMENTS)[name]
    return (np.arange(prod(shape)) + zlib.crc32(name.encode()) % 1000 + 1000 * step).reshape(shape).astype("float32")
