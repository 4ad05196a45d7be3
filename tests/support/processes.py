"""Real ranks under msrun."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.paths import REPO


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**extra):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PYTHONPATH": str(REPO), "GLOG_v": "3", "OMP_NUM_THREADS": "1", **extra}


def start_msrun(workers, script, arguments, folder, join=True, **env):
    """With `join`, msrun waits, and kills all workers as soon as one fails."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [
        *("msrun", f"--worker_num={workers}", f"--local_worker_num={workers}", "--master_addr=127.0.0.1"),
        *(f"--master_port={free_port()}", f"--join={join}", f"--log_dir={folder}", str(script), *map(str, arguments)),
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    job = subprocess.Popen(command, cwd=folder, env=environment(TEST_JOB=str(folder), **env), **quiet)
    job.folder = folder
    return job


def stop(job):
    """msrun gives each worker a session of its own, so they are found by the mark in their environment."""
    job.kill()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_JOB") == str(job.folder):
                process.kill()
    job.wait()


def worker_logs(workers, folder):
    return [(folder / f"worker_{rank}.log").read_text(errors="replace") for rank in range(workers)]


def msrun(workers, script, arguments, folder, timeout=600, **env):
    """Each worker's output. Fails unless the job succeeds."""
    job = start_msrun(workers, script, arguments, folder, **env)
    try:
        code = job.wait(timeout)
    finally:
        stop(job)
    logs = worker_logs(workers, folder)
    assert code == 0, "\n".join(log[-3000:] for log in logs)
    return logs
