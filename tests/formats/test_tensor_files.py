"""The writer and every way of reading, on files large enough to be cut into chunks."""

import errno
import fcntl
import os
import tempfile
import threading
import time
import weakref
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from xxhash import xxh3_64_digest

from benchmarks.contenders.measuring import evict
from mindformers_ckpt import (
    Checkpointer,
    DamagedCheckpointError,
    PosixStore,
    SaveFailedError,
    StorageError,
    load_checkpoint,
    mark_sharded,
    open_checkpoint,
    threads,
)
from mindformers_ckpt.formats.native.rank_writer import stamp
from mindformers_ckpt.formats.tensor_file import checksums, writer
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.formats.tensor_file.writer import chunks_of, feed_arrays, write_files
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.reads import ReadItem
from mindformers_ckpt.runtimes.mindspore import transfer
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
from mindformers_ckpt.store import buffers, posix
from mindformers_ckpt.store.buffers import ALIGNMENT, align_up, aligned_buffer
from mindformers_ckpt.store.location import locate
from mindformers_ckpt.store.system_calls import File
from tests.support.disks import FailingDisk, WatchedDisk
from tests.support.ranks import run_ranks
from tests.support.tensors import parameter

METADATA = stamp("attempt", 0)
LARGE = 3_000_001  # elements: several chunks, and no multiple of a page

sizes = st.lists(st.sampled_from([0, 1, 100, 4096, 8192, 12288]) | st.integers(0, 200_000), min_size=1, max_size=24)


def noise(shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, 250, shape).astype(dtype)


def stream(path, tensors, step=10**6):
    layout = FileLayout((name, "uint8", data.shape) for name, data in tensors.items())
    parts = (data[start : start + step] for data in tensors.values() for start in range(0, len(data), step))
    return layout, *write_files({locate(path): layout}, METADATA, partial(feed_arrays, parts))


def foreign_step(root, tensors):
    """As MindFormers writes one on a single card: with no checksums."""
    (step := root / "iteration_00000001").mkdir(parents=True)
    (root / "latest_checkpointed_iteration.txt").write_text("1")
    (step / "common.json").write_text('{"global_step": 1}')
    save_file(tensors, path := step / "ckpt-model-0000000-0000001.safetensors")
    return path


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
    with closing(PosixStore.calls.create(tmp_path / "probe")) as file:
        file.bypass_cache()
        if not file.is_direct:
            pytest.skip("the temporary folder has no direct I/O")
    return root


@given(
    sizes,
    st.sampled_from([1, 3, 16]),
    st.sampled_from([None, "/dev/shm"]),
    st.sampled_from([3001, 20_000, 10**6]),
    st.randoms(use_true_random=False),
)
def test_chunks_of_any_size_and_in_any_order_give_the_same_file(sizes, pages_per_chunk, parent, given_at_once, random):
    tensors = {f"t{number}": noise(size, number) for number, size in enumerate(sizes)}
    image = aligned_buffer(align_up(sum(sizes)))
    image[: sum(sizes)] = np.concatenate(list(tensors.values()))
    chunks = chunks_of([sum(sizes)] * 2, pages_per_chunk * ALIGNMENT)
    random.shuffle(chunks)

    def feed(writers):
        threads.run_all(partial(writers[file].write, start, image[start:end]) for file, start, end in chunks)

    with tempfile.TemporaryDirectory(dir=parent) as name, patch.object(writer, "BUFFER_BYTES", 5 * ALIGNMENT):
        streamed, *whole = (Path(name) / file for file in "abc")
        layout, expected = stream(streamed, tensors, given_at_once)
        assert expected.sums == [checksums.tensor_sums(data) for data in tensors.values()]
        assert write_files(dict.fromkeys(map(locate, whole), layout), METADATA, feed) == [expected] * 2
        assert {path.read_bytes() for path in whole} == {streamed.read_bytes()}
        judged = load_file(streamed)
        assert all(np.array_equal(judged[name], data) for name, data in tensors.items())


def test_a_file_that_lacks_a_chunk_is_not_finished(tmp_path):
    layouts = {locate(tmp_path / "file"): FileLayout([("w", "uint8", (2 * ALIGNMENT,))])}
    with pytest.raises(ValueError, match="was given 4096"):
        write_files(layouts, METADATA, lambda writers: writers[0].write(0, aligned_buffer(ALIGNMENT)))


def test_checksums_are_the_same_beside_a_trainer_that_keeps_the_gil(monkeypatch):
    data, block = noise(1_000_003), 200_001
    expected = b"".join(xxh3_64_digest(data[start : start + block].data) for start in range(0, len(data), block))
    assert checksums.block_sums(data, block) == expected
    monkeypatch.setattr(checksums.time, "perf_counter", count().__next__)  # each block seems to take a second
    assert checksums.block_sums(data, block) == expected


@pytest.mark.parametrize(("shape", "ways"), [((2048, 2048), 8), ((3072, 1024), 12), ((1024, 8192), 32)])
def test_the_usual_cuts_by_rows_read_no_byte_twice(root, shape, ways):
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": (saved := noise(shape, dtype=np.float32))})
    reader, rows = open_checkpoint(root), shape[0] // ways
    reader.check_files()
    before = reader.bytes_read
    parts = [reader.read("w", Box((first, 0), (rows, shape[1]))) for first in range(0, shape[0], rows)]
    assert np.array_equal(np.concatenate(parts), saved) and reader.bytes_read - before == saved.nbytes


@pytest.mark.usefixtures("direct_root")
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
        patch.object(PosixStore, "limits", PosixStore.limits._replace(read_bytes=50_000)),
        patch.object(posix, "_SMALLEST_DIRECT", 2 * ALIGNMENT),
        patch.object(File, "is_cached", return_value=is_cached),
    ):
        _, written = stream(Path(folder) / "file", tensors)
        TensorFiles(locate(folder), lambda _: written.digest).read({"file": items})
    assert np.array_equal(memory, expected)


def test_only_cold_bytes_are_read_directly(direct_root):
    saved, disk = noise(8 * LARGE, dtype=np.float32), CountingReads()  # far more than the header's read-ahead
    with Checkpointer(direct_root, store=disk) as ckpt:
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
        ckpt.save(1, {"w": saved})

    def resume(group):
        own = np.split(saved, 2, tensor_map.index(0))[group.rank] if 0 in tensor_map else saved
        weight = mark_sharded(parameter(np.zeros_like(own), "w"), saved.shape, (2,), tensor_map)
        with Checkpointer(direct_root, group=group, store=disk) as ckpt:
            ckpt.resume({"w": weight})
        assert np.array_equal(weight.asnumpy(), own)

    with patch.object(File, "is_cached", return_value=False):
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

    monkeypatch.setattr(PosixStore, "limits", PosixStore.limits._replace(part_bytes=1 << 20))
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
    with Checkpointer(root, store=disk) as ckpt:
        ckpt.save(1, first, optimizer, blocking=True)
        disk.arm(failing_write, persistent=False)
        with pytest.raises(SaveFailedError, match="No space"):
            ckpt.save(2, second, optimizer, blocking=True)
        assert np.array_equal(open_checkpoint(root).read("w"), first["w"])
        ckpt.save(2, second, optimizer, blocking=True)
    assert np.array_equal(open_checkpoint(root).read("w"), second["w"])


def test_an_interrupted_save_leaves_no_buffer_to_be_lent_twice(root):
    saved = noise(3 * LARGE, dtype=np.float32)
    with Checkpointer(root) as ckpt:
        with (
            patch.object(writer, "take_buffer", side_effect=[buffers.take_buffer(), MemoryError()]),
            pytest.raises(SaveFailedError, match="MemoryError"),
        ):
            ckpt.save(1, {"w": saved}, blocking=True)
        assert len(set(map(id, buffers.spare_buffers))) == len(buffers.spare_buffers)
        ckpt.save(1, {"w": saved}, blocking=True)
    assert np.array_equal(open_checkpoint(root).read("w"), saved)


def test_a_failed_file_is_reported_only_once_no_thread_writes(tmp_path, monkeypatch):
    class Disk(WatchedDisk):
        def around(self, call, path, carry_out, *arguments):
            if call == "write" and path.name == "failing":
                assert started.wait(60)
                raise OSError(errno.ENOSPC, "full")
            if call == "write":
                started.set()
                time.sleep(0.1)
                finished.set()
            return carry_out()

    monkeypatch.setattr(threads, "cores_per_rank", lambda _=1: 2)
    started, finished = threading.Event(), threading.Event()
    layouts = {
        locate(tmp_path / name, store=Disk()): FileLayout([("w", "uint8", (9,))]) for name in ("failing", "slow")
    }
    with pytest.raises(StorageError, match="full"):
        write_files(layouts, METADATA, partial(writer.feed_through_buffers, fill=lambda _, buffer: buffer.fill(1)))
    assert finished.is_set()


@pytest.mark.usefixtures("transfer_path")
def test_a_blocking_save_interleaves_its_files_without_mixing_them(root):
    model = {"plain": noise(LARGE, 1, np.float32), "turned": noise(1500 * 1000, 2, np.float32).reshape(1500, 1000).T}
    state = {"adam_m.plain": noise(LARGE, 3, np.float32), "empty": noise(0), "adam_v.plain": noise(LARGE, 4, "f2")}
    with Checkpointer(root) as ckpt:
        ckpt.save(1, model, {name: parameter(values, name) for name, values in state.items()}, blocking=True)
    assert all(np.array_equal(open_checkpoint(root).read(name), values) for name, values in (model | state).items())


def test_a_tensor_that_changes_during_a_blocking_save_does_not_spoil_the_step(root):
    class Meddling(WatchedDisk):
        def around(self, call, path, carry_out, *arguments):
            if call == "write":
                average[:] += 1
            return carry_out()

    average, steady = np.zeros(2 * LARGE, np.float32), noise(LARGE, 1, np.float32)
    with Checkpointer(root, store=Meddling()) as ckpt:
        ckpt.save(1, {"average": average, "w": steady}, blocking=True)
    assert len(np.unique(open_checkpoint(root).read("average"))) > 1
    assert np.array_equal(open_checkpoint(root).read("w"), steady)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_cold_load_fills_a_tensor_and_a_view_into_it(direct_root, is_native):
    whole = noise(4 * LARGE, dtype=np.float32)
    saved = {"fused": whole, "part": whole[1000:]}
    if is_native:
        with Checkpointer(direct_root) as ckpt:
            ckpt.save(1, saved)
    else:
        foreign_step(direct_root, saved)
    with patch.object(File, "is_cached", return_value=False):
        for _ in range(5):
            loaded = np.zeros_like(whole)
            load_checkpoint(direct_root, {"fused": loaded, "part": loaded[1000:]})
            assert np.array_equal(loaded, whole)


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_file_without_checksums_that_shrinks_during_a_load_is_refused(root, is_cached):
    saved = noise(LARGE, dtype=np.float32)
    path = foreign_step(root, {"w": saved})
    reader = open_checkpoint(root)
    assert np.array_equal(reader.read("w"), saved)
    os.truncate(path, path.stat().st_size - 1)
    with (
        patch.object(File, "is_cached", return_value=is_cached),
        pytest.raises(DamagedCheckpointError, match="truncated"),
    ):
        reader.read("w")


@pytest.mark.parametrize("answer", [False, None])
def test_more_reads_get_under_way_once_one_needs_the_disk(root, monkeypatch, answer):
    class Slow(WatchedDisk):
        def around(self, call, path, carry_out, *arguments):
            if call == "read_into" and len(asked) > 4 and not all_in.is_set():
                waiting.append(call)
                if len(waiting) == 8:
                    all_in.set()
                assert all_in.wait(20)
            return carry_out()

    saved, asked, waiting, all_in = noise(6 * LARGE, dtype=np.float32), [], [], threading.Event()
    with Checkpointer(root, store=Slow()) as ckpt:
        ckpt.save(1, {"w": saved}).wait()
        monkeypatch.setattr(threads, "cores_per_rank", lambda _=1: 1)
        monkeypatch.setattr(File, "is_cached", lambda *_: asked.append(1) or len(asked) <= 4 or answer)
        ckpt.resume({"w": (loaded := np.zeros_like(saved))})
    assert all_in.is_set()
    assert np.array_equal(loaded, saved)


def test_an_idle_reader_holds_no_file_and_no_large_buffer(direct_root, monkeypatch):
    def watched(nbytes):
        buffer = aligned_buffer(nbytes)
        large.extend([weakref.ref(buffer.base)] * (nbytes > buffers.BUFFER_BYTES))
        return buffer

    saved, large = noise(8192 * 4096, dtype=np.float32).reshape(8192, 4096), []
    with Checkpointer(direct_root) as ckpt:
        evict(ckpt.save(1, {"w": saved}).wait())
    monkeypatch.setattr(buffers, "aligned_buffer", watched)
    reader, open_files = open_checkpoint(direct_root), len(os.listdir("/proc/self/fd"))
    assert np.array_equal(reader.read("w"), saved)
    assert np.array_equal(reader.read("w", Box((0, 0), (8192, 4000))), saved[:, :4000])
    assert 1 <= len(large) <= 8
    assert not any(buffer() is not None for buffer in large)
    assert len(os.listdir("/proc/self/fd")) == open_files


def test_a_fallback_starts_with_the_failed_load_s_buffers_freed(root, monkeypatch):
    def allocate(_, nbytes):
        alive.append(sum(buffer() is not None for buffer in made))
        made.append(weakref.ref((buffer := aligned_buffer(nbytes)).base))
        return buffer

    saved, made, alive = noise(LARGE, dtype=np.float32), [], []
    with Checkpointer(root) as ckpt:
        for step in (1, 2, 3):
            [path] = ckpt.save(step, {"w": saved}).wait().glob("*model*.safetensors")
            if step > 1:
                path.write_bytes(path.read_bytes()[:-4] + b"oops")
        monkeypatch.setattr(transfer, "is_addressable", lambda: False)
        monkeypatch.setattr(MindSporeTransfer, "allocate", allocate)
        assert ckpt.resume({"w": parameter(np.zeros_like(saved), "w")}).step == 1
    assert alive == [0, 0, 0]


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
