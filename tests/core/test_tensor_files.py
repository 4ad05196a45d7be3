"""The two writers and every way of reading, on files large enough to be cut into chunks."""

import errno
import fcntl
import os
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from mindformers_ckpt import Checkpointer, DamagedCheckpointError, SaveFailedError, mark_sharded, open_checkpoint
from mindformers_ckpt.engine import snapshot
from mindformers_ckpt.engine.worker import Worker
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.planning.reads import ReadItem
from mindformers_ckpt.storage import file_reader, parallel_writer
from mindformers_ckpt.storage.buffers import ALIGNMENT, align_up, aligned_buffer
from mindformers_ckpt.storage.filesystem import LOCAL, File
from mindformers_ckpt.storage.header import FileLayout
from mindformers_ckpt.storage.parallel_writer import Contents, write_files
from mindformers_ckpt.storage.tensor_reader import TensorFiles
from mindformers_ckpt.storage.tensor_writer import StreamWriter, stamp
from tests.support.disks import FailingDisk, WatchedDisk
from tests.support.ranks import run_ranks
from tests.support.tensors import parameter

METADATA = stamp("attempt", 0)
LARGE = 3_000_001  # elements: several chunks, and no multiple of a page

sizes = st.lists(st.sampled_from([0, 1, 100, 4096, 8192, 12288]) | st.integers(0, 200_000), min_size=1, max_size=24)


def noise(count, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, 250, count).astype(dtype)


def stream(path, tensors):
    layout = FileLayout((name, "uint8", data.shape) for name, data in tensors.items())
    with StreamWriter(LOCAL, path, layout, METADATA) as writer:
        for data in tensors.values():
            writer.append(data)
        return layout, writer.finish()


def evict(folder):
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class CountingReads(WatchedDisk):
    def __init__(self):
        self.by_directness = {True: 0, False: 0}
        self._lock = threading.Lock()

    def around(self, call, path, carry_out, *arguments):
        result = carry_out()
        if call == "read_into":
            with self._lock:
                self.by_directness[arguments[0].is_direct] += result
        return result


@pytest.fixture
def direct_root(root, tmp_path):
    with closing(LOCAL.create(tmp_path / "probe")) as file:
        file.bypass_cache()
        if not file.is_direct:
            pytest.skip("the temporary folder has no direct I/O")
    return root


@given(sizes, st.sampled_from([1, 3, 16]), st.sampled_from([None, "/dev/shm"]))
def test_all_writers_give_the_same_file(sizes, pages_per_chunk, parent):
    tensors = {f"t{number}": noise(size, number) for number, size in enumerate(sizes)}
    image, chunk = aligned_buffer(align_up(sum(sizes))), pages_per_chunk * ALIGNMENT
    image[: sum(sizes)] = np.concatenate(list(tensors.values()))
    with (
        tempfile.TemporaryDirectory(dir=parent) as name,
        closing(Worker("test", parallel_writer.THREADS)) as threads,
        patch.multiple(parallel_writer, BUFFER_BYTES=chunk, _IMAGE_CHUNK_BYTES=chunk),
    ):
        streamed, scattered, whole = (Path(name) / kind for kind in ("streamed", "scattered", "whole"))
        layout, expected = stream(streamed, tensors)
        contents = {scattered: Contents(layout, list(tensors.values())), whole: Contents(layout, image)}
        assert write_files(LOCAL, contents, METADATA, threads.submit) == [expected, expected]
        assert scattered.read_bytes() == whole.read_bytes() == streamed.read_bytes()
        judged = load_file(scattered)
        assert all(np.array_equal(judged[name], data) for name, data in tensors.items())


@given(sizes, st.integers(0, ALIGNMENT), st.booleans(), st.randoms(use_true_random=False))
def test_reads_fill_exactly_their_destination_at_any_alignment(sizes, misalignment, is_cached, random):
    tensors = {f"t{number}": noise(size + 1, number) for number, size in enumerate(sizes)}
    memory = aligned_buffer(misalignment + sum(len(data) + 1 for data in tensors.values()))
    memory[:] = 255
    expected, items, offset = memory.copy(), [], misalignment
    for name, data in tensors.items():
        first, end = random.choice([(0, len(data)), sorted(random.sample(range(len(data) + 1), 2))])
        place = slice(offset, offset + end - first)
        expected[place], offset = data[first:end], place.stop + random.randint(0, 1)
        items.append(ReadItem(name, "uint8", data.shape, Box((first,), (end - first,)), memory[place]))
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(file_reader, TASK_BYTES=50_000, _SMALLEST_DIRECT=2 * ALIGNMENT),
        patch.object(File, "is_cached", return_value=is_cached),
    ):
        _, written = stream(Path(folder) / "file", tensors)
        TensorFiles(LOCAL, Path(folder), lambda _: written.digest).read({"file": items})
    assert np.array_equal(memory, expected)


def test_only_cold_bytes_are_read_directly(direct_root):
    saved, disk = noise(LARGE, dtype=np.float32), CountingReads()
    with Checkpointer(direct_root, filesystem=disk) as ckpt:
        path = ckpt.save(1, {"w": saved}).wait()
        for is_cold in (True, False):
            evict(path) if is_cold else [file.read_bytes() for file in path.iterdir()]
            loaded, disk.by_directness = np.zeros_like(saved), {True: 0, False: 0}
            ckpt.resume({"w": loaded})
            assert np.array_equal(loaded, saved)
            assert disk.by_directness[is_cold] > 0.9 * saved.nbytes > 9 * disk.by_directness[not is_cold]


@pytest.mark.parametrize(("tensor_map", "is_direct"), [((0, -1), True), ((-1, 0), False), ((-1, -1), False)])
def test_bytes_that_several_ranks_need_go_through_the_cache(direct_root, tensor_map, is_direct):
    saved, disk = noise(2048 * 2048, dtype=np.float32).reshape(2048, 2048), CountingReads()
    with Checkpointer(direct_root) as ckpt:
        evict(ckpt.save(1, {"w": saved}).wait())

    def resume(group):
        own = np.split(saved, 2, tensor_map.index(0))[group.rank] if 0 in tensor_map else saved
        weight = mark_sharded(parameter(np.zeros_like(own), "w"), saved.shape, (2,), tensor_map)
        with Checkpointer(direct_root, group=group, filesystem=disk) as ckpt:
            ckpt.resume({"w": weight})
        assert np.array_equal(weight.asnumpy(), own)

    run_ranks(2, resume)
    assert disk.by_directness[is_direct] > 9 * disk.by_directness[not is_direct]


@pytest.mark.parametrize("from_end", [1, 5000, 6_000_000])
@pytest.mark.parametrize("tensors", [1, 1000])
def test_direct_reads_notice_a_changed_byte(direct_root, from_end, tensors):
    saved = dict(zip(map(str, range(tensors)), np.array_split(noise(LARGE, dtype=np.float32), tensors), strict=True))
    with Checkpointer(direct_root) as ckpt:
        [path] = ckpt.save(1, saved).wait().glob("*model*.safetensors")
        data = bytearray(path.read_bytes())
        data[-from_end] ^= 1
        path.write_bytes(data)
        with (
            patch.object(File, "is_cached", return_value=False),
            pytest.raises(DamagedCheckpointError, match="checksum"),
        ):
            ckpt.resume({name: np.zeros_like(values) for name, values in saved.items()})


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EFAULT])
@pytest.mark.parametrize("blocking", [False, True])
def test_direct_transfers_that_are_refused_go_through_the_cache(direct_root, monkeypatch, code, blocking):
    """Two threads are refused at once, and the second finds direct I/O already off."""
    both_in, refusals = threading.Barrier(2), []

    def refusing(call):
        def transfer(descriptor, data, offset):
            if os.O_DIRECT & fcntl.fcntl(descriptor, fcntl.F_GETFL):
                refusals.append(call.__name__)
                with suppress(threading.BrokenBarrierError):
                    both_in.wait(0.2)
                raise OSError(code, os.strerror(code))
            return call(descriptor, data, offset)

        return transfer

    monkeypatch.setattr(parallel_writer, "_IMAGE_CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr(os, "pwrite", refusing(os.pwrite))
    monkeypatch.setattr(os, "preadv", refusing(os.preadv))
    saved = noise(LARGE, dtype=np.float32)
    with Checkpointer(direct_root) as ckpt:
        evict(ckpt.save(1, {"w": saved}, blocking=blocking).wait())
    assert np.array_equal(open_checkpoint(direct_root).read("w"), saved)
    assert set(refusals) == {"pwrite", "preadv"}


@pytest.mark.parametrize("failing_write", range(6))
def test_one_failed_chunk_fails_the_save_and_spares_the_last(root, failing_write):
    disk = FailingDisk(lambda call, path: call == "write" and path.suffix == ".safetensors", errno.ENOSPC)
    first, second = ({"w": noise(LARGE, seed, np.float32)} for seed in (1, 2))
    optimizer = {"adam_m.w": noise(LARGE, 3, np.float32)}
    with Checkpointer(root, filesystem=disk) as ckpt:
        ckpt.save(1, first, optimizer, blocking=True)
        disk.arm(failing_write, persistent=False)
        with pytest.raises(SaveFailedError, match="No space"):
            ckpt.save(2, second, optimizer, blocking=True)
        assert np.array_equal(open_checkpoint(root).read("w"), first["w"])
        ckpt.save(2, second, optimizer, blocking=True)
    assert np.array_equal(open_checkpoint(root).read("w"), second["w"])


@pytest.mark.parametrize("room", [0, 1 << 30])
def test_a_blocking_save_of_tensors_that_must_be_copied_first(root, monkeypatch, room):
    monkeypatch.setattr(snapshot, "_MOST_COPIED", room)
    saved = {"plain": noise(LARGE, 1, np.float32), "turned": noise(1500 * 1000, 2, np.float32).reshape(1500, 1000).T}
    with Checkpointer(root) as ckpt:
        ckpt.save(1, saved, blocking=True)
    assert all(np.array_equal(open_checkpoint(root).read(name), values) for name, values in saved.items())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_reader_that_has_been_used_still_works_after_a_fork(root):
    saved = noise(2048 * 1024, dtype=np.float32).reshape(2048, 1024)
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": saved})
    reader, columns = open_checkpoint(root), Box((0, 0), (2048, 100))
    assert np.array_equal(reader.read("w", columns), saved[:, :100])
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if np.array_equal(reader.read("w", columns), saved[:, :100]) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
