"""Whatever is in an index, a header or a strategy file, reading ends in CheckpointError or the right data."""

import json
import random
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore.train import serialization

from mindformers_ckpt import Checkpointer, CheckpointError, DamagedCheckpointError, open_checkpoint
from mindformers_ckpt.formats.tensor_file import checksums
from tests.formats.mindspore.values import JOBS
from tests.support.oracle import unique
from tests.support.paths import DATA
from tests.support.ranks import run_ranks
from tests.support.steps import edit_manifest, folder
from tests.support.tensors import parameter, sharded

THEIRS = DATA / "mindformers" / "same_dim_two_axes" / "iteration_00000100"
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    2**31,
    2**40,
    2**63,
    10**30,
    0.5,
    "",
    "x",
    "../x",
    "float64",
    [],
    [[]],
    [-1],
    {},
]
ROUNDS = 1500


def mutate_bytes(data, rng):
    data, position = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            data[position] ^= 1 << rng.randrange(8)
        case 1:
            del data[position : position + rng.choice([1, 8, len(data)])]
        case 2:
            data[position:position] = rng.choice([b"[" * 100_000, b"9" * 30, b"\xff", b'"', b"-", b"0"])
        case 3:
            data[position : position + 8] = rng.randbytes(8)
    return data


def mutate_tree(tree, rng):
    spots, pending = [], [tree]
    for node in pending:
        for key in node if isinstance(node, dict) else range(len(node)):
            spots.append((node, key))
            pending += [node[key]] * isinstance(node[key], dict | list)
    node, key = rng.choice(spots)
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)


def read_everything(path):
    reader = open_checkpoint(path)
    reader.check_files()
    assert isinstance(reader.extra, dict)
    return {name: reader.read(name, rank=1 if name in reader.differing else None) for name in reader.names()}


def fuzz(step_folder, file, rewrite, *, values_are_protected=True, rounds=ROUNDS):
    truth, original, rng, refused = read_everything(step_folder), file.read_bytes(), random.Random(7), 0
    for _ in range(rounds):
        rewrite(original, rng)
        try:
            found = read_everything(step_folder)
        except CheckpointError:
            refused += 1
        else:
            for name in found.keys() & truth.keys() if values_are_protected else ():
                np.testing.assert_array_equal(found[name], truth[name], strict=True)
        file.write_bytes(original)
    assert refused > rounds / 5


@pytest.fixture
def ours(root):
    def body(group):
        state = {
            "cut": sharded("cut", unique("cut", (7, 4)), (2, 2), (0, -1), (3, 1, 0, 2), group.rank),
            "plain": unique("plain", (5,), "int64"),
            "own": unique("own", (3,)) + group.rank,
        }
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, state, extra={"a": {"b": (1, np.ones(2))}})

    run_ranks(4, body)
    return folder(root, 1)


def test_manifest_bytes(ours):
    file = ours / "manifest.json"
    fuzz(ours, file, lambda original, rng: file.write_bytes(mutate_bytes(original, rng)))


def test_manifest_contents_under_a_matching_checksum(ours):
    """Whoever can mend the checksum can also describe other data, so this checks only for crashes."""
    fuzz(
        ours,
        ours / "manifest.json",
        lambda _, rng: edit_manifest(ours, lambda body: mutate_tree(body, rng)),
        values_are_protected=False,
    )


def test_our_header_bytes(ours):
    file = ours / "checkpoint-model-0000000-0000004.safetensors"
    fuzz(ours, file, lambda original, rng: file.write_bytes(mutate_bytes(original[:500], rng) + original[500:]))


def rewritten_header(original, rng):
    end = 8 + int.from_bytes(original[:8], "little")
    header = json.loads(original[8:end])
    mutate_tree(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text, original[end:]


def test_our_header_contents_under_a_matching_checksum(ours):
    file = ours / "checkpoint-model-0000000-0000004.safetensors"

    def rewrite(original, rng):
        header, data = rewritten_header(original, rng)
        file.write_bytes(header + data)

        def update(row):
            row[-2:] = checksums.digest(header), len(header + data)

        edit_manifest(ours, lambda body: update(next(row for row in body["files"]["table"] if row[0] == file.name)))

    fuzz(ours, file, rewrite)


@pytest.fixture
def theirs(tmp_path):
    """Cut down to two tensors, to keep each round short."""
    step_folder = Path(shutil.copytree(THEIRS, tmp_path / THEIRS.name))
    metadata = json.loads((step_folder / "metadata.json").read_text())
    names = list(metadata["state_dict_metadata"])[:2]
    metadata = {
        part: {k: v for k, v in table.items() if any(k == n or f"'{n}'" in k for n in names)}
        for part, table in metadata.items()
    }
    (step_folder / "metadata.json").write_text(json.dumps(metadata))
    return step_folder


def test_mindformers_header(theirs):
    file = theirs / "checkpoint-model-0000001-0000004.safetensors"
    fuzz(theirs, file, lambda original, rng: file.write_bytes(b"".join(rewritten_header(original, rng))))


def test_mindformers_metadata_contents(theirs):
    def rewrite(original, rng):
        metadata = json.loads(original)
        mutate_tree(metadata, rng)
        (theirs / "metadata.json").write_text(json.dumps(metadata))

    fuzz(theirs, theirs / "metadata.json", rewrite)


def test_mindformers_metadata_bytes(theirs):
    file = theirs / "metadata.json"
    fuzz(theirs, file, lambda original, rng: file.write_bytes(mutate_bytes(original, rng)))


@pytest.mark.parametrize(("kind", "crc"), [("ckpt", False), ("ckpt", True), ("safetensors", True)])
def test_mindspore_file_bytes(tmp_path, monkeypatch, kind, crc):
    monkeypatch.setattr(serialization, "SLICE_SIZE", 1)  # in KB
    shapes = {"w": (3, 2), "adam_m.w": (3, 2), "sliced": (3, 43), "scalar": ()}
    weights = {name: parameter(unique(name, shape, "float64"), name) for name, shape in shapes.items()}
    appended = {"step_num": 3, "loss_scale": 2.0} | ({"note": "text"} if kind == "ckpt" else {})
    file = tmp_path / f"net.{kind}"
    ms.save_checkpoint(weights, str(file), append_dict=appended, crc_check=crc, format=kind)
    file.chmod(0o600)

    def rewrite(original, rng):
        cut = rng.choice([200, len(original) - 200])  # the middle is only values
        head, tail = original[:cut], original[cut:]
        file.write_bytes(mutate_bytes(head, rng) + tail if cut == 200 else head + mutate_bytes(tail, rng))

    # No CRC covers a shape in a safetensors header, nor survives the loss of the end of a .ckpt file.
    fuzz(file, file, rewrite, values_are_protected=False, rounds=500)


def graph_job(tmp_path, kind):
    return Path(shutil.copytree(JOBS / kind, tmp_path / kind, copy_function=shutil.copyfile))


def test_strategy_bytes(tmp_path):
    job = graph_job(tmp_path, "dp2_tp2")
    file, *others = sorted((job / "strategy").iterdir())
    for other in others:
        other.unlink()
    rewrite = lambda original, rng: file.write_bytes(mutate_bytes(original, rng))  # noqa: E731
    fuzz(job / "checkpoint", file, rewrite, values_are_protected=False, rounds=150)


@pytest.mark.parametrize("name", ["full_strategy/ckpt_strategy_rank_0.json", "checkpoint/rank_0/meta.json"])
def test_json_of_a_graph_mode_job(tmp_path, name):
    job = graph_job(tmp_path, "tp2_frozen")
    (job / "checkpoint" / "strategy").symlink_to(job / "full_strategy")

    def rewrite(original, rng):
        mutate_tree(tree := json.loads(original), rng)
        (job / name).write_text(json.dumps(tree))

    fuzz(job / "checkpoint", job / name, rewrite, rounds=150 if "strategy" in name else 30)


def test_the_name_map_of_unified_safetensors(tmp_path):
    shutil.copyfile(next((JOBS / "tp2_frozen").glob("*/rank_0/*.safetensors")), tmp_path / "part0.safetensors")
    file = tmp_path / "param_name_map.json"
    file.write_text(json.dumps({"weight_map": dict.fromkeys(["blocks.0.up", "step_num"], "part0.safetensors")}))

    def rewrite(original, rng):
        mutate_tree(tree := json.loads(original), rng)
        file.write_bytes(mutate_bytes(original, rng) if rng.random() < 0.5 else json.dumps(tree).encode())

    fuzz(tmp_path, file, rewrite, rounds=200)


def test_an_oversized_manifest_is_refused_unread(ours):
    with open(ours / "manifest.json", "r+b") as file:
        file.truncate(1 << 40)
    with pytest.raises(DamagedCheckpointError, match="limit"):
        open_checkpoint(ours)
