"""The benchmarks that need PyTorch still run, at sizes whose figures mean nothing."""

import subprocess
import sys

import pytest

from tests.support.paths import REPO
from tests.support.processes import environment

pytestmark = pytest.mark.slow


def run(module, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    done = subprocess.run(command, cwd=REPO, env=environment(HF_HUB_OFFLINE="1"), capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def test_killed_jobs_end_with_the_weights_of_an_unbroken_one(tmp_path):
    table = run("goodput", "--small", "--folder", tmp_path)
    kills = [int(row.split("|")[2]) for row in table.splitlines() if row.startswith(("| Ours", "| DCP"))]
    assert len(kills) == 3 and all(kills) and "Every run ended with the weights of the unbroken run" in table


def test_each_interface_gives_what_its_peer_does(tmp_path):
    sizes = "--width=32", "--layers=4", "--numbers=100"
    table = run("interfaces", "hooks", "foreign", "exports", "list", *sizes, "--folder", tmp_path)
    assert table.count("| Peer |") == 4
