"""What a blocking save takes its bytes from: the tensors themselves, through a few small buffers."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.formats.tensor_file.writer import Chunk, FileWriter, feed_through_buffers
from mindformers_ckpt.layout.dtypes import Array, as_bytes


class StreamedTensors:
    """Only the calling thread reads the tensors. The threads that write and hash see copies."""

    def __init__(self, plan: RankPlan, state: LocalState) -> None:
        self._plan, self._state = plan, state
        self._files = [(layout, list(layout.entries)) for layout in plan.layouts.values()]

    def complete(self) -> None:
        return None

    def feed(self, writers: Sequence[FileWriter]) -> None:
        is_on_device = self._plan.is_on_device(self._state)
        feed_through_buffers(writers, self._fill, self._state.transfer.allocate if is_on_device else None)

    def bytes_of(self, name: str) -> Array:
        return as_bytes(self._state.read(self._plan.indexes[name]))

    def _fill(self, chunk: Chunk, buffer: Array) -> None:
        (layout, names), state = self._files[chunk.file], self._state
        tensors, starts, slots = [], [], []
        for number in range(bisect_right(layout.starts, chunk.start) - 1, bisect_left(layout.starts, chunk.end)):
            start = layout.starts[number]
            tensors.append(state.tensors[self._plan.indexes[names[number]]])
            starts.append(max(0, chunk.start - start))
            slots.append(buffer[max(0, start - chunk.start) : start + layout.sizes[number] - chunk.start])
        state.transfer.copy_ranges_out(tensors, starts, slots)
