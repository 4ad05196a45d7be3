"""The stand-in's counters and switches, for a process that runs on it. `card.h` says what each means."""

import ctypes
import re
import time
from contextlib import contextmanager
from pathlib import Path

_FIELDS = re.findall(r"^  int64_t (\w+);", Path(__file__).with_name("card.h").read_text(), re.MULTILINE)
_STATES = ("pinned_bytes", "bytes_in_flight", "opened_cards", "communicators")  # which no reset makes untrue


class Controls(ctypes.Structure):
    __slots__ = ()  # so that a mistyped switch raises
    _fields_ = [(name, ctypes.c_int64) for name in _FIELDS]

    def reset(self):
        for name in _FIELDS:
            if name not in _STATES:
                setattr(self, name, 0)
        self.peak_pinned_bytes = self.pinned_bytes

    @contextmanager
    def busy(self):
        """Holds an overlapped copy back, and counts afresh."""
        self.bytes_to_host = self.pageable_bytes = self.peak_bytes_in_flight = 0
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    def opened(self):
        """The numbers of the cards that this process has ever opened."""
        return [number for number in range(64) if self.opened_cards >> number & 1]


def wait_until(holds):
    """Returns whether the condition came to hold within a minute."""
    deadline = time.monotonic() + 60
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.005)
    return holds()


card = Controls.in_dll(ctypes.CDLL("libascendcl.so"), "controls")
