"""Running the scenarios in `inside/` in a process that has one release of MindFormers on its path."""

import json
import os
import subprocess
import sys

from tests.support.environments import mindformers_path
from tests.support.paths import REPO
from tests.support.processes import environment


def run_inside(version, module, folder):
    """A function that returns a scenario's result, or fails with its traceback."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(map(str, (REPO, mindformers_path(version))))
    env = environment(PYTHONPATH=paths, LOCAL_DEFAULT_PATH=str(folder / "output"), HOME=str(folder))
    command = [sys.executable, "-m", "tests.compat.inside.main", module]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    results = json.loads((folder / "results.json").read_text())

    def result(name):
        assert "traceback" not in results[name], results[name]["traceback"]
        return results[name]["value"]

    result.version = version
    return result
