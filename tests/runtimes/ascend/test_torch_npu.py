"""Starts the tests that run the real torch_npu on the stand-in, in an environment of their own."""

import subprocess

import pytest

from tests.runtimes.ascend.stand_in.building import TORCH_NPU_ENVIRONMENT
from tests.support.paths import REPO
from tests.support.processes import environment


@pytest.mark.slow
@pytest.mark.parametrize(
    "tests", ["tests/runtimes/ascend/on_torch_npu", "tests/runtimes/pytorch/test_devices.py -k npu"]
)
def test_they_pass_and_none_skips(card_variables, tmp_path, tests):
    python = TORCH_NPU_ENVIRONMENT / "bin" / "python"
    assert python.exists(), "torch_npu is not installed; run the tests with `make test`"
    command = [python, "-m", "pytest", "-q", "-rs", "--basetemp", tmp_path / "tests", *tests.split()]
    command += ["-p", "no:cacheprovider", "-p", "tests.runtimes.ascend.stand_in.cpu_kernels"]
    done = subprocess.run(command, cwd=REPO, env=environment(**card_variables), capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-8000:] + done.stderr[-2000:]
