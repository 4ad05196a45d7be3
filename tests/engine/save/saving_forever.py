"""A job for test_kills.py to kill: resumes, then saves without end, and logs each save once it is acknowledged."""

import os
import random

import numpy as np

from mindformers_ckpt import Checkpointer


def state(value):
    weights = {f"w{number}": np.full(200_000, value, np.float32) for number in range(4)}
    return weights, {f"adam_m.{name}": weight.copy() for name, weight in weights.items()}


def run(root, log, seed, ready):
    rng = random.Random(seed)
    acknowledged = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    ready.set()
    with Checkpointer(root, keep_last=1) as ckpt:
        report = ckpt.resume(*state(-1))
        step, value = (report.step, report.extra["value"]) if report else (0, 0)
        while True:
            step, value = step + rng.choice([0, 1]), value + 1  # half of the saves replace the only step
            ckpt.save(step, *state(value), extra={"value": value}, blocking=rng.random() < 0.3).wait()
            os.write(acknowledged, b"%d\n" % value)
