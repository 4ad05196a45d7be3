"""The stand-in's counters and switches, for a process that runs on it. `card.h` says what each means."""

import ctypes

_FIELDS = (
    *("pinned_bytes", "peak_pinned_bytes", "queued_to_host", "queued_to_card", "blocking_bytes", "bytes_in_flight"),
    *("refuses_pinning", "is_busy", "sums_saturate"),
)


class Controls(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _FIELDS]

    def reset(self):
        self.queued_to_host = self.queued_to_card = self.blocking_bytes = 0
        self.refuses_pinning = self.is_busy = self.sums_saturate = 0
        self.peak_pinned_bytes = self.pinned_bytes


card = Controls.in_dll(ctypes.CDLL("libascendcl.so"), "controls")
