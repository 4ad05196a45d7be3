"""What a background save takes its bytes from: a copy in a reused host buffer."""

import mmap
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from functools import partial
from itertools import accumulate, chain

from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.engine.state import LocalState, OverlappedCopy, Transfer
from mindformers_ckpt.errors import SaveFailedError, some_of
from mindformers_ckpt.formats.tensor_file.image_writer import THREADS, Image, write_images
from mindformers_ckpt.formats.tensor_file.tensor_writer import WrittenFile
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import OPTIMIZER, Role
from mindformers_ckpt.store.buffers import align_up
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import Worker

_SMALLEST_OVERLAPPED = 64 << 10  # below this, a copy is quicker than arranging for one


class _Unfinished:
    """What `Snapshot.start` leaves to the background. Whichever thread asks first finishes it."""

    def __init__(self, copy: OverlappedCopy, names: list[str]) -> None:
        self.copy, self.names = copy, names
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

    def changed(self, share: int) -> list[str]:
        """Check one of `THREADS` shares of the tensors."""
        return [self.names[n] for n in range(share, len(self.names), THREADS) if not self.copy.is_intact(n)]


class Snapshot:
    """One host buffer that holds the data of this rank's files exactly as it goes to disk."""

    def __init__(self, plan: RankPlan, transfer: Transfer, helper: Worker) -> None:
        self._plan = plan
        self._helper = helper
        sizes = [layout.data_bytes for layout in plan.layouts.values()]
        starts = list(accumulate(map(align_up, sizes), initial=0))
        end, compared = starts[-1], {}
        for item in plan.only_compared:
            compared[item.tensor.name] = slice(end, end + item.nbytes)
            end += -(-item.nbytes // 8) * 8
        self._memory = transfer.allocate(end)
        self._images = {role: self._memory[starts[n] : starts[n + 1]] for n, role in enumerate(plan.layouts)}
        self._compared = {name: self._memory[extent] for name, extent in compared.items()}
        names = chain(*(layout.entries for layout in plan.layouts.values()), compared)
        self._indexes = [plan.indexes[name] for name in names]
        self._unfinished: _Unfinished | None = None
        self._may_overlap = True

    def warm(self) -> None:
        """Fault the pages in now, so that the first save does not have to."""
        self._memory[:: mmap.PAGESIZE] = 0

    def take(self, state: LocalState) -> None:
        self._forget_last_copy()
        tensors = state.tensors
        state.transfer.copy_out([tensors[index] for index in self._indexes], self._buffers())

    def start(self, state: LocalState) -> None:
        """Copy what a forward pass may change now, and leave the rest to `complete`."""
        self._forget_last_copy()
        now: tuple[list[object], list[Array]] = [], []
        later: tuple[list[object], list[Array]] = [], []
        names = []
        for index, buffer in zip(self._indexes, self._buffers(), strict=True):
            shard = state.shards[index]
            may_wait = len(buffer) >= _SMALLEST_OVERLAPPED and (shard.trainable or shard.role == OPTIMIZER)
            tensors, buffers = later if may_wait and self._may_overlap else now
            tensors.append(state.tensors[index])
            buffers.append(buffer)
            if tensors is later[0]:
                names.append(shard.name)
        state.transfer.copy_out(*now)
        if not names:
            return
        try:
            self._unfinished = _Unfinished(state.transfer.overlapped_copy(), names)
            self._unfinished.copy.begin(*later)
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """End a copy that `start` began, and make `complete` raise. Only the training thread calls this."""
        if unfinished := self._unfinished:
            unfinished.cancel()

    def complete(self) -> None:
        """Finish what `start` left, and raise unless the buffer holds the state as it was then."""
        if (unfinished := self._unfinished) is None:
            return
        unfinished.finish()
        self._unfinished = None
        if unfinished.error:
            raise unfinished.error
        checks = [self._helper.submit(partial(unfinished.changed, share)) for share in range(THREADS)]
        wait(checks)
        if changed := sorted(name for check in checks for name in check.result()):
            self._may_overlap = False  # a job that does this once may do it at every save, and would keep none
            raise SaveFailedError(
                f"{some_of(changed)} changed while the state was still being copied. With overlap=True, call fence() "
                "before a compiled step, and before anything else that writes to weights or optimizer state. "
                "Later saves will copy everything before they return."
            )
        self._helper.submit(unfinished.copy.prepare_for_next)

    def wait_until_copied(self) -> bool:
        """Return whether there was anything to wait for."""
        unfinished = self._unfinished
        if unfinished is None or unfinished.has_ended.is_set():
            return False
        # After an interrupt between `start` and the hand-over to the writer, nobody else would finish it.
        self._helper.submit(unfinished.finish)
        return unfinished.has_ended.wait()

    def write(self, paths: dict[Role, Location], metadata: dict[str, str]) -> list[WrittenFile]:
        images = {paths[role]: Image(layout, self._images[role]) for role, layout in self._plan.layouts.items()}
        return write_images(images, metadata, self._helper.submit)

    def bytes_of(self, name: str) -> Array:
        for role, layout in self._plan.layouts.items():
            if entry := layout.entries.get(name):
                return self._images[role][slice(*entry.data_offsets)]
        return self._compared[name]

    def _forget_last_copy(self) -> None:
        self.abandon()
        self._unfinished = None

    def _buffers(self) -> Iterator[Array]:
        """In the order of `_indexes`. Views that were kept would add much to the memory of small tensors."""
        for role, layout in self._plan.layouts.items():
            image = self._images[role]
            for start, size in zip(layout.starts, layout.sizes, strict=True):
                yield image[start : start + size]
        yield from self._compared.values()
