"""What a background save takes its bytes from: a copy in a reused host buffer."""

import mmap
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from mindformers_ckpt.engine.save.places import Places
from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.engine.state import LocalState, OverlappedCopy, Transfer
from mindformers_ckpt.errors import SaveFailedError, some_of
from mindformers_ckpt.formats.native.rank_writer import file_layout
from mindformers_ckpt.formats.tensor_file.writer import Chunk, FileWriter, chunks_of, threads_for
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import OPTIMIZER, Shard
from mindformers_ckpt.layout.small_copies import copy_ranges
from mindformers_ckpt.layout.writes import in_file_order
from mindformers_ckpt.store.buffers import align_up
from mindformers_ckpt.threads import Pool, run_all

_SMALLEST_OVERLAPPED = 64 << 10  # below this, a copy is quicker than arranging for one
_SMALLEST_SHARED_OUT = 1 << 20  # among threads
_FAULT_BYTES = 32 << 20  # at a time, and with no need of the GIL
_CHUNKS_PER_COPY = 8  # from a device, which is left idle for a moment between two copies


class _Unfinished:
    """What `Snapshot.start` leaves to the background. Whichever thread asks first finishes it."""

    def __init__(self, copy: OverlappedCopy, names: list[str], counts: list[int]) -> None:
        self.copy, self.names = copy, names
        self.counts = counts  # how many of those tensors each chunk needs
        self.has_ended = threading.Event()
        self.error: Exception | None = None
        self._lock = threading.RLock()

    def finish(self) -> None:
        with self._lock:
            try:
                if not self.has_ended.is_set():
                    self.copy.finish()
            except Exception as error:
                self.error = error
            finally:
                self.has_ended.set()

    def cancel(self) -> None:
        with self._lock:
            self.error = SaveFailedError("the save was interrupted while its state was being copied")
            self.copy.cancel()
            self.has_ended.set()


class Snapshot:
    """One host buffer that holds the data of this rank's files exactly as it goes to the store."""

    def __init__(
        self, plan: RankPlan, transfer: Transfer, helpers: Pool, chunk_bytes: int, images: Sequence[Array] = ()
    ) -> None:
        """`images` are the memory for the data of the plan's files, if the caller has its own."""
        self.plan, self._helpers = plan, helpers
        written = plan.layouts.values()
        only_compared = (i for i in plan.writes.compared if not any(i.tensor.name in w.entries for w in written))
        self._layouts = [*written, file_layout(in_file_order(only_compared))]  # the last goes to no file
        sizes = [layout.data_bytes for layout in self._layouts]
        own = sizes[len(images) :]
        starts = list(accumulate(map(align_up, own), initial=0))
        self._memory = transfer.allocate(starts[-1])
        self._images = [
            *images,
            *(self._memory[start : start + size] for start, size in zip(starts, own, strict=False)),
        ]
        self._chunks = chunks_of(sizes, chunk_bytes)
        self._places = Places(self._layouts, self._images, self._chunks, plan.indexes)
        self._arrivals: list[threading.Event] = []  # of each batch of chunks, while they are written as they come
        self._error: Exception | None = None  # why the rest will not come
        self._unfinished: _Unfinished | None = None
        self._may_overlap = True
        self._is_unused, self._faulting = True, threading.RLock()

    def rehearse(self, state: LocalState, *, overlap: bool, in_background: bool = False) -> None:
        """Copy once for nothing, so that the first save finds its pages, streams and kernels ready.

        Tensors in host memory need only the pages. With `in_background`, a helper faults those in beside training.
        """
        if in_background and _is_all_on_host(state):
            self._helpers.submit(self._fault_in)
            return
        run_all(partial(self._images[file][start : end : mmap.PAGESIZE].fill, 0) for file, start, end in self._chunks)
        if not all(map(state.transfer.has_values, state.tensors)):
            return  # the job would start from other weights if we drew them, in our order
        try:
            (self.start if overlap else self.take)(state)
            if unfinished := self._unfinished:
                unfinished.finish()
                unfinished.copy.prepare_for_next()
        finally:
            self.forget_last_copy()

    def take(self, state: LocalState, start_writing: Callable[[], object] = lambda: None) -> None:
        """Copy everything. A device's copy needs no core, so the files are written while it goes on."""
        self.forget_last_copy()
        firsts = range(0, len(self._chunks), _CHUNKS_PER_COPY)
        if len(firsts) <= 1 or not self.plan.is_on_device(state):
            self._copy(state, np.arange(len(self._places.sizes)))
            return
        self._arrivals = [threading.Event() for _ in firsts]
        try:
            for first, arrival in zip(firsts, self._arrivals, strict=True):
                edges = self._places.chunk_edges[first : first + _CHUNKS_PER_COPY + 1]
                self._copy(state, np.arange(edges[0], edges[-1]))
                arrival.set()
                if not first:
                    start_writing()
        except BaseException as error:
            self._error = error if isinstance(error, Exception) else InterruptedError("the save was interrupted")
            for arrival in self._arrivals:
                arrival.set()
            raise

    def start(self, state: LocalState) -> None:
        """Copy what a forward pass may change now, and leave the rest to `complete`."""
        self.forget_last_copy()
        places = self._places
        large = np.flatnonzero((places.sizes >= _SMALLEST_OVERLAPPED) & self._may_overlap)
        shards = [state.shards[index] for index in places.indexes[large].tolist()]
        later = large[np.array([*map(_is_fenced, shards)], bool)]
        self._copy(state, np.delete(np.arange(len(places.sizes)), later))
        if not len(later):
            return
        names = [shard.name for shard in shards if _is_fenced(shard)]
        counts = later.searchsorted(places.chunk_edges[1:]).tolist()
        try:
            self._unfinished = _Unfinished(state.transfer.overlapped_copy(), names, counts)
            self._unfinished.copy.begin(places.tensors(state, later), list(places.buffers(later)))
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """End a copy that `start` began, and make `complete` raise. Only the training thread calls this."""
        if unfinished := self._unfinished:
            unfinished.cancel()

    def complete(self) -> None:
        """Free the tensors of what `start` left, and raise unless they stayed as they were until then."""
        if (unfinished := self._unfinished) is None:
            return
        unfinished.finish()
        if unfinished.error:
            raise unfinished.error
        intact = run_all(partial(unfinished.copy.is_intact, number) for number in range(len(unfinished.names)))
        if changed := sorted(name for name, is_intact in zip(unfinished.names, intact, strict=True) if not is_intact):
            self._may_overlap = False  # a job that does this once may do it at every save, and would keep none
            raise SaveFailedError(
                f"{some_of(changed)} changed while the state was still being copied. With overlap=True, call fence() "
                "before a compiled step, and before anything else that writes to weights or optimizer state. "
                "Later saves will copy everything before they return."
            )
        self._helpers.submit(unfinished.copy.prepare_for_next)

    def wait_until_copied(self) -> bool:
        """Return whether there was anything to wait for."""
        unfinished = self._unfinished
        if unfinished is None or unfinished.has_ended.is_set():
            return False
        # After an interrupt between `start` and the hand-over to the writer, nobody else would finish it.
        self._helpers.submit(unfinished.finish)
        return unfinished.has_ended.wait()

    def feed(self, writers: Sequence[FileWriter]) -> None:
        def write(number: int, chunk: Chunk) -> None:
            if self._arrivals:
                self._arrivals[number // _CHUNKS_PER_COPY].wait()
            if unfinished:
                unfinished.copy.wait_for(unfinished.counts[number])
            if self._error:
                raise self._error
            if chunk.file < len(writers):
                writers[chunk.file].write(chunk.start, self._images[chunk.file][chunk.start : chunk.end])

        unfinished, threads = self._unfinished, partial(threads_for, writers, spare_cores=1)  # one is left to training
        run_all((partial(write, *numbered) for numbered in enumerate(self._chunks)), threads)
        self._unfinished = None

    def bytes_of(self, name: str) -> Array:
        file = next(file for file, layout in enumerate(self._layouts) if name in layout.entries)
        return self._images[file][slice(*self._layouts[file].entries[name].data_offsets)]

    def forget_last_copy(self) -> None:
        """A save that failed early may have left a copy on its way into the buffer."""
        self.abandon()
        self._unfinished, self._arrivals, self._error, self._is_unused = None, [], None, False
        with self._faulting:
            pass  # which waits for the last zero that `_fault_in` writes

    def _fault_in(self) -> None:
        """Write to every page of the buffer, until a save or the end of the job comes."""
        for start in range(0, len(self._memory), _FAULT_BYTES):
            with self._faulting:
                if not self._is_unused:
                    return
                self._memory[start : start + _FAULT_BYTES : mmap.PAGESIZE].fill(0)

    def _copy(self, state: LocalState, rows: Array) -> None:
        """Small tensors in host memory go by their addresses, since making an array takes longer than their copy."""
        places, transfer = self._places, state.transfer
        small = rows[places.sizes[rows] < _SMALLEST_SHARED_OUT]
        sources = transfer.addresses_of(places.tensors(state, small))
        small = small[sources != 0]
        copy_ranges(sources[sources != 0], places.addresses[small], places.sizes[small])
        if len(small) < len(rows):
            others = np.setdiff1d(rows, small, assume_unique=True)
            transfer.copy_out(places.tensors(state, others), places.buffers(others))


def _is_fenced(shard: Shard) -> bool:
    """An optimizer's buffer, such as a moving average, is changed by code that no fence holds back."""
    return shard.trainable or (shard.role == OPTIMIZER and not shard.buffer)


def _is_all_on_host(state: LocalState) -> bool:
    transfer = state.transfer
    return all(transfer.has_values(tensor) and transfer.alias(tensor) is not None for tensor in state.tensors)
