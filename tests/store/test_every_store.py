"""What every kind of store has to do. A new kind joins by adding itself to the `top` fixture."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from mindformers_ckpt import DamagedCheckpointError, RootInUseError
from mindformers_ckpt.store import lock
from mindformers_ckpt.store.buffers import aligned_buffer
from mindformers_ckpt.store.interface import ConflictError, NotFoundError


def noise(count):
    data = aligned_buffer(count)
    data[:] = np.frombuffer(np.random.default_rng(count).bytes(count), np.uint8)
    return data


def fill(top, *keys):
    for key in keys:
        (top / key).parent.make_folder(durable=True)
        (top / key).put(key.encode())


@pytest.mark.parametrize("name", ["plain", "with space+%20&=?#", "模型.json"])
def test_a_file_is_put_replaced_and_read_back(top, name):
    for data in (b"first", b"", b"second"):
        (top / name).put(data)
        assert (top / name).get(6) == data
        assert (top / name).stat()[:2] == (False, len(data))
    assert list(top.list()) == [name]
    with pytest.raises(DamagedCheckpointError, match="limit"):
        (top / name).get(5)


def test_a_reader_never_sees_half_of_a_put(top, request):
    if request.node.callspec.id == "rclone":
        pytest.skip("unlike a cloud, rclone serves an object while it is being written")
    versions, stop = [bytes([number]) * 100_000 for number in range(2)], threading.Event()
    (top / "file").put(versions[0])

    def keep_reading():
        while not stop.is_set():
            assert (top / "file").get(1 << 20) in versions

    with ThreadPoolExecutor(1) as threads:
        reader = threads.submit(keep_reading)
        for number in range(10):
            (top / "file").put(versions[number % 2], durable=False)
        stop.set()
        reader.result()


def test_a_put_only_if_absent_leaves_the_first(top):
    (top / "file").put(b"first", only_if_absent=True)
    with pytest.raises(ConflictError):
        (top / "file").put(b"second", only_if_absent=True)
    assert (top / "file").get(9) == b"first"


def test_what_is_missing_has_a_type_and_a_name(top):
    fill(top, "absent too")
    absent = top / "absent"
    assert absent.stat() is None
    for request in (absent.list, lambda: absent.get(1), lambda: list(absent.chunks())):
        with pytest.raises(NotFoundError) as raised:
            request()
        assert raised.value.file == str(absent)
    absent.delete()


def test_folders_are_listed_and_deleted_without_their_neighbours(top):
    fill(top, "a/1", "a/deep/er/2", "a.txt", "ab/3")
    assert sorted(top.list()) == ["a", "a.txt", "ab"]
    assert sorted((top / "a").list()) == ["1", "deep"]
    assert (top / "a").is_folder() and not (top / "a.txt").is_folder()
    (top / "a").delete()
    assert sorted(top.list()) == ["a.txt", "ab"]
    (top / "a.txt").delete()
    assert list(top.list()) == ["ab"]


def test_files_are_measured_copied_and_deleted_by_the_batch(top):
    fill(top, "a/1", "a/deep/22", "ab/3")
    assert (top / "a").files() == {"1": 3, "deep/22": 9} and (top / "absent").files() == {}
    assert top.store.present((top / "a").key, ["1", "2"]) == {"1"}
    (top / "a/large").write([large := noise(3 << 20).tobytes()])
    for name, data in (("1", b"a/1"), ("large", large)):
        (top / "a" / name).copy(top / "ab" / name, len(data))
        assert (top / "ab" / name).get(len(data)) == data
    with pytest.raises(NotFoundError):
        (top / "absent").copy(top / "target", 1)
    top.store.delete_files([(top / key).key for key in ("ab/1", "ab/large", "ab/absent")])
    assert not (top / "target").exists() and list((top / "ab").list()) == ["3"]


def test_ranges_are_read_into_several_buffers_and_end_with_the_file(top):
    data = noise(100_000)
    assert (top / "file").write([data[:70_000].tobytes(), b"", data[70_000:].tobytes()]) == len(data)
    with closing((top / "file").open()) as file:
        assert file.size() == len(data)
        buffers = [np.zeros(count, np.uint8) for count in [7] * 1500 + [0, 5000]]
        reader, _ = file.for_range(33, 33 + 15_500, shared=False)
        assert reader.read_into(buffers, 33) == 15_500
        assert np.array_equal(np.concatenate(buffers), data[33 : 33 + 15_500])
        assert file.read(99_990, 50) == data[99_990:].tobytes()
        assert file.read(100_000, 50) == file.read(5, 0) == b""


@pytest.mark.parametrize(("parts", "writes_per_part"), [(0, 1), (0.5, 1), (2, 1), (2.3, 1), (2.3, 4)])
def test_parts_come_from_several_threads_in_any_order_and_the_header_comes_last(top, parts, writes_per_part):
    part_bytes = top.store.limits.part_bytes
    header, body, step = noise(4096), noise(int(parts * part_bytes)), part_bytes // writes_per_part

    def write(offset):
        piece = body[offset : offset + step]
        (own := aligned_buffer(len(piece)))[:] = piece
        upload.write(own, offset)
        own[:] = 0  # the memory is the caller's again

    with closing((top / "file").create(len(body), len(header))) as upload, ThreadPoolExecutor(3) as threads:
        list(threads.map(write, reversed(range(0, len(body), step))))
        upload.finish(header)
    assert b"".join((top / "file").chunks()) == header.tobytes() + body.tobytes()


def test_requests_side_by_side_keep_their_order_and_their_errors(top):
    fill(top, *(names := [str(number) for number in range(20)]))
    assert top.store.each(lambda name: (top / name).get(2).decode(), names) == names
    with pytest.raises(NotFoundError):
        top.store.each(lambda name: (top / name).get(2), [*names, "absent"])


def test_one_holder_has_a_root_at_a_time_and_leaves_no_trace(top, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.8)
    first, second = (lock.RootLock(top / "root" / "work") for _ in range(2))
    first.acquire()
    with pytest.raises(RootInUseError):
        second.acquire()
    assert first.is_held() and not second.is_held()
    first.release()
    second.acquire()
    second.release()
    assert not (top / "root" / "work").exists()
