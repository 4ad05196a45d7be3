"""Runs train.py four times, to show that a job has the same losses after a stop, a kill and changes of layout."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil  # comes with MindSpore

TRAIN = Path(__file__).resolve().with_name("train.py")
STEPS, STOP, KILL = 12, 4, 9
PATIENCE = 600


def train(title, folder, ranks, **options):
    """The loss of each step that this run took. The options are those of train.py."""
    print(f"{title} ... ", end="", flush=True)
    started = time.monotonic()
    folder.mkdir(exist_ok=True)
    for earlier in [*folder.glob("losses*.jsonl"), *folder.glob("*.log")]:
        earlier.unlink()
    launcher = [sys.executable] if ranks == 1 else msrun(ranks, folder)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    run([*launcher, str(TRAIN), str(folder), *flags], folder, must_succeed="die_in" not in options)
    print(f"{time.monotonic() - started:.0f} s")
    records = [json.loads(line) for file in folder.glob("losses*.jsonl") for line in file.read_text().splitlines()]
    return {record["step"]: record["loss"] for record in records if "loss" in record}


def msrun(ranks, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {"worker_num": ranks, "local_worker_num": ranks, "master_addr": "127.0.0.1", "master_port": port}
    return ["msrun", *(f"--{name}={value}" for name, value in options.items()), "--join=True", f"--log_dir={folder}"]


def run(command, folder, must_succeed):
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
        "GLOG_v": "3",
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "DEMO_RUN": str(folder),
    }
    try:
        with (folder / "output.log").open("w") as log:
            settings = {"stdout": log, "stderr": log, "start_new_session": True, "timeout": PATIENCE}
            subprocess.run(command, cwd=folder, env=environment, check=must_succeed, **settings)
    except subprocess.SubprocessError as error:
        tails = [
            f"--- {file.name}\n{file.read_text(errors='replace')[-2000:]}" for file in sorted(folder.glob("*.log"))
        ]
        sys.exit("\n".join([f"failed: {error}", *tails]))
    finally:
        end_workers(folder)


def end_workers(folder):
    """msrun gives each worker a session of its own, so they are found by the mark in their environment."""
    workers = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("DEMO_RUN") == str(folder):
                process.kill()
                workers.append(process)
    psutil.wait_procs(workers, timeout=5)


def show_lines(log, opening):
    for line in log.read_text(errors="replace").splitlines():
        if opening in line:
            print("     ", line[line.index(opening) :].replace(f"{log.parent}{os.sep}", ""))


def compare(unbroken, stopped, killed, restarted):
    """Prints the table, and returns whether every run took the right steps with the right losses."""
    # The kill may have come before the last save to memory was committed, and that one step is then taken again.
    first_restarted = KILL - 1 if KILL - 1 in restarted else KILL
    columns = {
        "unbroken": (unbroken, range(1, STEPS + 1)),
        "stopped": (stopped, range(1, STOP + 1)),
        "PP=4, killed": (killed, range(STOP + 1, KILL)),
        "restarted from memory": (restarted, range(first_restarted, STEPS + 1)),
    }
    print(f"\n{'step':>4}" + "".join(f"{title:>23}" for title in columns) + "   bit for bit")
    verdicts = []
    for step in range(1, STEPS + 1):
        losses = [run.get(step) for run, _ in columns.values()]
        expected = [unbroken.get(step) if step in due else None for _, due in columns.values()]
        verdicts.append(step in unbroken and losses == expected)
        cells = "".join(f"{'' if loss is None else f'{loss:.16f}':>23}" for loss in losses)
        print(f"{step:>4}{cells}   {'equal' if verdicts[-1] else 'DIFFERENT'}")
    return all(verdicts)


def main():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a shell starts background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)  # so that the clean-up runs
    print("A 4-layer transformer trains with AdamW as a pipeline (PP = number of processes).\n")
    with (
        tempfile.TemporaryDirectory(prefix="mindformers_ckpt_demo_") as work,
        tempfile.TemporaryDirectory(prefix="mindformers_ckpt_demo_", dir="/dev/shm") as memory,
    ):
        title = f"1. PP=2, two virtual stages a rank: {STEPS} steps unbroken"
        unbroken = train(title, Path(work, "unbroken"), 2, virtual_stages=2, steps=STEPS)

        job = Path(work, "job")
        title = f"2. The same, saving to disk in the background, stopped after step {STOP}"
        stopped = train(title, job, 2, virtual_stages=2, steps=STOP)
        show_lines(job / "worker_0.log", "Saved step")

        in_memory = {"steps": STEPS, "save_every": 1000, "memory": memory}
        title = f"3. Resumed as PP=4, saving every step to memory alone, killed with SIGKILL in step {KILL}"
        killed = train(title, job, 4, **in_memory, die_in=KILL)
        restarted = train("4. Restarted from memory, as one process", job, 1, **in_memory)
        show_lines(job / "output.log", "Resumed")
    if not compare(unbroken, stopped, killed, restarted):
        sys.exit("\nThe losses differ.")
    print("\nEvery loss equals the unbroken run's. The script to copy is examples/train.py.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nInterrupted.")
