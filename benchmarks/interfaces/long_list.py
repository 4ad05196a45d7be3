"""A long list of numbers in `extra`, as a sampler's order or a history of losses is."""

import random
import tracemalloc
from functools import partial

import torch

from benchmarks.contenders.measuring import sync_tree
from benchmarks.interfaces.measuring import Row, seconds_of
from mindformers_ckpt import Checkpointer


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def rows(count, scratch):
    chance, weights, file = random.Random(0), {"w": torch.ones(4)}, scratch / "file/state.pt"
    numbers = [chance.choice((number, chance.random())) for number in range(count)]
    file.parent.mkdir()

    def resume(path):
        ckpt.resume(weights, extra={"numbers": (restored := [])}, path=path)
        assert restored == numbers

    def load():
        assert torch.load(file)["numbers"] == numbers

    with Checkpointer(scratch / "ours") as ckpt:
        ours = seconds_of(partial(ckpt.save, 1, weights, extra={"numbers": numbers}, blocking=True))
        state = {"model": weights, "numbers": numbers, "step": 1}
        yield Row("save", "`torch.save`", ours, seconds_of(lambda: (torch.save(state, file), sync_tree(file.parent))))
        seconds, megabytes = seconds_of(load), peak_megabytes(load)
        for what, path in (("resume", None), ("resume a `torch.save` file", file)):
            yield Row(what, "`torch.load`", seconds_of(partial(resume, path)), seconds)
            yield Row(f"{what}, memory", "`torch.load`", peak_megabytes(partial(resume, path)), megabytes, "MB")
