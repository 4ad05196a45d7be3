"""What a save that blocks takes its bytes from: the tensors themselves, through a few small buffers."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from heapq import merge

from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.engine.state import RANGE_ALIGNMENT, LocalState
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.formats.tensor_file.tensor_writer import StreamWriter, WrittenFile
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.layout.shard import Role
from mindformers_ckpt.store.buffers import BUFFER_BYTES
from mindformers_ckpt.store.location import Location

STAGING_BYTES = 16 << 20  # for tensors that are not in host memory, however large they are

_Part = tuple[object, int, Array]  # a tensor, an offset in its bytes, and the slot that they are copied to


class LiveTensors:
    """Only the calling thread reads the tensors. The threads that write see copies."""

    def __init__(self, plan: RankPlan, state: LocalState) -> None:
        self._plan = plan
        self._state = state

    def complete(self) -> None:
        return None

    def write(self, paths: dict[Role, Location], metadata: dict[str, str]) -> list[WrittenFile]:
        """The files advance in step, since two are written faster side by side."""
        layouts = self._plan.layouts
        with ExitStack() as stack:
            stack.callback(vars(self).pop, "_staging", None)  # the traceback of a failed save would keep it
            writers = [stack.enter_context(StreamWriter(paths[r], layouts[r], metadata)) for r in layouts]
            for _ in merge(*map(self._feed, writers, layouts.values())):
                pass
            return [writer.finish() for writer in writers]

    def bytes_of(self, name: str) -> Array:
        return as_bytes(self._state.read(self._plan.indexes[name]))

    @cached_property
    def _staging(self) -> Array:
        needed = sum(_slot_bytes(size) for layout in self._plan.layouts.values() for size in layout.sizes)
        return self._state.transfer.allocate(min(needed, STAGING_BYTES))

    def _feed(self, writer: StreamWriter, layout: FileLayout) -> Iterator[float]:
        """Pause with the share that is done, but never while a copy of a tensor or the staging buffer is held."""
        done = 0
        for data in self._pieces(layout):
            done += sum(map(len, data))
            while data:
                writer.append(data.popleft())
            yield done / (layout.data_bytes + 1)

    def _pieces(self, layout: FileLayout) -> Iterator[deque[Array]]:
        """The file's data in order. Tensors on a device are fetched in batches, since each wait for it is slow."""
        batch: list[_Part] = []
        used = 0
        for name, size in zip(layout.entries, layout.sizes, strict=True):
            tensor = self._state.tensors[self._plan.indexes[name]]
            if (memory := self._state.transfer.alias(tensor)) is None:
                for start in range(0, size, STAGING_BYTES):
                    count = min(size - start, STAGING_BYTES)
                    if used + count > len(self._staging):
                        yield self._fetch(batch)
                        batch, used = [], 0
                    batch.append((tensor, start, self._staging[used : used + count]))
                    used += _slot_bytes(count)
                continue
            if batch:
                yield self._fetch(batch)
                batch, used = [], 0
            if memory.flags.c_contiguous:
                data = as_bytes(memory)
                yield from (deque([data[start : start + BUFFER_BYTES]]) for start in range(0, size, BUFFER_BYTES))
            else:
                yield deque([as_bytes(memory)])
        if batch:
            yield self._fetch(batch)

    def _fetch(self, batch: list[_Part]) -> deque[Array]:
        tensors, starts, slots = zip(*batch, strict=True)
        self._state.transfer.copy_ranges_out(tensors, starts, slots)
        return deque(slots)


def _slot_bytes(nbytes: int) -> int:
    return nbytes + -nbytes % RANGE_ALIGNMENT
