"""Runs the main job: it is killed once, and then resumes through every layout."""

import json
import os
import pickle

from tests.support.environments import mindformers_path
from tests.support.processes import msrun, start_msrun, stop, worker_logs

HYPER_PARALLEL = os.environ.get("HYPER_PARALLEL_SRC")


class Results:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, name, rank=0):
        return pickle.loads((self.folder / f"{name}.rank{rank}.pickle").read_bytes())

    def last_line(self, name, rank):
        return json.loads((self.folder / f"{name}.rank{rank}.jsonl").read_text().splitlines()[-1])

    def log(self, rank):
        return (self.folder / "output" / "log" / f"rank_{rank}" / "info.log").read_text()


def run_main_job(folder, top):
    """`top` is the folder that holds the package and `tests`."""
    job = top / "tests" / "compat" / "on_ranks" / "job.py"
    paths = os.pathsep.join(map(str, filter(None, (top, mindformers_path("2.1.0"), HYPER_PARALLEL))))
    env = {"PYTHONPATH": paths, "LOCAL_DEFAULT_PATH": str(folder / "output"), "HOME": str(folder)}
    first = start_msrun(2, job, ["first"], folder, **env)
    try:
        assert first.wait(600) != 0
    finally:
        stop(first)
    logs = "\n".join(worker_logs(2, folder))
    assert "Traceback" not in logs and (folder / "run" / "iteration_00000001").is_dir(), logs[-6000:]
    msrun(2, job, ["second"], folder, **env)
    return Results(folder)
