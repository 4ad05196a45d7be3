"""A URL works wherever a path does, and a step that is copied down is an ordinary folder."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    CommonInfo,
    StorageError,
    get_checkpoint_path,
    load_checkpoint,
    load_hf_checkpoint,
    locate,
    offline,
    open_checkpoint,
    save_checkpoint,
)
from mindformers_ckpt.cli.main import run
from tests.convert import folders
from tests.support.buckets import Failing, in_memory, steps_in, value_in, watched
from tests.support.environments import mindformers_path
from tests.support.paths import REPO
from tests.support.processes import environment, msrun
from tests.support.ranks import run_ranks
from tests.support.servers import fresh_url, storage_options, variables
from tests.support.steps import folder, resume, resumed, save, state, write_steps


def test_mindformers_functions(minio):
    url, options = fresh_url(), storage_options(minio.endpoint)
    for step in (1, 2):
        save_checkpoint(step, *state(step), None, CommonInfo(epoch_num=step), 1, None, url, storage_options=options)
    weights, moments = state(0)
    report = load_checkpoint(url, weights, moments, storage_options=options)
    assert (weights["shared"] == 2).all() and steps_in(report.path.parent) == [2]
    assert get_checkpoint_path(report.path.parent) == f"{url}/iteration_00000002"
    assert CommonInfo.load_common(report.path / "common.json").epoch_num == 2


def test_the_callback_from_yaml_starts_from_one_url_and_restarts_in_another(minio, tmp_path):
    from mindformers_ckpt.callbacks import TrainerState, build_callbacks

    start, url, options = fresh_url(), fresh_url(), storage_options(minio.endpoint)
    write_steps(start, 5, storage_options=options)
    section = {"save_path": url, "load_path": start, "no_load_optim": True, "auto_resume": True}
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump({"checkpoint": {**section, "storage_options": options}}))
    for source, value in ((start, 5), (url, 6)):
        [callback], weights, progress = build_callbacks(file)[-1:], state(0)[0], TrainerState()
        callback.on_train_begin(None, progress, model=weights)
        assert str(callback.loaded.path.parent) == source and (weights["shared"] == value).all()
        weights["shared"] += 1
        progress.global_step += 1
        callback.on_train_end(None, progress, model=weights)


def test_every_command(url, minio, tmp_path, capsys):
    def mfckpt(*arguments):
        assert run([*map(str, arguments), "--json"]) == 0, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    write_steps(url, 1, 2, 3)
    assert mfckpt("list", url)["resume"]["path"] == f"{url}/iteration_00000003"
    assert len(mfckpt("inspect", url, "--stats")["tensors"]) == 4
    assert len(mfckpt("verify", url, "--all")["steps"]) == 3
    mfckpt("reshard", url, f"{url}-cut", "--fsdp", 2)
    mfckpt("reshard", f"{url}-cut", tmp_path / "down")
    mfckpt("diff", tmp_path / "down", url)
    assert mfckpt("rollback", url, 2)["previous_step"] == 3
    assert run(["prune", url, "--keep-last", "1", "--yes"]) == 0 and "iteration_00000001" in capsys.readouterr().out
    assert resumed(url).step == 2 and 1 not in steps_in(locate(url))

    hf = folders.write_folder(tmp_path / "hf", folders.llama_weights(), shards=2)
    minio.upload(hf, locate(f"{url}-hf").key)
    mfckpt("import-hf", f"{url}-hf", f"{url}-imported")
    mfckpt("export-hf", f"{url}-imported", f"{url}-exported", "--config-from", f"{url}-hf")
    folders.assert_same(
        folders.arrays(minio.download(locate(f"{url}-exported").key, tmp_path / "back")), folders.arrays(hf)
    )
    expected = folders.imported(hf)
    load_hf_checkpoint(f"{url}-hf", loaded := {name: np.zeros_like(array) for name, array in expected.items()})
    folders.assert_same(loaded, expected)


def test_an_output_is_whole_or_cannot_be_loaded_wherever_its_requests_end(tmp_path):
    write_steps(tmp_path, 1)
    for manner in ("once", "persistently"):
        for at in range(100):
            out, failing = in_memory(), Failing()
            failing.arm(at, manner)
            try:
                offline.reshard(tmp_path, watched(out, failing), layout=offline.TargetLayout(fsdp=2))
                assert value_in(out) == 1  # also if it got past a failure, as a denied HEAD gives way to a listing
            except StorageError:
                assert manner == "persistently" or not out.files()
            if not failing.failures:
                break
            if (folder(out, 1) / "manifest.json").exists():
                assert value_in(out) == 1
            elif out.files():
                assert (folder(out, 1) / "metadata.json").exists()
        assert 8 < at < 99 and value_in(out) == 1


def test_a_root_moves_down_and_up_with_any_tool(root, minio, tmp_path):
    write_steps(root, 1, 2)
    write_steps(down := minio.download(root.key, tmp_path), 2, 3, keep_last=2)
    minio.upload(down, (up := root.parent / "up").key)
    write_steps(up, 3, 4, keep_last=2)
    assert offline.verify(up, all_steps=True).ok and resumed(up).step == 4


@pytest.mark.slow
def test_stock_mindformers_reads_a_finished_step_and_refuses_an_unfinished_one(root, minio, tmp_path):
    def stop_midway(verb, key, carry_out):
        if verb == "write to" and key.endswith("common.json") and not (tmp_path / "unfinished").exists():
            minio.download((root / "one").key, tmp_path / "unfinished")
        return carry_out()

    def body(group):
        with Checkpointer(root / "two", group=group) as ckpt:
            save(ckpt, 1)

    run_ranks(2, body)
    write_steps(root / "one", 1)
    with Checkpointer(watched(root / "one", stop_midway)) as ckpt:
        resume(ckpt)
        save(ckpt, 2)
    assert resumed(minio.download((root / "one").key, tmp_path / "one")).step == 2
    assert open_checkpoint(tmp_path / "unfinished").step == 1
    with pytest.raises(CheckpointNotFoundError, match="unfinished"):
        open_checkpoint(folder(tmp_path / "unfinished", 2))
    minio.download((root / "two").key, tmp_path / "two")
    (tmp_path / "unfinished/latest_checkpointed_iteration.txt").write_text("2")
    stock = subprocess.run(
        [sys.executable, REPO / "tests/offline/stock_reader.py", "one", "two", "unfinished"],
        env=environment(PYTHONPATH=str(mindformers_path("2.1.0")), LOCAL_DEFAULT_PATH=str(tmp_path / "logs")),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "This step is unfinished" in stock.stderr and not (tmp_path / "unfinished.npz").exists()
    for name, value, tensors in (("one", 2, 4), ("two", 1, 6)):
        assert [set(array) for array in np.load(tmp_path / f"{name}.npz").values()] == [{value}] * tensors


@pytest.mark.slow
def test_pp2_tp2_under_msrun_resumes_on_other_layouts_by_ranged_reads(proxy, tmp_path):
    logs = msrun(4, Path(__file__).with_name("resharding_job.py"), [fresh_url()], tmp_path, **variables(proxy.endpoint))
    loads = [line.split()[1:] for log in logs for line in log.splitlines() if line.startswith("verified")]
    assert sorted(layout for layout, _ in loads) == ["pp1-tp4"] * 4 + ["pp4-tp1"] * 4
    needed = sum(int(nbytes) for _, nbytes in loads)
    print(f"\nThe server sent {proxy.bytes_served / needed:.3f} times the bytes needed")
    assert needed < proxy.bytes_served < 1.1 * needed


@pytest.mark.slow
def test_mfckpt_outlives_a_dropped_connection(proxy, tmp_path):
    """Writing to a dead connection raises SIGPIPE, which also ends a command whose reader has left."""
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"w": np.ones(3 << 20, np.float32)})
    proxy.fault = lambda request: "drop" if "safetensors" in request.path and len(proxy.injected) < 3 else None
    command = [sys.executable, "-m", "mindformers_ckpt.cli", "reshard", tmp_path, fresh_url()]
    assert subprocess.run(command, env=environment(**variables(proxy.endpoint))).returncode == 0
    assert len(proxy.injected) == 3


@pytest.mark.parametrize(("through_bucket", "in_parts"), [(False, True), (True, False)])
def test_4096_ranks_start_within_3_s_and_within_the_stores_rates(through_bucket, in_parts):
    from benchmarks.bucket_requests import OBS_LIMITS, S3_LIMITS, simulate

    counts = simulate(4096, through_bucket=through_bucket, in_parts=in_parts)
    assert counts.last_start < 3 and counts.total["PUT"] > (30 if in_parts else 4) * 4096, counts
    assert all(counts.overall[kind] < limit for kind, limit in (OBS_LIMITS | S3_LIMITS).items()), counts
    assert all(counts.waiting[kind] < limit / 10 for kind, limit in OBS_LIMITS.items()), counts
    assert (counts.waiting["GET"] > 100) == through_bucket
