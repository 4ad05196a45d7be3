"""The byte tensors that hold what a PyTorch optimizer has for a weight besides tensors. See docs/format.md."""

from typing import Any, NamedTuple

import numpy as np

from mindformers_ckpt.formats.values import decode_value, encode_value
from mindformers_ckpt.layout.dtypes import Array

_PADDING = 256  # a record keeps its size from save to save, and so the plan stays
_LENGTH_BYTES = 4
_NAME = "the optimizer's settings"

Values = dict[str, Any]


class Record(NamedTuple):
    """The settings of a weight's group."""

    current: Values
    configured: Values  # without those whose first value is unknown
    numbers: Values  # the weight's state that is plain numbers; format 3 stores that apart


def encode_record(current: Values, configured: Values, numbers: Values) -> Array:
    return padded(encode_value((current, configured, numbers), _NAME))


def read_record(data: Array) -> Record:
    return Record(*decode_value(unpadded(data), _NAME))


def padded(blob: bytes) -> Array:
    data = len(blob).to_bytes(_LENGTH_BYTES, "little") + blob
    return np.frombuffer(data + bytes(-len(data) % _PADDING), np.uint8)


def unpadded(data: Array) -> bytes:
    length = int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    return data[_LENGTH_BYTES:][:length].tobytes()
