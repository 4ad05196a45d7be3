"""Reading runs no code, and only wrong or missing bytes are called damage."""

import io
import os
import pickle
import re
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint._extension import StreamTransformExtension

from mindformers_ckpt import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UnsupportedFormatError,
    load_checkpoint,
    offline,
    open_checkpoint,
)
from tests.formats.pytorch.writing import WRITERS, Run, save_dcp, save_file
from tests.runtimes.pytorch.models import assert_same, network


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def data_file(path):
    return path / "__0_0.distcp" if path.is_dir() else path


@pytest.mark.parametrize("write", WRITERS)
def test_a_pickled_call_is_refused_by_name(write, root, tmp_path):
    path = write(Run(steps=1).state(call=MakesFolder(tmp_path / "made")), tmp_path / "theirs")
    with pytest.raises(UnsupportedFormatError, match=r"posix.mkdir"):
        Run().resume(root, path)
    assert not (tmp_path / "made").exists()


def test_a_refused_value_of_dcp_can_be_left_out(root, tmp_path):
    saved, fresh = Run(steps=1), Run()
    path = save_dcp(saved.state(call=MakesFolder(tmp_path / "made")), tmp_path / "theirs")
    with pytest.raises(UnsupportedFormatError, match=r"exclude='extra.call'"):
        fresh.resume(root, path)
    fresh.resume(root, path, exclude="extra.call")
    fresh.assert_trains_like(saved)


def test_a_call_in_the_index_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "made")))
    with pytest.raises(UnsupportedFormatError, match=r"posix.mkdir"):
        open_checkpoint(tmp_path)
    assert not (tmp_path / "made").exists()


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    path = save_dcp({"w": torch.ones(2)}, tmp_path / "theirs")
    (path / "__0_0.distcp").rename(tmp_path / "_0.distcp")
    (path / ".metadata").write_bytes((path / ".metadata").read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    with pytest.raises(UnsupportedFormatError, match="not within it"):
        open_checkpoint(path).read("w")


class Reversing(StreamTransformExtension):
    registry_name = staticmethod(lambda: "stream.test")
    from_descriptor = staticmethod(lambda version: Reversing())

    def get_descriptor(self):
        return "stream.test/1"

    def transform_to(self, output):
        return output

    def transform_from(self, source):
        return source


def deflated(path):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return path


def looped():
    values = []
    values += [values, values]
    return values


def pickled(value, path):
    path.with_suffix(".pt").write_bytes(pickle.dumps(value))
    return path.with_suffix(".pt")


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda path: save_file(network(), path), "torch.nn.modules.container.Sequential"),
        (lambda path: save_file(torch.ones(2), path), "holds a tensor, and no state dict"),
        (lambda path: save_file({"w": torch.eye(2).to_sparse()}, path), "_rebuild_sparse_tensor"),
        (lambda path: save_file({"w": torch.ones(2, dtype=torch.complex128)}, path), "complex128"),
        (lambda path: save_file({"w": torch.ones(2, dtype=torch.complex64).conj()}, path), "conjugate"),
        (lambda path: save_file({"w": np.array([None])}, path), "array of object"),
        (lambda path: save_file({"w": looped()}, path), "nested too deeply"),
        (lambda path: deflated(save_file({"w": torch.ones(2)}, path)), "compressed"),
        (lambda path: pickled({"w": list(range(99))}, path), "not written by torch.save"),
        (lambda path: save_dcp({"w": torch.ones(2)}, path, _extensions=[Reversing()]), "stream.test/1"),
    ],
)
def test_what_is_intact_is_never_called_damaged(make, says, tmp_path):
    with pytest.raises(UnsupportedFormatError, match=re.escape(says)):
        open_checkpoint(make(tmp_path / "theirs")).names()


def test_a_folder_without_its_index_is_an_unfinished_save(tmp_path):
    (save_dcp({"w": torch.ones(2)}, tmp_path) / ".metadata").unlink()
    with pytest.raises(CheckpointNotFoundError, match="unfinished save"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("write", [save_file, save_dcp])
def test_a_root_that_holds_one_of_theirs_gives_advice_that_works(write, root, tmp_path):
    saved, fresh = Run(steps=1), Run()
    root.mkdir()
    write(saved.state(), root / "latest")
    with pytest.raises(UnsupportedFormatError, match="does not start from scratch") as error:
        fresh.resume(root, None)
    fresh.resume(tmp_path / "new", re.search("path='(.*?)'", str(error.value))[1])
    fresh.assert_trains_like(saved)


@pytest.mark.parametrize("write", WRITERS)
def test_a_truncated_file_is_found_before_anything_is_loaded(write, tmp_path):
    path = write(network().state_dict(), tmp_path / "theirs")
    os.truncate(data_file(path), data_file(path).stat().st_size - 9)
    model = network()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(DamagedCheckpointError, match="truncated"):
        load_checkpoint(path, model)
    assert_same(model.state_dict(), before)
    assert not offline.verify(path, quick=True).ok


@pytest.mark.parametrize("write", [save_file, save_dcp])
def test_verify_compares_the_crcs(write, tmp_path):
    path = write({"w": torch.full((64,), 65, dtype=torch.uint8)}, tmp_path / "theirs")
    assert offline.verify(path).ok
    data_file(path).write_bytes(data_file(path).read_bytes().replace(b"A" * 64, b"B" * 64))
    assert "CRC" in str(offline.verify(path).steps[0].damage)


def lettered(length):
    """Tensors of one shape, whose chunks in a DCP folder differ only in their values and CRCs."""
    return {letter: torch.full((length,), ord(letter), dtype=torch.uint8) for letter in "ABC"}


@pytest.mark.parametrize("write", [save_file, save_dcp])
@pytest.mark.parametrize(("length", "dtype"), [(64, torch.uint8), (64, torch.int16), (20 << 20, torch.uint8)])
@pytest.mark.parametrize("letter", [b"A", b"C"])
def test_a_load_compares_the_crcs(write, length, dtype, letter, tmp_path):
    path = write(saved := lettered(length), tmp_path / "theirs")
    load_checkpoint(path, model := {name: torch.zeros(length, dtype=dtype) for name in saved})
    assert all(torch.equal(model[name], saved[name].to(dtype)) for name in saved)
    data_file(path).write_bytes(data_file(path).read_bytes().replace(letter * 64, letter * 63 + b"?", 1))
    with pytest.raises(DamagedCheckpointError, match="CRC"):
        load_checkpoint(path, model)
    with pytest.raises(DamagedCheckpointError, match="CRC"):
        offline.reshard(path, tmp_path / "out")


def test_a_resume_compares_the_crc_of_a_value_in_a_dcp_folder(root, tmp_path):
    path = save_dcp(Run(steps=1).state(note="A" * 64), tmp_path / "theirs")
    data_file(path).write_bytes(data_file(path).read_bytes().replace(b"A" * 64, b"B" * 64))
    with pytest.raises(DamagedCheckpointError, match="CRC"):
        Run().resume(root, path)


@pytest.mark.parametrize("write", [save_file, save_dcp])
def test_files_that_were_saved_without_crcs_resume(write, root, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = write((saved := Run(steps=1)).state(), tmp_path / "theirs")
    finally:
        torch.serialization.set_crc32_options(True)
    (fresh := Run()).resume(root, path)
    fresh.assert_trains_like(saved)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """Each file of each kind of checkpoint: the checkpoint's path, the file's, and its bytes."""
    state, folder = Run(steps=1).state(step=1), tmp_path_factory.mktemp("intact")
    paths = [write(state, folder / write.__name__) for write in WRITERS]
    files = [(path, file) for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    return [(path, file, file.read_bytes()) for path, file in files]


@settings(max_examples=300)
@given(st.integers(0, 5), st.integers(0, 1 << 20), st.integers(1, 255))
def test_a_changed_byte_raises_only_our_errors(intact, number, place, change):
    path, file, data = intact[number]
    changed = bytearray(data)
    changed[place * 7919 % len(data)] ^= change
    file.write_bytes(changed)
    with suppress(CheckpointError):
        reader = open_checkpoint(path)
        _ = [reader.read(name) for name in reader.names()], reader.extra, reader.step
    file.write_bytes(data)
