import runpy
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import REPO, environment

DEMO = REPO / "examples" / "demo.py"


def start(folder):
    env = environment(TMPDIR=str(folder), DEMO_TEST=str(folder))
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    in_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]  # as a shell starts a job with `&`
    return subprocess.Popen([*in_background, sys.executable, DEMO], cwd=folder, env=env, **output)


def processes_of(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get("DEMO_TEST") == str(folder))
    return found


@pytest.mark.slow
def test_the_demo_shows_equal_losses_and_leaves_nothing(tmp_path):
    demo = start(tmp_path)
    output, _ = demo.communicate()
    assert demo.returncode == 0, output
    rows = [line.split() for line in output.splitlines() if line.endswith("   equal")]
    assert [len(row) for row in rows] == [4] * 4 + [5] * 6
    assert all(len(set(row[1:-1])) == 1 for row in rows)
    assert float(rows[-1][1]) < float(rows[0][1])
    assert not processes_of(tmp_path) and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_interrupted_demo_leaves_nothing(tmp_path):
    demo = start(tmp_path)
    while len(processes_of(tmp_path)) < 5:  # the demo, msrun, its scheduler and two workers
        assert demo.poll() is None
        time.sleep(0.2)
    demo.send_signal(signal.SIGINT)
    assert "Interrupted" in demo.communicate()[0] and demo.returncode == 1
    assert not processes_of(tmp_path) and not list(tmp_path.iterdir())


def test_the_demos_verdict_can_fail():
    compare = runpy.run_path(str(DEMO))["compare"]
    unbroken = {step: 1 / step for step in range(1, 11)}
    stopped, resumed = ({step: unbroken[step] for step in steps} for steps in (range(1, 5), range(5, 11)))
    assert compare(unbroken, stopped, {"resumed": resumed})
    assert not compare(unbroken, stopped, {"off by a bit": {**resumed, 10: 0.1 + 2e-17}})
    assert not compare(unbroken, stopped, {"started afresh": unbroken})
    assert not compare({}, {}, {"nothing ran": {}})
