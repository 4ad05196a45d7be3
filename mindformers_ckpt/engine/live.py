"""What a save that blocks takes its bytes from: the tensors themselves, through a few small buffers."""

from collections.abc import Iterator
from contextlib import ExitStack
from heapq import merge
from pathlib import Path

from mindformers_ckpt.engine.plan import RankPlan
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.layout.shard import Role
from mindformers_ckpt.storage.buffers import BUFFER_BYTES
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.header import FileLayout
from mindformers_ckpt.storage.tensor_writer import StreamWriter, WrittenFile


class LiveTensors:
    def __init__(self, plan: RankPlan, state: LocalState) -> None:
        self._plan = plan
        self._state = state

    def complete(self) -> None:
        return None

    def write(self, fs: FileSystem, paths: dict[Role, Path], metadata: dict[str, str]) -> list[WrittenFile]:
        """The files advance in step, since two are written faster side by side."""
        layouts = self._plan.layouts
        with ExitStack() as stack:
            writers = [stack.enter_context(StreamWriter(fs, paths[r], layouts[r], metadata)) for r in layouts]
            for _ in merge(*map(self._feed, writers, layouts.values())):
                pass
            return [writer.finish() for writer in writers]

    def bytes_of(self, name: str) -> Array:
        return as_bytes(self._state.read(self._plan.indexes[name]))

    def _feed(self, writer: StreamWriter, layout: FileLayout) -> Iterator[float]:
        """Pauses with the share that is done, but never while it holds a copy of a tensor."""
        for name, start, size in zip(layout.entries, layout.starts, layout.sizes, strict=True):
            memory = self._state.transfer.alias(self._state.tensors[self._plan.indexes[name]])
            if memory is None or not memory.flags.c_contiguous:
                writer.append(self.bytes_of(name))
                yield (start + size) / (layout.data_bytes + 1)
                continue
            data = as_bytes(memory)
            for done in range(0, size, BUFFER_BYTES):
                writer.append(data[done : done + BUFFER_BYTES])
                yield min(start + size, start + done + BUFFER_BYTES) / (layout.data_bytes + 1)
