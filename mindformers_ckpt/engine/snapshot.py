"""What a background save takes its bytes from: a copy in a reused host buffer."""

import threading
from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from mindformers_ckpt.engine.plan import RankPlan
from mindformers_ckpt.engine.state import LocalState, Transfer
from mindformers_ckpt.engine.worker import Worker
from mindformers_ckpt.errors import SaveFailedError
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.layout.names import STEP_COUNTER
from mindformers_ckpt.layout.shard import OPTIMIZER, Role
from mindformers_ckpt.storage.buffers import ALIGNMENT, align_up
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.image_writer import Image, write_images
from mindformers_ckpt.storage.tensor_writer import WrittenFile

_SMALLEST_OVERLAPPED = 64 << 10  # below this, a copy is quicker than arranging for one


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
        self._unfinished: Callable[[], None] | None = None
        self._copied = threading.Event()
        self._copied.set()

    def warm(self) -> None:
        """Fault the pages in now, so that the first save does not have to."""
        self._memory[::ALIGNMENT] = 0

    def take(self, state: LocalState) -> None:
        tensors = state.tensors
        state.transfer.copy_out([tensors[index] for index in self._indexes], self._buffers())

    def start(self, state: LocalState) -> None:
        """Copy what a forward pass may change now, and leave the rest to `complete`."""
        now: tuple[list[object], list[Array]] = [], []
        later: tuple[list[object], list[Array]] = [], []
        for index, buffer in zip(self._indexes, self._buffers(), strict=True):
            shard = state.shards[index]
            may_wait = len(buffer) >= _SMALLEST_OVERLAPPED and (shard.trainable or shard.role == OPTIMIZER)
            tensors, buffers = later if may_wait else now
            tensors.append(state.tensors[index])
            buffers.append(buffer)
        state.transfer.copy_out(*now)
        if not later[0]:
            return
        counter = state.tensors[self._plan.indexes[STEP_COUNTER]]
        before = as_bytes(state.values_of(counter)).copy()
        after = np.empty_like(before)
        finish_copy = state.transfer.start_copy_out([*later[0], counter], [*later[1], after])

        def finish() -> None:
            finish_copy()
            if not np.array_equal(before, after):
                raise SaveFailedError(
                    "the optimizer stepped while its state was still being copied. With overlap=True and a "
                    "compiled step, call fence() before the optimizer runs."
                )

        self._unfinished = finish
        self._copied.clear()

    def complete(self) -> None:
        finish, self._unfinished = self._unfinished, None
        try:
            if finish:
                finish()
        finally:
            self._copied.set()

    def wait_until_copied(self) -> bool:
        """Returns whether there was anything to wait for."""
        return not self._copied.is_set() and self._copied.wait()

    def write(self, fs: FileSystem, paths: dict[Role, Path], metadata: dict[str, str]) -> list[WrittenFile]:
        images = {paths[role]: Image(layout, self._images[role]) for role, layout in self._plan.layouts.items()}
        return write_images(fs, images, metadata, self._helper.submit)

    def bytes_of(self, name: str) -> Array:
        for role, layout in self._plan.layouts.items():
            if entry := layout.entries.get(name):
                return self._images[role][slice(*entry.data_offsets)]
        return self._compared[name]

    def _buffers(self) -> Iterator[Array]:
        """In the order of `_indexes`. Views that were kept would add much to the memory of small tensors."""
        for role, layout in self._plan.layouts.items():
            image = self._images[role]
            for start, size in zip(layout.starts, layout.sizes, strict=True):
                yield image[start : start + size]
        yield from self._compared.values()
