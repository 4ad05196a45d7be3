"""Running a contender in the environment that it needs."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.support.environments import PEERS_PYTHON, mindformers_path
from tests.support.processes import REPO, environment, msrun

TIME_LIMIT = 2400


def results_in(output):
    return [json.loads(line.removeprefix("RESULT")) for line in output.splitlines() if line.startswith("RESULT")]


def with_mindformers(scratch):
    return {"PYTHONPATH": f"{REPO}:{mindformers_path('2.1.0')}", "LOCAL_DEFAULT_PATH": str(scratch)}


def run(module, *arguments, **variables):
    """What `benchmarks.contenders.<module>` reports."""
    python = PEERS_PYTHON if "dcp" in module or "orbax" in module else sys.executable
    return _run(python, f"benchmarks.contenders.{module}", arguments, variables)


def run_here(module, *arguments, needs_mindformers=False):
    with tempfile.TemporaryDirectory() as scratch:
        return _run(sys.executable, module, arguments, with_mindformers(scratch) if needs_mindformers else {})


def run_with_torch(module, *arguments):
    """In this environment if it has PyTorch, since the peers' has only a build for the CPU."""
    return _run(sys.executable if find_spec("torch") else PEERS_PYTHON, module, arguments, {})


def _run(python, module, arguments, variables):
    with tempfile.TemporaryDirectory() as scratch:
        variables |= with_mindformers(scratch) if "mindformers" in module else {}
        command = [python, "-m", module, *map(str, arguments)]
        env = environment(OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", **variables)
        del env["OMP_NUM_THREADS"]  # the peers may copy with all cores
        done = subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True, timeout=TIME_LIMIT)
    if done.returncode or not (results := results_in(done.stdout)):
        raise RuntimeError(f"{module} failed with exit code {done.returncode}:\n{done.stderr[-3000:]}")
    return results[0]


def run_under_msrun(*arguments):
    """Each of the four ranks' results."""
    with tempfile.TemporaryDirectory() as scratch:
        script = REPO / "benchmarks" / "contenders" / "msrun_ranks.py"
        logs = msrun(4, script, arguments, Path(scratch), TIME_LIMIT, **with_mindformers(scratch))
    return [results_in(log)[0] for log in logs]
