"""Checkpoints of real sharded jobs: on other layouts, and through `mfckpt` in a process that cannot import PyTorch."""

import json
import subprocess
import sys

import pytest
import torch

from mindformers_ckpt import offline, open_checkpoint
from tests.formats.pytorch.writing import Run, save_dcp
from tests.runtimes.pytorch.launching import torchrun

pytestmark = pytest.mark.slow

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from mindformers_ckpt.cli.main import main; main()"


def mfckpt(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    torchrun(2, "-m", "tests.formats.pytorch.ranks", folder)
    return folder


@pytest.mark.parametrize("name", ["dcp", "safetensors", "alone", "shards", "single.pt"])
def test_the_tools_read_them(name, written):
    (step,) = json.loads(mfckpt("list", written / name, "--json"))["steps"]
    expected = (None, False) if name == "shards" else (2, True)
    assert (step["state"], step["format"], step["step"], step["has_optimizer"]) == ("complete", "pytorch", *expected)
    assert step["layout"]["world_size"] == (1 if name == "single.pt" else 2)
    assert "No NaN or Inf" in mfckpt("inspect", written / name, "--stats")
    mfckpt("verify", written / name)


def test_the_serializations_do_not_differ(written):
    mfckpt("diff", written / "dcp", written / "safetensors")
    assert open_checkpoint(written / "dcp").fragments("0.weight") == (2, 1)


def test_reshard_makes_a_step_of_ours(root, tmp_path):
    saved, fresh = Run(steps=1), Run()
    saved.scheduler = torch.optim.lr_scheduler.StepLR(saved.optimizer, 2)
    fresh.scheduler = torch.optim.lr_scheduler.StepLR(fresh.optimizer, 2)
    for step in (1, 3):
        save_dcp(saved.state(), tmp_path / f"theirs/step-{step}")
    assert [one["step"] for one in json.loads(mfckpt("list", tmp_path / "theirs", "--json"))["steps"]] == [1, 3]
    mfckpt("reshard", tmp_path / "theirs", root)
    assert fresh.resume(root, None).step == 3
    fresh.assert_trains_like(saved)


def test_a_folder_of_their_steps_is_verified_and_averaged(root, tmp_path):
    for step in (1, 2, 4):
        save_dcp({"model": {"w": torch.full((2,), float(step))}}, tmp_path / f"theirs/step-{step}")
    assert [one.step for one in offline.verify(tmp_path / "theirs").steps] == [4]
    assert [one.step for one in offline.verify(tmp_path / "theirs", all_steps=True).steps] == [1, 2, 4]
    mfckpt("average", tmp_path / "theirs", root, "--last", 2)
    assert open_checkpoint(root).read("w").tolist() == [3, 3]
