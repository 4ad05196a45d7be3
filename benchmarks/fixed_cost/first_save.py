"""The stall of a first save with no `prepare()`, in a fresh process. Arguments: the contender, a workload, a folder."""

import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks import workloads
from benchmarks.contenders.measuring import report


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


def main(name, workload, folder):
    module, kind = CONTENDERS[name]
    contender = getattr(import_module(module), kind)(workloads.parse(workload), Path(folder))
    start = time.perf_counter()
    wait = contender.start_save()
    stall = time.perf_counter() - start
    wait()
    report({"first_stall": stall})


if __name__ == "__main__":
    main(*sys.argv[1:])
