"""The process is the user's: its exit handlers run, and the signal handlers that it has installed in C stay."""

import faulthandler
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from mindformers_ckpt import Checkpointer, open_checkpoint
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from tests.support.paths import REPO
from tests.support.processes import environment
from tests.support.steps import save, state

EXITING_JOB = """
import atexit, sys, threading
import numpy as np
from mindformers_ckpt import Checkpointer, PosixStore, StorageError

exiting = threading.Event()

class Late(PosixStore):
    def create(self, key, *rest, **named):
        if key.endswith(".safetensors"):
            exiting.wait()
            if "/bad/" in key:
                raise StorageError("the disk has gone")
        return super().create(key, *rest, **named)

unflushed = open(sys.argv[1] + "/log", "w")
atexit.register(print, "before", file=unflushed)
jobs = [Checkpointer(f"{sys.argv[1]}/{name}", store=Late()) for name in sys.argv[2:]]
for ckpt in jobs:
    ckpt.save(1, {"w": np.ones(4)})
atexit.register(print, "after", file=unflushed)
atexit.register(exiting.set)
"""


@pytest.mark.parametrize(("roots", "status"), [(["first", "bad", "last"], 1), (["first", "last"], 0)])
def test_at_exit_every_save_is_finished_and_every_handler_runs_once(tmp_path, roots, status):
    command = [sys.executable, "-c", EXITING_JOB, tmp_path, *roots]
    job = subprocess.run(command, cwd=REPO, env=environment(), capture_output=True, text=True, timeout=120)
    assert job.returncode == status and ("the disk has gone" in job.stderr) == bool(status), job.stderr
    assert [open_checkpoint(tmp_path / name).step for name in ("first", "last")] == [1, 1]
    assert (tmp_path / "log").read_text().split() == ["after", "before"]


@contextmanager
def dumping_on_sigterm(path):
    """Yields a function that sends the signal, and says whether the handlers in C and in Python have both run."""
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append(None))

    def both_run():
        size, count = path.stat().st_size, len(calls)
        signal.raise_signal(signal.SIGTERM)
        return path.stat().st_size > size and len(calls) == count + 1

    with open(path, "w") as dump:
        faulthandler.register(signal.SIGTERM, file=dump, all_threads=False, chain=True)
        try:
            yield both_run
        finally:
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, previous)


def test_a_handler_in_c_outlasts_the_librarys_calls(root, tmp_path):
    with dumping_on_sigterm(tmp_path / "dump") as both_run, Checkpointer(root) as ckpt:
        save(ckpt, 1).wait()
        assert both_run()


def test_the_callback_gives_a_handler_in_c_back(root, tmp_path):
    with dumping_on_sigterm(tmp_path / "dump") as both_run:
        callback, loop = CheckpointCallback(root), TrainerState()
        callback.on_train_begin(None, loop, model=state(1)[0])
        callback.close()
        assert both_run()
