"""A wheel, and pip on a git URL, each used from outside the checkout."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.compat.on_ranks.launching import run_main_job
from tests.support.paths import REPO

pytestmark = pytest.mark.slow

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

WITHOUT_A_FRAMEWORK = """
import importlib.util
import numpy as np
from mindformers_ckpt import Checkpointer
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, LossCallback, TrainerState

assert not importlib.util.find_spec("mindspore") and not importlib.util.find_spec("torch")
for first, last in ((0, 3), (3, 5)):
    weights, moments = {"w": np.zeros(4)}, {"adam_m.w": np.zeros(4), "global_step": np.zeros(1, "int32")}
    callbacks = [LossCallback(), CheckpointCallback("bare", auto_resume=True, async_save=True)]
    handler, state = CallbackHandler(callbacks, weights, optimizer=moments), TrainerState(max_steps=last)
    handler.on_train_begin(None, state)
    assert state.global_step == weights["w"][0] == moments["global_step"][0] == first
    while state.global_step < last:
        for array in (*weights.values(), *moments.values()):
            array += 1
        state.advance()
        handler.on_step_end(None, state, loss=1.0)
    handler.on_train_end(None, state)
with Checkpointer("bare") as ckpt:
    report = ckpt.resume(fresh := {"w": np.zeros(4)})
assert report.rng_restored and fresh["w"].tolist() == [5] * 4
"""


def link_requirements(distribution, folder):
    """Fill a folder with what a distribution requires without extras, and nothing else."""
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            needed = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in needed.files} - {"..", *os.listdir(folder)}:
                (folder / top).symlink_to(needed.locate_file(top))
            link_requirements(needed, folder)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(way, folder):
    source, site = folder / "source", folder / "site"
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
    return site


def package_files(site):
    files = (file for file in (site / "mindformers_ckpt").rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(site): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return {way: install(way, tmp_path_factory.mktemp(way)) for way in ("wheel", "git")}


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_saves_and_resumes(way, sites, tmp_path):
    site = shutil.copytree(sites[way], tmp_path / "site")
    installed = [path.name for path in sorted(site.iterdir()) if not path.name.endswith("-info")]
    assert installed == ["bin", "mindformers_ckpt"]

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    run(sys.executable, "-c", USE, site, **outside)
    assert '"step": 8' in run(site / "bin" / "mfckpt", "verify", "--json", "ckpt", **outside)

    link_requirements(next(metadata.distributions(path=[str(site)])), site)
    bare = sys.executable, "-S"  # which leaves out this environment's packages
    run(*bare, "-c", WITHOUT_A_FRAMEWORK, **outside)
    assert '"step": 5' in run(*bare, site / "bin" / "mfckpt", "verify", "--json", "bare", **outside)


def test_both_ways_install_the_same_files_and_those_run_the_main_job(sites, tmp_path):
    assert package_files(sites["wheel"]) == package_files(sites["git"])
    site = shutil.copytree(sites["wheel"], tmp_path / "site")
    shutil.copytree(REPO / "tests", site / "tests", ignore=shutil.ignore_patterns("data", "__pycache__"))
    results = run_main_job(tmp_path / "job", site)
    assert results("library").startswith(str(site))
    unbroken, resumed = results("unbroken"), results("resumed")
    assert unbroken and all(resumed[name].tobytes() == whole.tobytes() for name, whole in unbroken.items())
