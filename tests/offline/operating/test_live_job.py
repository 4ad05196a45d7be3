"""An operator's commands beside a job that is running."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from mindformers_ckpt import Checkpointer, CheckpointNotFoundError, RootInUseError, hold, offline
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.writer import RootWriter
from tests.offline.operating.test_following import commit, value
from tests.support.buckets import steps_in, strays_in, value_in
from tests.support.paths import REPO
from tests.support.processes import environment
from tests.support.steps import resume, write_steps


@contextmanager
def process(role, root):
    command = [sys.executable, "-m", "tests.offline.operating.job", role, str(root)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, cwd=REPO, env=environment(), **pipes) as child:
        child.hear = lambda: child.stdout.readline().strip()
        child.tell = lambda *words: print(*words, file=child.stdin)
        child.ask = lambda *words: child.tell(*words) or child.hear()
        try:
            assert child.hear() == "ready"
            yield child
        finally:
            child.kill()


def test_a_day_beside_a_job(shared_root, capsys):
    root = shared_root

    def mfckpt(command, *arguments, code=0):
        assert run([command, str(root), *map(str, arguments)]) == code
        return "".join(capsys.readouterr())

    with process("follower", root) as follower, process("job", root) as job:  # there is no root yet
        assert job.ask(1) == "saved" and follower.hear() == "1"
        job.ask(2)
        assert "Pinned step 2" in mfckpt("pin", 2)
        job.ask(3, 4, 5, 6)
        assert steps_in(root) == [1, 2, 4, 5, 6]
        rows = mfckpt("list", "--max-age", "1h").splitlines()
        assert f"held by process {follower.pid}" in rows[2]
        assert rows[3].split()[-4:] == ["complete", "0.5", "accuracy=0.25", "pinned"]
        assert "Too old" in mfckpt("list", "--max-age", "0s", code=1)

        assert json.loads(mfckpt("prune", "--keep-last", 2, "--yes", "--json"))["kept"] == [1, 2, 5, 6]
        assert steps_in(root) == [1, 2, 5, 6]
        assert follower.ask() == "1" and follower.hear() == "2"
        assert "Unpinned step 2" in mfckpt("unpin", 2)
        job.ask(7, 8)
        assert steps_in(root) == [2, 6, 7, 8]
        follower.kill()
        follower.wait()
        job.ask(9)
        assert steps_in(root) == [7, 8, 9]

        # Whatever is acknowledged while the job prunes as fast as it can has to last.
        job.tell(*range(10, 24))
        pinned, step = [], 7
        while step < 21:
            with suppress(CheckpointNotFoundError):
                if step % 2:
                    pinned.append(offline.pin(root, step).step)
                else:
                    with hold(root / paths.step_folder(step)) as reader:
                        time.sleep(0.05)
                        pinned += [-1] if not reader.location.exists() or value(reader) != step else []
            while steps_in(root)[-1] < (step + 3):
                time.sleep(0.002)
            step += 1
        assert job.hear() == "saved"
        assert [value_in(root / paths.step_folder(step)) for step in pinned] == pinned

        job.kill()
        job.wait()
        assert offline.prune(root, keep_last=1, delete=True).kept == [*pinned, 23]
    assert offline.verify(root, all_steps=True).ok


@pytest.fixture
def _prompt_job(monkeypatch):
    monkeypatch.setattr("mindformers_ckpt.store.lock.LEASE_SECONDS", 1.2)


@pytest.mark.usefixtures("_prompt_job")
def test_a_job_that_saves_without_a_pause_still_prunes_on_request(root):
    events, results = [], []
    with Checkpointer(root, on_event=events.append) as ckpt:
        commit(ckpt, 1, 2, 3)
        pruner = threading.Thread(target=lambda: results.append(offline.prune(root, keep_last=2, delete=True)))
        pruner.start()
        for step in range(4, 1000):
            commit(ckpt, step)
            if not pruner.is_alive():
                break
    (done,) = results
    removed = [removal.step for removal in done.removals]
    assert removed[0] == 1 and not done.stuck and steps_in(root) == list(range(removed[-1] + 1, step + 1))
    assert [event.step for event in events if event.kind == "pruned"] == removed and not strays_in(root)


@pytest.mark.usefixtures("_prompt_job")
def test_a_job_keeps_the_step_that_it_has_gone_back_to(root):
    write_steps(root, 1, 2, 3)
    with Checkpointer(root) as ckpt:
        resume(ckpt, path=root / paths.step_folder(2))
        done = offline.prune(root, keep_last=1, delete=True)
    assert done.kept == steps_in(root) == [2, 3] and list(done.stuck) == [str(root / paths.step_folder(2))]


def test_a_holder_of_the_lock_that_does_not_answer_is_reported(tmp_path):
    write_steps(tmp_path, 1, 2)
    with RootWriter.open(root := offline.maintenance.existing_root(tmp_path)):
        with pytest.raises(RootInUseError, match="does not answer"):
            offline.prune(root, keep_last=1, delete=True)
        assert (root / paths.WORK).list() == ["lock"]
    assert steps_in(root) == [1, 2]


@pytest.mark.parametrize("age", ["60", "-1h", "soon", "", "1e3s"])
def test_an_age_needs_a_unit(tmp_path, age, capsys):
    assert run(["list", str(tmp_path), f"--max-age={age}"]) == 2 and "such as 90s" in capsys.readouterr().err
