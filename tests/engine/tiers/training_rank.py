"""One rank of a job that resumes, checks what it got, and saves every step. It notes all that in an outside log."""

import json
import os
import random
import signal
import threading
from itertools import count

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.engine.tiers import replication
from mindformers_ckpt.store.posix import PosixStore
from tests.engine.tiers.cluster import join_job
from tests.engine.tiers.model import Model

FULL_EVERY = 5
FULL, LAST_IN_UPLOAD = 1, 3  # of those steps: the one that goes to the root, and the last that its upload outlasts


class SlowRoot(PosixStore):
    """Its tensor files wait for a gate."""

    gate = threading.Event()

    def create(self, key, *sizes):
        assert not key.endswith(".safetensors") or self.gate.wait(600)
        return super().create(key, *sizes)


def die_while_copying(step):
    fetch_range = replication._fetch_range

    def fetch_and_die(source, *arguments):
        fetch_range(source, *arguments)
        if source.parent.name.startswith(f"step-{step}-"):
            os.kill(os.getpid(), signal.SIGKILL)

    replication._fetch_range = fetch_and_die


def main():
    settings, group = join_job()
    life, log = settings["life"], os.open("events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(event, step, **more):
        os.write(log, json.dumps({"event": event, "life": life, "step": step, **more}).encode() + b"\n")

    if settings.get("dying_rank") == group.rank:
        die_while_copying(settings["last_step"])
    model = Model(group, *settings["shape"])
    ckpt = Checkpointer(settings["root"], local=settings["local"], keep_last=2, group=group, store=SlowRoot())
    report = ckpt.resume(*model.state)
    if report:
        seed = report.extra["seed"]
        assert model.holds(seed) and seed[1] == report.step
        if report.same_layout:
            assert random.random() == random.Random(f"{seed} {group.rank}").random()
    note("resumed", report.step if report else 0, tier=report and report.tier, seed=report and seed)
    ckpt.prepare(*model.state)
    for step in count(report.step + 1 if report else 1):
        if step > settings.get("last_step", 10_000):
            break
        random.seed(f"{[life, step]} {group.rank}")
        note("started", step)
        is_full = step % FULL_EVERY == FULL
        handle = ckpt.save(step, *model.become([life, step]), extra={"seed": [life, step]}, local_only=not is_full)
        if not is_full:
            handle.wait()
            note("committed", step)
        ckpt.wait_for_local()
        note("copied", step)
        if step % FULL_EVERY == LAST_IN_UPLOAD and (upload := ckpt.pending):
            SlowRoot.gate.set()
            upload.wait()
            SlowRoot.gate.clear()
            note("uploaded", upload.step)
    SlowRoot.gate.set()
    ckpt.close(after_error=True)


if __name__ == "__main__":
    main()
