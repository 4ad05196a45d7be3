"""`python -m mindformers_ckpt.selftest FOLDER`: does checkpointing work on this device and this storage?

It runs alone or under `msrun` or `torchrun`, works in a new folder inside FOLDER, and removes that afterwards.
"""

import argparse
import os
import secrets
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.engine.collectives import from_first_rank, gather, together
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.offline.resharding import reshard
from mindformers_ckpt.offline.target import LayoutRule, TargetLayout
from mindformers_ckpt.runtimes.marks import mark_sharded
from mindformers_ckpt.runtimes.runtime import FRAMEWORKS, runtime_of, world
from mindformers_ckpt.store.location import Location, locate

_LARGE = {
    "layers.0.weight": "bfloat16",
    "layers.1.weight": "float16",
    "adam_m.layers.0.weight": "float32",
    "adam_m.layers.1.weight": "float32",
}
_SMALL = {"scale": ("bfloat16", ()), "positions": ("int64", (3, 5)), "global_step": ("int32", (1,))}


class Device(Protocol):
    """What the checks do with the framework's own calls, so that a fault in our copies cannot cancel out.

    Each runtime has one in its `selftest.py`. Construction connects the ranks that a launcher has started.
    """

    title: str
    is_card: bool

    def upload(self, name: str, values: Array) -> Any: ...
    def download(self, tensor: Any) -> Array: ...
    def is_pinned(self, buffer: Array) -> bool: ...


class _State:
    """A rank's part of a model whose every byte follows from its name, its place in the whole tensor and a seed."""

    def __init__(self, device: Device, group: Group, megabytes: int, cut_dim: int, seed: int) -> None:
        self._device, self._group, self._cut_dim = device, group, cut_dim
        width = 64 * group.size
        element_bytes = sum(DTYPES[dtype].numpy.itemsize for dtype in _LARGE.values())
        self._shape = max(1, (megabytes << 20) // (width * element_bytes)) * group.size, width
        self.tensors = {name: device.upload(name, self._values(name, seed)) for name in _LARGE | _SMALL}
        for name in _LARGE:
            mark_sharded(self.tensors[name], self._shape, (group.size,), (-1, 0) if cut_dim else (0, -1))
        optimizer = {name: tensor for name, tensor in self.tensors.items() if name.startswith(("adam", "global"))}
        self.arguments = {name: tensor for name, tensor in self.tensors.items() if name not in optimizer}, optimizer

    def check(self, seed: int) -> None:
        for name, tensor in self.tensors.items():
            if not np.array_equal(self._device.download(tensor), as_bytes(self._values(name, seed))):
                raise CheckpointError(f"{name} came back with other values than were saved", tensor=name)

    def _values(self, name: str, seed: int) -> Array:
        """Bit patterns that are finite numbers in every floating-point type."""
        salt = zlib.crc32(name.encode(), seed)
        if name in _SMALL:
            dtype, shape = _SMALL[name]
            return np.full(shape, salt % 199, DTYPES[dtype].numpy)
        places = [np.arange(length, dtype=np.uint32) for length in self._shape]
        places[self._cut_dim] = np.split(places[self._cut_dim], self._group.size)[self._group.rank]
        mixed = (places[0] * np.uint32(2654435761) ^ np.uint32(salt))[:, None] + places[1] * np.uint32(40503)
        kind = DTYPES[_LARGE[name]].numpy
        bits: Array = (mixed & np.uint32(0x3FFF3FFF)).astype(f"u{kind.itemsize}")
        return bits.view(kind)


class _Checks:
    """Each check is collective, returns what it found, and raises on all ranks if it failed on any."""

    def __init__(self, device: Device, group: Group, folder: Location, megabytes: int) -> None:
        self._group, self._folder, self._megabytes = group, folder, megabytes
        self._device, self._transfer = device, runtime_of(device.upload("any", np.zeros(1, np.float32))).transfer
        self._root = folder / "root"
        self._step = 0  # also the seed of the state that was saved last

    def by_title(self) -> dict[str, Callable[[], str]]:
        return {
            "Pinned copies": self.pinning,
            "Overlapped copies": self.overlap,
            "Blocking save": partial(self.save, blocking=True),
            "Background save": self.save,
            "Overlapped save": partial(self.save, overlap=True),
            "Load on another split": self.load,
            "Balanced load": partial(self.load, balanced=True),
            "Offline reshard": self.reshard,
        }

    def pinning(self) -> str:
        if not self._device.is_card:
            return "not needed on the CPU"
        return self._on_how_many(lambda: self._device.is_pinned(self._transfer.allocate(self._megabytes << 20)))

    def overlap(self) -> str:
        """Overwrite a tensor under its copy, which must then be either right or known to be wrong."""

        def is_overlapped() -> bool:
            transfer, values = self._transfer, np.arange(1 << 20, dtype=np.float32)
            tensor, buffer = self._device.upload("changing", values.copy()), transfer.allocate(values.nbytes)
            copy = transfer.overlapped_copy()
            try:
                copy.begin([tensor], [buffer])
                bytes_left = copy.bytes_left()
                transfer.copy_in([tensor], [-values])
                copy.finish()
            finally:
                copy.cancel()
            if copy.is_intact(0) != np.array_equal(buffer, as_bytes(values)):
                raise CheckpointError("a change during an overlapped copy was misjudged; do not use overlap=True")
            return bytes_left > 0

        return self._on_how_many(is_overlapped)

    def save(self, *, blocking: bool = False, overlap: bool = False) -> str:
        step = self._step + 1
        state = self._state(0, step)
        with Checkpointer(self._root, keep_last=1, overlap=overlap, overwrite=True, group=self._group) as ckpt:
            ckpt.prepare(*state.arguments, blocking=blocking)
            handle = ckpt.save(step, *state.arguments, blocking=blocking)
            handle.wait()
        self._step = step
        self._load(self._root, 0)
        assert handle.nbytes and handle.commit_seconds
        rate = handle.nbytes / 1e6 / handle.commit_seconds
        return f"stall {handle.stall_seconds:.3f} s, durable at {rate:.0f} MB/s, read back exactly"

    def load(self, *, balanced: bool = False) -> str:
        return f"exact, at {self._load(self._root, 1, balanced=balanced):.0f} MB/s"

    def reshard(self) -> str:
        out, layout = self._folder / "resharded", TargetLayout(tp=2, rules=(LayoutRule("layers.*", {"tp": 1}),))
        together(self._group, lambda: self._group.rank or reshard(self._root, out, layout=layout))
        self._load(out, 0)
        return "rewritten for 2 ranks, read back exactly"

    def _load(self, root: Location, cut_dim: int, **options: Any) -> float:
        """Return the rate of the whole job in MB/s."""
        state = self._state(cut_dim, 0)
        with Checkpointer(self._root, group=self._group) as ckpt:
            started = time.perf_counter()
            ckpt.resume(*state.arguments, path=root, **options)
            seconds = time.perf_counter() - started
        together(self._group, lambda: state.check(self._step))
        return float(sum(tensor.nbytes for tensor in state.tensors.values())) * self._group.size / 1e6 / seconds

    def _state(self, cut_dim: int, seed: int) -> _State:
        return together(self._group, lambda: _State(self._device, self._group, self._megabytes, cut_dim, seed))

    def _on_how_many(self, holds: Callable[[], bool]) -> str:
        count = int(gather(self._group, lambda: [holds()], 1).sum())
        return "yes" if count == self._group.size else f"no (on {count} of {self._group.size} ranks; see the warning)"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m mindformers_ckpt.selftest", description=__doc__)
    parser.add_argument("folder", help="a path or a URL on the storage that the checkpoints will go to")
    parser.add_argument("--megabytes", type=int, default=256, help="of state on each rank (default: %(default)s)")
    installed = [kind for package, kind in FRAMEWORKS.items() if find_spec(package)]
    if not installed:
        parser.error('it needs a framework; install the extra "[mindspore]" or "[torch]"')
    default = next((kind for kind in installed if kind.launcher_sign in os.environ), installed[0]).name
    parser.add_argument(
        "--runtime", choices=[kind.name for kind in installed], default=default, help="(default: %(default)s)"
    )
    arguments = parser.parse_args()
    if arguments.megabytes < 1:
        parser.error("--megabytes must be at least 1")
    return arguments


def _new_folder(parent: str) -> str:
    folder = locate(parent) / f"selftest-{secrets.token_hex(4)}"
    folder.make_folder(durable=True)
    (folder / "started").put(b"")  # a bucket has no folders, so only a file shows that it can be written to
    return str(folder)


def main() -> int:
    arguments = _arguments()
    device: Device = import_module(f"mindformers_ckpt.runtimes.{arguments.runtime}.selftest").Device()
    group = world()

    def say(line: str) -> None:
        if group.rank == 0:
            print(line, flush=True)

    say(f"{device.title}, {group.size} rank(s) with {arguments.megabytes} MB each")
    try:
        folder = locate(from_first_rank(group, lambda: _new_folder(arguments.folder), str))
    except CheckpointError as error:
        say(f"FAILED  Cannot write to the folder: {error}")  # a mistaken URL may hold a secret
        return 1
    failures = 0
    try:
        for title, check in _Checks(device, group, folder, arguments.megabytes).by_title().items():
            try:
                say(f"ok      {title}: {check()}")
            except CheckpointError as error:
                failures += 1
                say(f"FAILED  {title}: {error}")
    finally:
        if group.rank == 0:
            with suppress(StorageError):
                folder.delete()
    say(f"{failures} check(s) failed." if failures else "Everything works.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
