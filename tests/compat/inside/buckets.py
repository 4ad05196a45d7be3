"""The stock Trainer with a URL in its `checkpoint` section."""

import os

from mindformers_ckpt import offline
from mindformers_ckpt.callbacks import install
from tests.compat.inside.jobs import build, train


def in_a_bucket(folder):
    install()
    url = os.environ["TEST_URL"]
    section = {"save_path": url, "load_path": url, "save_interleaved_steps": 2, "save_max": 1, "async_save": True}
    runs = [train(build(steps, section, seed=seed))["losses"] for seed, steps in enumerate((3, 5))]
    runs.append(train(build(6, {"enable_save": False}, seed=2), checkpoint_path=url)["losses"])
    unbroken = train(build(6, {"enable_save": False}))["losses"]
    return {"runs": runs, "unbroken": unbroken, "kept": offline.prune(url).kept}


SCENARIOS = [in_a_bucket]
