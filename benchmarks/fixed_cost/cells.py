"""A MindSpore model with many tiny weights and Adam, in one process. The checkouts take turns at it."""

import json
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import mindspore as ms
import numpy as np

from benchmarks.checkouts import Checkout
from benchmarks.contenders.measuring import report, timed

ROUNDS = 9


def model_with(weights):
    model = ms.nn.SequentialCell([ms.nn.Dense(8, 8) for _ in range(weights // 2)])
    optimizer = ms.nn.Adam(model.trainable_params())
    for parameter in optimizer.get_parameters():
        parameter.init_data()
    return model, optimizer


def take_turn(checkpointer, step, model, optimizer, results):
    results["stall" if step else "first_stall"].append(timed(partial(checkpointer.save, step, model, optimizer)))
    checkpointer.wait()
    last = model[-1].weight.asnumpy()
    expected, last[...] = last.copy(), 0
    results["resume"].append(timed(partial(checkpointer.resume, model, optimizer)))
    assert np.array_equal(model[-1].weight.asnumpy(), expected)


def run(folder, weights, paths):
    model, optimizer = model_with(weights)
    checkouts, checkpointers = {name: Checkout(path) for name, path in paths.items()}, {}
    results = {name: defaultdict(list) for name in checkouts}
    for step in range(ROUNDS):
        for name, checkout in checkouts.items():
            with checkout.in_use() as library:
                if step == 0:
                    checkpointers[name] = library.Checkpointer(folder / name, keep_last=1)
                take_turn(checkpointers[name], step, model, optimizer, results[name])
                if step == ROUNDS - 1:
                    checkpointers[name].close()
    report(results)


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments["folder"]) as scratch:
        run(Path(scratch), arguments["weights"], arguments["checkouts"])
