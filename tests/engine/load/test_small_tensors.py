"""Small tensors are copied and read in bulk. The results and the errors are those of one at a time."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import Checkpointer, DamagedCheckpointError, MismatchError, load_checkpoint, open_checkpoint
from mindformers_ckpt.formats.tensor_file.file_reader import FileReader
from mindformers_ckpt.layout.small_copies import copy_ranges
from mindformers_ckpt.store.system_calls import File

SHAPES = [(), (0, 3), (1,), (7,), (4, 4), (4, 4), (4, 4), (4, 4), (90, 91), (64, 128), (300, 200)]


def saved(root, weights):
    with Checkpointer(root) as ckpt:
        return ckpt.save(1, weights).wait()


def numbered(count, shape=(4, 4)):
    return {f"w{number}": np.full(shape, number + 1, np.float32) for number in range(count)}


def blank(weights):
    return {name: np.zeros_like(one) for name, one in weights.items()}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 4, 4, 4, 333, 8192, 8193]), max_size=300))
def test_ranges_are_copied_and_nothing_else(sizes):
    sources = [np.random.default_rng(number).integers(1, 256, size, np.uint8) for number, size in enumerate(sizes)]
    expected = np.concatenate([np.zeros(1, np.uint8), *(np.append(one, np.uint8(0)) for one in sources)])
    target, sizes = np.zeros_like(expected), np.array(sizes, np.int64)
    addresses = np.array([one.ctypes.data for one in sources], np.int64)
    copy_ranges(addresses, target.ctypes.data + np.cumsum(sizes + 1) - sizes, sizes)
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("seed", range(8))
def test_any_mixture_is_loaded_as_it_was_saved(tmp_path, seed):
    chance, values = random.Random(seed), np.random.default_rng(seed)

    def laid_out(array):
        return chance.choice([array] * 5 + [array.T.copy().T, array.astype(array.dtype.newbyteorder())])

    kinds = [(chance.choice(SHAPES), chance.choice(["float32", "float32", "int16"])) for _ in range(150)]
    weights = {f"w{n}": laid_out(values.integers(1, 99, shape).astype(dtype)) for n, (shape, dtype) in enumerate(kinds)}
    saved(tmp_path, weights)
    wanted = [name for name in chance.sample(list(weights), len(weights)) if chance.random() < 0.8]
    wider = {name: "float64" for name in wanted[::9] if weights[name].dtype.kind == "f"}
    loaded = {
        name: laid_out(np.zeros(weights[name].shape, wider.get(name, weights[name].dtype.name))) for name in wanted
    }
    load_checkpoint(tmp_path, loaded)
    assert all(np.array_equal(loaded[name], weights[name]) for name in wanted)


def test_small_tensors_with_gaps_between_them_take_few_reads(tmp_path, monkeypatch):
    weights = numbered(3000, (32, 32))
    saved(tmp_path, weights)
    loaded, reads, read_into = blank(dict(list(weights.items())[::2])), [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *given: reads.append(1) or read_into(*given))
    monkeypatch.setattr(FileReader, "tasks", None)
    load_checkpoint(tmp_path, loaded)
    assert len(reads) < 30 and all(np.array_equal(one, weights[name]) for name, one in loaded.items())


def test_damage_to_one_of_many_is_named(tmp_path):
    folder = saved(tmp_path, weights := numbered(50))
    source = open_checkpoint(folder)
    header = source.files.header(name := source.pieces("w20")[1][0])
    with open(folder / name, "r+b") as file:
        file.seek(header.data_start + header.entries["w20"].data_offsets[1] - 1)
        file.write(b"\x01")
    with pytest.raises(DamagedCheckpointError, match=r"'w20'.*checksum"):
        load_checkpoint(tmp_path, blank(weights))
    load_checkpoint(tmp_path, blank(weights), exclude="w20")


@pytest.mark.parametrize("view", [np.ndarray.view, np.transpose])
def test_tied_tensors_among_many_have_to_be_equal(tmp_path, view):
    saved(tmp_path, weights := numbered(50))
    loaded = blank(weights)
    loaded["w30"] = view(loaded["w10"])
    with pytest.raises(MismatchError, match="one tensor here"):
        load_checkpoint(tmp_path, loaded)


def test_renamed_tensors_do_not_get_their_namesakes(tmp_path):
    saved(tmp_path, weights := numbered(50))
    load_checkpoint(tmp_path, loaded := blank(weights), rename={"w1": "w2", "w2": "w1"})
    assert [loaded[name][0, 0] for name in ("w0", "w1", "w2")] == [1, 3, 2]
