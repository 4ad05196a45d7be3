"""PyTorch's distributed checkpoint, with a reused stager and two writer threads. It syncs its own files."""

import warnings

import torch
import torch.distributed.checkpoint as dcp

from benchmarks import workloads
from benchmarks.contenders.measuring import Contender, measure

warnings.simplefilter("ignore")
THREADS = 2


def tensor(array):
    signed = {2: "int16", 4: "int32"}[array.itemsize]
    return torch.from_numpy(array.copy().view(signed)).view(getattr(torch, array.dtype.name))


class Dcp(Contender):
    def __init__(self, specs, folder):
        self.folder = folder
        self.state = {spec.name: tensor(workloads.values(spec, n)) for n, spec in enumerate(specs)}
        self.last = self.state[specs[-1].name]
        options = dcp.staging.StagingOptions(False, False, use_async_staging=False, use_non_blocking_copy=False)
        self.stager = dcp.staging.DefaultStager(options)
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def _options(self):
        return {"storage_writer": dcp.FileSystemWriter(self.folder, thread_count=THREADS), "planner": self.planner}

    def start_save(self):
        return dcp.async_save(self.state, async_stager=self.stager, **self._options()).result

    def save(self):
        dcp.save(self.state, **self._options())

    def load(self):
        dcp.load(self.state, checkpoint_id=self.folder)

    def scramble(self):
        self.last.zero_()

    def last_tensor(self):
        return self.last.numpy().tobytes()


if __name__ == "__main__":
    measure(Dcp)
