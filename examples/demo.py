"""Runs train.py four times, to show that a job resumed on another layout has exactly the same losses."""

import json
import os
import shutil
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
STEPS, STOP = 10, 4
PATIENCE = 600


def train(title, folder, ranks, virtual_stages, steps):
    """The loss of each step that this run took."""
    print(f"{title} ... ", end="", flush=True)
    started = time.monotonic()
    folder.mkdir(exist_ok=True)
    launcher = [sys.executable] if ranks == 1 else msrun(ranks, folder)
    run([*launcher, str(TRAIN), str(folder), f"--virtual-stages={virtual_stages}", f"--steps={steps}"], folder)
    print(f"{time.monotonic() - started:.0f} s")
    records = [json.loads(line) for file in folder.glob("losses*.jsonl") for line in file.read_text().splitlines()]
    return {record["step"]: record["loss"] for record in records if "loss" in record}


def msrun(ranks, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {"worker_num": ranks, "local_worker_num": ranks, "master_addr": "127.0.0.1", "master_port": port}
    return ["msrun", *(f"--{name}={value}" for name, value in options.items()), "--join=True", f"--log_dir={folder}"]


def run(command, folder):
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
            streams = {"stdout": log, "stderr": log}
            subprocess.run(
                command, cwd=folder, env=environment, **streams, start_new_session=True, check=True, timeout=PATIENCE
            )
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


def show_saves(folder):
    for line in (folder / "worker_0.log").read_text(errors="replace").splitlines():
        if "Saved step" in line:
            print("     ", line[line.index("Saved step") :].replace(f"{folder}{os.sep}", ""))


def compare(unbroken, stopped, resumed):
    """Prints the table, and returns whether every run took the right steps with the right losses."""
    columns = {"unbroken": unbroken, "stopped": stopped, **resumed}
    print(f"\n{'step':>4}" + "".join(f"{title:>22}" for title in columns) + "   bit for bit")
    verdicts = []
    for step in range(1, STEPS + 1):
        due = [step <= STOP, *[step > STOP] * len(resumed)]
        expected = [unbroken.get(step) if is_due else None for is_due in due]
        verdicts.append(
            unbroken.get(step) is not None and [run.get(step) for run in (stopped, *resumed.values())] == expected
        )
        cells = ["" if run.get(step) is None else f"{run[step]:.16f}" for run in columns.values()]
        print(
            f"{step:>4}" + "".join(f"{cell:>22}" for cell in cells) + ("   equal" if verdicts[-1] else "   DIFFERENT")
        )
    return all(verdicts)


def main():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a shell starts background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)  # so that the clean-up runs
    print("A 4-layer transformer trains with AdamW as a pipeline (PP = number of processes).\n")
    with tempfile.TemporaryDirectory(prefix="mindformers_ckpt_demo_") as name:
        work = Path(name)
        unbroken = train(f"1. PP=2, two virtual stages a rank: {STEPS} steps unbroken", work / "unbroken", 2, 2, STEPS)
        stopped = train(
            f"2. The same, saving in the background, stopped after step {STOP}", work / "stopped", 2, 2, STOP
        )
        show_saves(work / "stopped")
        resumed = {}
        for number, (title, ranks) in enumerate([("PP=4", 4), ("1 process", 1)], 3):
            folder = work / f"resumed_{ranks}"
            shutil.copytree(work / "stopped" / "checkpoints", folder / "checkpoints")
            resumed[f"resumed as {title}"] = train(f"{number}. Run 2 resumed as {title}", folder, ranks, 1, STEPS)
    if not compare(unbroken, stopped, resumed):
        sys.exit("\nThe losses differ.")
    print("\nEvery loss equals the unbroken run's. The script to copy is examples/train.py.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nInterrupted.")
