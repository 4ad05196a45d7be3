"""A job that saves each step which it reads from its input, or a follower that prints what it holds."""

import sys

from mindformers_ckpt import Checkpointer, follow
from mindformers_ckpt.store import lock
from tests.support.steps import resume, save

role, root = sys.argv[1:]
lock.LEASE_SECONDS = 1.2
print("ready", flush=True)
if role == "follower":
    for reader in follow(root, timeout=120):
        print(reader.step, flush=True)
        input()
        print(int(reader.read("shared")[0]), flush=True)
else:
    with Checkpointer(root, keep_last=3) as ckpt:
        resume(ckpt)
        for line in sys.stdin:
            for step in line.split():
                save(ckpt, int(step), metrics={"loss": 1 / int(step), "accuracy": 0.25})
            ckpt.wait()
            print("saved", flush=True)
