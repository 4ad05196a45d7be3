"""A wheel, and pip on a git URL, each used from outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import REPO

USE = """
import sys
import mindspore as ms
import mindformers_ckpt.callbacks
from mindformers_ckpt import Checkpointer
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState

saved, fresh = ms.nn.Dense(3, 3), ms.nn.Dense(3, 3)
handler, state = CallbackHandler([CheckpointCallback("ckpt")], saved), TrainerState(max_steps=7)
handler.on_train_begin(None, state)
state.global_step = 7
handler.on_step_end(None, state)
handler.on_train_end(None, state)
with Checkpointer("ckpt") as ckpt:
    assert ckpt.resume(fresh).step == 7
    ckpt.save(8, fresh)
assert (fresh.weight == saved.weight).all()
modules = [module for name, module in sys.modules.items() if name.startswith("mindformers_ckpt")]
assert all(module.__file__.startswith(sys.argv[1]) for module in modules)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_saves_and_resumes(way, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPO, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests"))
    if way == "wheel":
        run(sys.executable, "-m", "build", source)  # by way of the source distribution
        (requirement,) = source.glob("dist/*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            run("git", *command, cwd=source)
        requirement = f"git+file://{source}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    shutil.rmtree(source)
    assert [path.name for path in sorted(site.iterdir()) if not path.name.endswith("-info")] == [
        "bin",
        "mindformers_ckpt",
    ]

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    run(sys.executable, "-c", USE, site, **outside)
    assert '"step": 8' in run(site / "bin" / "mfckpt", "verify", "--json", "ckpt", **outside)
