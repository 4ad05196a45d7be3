"""The stall of a first save with no `prepare()`, in a fresh process.

Arguments: the contender, a workload, a folder, and `idle` or `recent`. A virtual machine may give free memory back to
its host, which takes up to ten times as long to fault in again. With `recent`, twice the tensors' memory was
in use a moment before, as if the machine were a real one.
"""

import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.contenders.measuring import report

_IDLE_SECONDS = 3  # so that no contender gains from the memory that the last one has freed


class OursWithPyTorch:
    """Holds the same tensors as DCP's contender."""

    def __init__(self, specs, folder):
        from benchmarks.contenders.pytorch_dcp import tensor
        from mindformers_ckpt import Checkpointer

        self._state = {spec.name: tensor(workloads.values(spec, number)) for number, spec in enumerate(specs)}
        self._checkpointer = Checkpointer(folder)

    def start_save(self):
        return self._checkpointer.save(1, self._state).wait


# Each environment can import only its own.
CONTENDERS = {
    "ours, PyTorch": (__name__, "OursWithPyTorch"),
    "DCP": ("benchmarks.contenders.pytorch_dcp", "Dcp"),
    "ours, MindSpore": ("benchmarks.contenders.ours", "Ours"),
    "MindFormers": ("benchmarks.contenders.stock_mindformers", "MindFormers"),
}


def main(name, workload, folder, memory):
    module, kind = CONTENDERS[name]
    contender = getattr(import_module(module), kind)(specs := workloads.parse(workload), Path(folder))
    if memory == "recent":
        np.ones(2 * sum(spec.nbytes for spec in specs), np.uint8)
    else:
        time.sleep(_IDLE_SECONDS)
    start = time.perf_counter()
    wait = contender.start_save()
    stall = time.perf_counter() - start
    wait()
    report({"first_stall": stall})


if __name__ == "__main__":
    main(*sys.argv[1:])
