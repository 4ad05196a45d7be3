"""PyTorch's distributed checkpoint at its best: a reused pinned stager that copies beside training, a cached plan
and many writer threads. A fourth argument says whether a `thread` or a `process` writes. It syncs its own files."""

import os
import sys
import warnings
from contextlib import contextmanager

import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from benchmarks.card.procedure import CORES, Contender, Measures
from benchmarks.card.training import HAS_CARD

warnings.simplefilter("ignore")


class Dcp(Contender):
    def __init__(self, job, folder, writer, threads):
        super().__init__(job, folder)
        self._writer, self._threads, self._saving = AsyncCheckpointerType(writer), threads, None
        self._stager = DefaultStager(StagingOptions(HAS_CARD, writer == "process", True, HAS_CARD))
        # PyTorch 2.11 closes this after each save, which frees the pinned memory and fails the next save.
        self._stager._state_dict_stager.close = lambda: None
        self._planner, self._step = dcp.DefaultSavePlanner(enable_plan_caching=True), folder / "iteration_1"

    def start_save(self):
        options = {"async_stager": self._stager, "async_checkpointer_type": self._writer, **self._options()}
        self._saving = dcp.async_save(self.job.tensors, **options)
        return self._saving.upload_completion

    def end_stall(self):
        self._saving.staging_completion.result()

    def wait(self):
        self._saving.upload_completion.result()

    @contextmanager
    def guard(self):
        self.end_stall()
        yield

    def save(self):
        dcp.save(self.job.tensors, **self._options())

    def load(self):
        dcp.load(self.job.tensors, checkpoint_id=self._step)

    def _options(self):
        writer = dcp.FileSystemWriter(self._step, thread_count=self._threads)
        return {"storage_writer": writer, "planner": self._planner}


def main():
    measures, writer = Measures(), sys.argv[4]
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # where the writing process finds its group
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    # Small tensors keep the GIL busy, so more threads would only slow them.
    contender = Dcp(measures.job, measures.folder, writer, min(CORES, 16) if measures.job.optimizer else 1)
    measures.background_saves(contender)
    measures.time_lost(contender)
    measures.item_waits(contender)
    if writer == "thread":  # these two are the same for both writers
        measures.blocking_saves(contender, contender.save)
        measures.loads(contender.load)
    measures.report()


if __name__ == "__main__":
    main()
