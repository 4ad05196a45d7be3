"""Runs `on_two_hosts.py` against Linux's own NFS server and clients, inside User-Mode Linux. `ONLY=word` selects."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.paths import REPO
from tests.support.servers import PROGRAMS

TOOLS = PROGRAMS.parent / "nfs"
KERNEL = TOOLS / "usr/bin/linux.uml"
HERE = Path(__file__).parent


@pytest.mark.slow
def test_the_promises_hold_on_nfs_3_and_4_2(tmp_path):
    if not KERNEL.exists():
        assert not os.environ.get("CI"), f"{KERNEL} is missing"
        pytest.skip("User-Mode Linux is installed only from Debian's packages for x86-64")
    variables = {"TOOLS": TOOLS.resolve(), "REPO": REPO, "PYTHON": sys.executable}
    command = [KERNEL, "mem=2G", "quiet", "root=/dev/root", "rootfstype=hostfs", "ro", "con=null", "con0=null,fd:1"]
    command += [f"uml_dir={tmp_path}", f"init={HERE / 'boot.sh'}", f"ONLY={os.environ.get('ONLY', '')}"]
    command += [f"{name}={value}" for name, value in variables.items()]
    with open(tmp_path / "console", "w") as console:
        linux = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=console, stderr=console, start_new_session=True
        )
        with suppress(subprocess.TimeoutExpired):
            linux.wait(800)
        with suppress(ProcessLookupError):
            os.killpg(linux.pid, signal.SIGKILL)  # each of its processes is one of the host's too
        linux.wait()
    print(output := (tmp_path / "console").read_text(errors="replace"))
    assert "finished with status 0" in output, output
    passed = [len(re.findall(rf"^PASSED .*\[{version}\b", output, re.MULTILINE)) for version in ("v3", "v4.2")]
    assert passed[0] == passed[1] > 0 and "SKIPPED" not in output
