"""When to save. Clocks and signals differ between ranks, so they vote, once every few steps."""

import math
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, NamedTuple

from mindformers_ckpt import interrupts
from mindformers_ckpt.config.callback_options import CheckpointOptions
from mindformers_ckpt.engine.collectives import gather
from mindformers_ckpt.engine.group import Group


class Decision(NamedTuple):
    """The same on every rank."""

    has_failed: bool = False
    must_stop: bool = False
    is_due: bool = False


class Triggers:
    """Decides at which steps a callback saves or stops. Only the training thread calls it.

    `listen` takes SIGTERM, `decide` follows each step, `note_save` and `note_failure` follow saves, and
    `stop_listening` gives the signal back.
    """

    def __init__(self, options: CheckpointOptions, group: Group, first_step: int | None = None) -> None:
        self._previous_step = self._step = first_step
        self.stop_requested = self.save_requested = False
        self._options, self._group = options, group
        self._last_save = time.monotonic()
        self._retry_at = math.inf
        self._process = os.getpid()
        self._previous_handler: Any = None
        self._previous_action = b""  # the program's handler at the level of C

    def decide(self, step: int, *, has_failed: bool) -> Decision:
        steps, seconds = self._options.save_interleaved_steps, self._options.save_interval_seconds
        self._previous_step, self._step = self._step, step
        is_due = self._has_reached_multiple(step, steps) or self.save_requested
        self.save_requested = False
        if self._group.size > 1 and not is_due and not self._has_reached_multiple(step, self._options.check_interval):
            return Decision()
        is_due |= seconds is not None and time.monotonic() - self._last_save >= seconds
        is_due |= time.monotonic() >= self._retry_at
        own = Decision(has_failed, self.stop_requested, is_due)
        return own if self._group.size == 1 else Decision(*gather(self._group, lambda: own, 3).any(axis=0).tolist())

    def is_due_locally(self, step: int) -> bool:
        return self._has_reached_multiple(step, self._options.local_interval_steps)

    def note_save(self) -> None:
        self._last_save, self._retry_at = time.monotonic(), math.inf

    def note_failure(self) -> None:
        """Trying again at once would use up every attempt within one short outage."""
        self._retry_at = time.monotonic() + self._options.save_retry_seconds

    def listen(self) -> None:
        """Safe to repeat, which wins the signal back from data loaders that take it when they start."""
        if self._options.save_on_sigterm and threading.current_thread() is threading.main_thread():
            if self._previous_handler is None:  # noted first, so that an interrupt cannot lose it
                previous = signal.getsignal(signal.SIGTERM)
                self._previous_action = interrupts.native_action(signal.SIGTERM)
                self._previous_handler = signal.SIG_DFL if previous is None else previous
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def stop_listening(self) -> None:
        if self._previous_handler is not None and threading.current_thread() is threading.main_thread():
            # With two callbacks, the one that listened first holds the program's own handler.
            if not isinstance(getattr(self._previous_handler, "__self__", None), Triggers):
                signal.signal(signal.SIGTERM, self._previous_handler)
                interrupts.restore_native_action(signal.SIGTERM, self._previous_action)
            self._previous_handler = None

    def _has_reached_multiple(self, step: int, interval: int | None) -> bool:
        """A loop that takes several steps in one call may pass the multiple without stopping at it."""
        previous = step if self._previous_step is None else self._previous_step
        return interval is not None and (step % interval == 0 or step // interval > previous // interval)

    def _on_sigterm(self, number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked data worker, which its parent must be able to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.stop_requested = True
