import runpy
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.paths import REPO
from tests.support.processes import environment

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
    assert [len(row) for row in rows] in ([4] * 12, [4] * 7 + [5] + [4] * 4)  # step 8 may be taken twice
    assert "local tier" in output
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
    unbroken = {step: 1 / step for step in range(1, 13)}

    def steps(first, last):
        return {step: unbroken[step] for step in range(first, last + 1)}

    before = unbroken, steps(1, 4), steps(5, 8)
    assert compare(*before, steps(9, 12)) and compare(*before, steps(8, 12))
    assert not compare(*before, {**steps(9, 12), 10: 0.1 + 2e-17})
    assert not compare(*before, steps(5, 12)), "that is a restart from the disk"
    assert not compare(*before, steps(10, 12)) and not compare(*before, unbroken)
    assert not compare({}, {}, {}, {})
