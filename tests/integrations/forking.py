"""Jobs of real trainers on CPU ranks. An import takes seconds, so one process does it, and forks the ranks."""

import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from mindformers_ckpt import Checkpointer
from tests.support.paths import REPO
from tests.support.processes import environment, free_port

# torchtitan's pins conflict with the other peers', so `make test` installs it in a folder of its own.
TORCHTITAN = Path(sys.prefix).parent / "torchtitan"
_TIME_LIMIT = 400


class Jobs:
    """Runs jobs in a process of `module`, which calls `serve`."""

    def __init__(self, module, *paths):
        variables = environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [REPO, *paths]))
        command = [sys.executable, "-m", module]
        self._server = subprocess.Popen(command, cwd=REPO, env=variables, stdin=-1, stdout=-1, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def run(self, folder, ranks=1, *, may_fail=False, **job):
        """Return what each rank last reported."""
        print(json.dumps({"folder": str(folder), "ranks": ranks, **job}), file=self._server.stdin, flush=True)
        reports = json.loads(self._server.stdout.readline())
        errors = [report["error"] for report in reports if "error" in report]
        assert may_fail or not errors, errors[0]
        return reports


def serve(train):
    """Call `train(report, folder, **job)` on each rank of each job. `report` keeps its keywords, even across a kill."""
    importlib.import_module("mindformers_ckpt.runtimes.pytorch.runtime")  # once, like the trainer's own modules
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        job = json.loads(line)
        count, port = job.pop("ranks"), free_port()
        with tempfile.TemporaryDirectory() as scratch:
            files = [Path(scratch, str(rank)) for rank in range(count)]
            fork = multiprocessing.get_context("fork")
            ranks = [fork.Process(target=_rank, args=(train, job, file, count, port)) for file in files]
            _run_all(ranks)
            reports = [json.loads(file.read_text()) if file.exists() else {"error": "no report"} for file in files]
        print(json.dumps(reports), file=answers, flush=True)


def time_preparing(report):
    """Report how long a job's start spends on making its first save quick, which a stock checkpointer does not do."""
    prepare = Checkpointer.prepare

    def timed(*arguments, **keywords):
        began = time.perf_counter()
        prepare(*arguments, **keywords)
        report(prepare_seconds=time.perf_counter() - began)

    Checkpointer.prepare = timed


def _run_all(ranks):
    for rank in ranks:
        rank.start()
    while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
        has_failed = any(rank.exitcode for rank in ranks)
        if not wait(running, 5 if has_failed else _TIME_LIMIT):
            for rank in ranks:
                rank.kill()


def _rank(train, job, file, count, port):
    reported = {}

    def report(**values):
        reported.update(values)
        file.with_suffix(".new").write_text(json.dumps(reported))
        file.with_suffix(".new").replace(file)

    if count > 1:
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        os.environ.update(sizes, RANK=file.name, LOCAL_RANK=file.name, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    time_preparing(report)
    try:
        train(report, **job)
    except Exception:
        report(error=traceback.format_exc())
        os._exit(1)
    os._exit(0)
