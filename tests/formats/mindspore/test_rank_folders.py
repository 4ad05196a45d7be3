"""The `rank_N` folders of graph-mode jobs, which MindSpore's compiler has cut and MindFormers has saved."""

import json
import shutil
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from mindformers_ckpt import (
    CheckpointError,
    DamagedCheckpointError,
    LayoutError,
    MismatchError,
    UnsupportedFormatError,
    load_checkpoint,
    offline,
    open_checkpoint,
)
from tests.formats.mindspore.values import JOBS, MOMENTS, WEIGHTS, values
from tests.formats.mindspore.writing import save_ranks, write_strategy
from tests.support.oracle import unique
from tests.support.processes import environment

PIPELINE = "pp2_dp2_tp2_deduplicated"


def assert_is_step(path, step):
    reader = open_checkpoint(path)
    assert (reader.step, reader.consumed_samples) == (step, 16 * step)
    for name in WEIGHTS | MOMENTS:
        np.testing.assert_array_equal(reader.read(name), values(name, step), strict=True)
    assert {name for name, info in reader.tensors.items() if info.role == "model"} == WEIGHTS.keys()
    assert reader.tensors.keys() - WEIGHTS - MOMENTS.keys() == {"global_step", "learning_rate"}


def refusal(path, kind, cause):
    with pytest.raises(kind, match=cause) as raised:
        open_checkpoint(path)
    return str(raised.value)


@pytest.mark.parametrize("kind", ["dp2_tp2", PIPELINE, "dp4_tp2_partly_sharded", "dp4_tp2_json", "pp2"])
def test_every_tensor_is_whole_again(kind):
    assert_is_step(JOBS / kind / "checkpoint", 4)
    assert offline.verify(JOBS / kind / "checkpoint").ok


def test_one_rank_stands_for_all(job):
    folder = job()
    assert_is_step(folder / "rank_2", 4)
    assert_is_step(folder / "rank_3" / "toy_rank_3-1_2.ckpt", 2)
    assert open_checkpoint(folder).path == folder / "rank_0" / "toy_rank_0-2_2.ckpt"


def test_transform_checkpoints_agrees_and_its_output_is_read(job, tmp_path):
    folder = job()
    for older in folder.glob("*/*-1_2.ckpt"):
        older.unlink()
    strategy = folder.parent / "strategy" / "ckpt_strategy_rank_0.ckpt"
    ms.transform_checkpoints(str(folder), str(tmp_path / "whole"), "toy", str(strategy))
    theirs, ours = ms.load_checkpoint(str(tmp_path / "whole/rank_0/toy0.ckpt")), open_checkpoint(folder)
    for name in ours.names():
        np.testing.assert_array_equal(ours.read(name), theirs[name].asnumpy(), strict=True)
    assert_is_step(tmp_path / "whole", 4)

    other = JOBS / "dp4_tp2_partly_sharded" / "strategy"
    ms.transform_checkpoints(
        str(folder), str(tmp_path / "eight"), "toy", str(strategy), str(other / "ckpt_strategy_rank_0.ckpt")
    )
    shutil.copytree(other, tmp_path / "eight" / "strategy")
    assert_is_step(tmp_path / "eight", 4)


def test_unified_safetensors_agrees_and_its_output_is_read(job, tmp_path):
    folder, unified = job(PIPELINE), tmp_path / "unified"
    merged = folder.parent / "strategy" / "merged_ckpt_strategy.ckpt"
    program = """if True:  # in another process, since it changes the affinity of its own
        import sys, mindspore as ms
        ms.merge_pipeline_strategys(sys.argv[1], sys.argv[2])
        ms.unified_safetensors(sys.argv[3], sys.argv[2], sys.argv[4], merge_with_redundancy=False)
    """
    subprocess.run(
        [sys.executable, "-c", program, merged.parent, merged, folder, unified], env=environment(), check=True
    )
    theirs, ours = load_file(unified / "part0.safetensors"), open_checkpoint(folder)
    assert theirs.keys() == WEIGHTS.keys() | MOMENTS.keys()
    np.testing.assert_equal({name: ours.read(name) for name in theirs}, theirs)
    assert_is_step(unified, 4)
    for own in merged.parent.glob("ckpt_strategy_rank_*"):
        own.unlink()
    assert_is_step(folder, 4)

    name_map = unified / "param_name_map.json"
    name_map.write_text("\ufeff" + json.dumps(json.loads(name_map.read_text())["weight_map"]))  # the earlier form
    assert_is_step(unified, 4)
    (unified / "part0.safetensors").unlink()
    refusal(unified, DamagedCheckpointError, "part0.safetensors.*which the folder lacks")


@settings(max_examples=25)
@given(st.permutations([0, 1, 2, -1, -1]), st.integers(1, 3), st.sampled_from([0, 2, -1]))
def test_any_layout_is_cut_as_mindspore_loads_it(tmp_path_factory, axes, ndim, shares):
    mesh, tensor_map, whole = [2, 2, 2], axes[:ndim], unique("w", (16, 4, 2)[:ndim])
    replicas = 8 // 2 ** sum(axis >= 0 for axis in tensor_map)
    fields = {"opt_weight_shard_step": 1, "opt_weight_shard_size": shares if replicas > 1 else 0}
    pieces = [ms.parallel._tensor._load_tensor(ms.Tensor(whole), mesh, tensor_map, rank_id=rank) for rank in range(8)]
    job = tmp_path_factory.mktemp("job")
    strategy = write_strategy(job / "strategy.ckpt", {"w": (mesh, tensor_map, fields)})
    if fields["opt_weight_shard_size"]:  # the ranks that MindSpore calls redundant hold one share
        fields["opt_weight_shard_size"] = count = replicas if shares == -1 else shares
        write_strategy(job / "strategy.ckpt", {"w": (mesh, tensor_map, fields)})
        for number, group in enumerate(ms.train._utils.get_parameter_redundancy(strategy, initial_rank=0)["w"]):
            for rank in group:
                pieces[rank] = np.split(pieces[rank], count)[number % count]
        write_strategy(job / "strategy.ckpt", {"w": (mesh, tensor_map, fields | {"opt_weight_shard_size": shares})})
    save_ranks(job, [{"w": piece} for piece in pieces])
    np.testing.assert_array_equal(open_checkpoint(job).read("w"), whole)


def test_no_strategy_is_never_guessed(job, tmp_path):
    folder = job()
    (folder.parent / "strategy").rename(tmp_path / "elsewhere")
    for path in (folder, folder / "rank_0" / "toy_rank_0-2_2.ckpt"):
        assert f"in {folder / 'strategy'};" in refusal(path, LayoutError, "no strategy file says how it was cut")
    (folder / "strategy").symlink_to(tmp_path / "elsewhere")
    assert_is_step(folder, 4)


@pytest.mark.parametrize("name", ["net.ckpt", "net{}.ckpt", "net_{}-3_10.ckpt"])
def test_data_parallel_ranks_need_no_strategy(tmp_path, name):
    weight = unique("w", (100, 100))
    save_ranks(tmp_path, [{"w": weight, "bn.moving_mean": np.full(2, rank, "float32")} for rank in range(3)], name)
    reader = open_checkpoint(tmp_path)
    assert np.array_equal(reader.read("w"), weight) and not reader.read("bn.moving_mean").any()


def test_a_frozen_shard_that_the_strategy_leaves_out_is_not_taken_for_whole(job, tmp_path):
    folder, model = job("tp2_frozen"), {name: np.zeros(shape, "float32") for name, shape in WEIGHTS.items()}
    with pytest.raises(LayoutError, match="only_trainable_params=False"):
        offline.reshard(folder, tmp_path / "out")
    with pytest.raises(MismatchError, match=r"'blocks.0.up' differs.*only_trainable_params=False"):
        load_checkpoint(folder, model)
    load_checkpoint(folder, model, exclude="blocks.0.up")
    np.testing.assert_array_equal(model["blocks.1.up"], values("blocks.1.up", 4))
    shutil.copytree(JOBS / "tp2_frozen" / "full_strategy", folder / "strategy")
    np.testing.assert_array_equal(open_checkpoint(folder).read("blocks.0.up"), values("blocks.0.up", 4))


@pytest.mark.parametrize("has_meta", [True, False])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_did_not_finish_the_last_save(job, has_meta, rank):
    folder = job()
    (folder / f"rank_{rank}" / f"toy_rank_{rank}-2_2.ckpt").rename(folder / f"rank_{rank}" / "toy-2_2.tmp")
    (folder / f"rank_{rank}" / "meta.json").write_text(json.dumps({"last_ckpt_file": f"toy_rank_{rank}-1_2.ckpt"}))
    for meta in () if has_meta else folder.glob("*/meta.json"):
        meta.unlink()
    for path, cause in {
        folder: "disagree on the latest",
        folder / "rank_1/toy_rank_1-2_2.ckpt": f"rank_{rank}",
    }.items():
        assert_is_step(refusal(path, DamagedCheckpointError, cause).rpartition(" give ")[2], 2)


def test_a_job_that_went_on_with_fewer_ranks(job):
    folder = job()
    for rank in (4, 5):
        (folder / f"rank_{rank}").mkdir()
        shutil.copy(folder / "rank_0/toy_rank_0-1_2.ckpt", folder / f"rank_{rank}/toy_rank_{rank}-1_1.ckpt")
    refusal(folder, DamagedCheckpointError, "on rank 4. If the job went on with fewer ranks, move")
    for rank in (4, 5):
        shutil.rmtree(folder / f"rank_{rank}")
    assert_is_step(folder, 4)


def test_meta_json_chooses_the_save(job, caplog):
    folder = job()
    for meta in folder.glob("*/meta.json"):
        meta.write_text("\ufeff" + meta.read_text().replace("-2_2", "-1_2"))
    assert_is_step(folder, 2)
    assert "toy_rank_0-2_2.ckpt is later" in caplog.text
    (folder / "rank_0" / "toy_rank_0-1_2.ckpt").unlink()
    assert_is_step(refusal(folder, DamagedCheckpointError, "is not there").rpartition("such as ")[2], 4)


def test_a_file_of_another_step_under_the_right_name(job):
    folder = job()
    shutil.copy(folder / "rank_1" / "toy_rank_1-1_2.ckpt", folder / "rank_1" / "toy_rank_1-2_2.ckpt")
    refusal(folder, DamagedCheckpointError, "rank_1-2_2.ckpt is from another step")


@pytest.mark.parametrize("lost", [[0], [5], [7], [4, 5, 6, 7], [1, 2, 3, 4, 5, 6, 7]])
def test_missing_ranks_are_named(job, lost):
    folder = job(PIPELINE)
    for rank in lost:
        shutil.rmtree(folder / f"rank_{rank}")
    refusal(folder, DamagedCheckpointError, f"no checkpoint in {', '.join(repr(f'rank_{rank}') for rank in lost)}")


@pytest.mark.parametrize("stage", [0, 1])
def test_every_stage_needs_a_strategy(job, stage):
    folder = job(PIPELINE)
    for rank in range(4 * stage, 4 * stage + 4):
        (folder.parent / "strategy" / f"ckpt_strategy_rank_{rank}.ckpt").unlink()
    refusal(folder, LayoutError, f"say nothing of those from rank {4 * stage}")


def test_the_strategy_of_a_later_job_is_noticed(job):
    folder = job()
    strategies = folder.parent / "strategy"
    whole = {name: ([4], [-1] * len(shape), {}) for name, shape in WEIGHTS.items()}
    write_strategy(strategies / "ckpt_strategy_rank_0.ckpt", whole)
    refusal(folder, LayoutError, "from two jobs")
    for rank in range(4):
        write_strategy(strategies / f"ckpt_strategy_rank_{rank}.ckpt", whole)
    refusal(folder, LayoutError, "should hold the same piece")
    shutil.copytree(JOBS / "dp2_tp2" / "strategy", folder / "strategy")
    assert_is_step(folder, 4)


def test_a_strategy_with_other_layers_in_each_stage_is_noticed(job):
    folder = job("pp2")
    for file in (folder.parent / "strategy").iterdir():
        swapped = file.read_bytes().replace(b"blocks.0", b"blocks.x").replace(b"blocks.1", b"blocks.0")
        file.write_bytes(swapped.replace(b"blocks.x", b"blocks.1"))
    refusal(folder, LayoutError, "in the files of another pipeline stage")


def test_whole_tensors_beside_a_strategy_are_not_doubled(tmp_path):
    save_ranks(tmp_path / "job", [{"w": unique("w", (4, 2))}] * 2)
    write_strategy(tmp_path / "job" / "strategy.ckpt", {"w": ([2], [0, -1], {})})
    refusal(tmp_path / "job", LayoutError, "integrated_save=True, copy one rank's file")
    assert open_checkpoint(shutil.copy(tmp_path / "job/rank_0/net.ckpt", tmp_path)).read("w").shape == (4, 2)


def test_a_split_by_field_is_refused(tmp_path):
    save_ranks(tmp_path, [{"w": unique(str(rank), (4, 2))} for rank in range(2)])
    write_strategy(tmp_path / "strategy.ckpt", {"w": ([2], [0, -1], {"field": 2})})
    refusal(tmp_path, UnsupportedFormatError, "by field")


def test_the_output_folder_points_to_its_checkpoint():
    assert f"{JOBS / PIPELINE / 'checkpoint'} that you mean" in refusal(
        JOBS / PIPELINE, CheckpointError, "no checkpoint"
    )
