"""Real processes that die. `make kill-test` runs 200 kills."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from mindformers_ckpt import Checkpointer, RootInUseError, load_checkpoint
from tests.engine.save import saving_forever
from tests.support.processes import environment, start_msrun, stop, worker_logs
from tests.support.steps import resumed, steps_in

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("KILLS", 25))


def test_no_acknowledged_save_is_lost_to_sigkill(root, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mindformers_ckpt.checkpointer"])  # so that each job starts at once
    rng, log, in_mid_save = random.Random(0), tmp_path / "acknowledged", 0
    for kill in range(KILLS):
        job = context.Process(target=saving_forever.run, args=(root, log, kill, ready := context.Event()))
        job.start()
        assert ready.wait(120)
        time.sleep(rng.uniform(0, 0.6))
        job.kill()
        job.join()
        assert job.exitcode == -signal.SIGKILL
        in_mid_save += any(path.is_dir() for path in root.glob(".mindformers_ckpt/*"))
        if acknowledged := log.read_text().split():
            # Only reads, so that the next job meets every leftover.
            weights, moments = saving_forever.state(-1)
            load_checkpoint(root, weights, moments)
            (value,) = {float(edge) for array in (weights | moments).values() for edge in (array.min(), array.max())}
            assert value >= int(acknowledged[-1])
    print(f"\n{KILLS} kills, {in_mid_save} of them in mid-save; {len(acknowledged)} acknowledged saves, none lost")
    assert in_mid_save > KILLS / 5


def script(source):
    prelude = "import os, sys, time\nfrom tests.support.steps import *\nroot = sys.argv[1]\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(source)]


def test_a_live_job_keeps_others_out_and_a_killed_one_does_not(root):
    source = """
        ckpt = Checkpointer(root)
        save(ckpt, 1).wait()
        if os.fork():  # the child stands for a data loader's worker, and outlives the job
            print("ready", flush=True)
        time.sleep(600)
    """
    job = subprocess.Popen([*script(source), root], env=environment(), stdout=subprocess.PIPE, start_new_session=True)
    try:
        assert job.stdout.readline() == b"ready\n"
        with pytest.raises(RootInUseError, match=f"process {job.pid} on"):
            Checkpointer(root)
        time.sleep(0.5)
        job.kill()
        job.wait()
        assert resumed(root).step == 1
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.stdout.close()


@pytest.mark.parametrize(("fault", "code", "steps"), [("time.sleep(1)", 0, [1]), ("raise OSError(28, 'Full')", 1, [])])
def test_a_save_in_flight_at_exit_is_finished_or_fails_the_job(root, fault, code, steps):
    source = f"""
        from tests.support.disks import WatchedDisk

        class Disk(WatchedDisk):
            def around(self, call, path, carry_out, *arguments):
                if call == "create" and path.suffix == ".safetensors":
                    {fault}
                return carry_out()

        ckpt = Checkpointer(root, store=Disk())
        save(ckpt, 1)
    """
    result = subprocess.run([*script(source), root], env=environment(), capture_output=True, text=True, timeout=200)
    assert result.returncode == code, result.stderr
    assert ("The last save was lost" in result.stderr) == bool(code)
    assert steps_in(root) == steps


def test_a_rank_that_dies_in_mid_save_under_msrun(root, tmp_path):
    job = start_msrun(3, Path(__file__).with_name("dying_rank.py"), [root], tmp_path / "logs", join=False)
    try:
        deadline = time.monotonic() + 200
        while len(list(tmp_path.glob("told-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.2)
    finally:
        stop(job)
    told = [path.read_text() for path in tmp_path.glob("told-*")]
    assert len(told) == 2, worker_logs(3, tmp_path / "logs")
    assert all("step 20" in message and "rank 1 gave no word" in message for message in told)
    assert steps_in(root) == [10]
    with Checkpointer(root) as ckpt:
        assert ckpt.resume({"shared": saving_forever.state(0)[0]["w0"][:8]}, include="shared").step == 10
