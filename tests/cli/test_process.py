"""The installed command, as a process of its own."""

import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata

import numpy as np
import pytest

from tests.convert.folders import llama_weights, write_folder
from tests.offline.jobs import model, save_whole
from tests.support.processes import environment

pytestmark = pytest.mark.slow

WITHOUT_MINDSPORE = """
import importlib, pkgutil, sys
from mindformers_ckpt.cli.main import run

for folder in "layout store formats root convert engine offline config cli".split():
    package = importlib.import_module(f"mindformers_ckpt.{folder}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
for line in sys.argv[1:]:
    assert run(line.split()) == 0, line
assert not {"mindspore", "mindformers", "torch"} & sys.modules.keys()
"""


def mfckpt(*arguments, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(
        ["mfckpt", *map(str, arguments)], env=environment(**env or {}), text=True, timeout=120, **options
    )


def test_no_folder_below_the_runtime_and_no_command_imports_mindspore(tmp_path):
    write_folder(tmp_path / "hf", llama_weights())
    lines = ["import-hf hf a", "reshard a b --tp 2", "export-hf b c --config-from hf", "diff a c", "inspect b --stats"]
    lines += ["list b", "verify b", "prune b --keep-last 1 --yes", "rollback b"]
    subprocess.run(
        [sys.executable, "-c", WITHOUT_MINDSPORE, *lines], cwd=tmp_path, env=environment(), check=True, timeout=120
    )


def test_version():
    assert mfckpt("--version").stdout == f"mfckpt {metadata.version('mindformers_ckpt')}\n"


def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_none(root):
    save_whole(root, *model())
    assert mfckpt("verify", root).stderr == ""
    reader, terminal = pty.openpty()
    done = mfckpt("verify", root, "--json", stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    assert b"Verifying" in shown and done.stdout.startswith('{"ok": true')


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_nothing(root, tmp_path, number):
    save_whole(root, {"w": np.ones(4096, np.float32)})
    command = ["mfckpt", "reshard", root, tmp_path / "out", "--fsdp", "4096"]
    with subprocess.Popen(
        command,
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(tmp_path.glob(".mfckpt-partial-*/*/*")):
            time.sleep(0.002)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert list(tmp_path.iterdir()) == [root]


def test_a_write_that_the_system_refuses_leaves_nothing(root, tmp_path):
    save_whole(root, *model())
    done = mfckpt(
        "reshard", root, tmp_path / "out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    )
    assert (done.returncode, done.stderr.count("\n")) == (3, 1) and "File too large" in done.stderr
    assert list(tmp_path.iterdir()) == [root]


def test_a_closed_pipe_and_an_ascii_terminal_cause_no_traceback(root):
    save_whole(root, {"\u6743\u91cd": np.ones(1)})
    assert r"\u6743\u91cd" in mfckpt("inspect", root, "--tensors", env={"PYTHONIOENCODING": "ascii"}).stdout
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        for flags in ([], ["--json"]):
            done = mfckpt("verify", root, *flags, stdout=closed, env={"PYTHONUNBUFFERED": ""})
            assert (done.returncode, done.stderr) == (-signal.SIGPIPE, "")


def test_a_tensor_above_the_memory_budget_passes_within_it(root, tmp_path):
    save_whole(root, {"linear_proj.weight": np.arange(80 << 20, dtype=np.int32).reshape(-1, 4096)})
    lines = ["reshard ckpt out --tp 2", "diff ckpt out", "inspect out --stats", "verify out"]
    script = WITHOUT_MINDSPORE + "print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", script, *lines], cwd=tmp_path, env=environment(), text=True)
    for folder in tmp_path.iterdir():
        shutil.rmtree(folder)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 300 << 10
