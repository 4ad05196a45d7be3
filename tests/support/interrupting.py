"""Interrupting a call at each of its points in turn."""

import signal
import sys
from contextlib import contextmanager

from tests.support.paths import REPO

SOURCES = (str(REPO / "mindformers_ckpt"), str(REPO / "callbacks"))


def raise_interrupt():
    raise KeyboardInterrupt


def send(number=signal.SIGINT):
    return lambda: signal.raise_signal(number)


class Points:
    """Every entry to a function of the library, and every return from a C function into it. Python checks for
    signals at just such places. A point that is passed many times counts the first and the second time."""

    def __init__(self, at, strike):
        self.at, self.strike, self.count, self.passes = at, strike, 0, {}

    @property
    def has_struck(self):
        return self.at is not None and self.count > self.at

    def __call__(self, frame, event, argument):
        if event not in ("call", "c_return") or not frame.f_code.co_filename.startswith(SOURCES):
            return
        if frame.f_code.co_name == "__del__":  # Python drops an exception there
            return
        point = frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti
        self.passes[point] = self.passes.get(point, 0) + 1
        if self.passes[point] <= 2:
            self.count += 1
            if self.count - 1 == self.at:
                self.strike()


@contextmanager
def interrupted_at(at, strike):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has it ignored
    points = Points(at, strike)
    try:
        sys.setprofile(points)
        yield points
    except KeyboardInterrupt:
        assert points.has_struck
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)
