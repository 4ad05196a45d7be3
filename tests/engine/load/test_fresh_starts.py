"""A job starts from scratch only where nothing looks like a checkpoint."""

from pathlib import Path

import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointError,
    InvalidArgumentError,
    load_checkpoint,
    offline,
    open_checkpoint,
    save_checkpoint,
)
from tests.support.steps import resumed, state, write_steps


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")


@pytest.mark.parametrize(
    "name",
    [
        "rank_0/net_rank_0-100_1.ckpt",
        "checkpoint/rank_3/net.safetensors",
        "MODEL.CKPT",
        "step-10/__0_0.distcp",
        "checkpoint-500/pytorch_model.bin",
        "iter_0000100/mp_rank_00/model_optim_rng.pt",
        "100/_CHECKPOINT_METADATA",
        "iteration_100/common.json",
        "iteration_00000100.bak/manifest.json",
        "iteration_00000100.tar.gz",
        "kept_3_iteration_00000100/manifest.json",
        "run/latest_checkpointed_iteration.txt",
        "weights.npz",
    ],
)
def test_a_checkpoint_of_any_kind_stops_a_fresh_start_and_is_named(root, name):
    touch(root, name, "train.log")
    with pytest.raises(CheckpointError, match="does not start from scratch") as raised:
        resumed(root)
    assert str(root / name) in str(raised.value)


def test_logs_configs_and_data_do_not(root):
    touch(root, "config.yaml", "rank_0/info.log", "tb/events.out.tfevents.1.host", "data/train.bin", "step_1/loss.png")
    (root / "checkpoint-5").mkdir()
    assert resumed(root) is None


def test_nor_does_the_base_that_the_job_was_given(root):
    write_steps(root / "pretrained", 1)
    with Checkpointer(root, base=root / "pretrained") as ckpt:
        assert ckpt.resume(*state(0)) is None


@pytest.mark.parametrize("url", ["nosuch://bucket/run", " NOSUCH://key:secret@bucket", Path("nosuch://bucket/run")])
def test_a_url_is_never_taken_for_a_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: Checkpointer(url),
        lambda: save_checkpoint(1, *state(1), save_checkpoint_path=url),
        lambda: load_checkpoint(url, *state(1)),
        lambda: open_checkpoint(url),
        lambda: offline.list_steps(url),
    ):
        with pytest.raises(InvalidArgumentError, match="URL") as raised:
            call()
        assert "secret" not in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_nor_do_the_weights_that_a_callback_starts_from(root):
    from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState

    write_steps(root / "pretrained", 1)
    callback = CheckpointCallback(root, auto_resume=True, load_path=root / "pretrained", no_load_optim=True)
    callback.on_train_begin(None, TrainerState(), model=state(0)[0])
    callback.close()
    assert callback.loaded.path.parent == root / "pretrained"
