"""MindFormers' functions: each flag does what its users rely on."""

import json
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from safetensors import safe_open

from mindformers_ckpt import (
    AsyncSaveManager,
    CheckpointNotFoundError,
    CommonInfo,
    InvalidArgumentError,
    LayoutAdapter,
    SaveFailedError,
    get_all_sharded_tensor,
    get_checkpoint_path,
    load_checkpoint,
    open_checkpoint,
    save_checkpoint,
)
from tests.callbacks.toys import Job, steps_in
from tests.support.disks import FullFor
from tests.support.oracle import unique
from tests.support.processes import msrun
from tests.support.ranks import run_ranks
from tests.support.tensors import cell_of, dtensor, sharded


@pytest.fixture
def job():
    return Job([], 2).run()


def test_the_defaults_save_under_the_output_folder(job, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_DEFAULT_PATH", str(tmp_path))
    save_checkpoint(3, job.stages[0])
    assert get_checkpoint_path(str(tmp_path / "checkpoint")) == str(tmp_path / "checkpoint" / "iteration_00000003")
    assert [file.name for file in tmp_path.rglob("*.safetensors")] == ["model-0000000-0000001.safetensors"]


def test_keep_max_num_prefix_and_the_callers_list(job, root):
    kept = []
    for step in (1, 2, 3, 3):
        save_checkpoint(step, job.stages, job.optimizer, None, None, 2, "run", root, current_ckpt_step_list=kept)
    assert steps_in(root) == [2, 3]
    assert kept == [str(root / f"iteration_0000000{step}") for step in (2, 3)]
    assert (root / "iteration_00000003" / "run-opt-0000000-0000001.safetensors").exists()


def test_common_info_survives(job, root):
    info = CommonInfo(1, 100, 2, 8.0, 4, 7, 0)
    handle = save_checkpoint(2, job.stages, common_info=info, save_checkpoint_path=root)
    assert CommonInfo.load_common(handle.path / "common.json") == info
    info.save_common(root / "copy.json")
    assert CommonInfo.load_common(root / "copy.json") == info


def test_model_choice_func_leaves_the_optimizer_whole(job, root):
    save_checkpoint(2, job.stages, job.optimizer, save_checkpoint_path=root, model_choice_func=lambda name: "1" in name)
    names = set(open_checkpoint(root).names())
    assert {"layers.1.weight", "moment1.layers.0.weight"} <= names and "layers.0.weight" not in names


@pytest.mark.parametrize(("remove_redundancy", "copies"), [(True, 1), (False, 2)])
def test_remove_redundancy(root, remove_redundancy, copies):
    def body(group):
        stage = cell_of([sharded("w", unique("w", (4,)), (2,), (-1,), (0, 1), group.rank)])
        save_checkpoint(1, stage, save_checkpoint_path=root, remove_redundancy=remove_redundancy, group=group)

    run_ranks(2, body)
    assert sum(len(safe_open(file, "np").keys()) for file in root.rglob("*.safetensors")) == copies


@pytest.mark.parametrize("manner", [True, False, "thread", "process"])
def test_finalizers_run_once_after_the_commit(job, root, manner):
    manager, seen = AsyncSaveManager(manner), []
    for step in (1, 2):
        manager.prepare_before_save()
        save_checkpoint(step, job.stages, async_save_manager=manager, save_checkpoint_path=root)
        manager.add_finalize_fn(lambda: seen.append(open_checkpoint(root).step))
    assert not manager.check_async_save_alive(wait_finish=True)
    manager.maybe_finalize()
    manager.maybe_finalize(wait_finish=True)
    assert seen == [1, 2] and manager.is_finalized


def test_a_failed_background_save_raises_and_skips_its_finalizers(job, root, monkeypatch):
    manager, seen = AsyncSaveManager(True), []
    save_checkpoint(1, job.stages, save_checkpoint_path=root)
    FullFor(lambda name: name.endswith(".safetensors")).use_everywhere(monkeypatch)
    save_checkpoint(2, job.stages, async_save_manager=manager, save_checkpoint_path=root)
    manager.add_finalize_fn(lambda: seen.append("ran"))
    with pytest.raises(SaveFailedError, match="No space left"):
        manager.maybe_finalize(wait_finish=True)
    assert (seen, steps_in(root)) == ([], [1])


def test_loading_stage_by_stage_with_a_new_global_step(job, root):
    save_checkpoint(2, job.stages, job.optimizer, save_checkpoint_path=root)
    fresh = Job([], 0, seed=1)
    report = load_checkpoint(checkpoint=str(root), network=fresh.stages[0])
    assert (report.loaded, report.unexpected) == (["layers.0.weight"], ["layers.1.weight"])
    for stage in fresh.stages:
        load_checkpoint(str(root), stage, fresh.optimizer, global_step=7, balanced_load=True, reshard_worker_num=4)
    assert int(fresh.optimizer.global_step) == 7
    assert np.array_equal(fresh.optimizer.moment2[1].asnumpy(), job.optimizer.moment2[1].asnumpy())


def test_mistakes(job, root):
    with pytest.raises(CheckpointNotFoundError):
        load_checkpoint(str(root), job.stages)
    with pytest.raises(InvalidArgumentError, match="async_save"):
        AsyncSaveManager("fork")
    with pytest.raises(InvalidArgumentError, match="imported from mindformers_ckpt"):
        save_checkpoint(1, job.stages, async_save_manager=object(), save_checkpoint_path=root)


def test_views_are_right_for_unsorted_ranks_uneven_shards_and_optimizer_state():
    def body(group):
        weight = sharded("w", unique("w", (5, 2)), (2,), (0, -1), (1, 0), group.rank)
        network = [cell_of([weight]), ms.nn.Adam([weight])]
        return get_all_sharded_tensor(network, group=group), LayoutAdapter.get_all_layouts_on_rank0(
            network, group=group
        )

    (shards, (layouts, names)), (_, elsewhere) = run_ranks(2, body)
    for name in ("w", "moment1.w"):
        assert [(own[name].global_offset, own[name].local_shape) for own in shards.values()] == [
            ((1,), (2, 2)),
            ((0,), (3, 2)),
        ]
    assert layouts["w"][0].to_dict()["rank_list"] == [1, 0] and layouts["global_step"][0] is None
    assert "moment2.w" in names[1] and elsewhere is None


def test_preprocess_params_gives_local_parameters(job):
    local = unique("d", (2, 3))
    params = LayoutAdapter.preprocess_params(
        [job.stages[0], cell_of([dtensor("d", local, (4, 3), (2,), (0, -1), (0, 1))])]
    )
    assert params["layers.0.weight"] is job.weights[0]
    assert params["d"].name == "d" and np.array_equal(params["d"].asnumpy(), local)
    assert LayoutAdapter.is_pynative_mode()


@pytest.mark.slow
def test_balanced_load_under_msrun_reads_each_byte_once_optimizer_included(tmp_path):
    logs = msrun(2, Path(__file__).with_name("functions_job.py"), [tmp_path / "root"], tmp_path / "logs")
    everything = 12 * 64 * 64 * 4
    for result in (json.loads(log.split("RESULT ")[1].splitlines()[0]) for log in logs):
        plain, balanced = result["balanced=False"], result["balanced=True"]
        assert plain["filled"] and balanced["filled"] and result["writes"] == 6
        assert plain["bytes"] >= everything and everything / 2 <= balanced["bytes"] < 0.6 * everything
