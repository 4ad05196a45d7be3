"""A rank with many bytes writes several files for each role, and the manifest's table names them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from mindformers_ckpt import Checkpointer, DamagedCheckpointError, InvalidArgumentError, open_checkpoint
from mindformers_ckpt.layout import writes
from tests.support.oracle import unique
from tests.support.ranks import run_ranks
from tests.support.steps import edit_manifest
from tests.support.tensors import sharded

WEIGHTS = {f"w{number}": unique(f"w{number}", (8 + 4 * (number % 3), 100)) for number in range(24)}
MOMENTS = {f"adam_m.{name}": -values for name, values in WEIGHTS.items()}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writes, "SMALLEST_PART_BYTES", 1000)


def save(root, blocking=False, **options):
    with Checkpointer(root, **options) as ckpt:
        return ckpt.save(1, WEIGHTS, MOMENTS, blocking=blocking).wait()


def names_in(step):
    return sorted(path.name for path in step.glob("*.safetensors"))


def test_a_small_step_has_one_file_for_each_role(root):
    assert names_in(save(root, threads=16)) == [
        f"checkpoint-{role}-0000000-0000001.safetensors" for role in ("model", "opt")
    ]


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("blocking", [False, True])
def test_parts_are_plain_safetensors_files_of_about_one_size(root, blocking):
    step = save(root, blocking, threads=4)
    parts = [load_file(step / name) for name in names_in(step)]
    sizes = [sum(values.nbytes for values in part.values()) for part in parts]
    assert len(parts) == 8 and max(sizes) < 1.3 * min(sizes)
    assert sorted(name for part in parts for name in part) == sorted(WEIGHTS | MOMENTS)
    table = json.loads((step / "manifest.json").read_text())["body"]["files"]["table"]
    assert sorted(row[0] for row in table) == [*names_in(step), "rank-0000000.state"]
    reader = open_checkpoint(root)
    assert all(np.array_equal(reader.read(name), values) for name, values in (WEIGHTS | MOMENTS).items())


@pytest.mark.usefixtures("small_parts")
def test_equal_weights_have_one_digest_however_they_are_divided(tmp_path):
    one, other = (open_checkpoint(save(tmp_path / str(threads), threads=threads)) for threads in (1, 5))
    assert one.weights_digest() == other.weights_digest()
    with Checkpointer(tmp_path / "swapped") as ckpt:
        swapped = ckpt.save(1, WEIGHTS | {"w0": WEIGHTS["w3"], "w3": WEIGHTS["w0"]}).wait()
    assert open_checkpoint(swapped).weights_digest() != one.weights_digest()


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("remove_redundancy", [True, False])
def test_ranks_with_different_threads_agree_on_the_parts_and_another_layout_loads_them(root, remove_redundancy):
    def state(arrays, mesh, tensor_map, rank):
        return {name: sharded(name, values, mesh, tensor_map, range(4), rank) for name, values in arrays.items()}

    def body(group):
        with Checkpointer(root, group=group, threads=1 + group.rank, remove_redundancy=remove_redundancy) as ckpt:
            step = ckpt.save(1, state(WEIGHTS, (2, 2), (0, -1), group.rank)).wait()
            fresh = state({name: 0 * values for name, values in WEIGHTS.items()}, (4,), (-1, 0), group.rank)
            ckpt.resume(fresh)
        for name, values in WEIGHTS.items():
            np.testing.assert_array_equal(fresh[name].asnumpy(), np.split(values, 4, axis=1)[group.rank])
        return step

    assert len(names_in(run_ranks(4, body)[0])) > 16


def test_a_file_is_found_by_the_name_in_the_table(root):
    step = save(root)
    (step / names_in(step)[0]).rename(step / "renamed.safetensors")
    edit_manifest(step, lambda body: body["files"]["table"][0].__setitem__(0, "renamed.safetensors"))
    np.testing.assert_array_equal(open_checkpoint(root).read("w1"), WEIGHTS["w1"])


@pytest.mark.parametrize(("column", "value"), [(0, "../outside"), (0, ".."), (0, ""), (2, 1)])
def test_a_table_with_a_file_of_no_rank_or_outside_the_step_is_damage(root, column, value):
    edit_manifest(step := save(root), lambda body: body["files"]["table"][0].__setitem__(column, value))
    with pytest.raises(DamagedCheckpointError, match="manifest"):
        open_checkpoint(step)


@pytest.mark.parametrize("threads", [0, 1.5, "2"])
def test_threads_must_be_a_positive_number(root, threads):
    with pytest.raises(InvalidArgumentError, match="threads"):
        Checkpointer(root, threads=threads)
