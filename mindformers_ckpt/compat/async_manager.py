"""MindFormers' `AsyncSaveManager`, over our saves. They commit by themselves; this only waits for them."""

from collections.abc import Callable

from mindformers_ckpt.engine.collectives import gather
from mindformers_ckpt.engine.group import Group, SingleProcess
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.interrupts import holding_signals


class AsyncSaveManager:
    """Makes `save_checkpoint` run in the background. Its saves commit by themselves, so this only waits for them.

    Args:
        async_save: False makes them block. MindFormers' "thread" and "process" both mean a thread.

    Example:
        >>> manager = AsyncSaveManager()
        >>> handle = save_checkpoint(1, stages, optimizer, manager, save_checkpoint_path="ckpt")
        >>> manager.maybe_finalize(wait_finish=True)  # raises SaveFailedError if the save failed
    """

    def __init__(self, async_save: bool | str = True) -> None:
        # "process" also means a thread: forking would double the memory, and is unsafe on a device.
        if not isinstance(async_save, bool) and async_save not in ("thread", "process"):
            raise InvalidArgumentError(f"async_save must be True, False, 'thread' or 'process', not {async_save!r}")
        self.async_save = async_save
        self.finalize_fns: list[Callable[[], object]] = []
        self._handle: SaveHandle | None = None
        self._group: Group = SingleProcess()

    @property
    def is_finalized(self) -> bool:
        return self._handle is None

    def track(self, handle: SaveHandle, group: Group) -> None:
        self._handle, self._group = handle, group

    def add_finalize_fn(self, finalize_fn: Callable[[], object]) -> None:
        """Run a function on the training thread once the save under way, or else the next one, has committed.

        Args:
            finalize_fn: The function, which takes no arguments.
        """
        self.finalize_fns.append(finalize_fn)

    def prepare_before_save(self) -> None:
        """Wait for the save under way. Every rank must call this."""
        self.maybe_finalize(wait_finish=True)

    @holding_signals
    def maybe_finalize(self, wait_finish: bool = False) -> None:
        """Run the finalize functions if the save has ended on all ranks. Every rank must call this.

        Args:
            wait_finish: Wait until it has.

        Raises:
            SaveFailedError: The save failed.
        """
        if self._handle is None or not (wait_finish or self.sync_all_async_save_status(self.check_async_save_alive())):
            return
        handle, finalize_fns = self._handle, self.finalize_fns
        self._handle, self.finalize_fns = None, []
        handle.wait()
        for finalize in finalize_fns:
            finalize()

    def check_async_save_alive(self, wait_finish: bool = False) -> bool:
        """Return whether this rank's save is still under way.

        Args:
            wait_finish: First wait until it has ended.
        """
        if self._handle and wait_finish:
            self._handle.outcome.result()
        return self._handle is not None and not self._handle.done()

    def sync_all_async_save_status(self, is_alive: bool | int) -> bool:
        """Return whether no rank is still writing. Every rank must call this.

        Args:
            is_alive: Whether this rank is.
        """
        return not gather(self._group, lambda: [int(is_alive)], 1).any()
