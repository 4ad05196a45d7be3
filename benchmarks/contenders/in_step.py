"""Timing several processes at once."""

import time

REPEATS = 5
LAYERS = 8
SAVED = (2, 2)
TARGETS = {"PP4": (4, 1), "TP4": (1, 4), "one rank": (1, 1)}


def timed_together(latest_clock, action):
    """Ranks leave a barrier at different times, so they start by the clock. `latest_clock` is a collective."""
    start = latest_clock() + 0.4
    time.sleep(max(0, start - time.time()))
    action()
    return time.time() - start
