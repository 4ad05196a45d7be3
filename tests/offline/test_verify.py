import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import Checkpointer, UnsupportedFormatError, offline
from tests.offline.jobs import DATA, FOREIGN, TRACKER, file_in, flip, foreign_root, save_on_four_ranks, save_whole
from tests.support.steps import edit_manifest, folder, write_steps


def damage(path, **options):
    found = offline.verify(path, **options)
    listed = [one for verdict in found.steps for one in verdict.damage]
    assert found.ok == (not listed)
    return listed


@pytest.fixture(scope="module")
def every_kind_of_file(tmp_path_factory):
    return save_on_four_ranks(
        tmp_path_factory.mktemp("all") / "ckpt",
        extra=lambda rank: {"loader": rank},
        own=lambda rank: {"stats.moving_mean": np.full(3, rank, np.float32)},
        remove_redundancy=False,
    )


def test_every_byte_of_an_intact_step_is_read(every_kind_of_file):
    calls = []
    found = offline.verify(every_kind_of_file, progress=lambda *call: calls.append(call))
    files = [path for path in folder(every_kind_of_file, 7).iterdir() if path.name != "manifest.json"]
    assert {path.suffix for path in files} == {".safetensors", ".state", ".copies", ".json"}
    assert found.ok and not found.steps[0].unchecked
    assert found.steps[0].bytes_read == sum(path.stat().st_size for path in files)
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1] > 0


@settings(max_examples=200)
@given(st.integers(0, 999), st.integers(0, 10**6) | st.integers(-600, -1))
def test_any_flipped_bit_is_found(every_kind_of_file, choice, offset):
    files = sorted(folder(every_kind_of_file, 7).iterdir())
    path = files[choice % len(files)]
    offset %= path.stat().st_size
    flip(path, offset)
    try:
        found = damage(every_kind_of_file)
    except UnsupportedFormatError:
        assert path.name == "manifest.json"
    else:
        assert found and all(path.name in one.message for one in found)
    finally:
        flip(path, offset)


def test_each_missing_or_cut_file_is_named(every_kind_of_file, root):
    shutil.copytree(every_kind_of_file, root)
    for path in folder(root, 7).iterdir():
        data = path.read_bytes()
        for harm in (lambda path=path, data=data: path.write_bytes(data[:-1]), path.unlink):
            harm()
            (found,) = damage(root, quick=True)
            assert path.name in found.message
        path.write_bytes(data)


def test_all_damaged_tensors_are_named_and_no_others(root):
    save_whole(root, {f"w{n}": np.full(100, n, np.float32) for n in range(10)})
    for from_the_end in (1, 4, 5):
        flip(file_in(root, "*model*"), -400 * from_the_end)
    assert [one.tensor for one in damage(root)] == ["w5", "w6", "w9"]
    assert not damage(root, quick=True)
    assert "quick" in offline.verify(root, quick=True).steps[0].unchecked[0]


@pytest.mark.parametrize("offset", [4096 * 8, 5 << 20, -1])
def test_damage_anywhere_in_a_tensor_of_many_blocks_is_found(root, offset):
    save_whole(root, {"large": np.arange(3_000_001, dtype=np.float32)})
    assert not damage(root)
    flip(file_in(root, "*model*"), offset)
    assert [one.tensor for one in damage(root)] == ["large"]


def test_a_piece_that_no_file_holds_is_found(saved):
    def grow(body):
        body["assignment"]["job"]["tensors"][0][2][0] += 2

    edit_manifest(folder(saved, 7), grow)
    assert {one.tensor for one in damage(saved)} == {"decoder.layers.0.self_attention.linear_qkv.weight"}


def test_a_file_that_the_manifest_forgot_is_found(saved):
    edit_manifest(
        folder(saved, 7),
        lambda body: body["files"].update(table=[row for row in body["files"]["table"] if row[1:3] != ["model", 1]]),
    )
    assert [one.file for one in damage(saved)] == ["checkpoint-model-0000001-0000004.safetensors"]


def test_a_root_means_its_latest_step_or_all(root):
    write_steps(root, 1, 2)
    flip(file_in(root, "*opt*", 1))
    assert not damage(root)
    assert [bool(verdict.damage) for verdict in offline.verify(root, all_steps=True).steps] == [True, False]
    (root / TRACKER).write_text("9")
    found = offline.verify(root)
    assert not found.ok and "names step 9" in found.tracker_problem


@pytest.mark.parametrize("name", FOREIGN)
def test_mindformers_checkpoints_pass_with_a_word_on_what_was_not_checked(name):
    found = offline.verify(DATA / name)
    assert found.ok
    assert ["no checksums" in what for what in found.steps[0].unchecked] == [True]


def test_every_file_of_a_mindformers_step_counts(root):
    for path in folder(foreign_root(root, 100), 100).iterdir():
        data = path.read_bytes()
        path.write_bytes(data[:-2])
        assert path.name in damage(root)[0].message
        path.unlink()
        assert path.name in damage(root)[0].message
        path.write_bytes(data)


def test_a_shard_that_mindformers_metadata_lacks_is_found(root):
    path = folder(foreign_root(root, 100), 100) / "metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["storage_data"]["('output_layer.weight', (1,))"]
    path.write_text(json.dumps(metadata))
    assert "shard 1 of 'output_layer.weight'" in damage(root)[0].message


def test_a_trainable_only_step_needs_its_base(root, tmp_path):
    base = save_whole(tmp_path / "base", {"w": np.ones(4, np.float32)})
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, {"w": np.ones(4, np.float32)}, {"m": np.ones(4, np.float32)}, trainable_only=True)
    assert not damage(root)
    shutil.rmtree(base)
    assert "its base cannot be read" in damage(root)[0].message
