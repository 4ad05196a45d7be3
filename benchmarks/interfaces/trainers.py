"""Both integrations, in jobs that save after every step. `python -m benchmarks.trainers` has larger ones."""

from functools import partial
from itertools import pairwise
from statistics import median

from benchmarks.contenders.measuring import preload
from benchmarks.interfaces.measuring import Row

_LAST_STEP = 4


def torchtitan_job(size, resume):
    section = {"interval": 1, "keep_latest_k": 2, "async_mode": "async"}
    return {"sizes": {"n_layers": size.layers, "hidden_dim": size.width}, "checkpoint": section}


def trainer_job(size, resume, lora=False):
    arguments = {"save_steps": 1, "save_total_limit": 2}
    return {"model": size.config, "arguments": arguments, "resume": resume, "lora": lora}


def rows(jobs, describe, peer, size, scratch):
    def measure(folder, ours):
        run = partial(jobs.run, folder, ours=ours, kill_at=_LAST_STEP)
        times = list(run(**describe(size, False))[0]["times"].values())
        preload(folder)
        resumed = run(**describe(size, True))[0]
        assert resumed["first_step"] == _LAST_STEP
        return median(later - earlier for earlier, later in pairwise(times)), resumed["load_seconds"]

    ours, theirs = measure(scratch / "ours", {"async_save": True}), measure(scratch / "theirs", None)
    for what, *seconds in zip(("a step and its save", "resume"), ours, theirs, strict=True):
        yield Row(what, peer, *seconds)
