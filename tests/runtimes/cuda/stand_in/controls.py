"""What a test can ask of the stand-in cards, and do to them."""

import ctypes
import os

IS_IN_USE = "STAND_IN_CUDA_SITE" in os.environ


class Counters(ctypes.Structure):
    """`card.h` explains each."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "mistakes",
            "bytes_to_host",
            "bytes_to_card",
            "pageable_bytes",
            "most_bytes_in_a_row",
            "pinned",
            "peak_pinned",
            "has_failed",
        )
    )


def counters():
    return Counters.in_dll(ctypes.CDLL(None), "stand_in_counters")
