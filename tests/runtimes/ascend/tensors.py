"""Tensors on the stand-in card, moved there and back by MindSpore alone."""

import numpy as np

from mindformers_ckpt.layout.dtypes import DTYPES
from tests.support.tensors import parameter, tensor

LARGE = (600, 512)  # large enough to be overlapped in float32


def noise(shape, dtype="float32", seed=0):
    """Any bits at all, except that floats are finite."""
    kind = DTYPES[dtype].numpy
    data = np.random.default_rng(seed).integers(0, 256, int(np.prod(shape)) * kind.itemsize, np.uint8)
    mask = 1 if dtype == "bool" else 0xFF if "int" in dtype else 0xBF
    return (data & mask).view(kind).reshape(shape)


def on_card(array, name="w", trainable=True):
    # MindSpore makes no float8 Parameter from a tensor that is on the card.
    param = tensor(array) if "float8" in array.dtype.name else parameter(array, name, trainable)
    param.reshape(-1).data_ptr()  # as in training, the first operator moves it
    assert param.device.startswith("Ascend") or not array.size
    return param


def overwrite(param, array):
    """Queue the change on the card's current stream, as an operator of a training step is."""
    param.copy_(on_card(array))
