"""Takes the one snapshot that all destinations of a save write from."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from mindformers_ckpt.engine.save.destination import Write
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.engine.save.rank_files import Payload
from mindformers_ckpt.engine.save.shared_snapshot import SharedSnapshot
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import SaveFailedError
from mindformers_ckpt.threads import Pool


class Stager:
    """Copies a rank's tensors into a destination's own memory, or else into a buffer that it reuses.

    Only the training thread calls it: for each save `make_way` and `stage`, and in the end `release`.
    """

    def __init__(self, helpers: Pool, chunk_bytes: int) -> None:
        self._helpers, self._chunk_bytes = helpers, chunk_bytes
        self._buffer: Snapshot | None = None
        self._last: tuple[SharedSnapshot, SaveHandle] | None = None
        self._may_overlap = True

    def make_way(self, plan: RankPlan, *, is_buffer_idle: bool) -> None:
        """Wait for the last copy, and free a buffer that does not fit, so that two never take memory together."""
        self.wait_until_copied()
        if self._buffer and self._buffer.plan is not plan and is_buffer_idle:
            self.release()

    def buffer_for(self, plan: RankPlan, state: LocalState) -> Snapshot:
        self._buffer = self._buffer or Snapshot(plan, state.transfer, self._helpers, self._chunk_bytes)
        return self._buffer

    def stage(
        self, writes: Sequence[Write], state: LocalState, start_writing: Callable[[Payload], None]
    ) -> Payload | Exception:
        """Begin the snapshot. An error is returned, since the other ranks have moved on and await a receipt."""
        save, handle = writes[-1].save, writes[-1].handle
        if writes[-1].error:
            return writes[-1].error
        self.forget_last()
        try:
            lent = next((write.snapshot for write in writes if write.snapshot), None)
            if lent:
                self._buffer = None  # an upload that still reads it keeps it alive
            shared = SharedSnapshot(lent or self.buffer_for(save.plan, state))
            self._last = shared, handle
            if save.settings.overlap and self._may_overlap and not save.request.blocking:
                shared.snapshot.start(state)
            else:
                shared.snapshot.take(state, partial(start_writing, shared))
        except Exception as error:
            return error
        return shared

    def wait_until_copied(self) -> None:
        """Wait for the part of the last copy that overlaps training, and count that as its save's stall."""
        if self._last:
            (shared, handle), started = self._last, time.perf_counter()
            if shared.snapshot.wait_until_copied():
                handle.stall_seconds += time.perf_counter() - started

    def forget_last(self) -> None:
        if self._last and isinstance(self._last[0].error, SaveFailedError):
            self._may_overlap = False  # tensors changed under the copy, and may do so at every save
        self._last = None

    def release(self) -> None:
        self.forget_last()
        if self._buffer:
            self._buffer.forget_last_copy()
        self._buffer = None
