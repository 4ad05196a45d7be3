"""The tests of names, ties and adapters pass whatever order Python gives a set."""

import subprocess
import sys

import pytest

from tests.convert.folders import HERE
from tests.support.processes import environment

FILES = ("test_own_names.py", "test_peft_folders.py", "test_lora.py", "test_export.py", "test_import.py")


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["0", "1", "2"])
def test_conversions_pass_under_a_hash_seed(tmp_path, seed):
    options = ["-q", "-m", "not slow", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    command = [sys.executable, "-m", "pytest", *options, *(HERE / name for name in FILES)]
    done = subprocess.run(command, env=environment(PYTHONHASHSEED=seed), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
