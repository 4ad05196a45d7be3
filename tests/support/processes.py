"""Real ranks under msrun."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**extra):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PYTHONPATH": str(REPO), "GLOG_v": "3", "OMP_NUM_THREADS": "1", **extra}


def start_msrun(workers, script, arguments, folder, **env):
    """In a process group of its own, because msrun does not end its workers."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [
        *("msrun", f"--worker_num={workers}", f"--local_worker_num={workers}", "--master_addr=127.0.0.1"),
        *(f"--master_port={free_port()}", "--join=True", f"--log_dir={folder}", str(script), *map(str, arguments)),
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=folder, env=environment(**env), start_new_session=True, **quiet)


def stop(job):
    with suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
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
