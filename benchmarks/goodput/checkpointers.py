"""How each contender resumes and saves. One object serves one process of a job."""

import shutil

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.goodput.storage import LinkedFileSystem, LinkedStore
from mindformers_ckpt import Checkpointer

KEPT = 2  # checkpoints in durable storage


class NoCheckpoints:
    def __init__(self, model, optimizer, place):
        self.model, self.optimizer, self.place = model, optimizer, place

    def resume(self):
        """Return the step that the job carries on from."""
        return 0

    def after_step(self, step):
        pass


class Ours(NoCheckpoints):
    """Saves every step to memory, and some to durable storage too."""

    def __init__(self, *job, durable_interval, overlap):
        super().__init__(*job)
        self._durable_interval, place = durable_interval, self.place
        self._ckpt = Checkpointer(
            place.durable, local=place.memory, keep_last=KEPT, overlap=overlap, store=LinkedStore(place.link)
        )

    def resume(self):
        resumed = self._ckpt.resume(self.model, self.optimizer)
        self._ckpt.prepare(self.model, self.optimizer)
        return resumed.step if resumed else 0

    def after_step(self, step):
        self._ckpt.save(step, self.model, self.optimizer, local_only=step % self._durable_interval != 0)


class Dcp(NoCheckpoints):
    """DCP at its best: a reused stager that copies beside the next step, a cached plan and two writer threads.

    A save that is due is put off while the last one is under way, so training never waits for storage.
    """

    def __init__(self, *job, interval):
        super().__init__(*job)
        self._interval, self._saved_step, self._saving = interval, 0, None
        self._stager = DefaultStager(StagingOptions(False, False, use_async_staging=True, use_non_blocking_copy=False))
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.optimizer.register_step_pre_hook(lambda *_: self._wait_for_staging())

    def resume(self):
        if steps := self._complete_steps():
            state, self._saved_step = self._state(), steps[-1]
            dcp.load(state, storage_reader=self._linked(dcp.FileSystemReader, steps[-1]))
            set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
        return self._saved_step

    def after_step(self, step):
        if step - self._saved_step < self._interval or (self._saving and not self._saving.upload_completion.done()):
            return
        if self._saving:
            self._saving.upload_completion.result()  # which raises if it has failed
        writer, self._saved_step = self._linked(dcp.FileSystemWriter, step, thread_count=2), step
        self._saving = dcp.async_save(
            self._state(), storage_writer=writer, planner=self._planner, async_stager=self._stager
        )
        self._saving.upload_completion.add_done_callback(lambda _: self._prune())

    def _wait_for_staging(self):
        if self._saving:
            self._saving.staging_completion.result()

    def _state(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))

    def _linked(self, kind, step, **options):
        storage = kind(self.place.durable / str(step), **options)
        storage.fs = LinkedFileSystem(self.place.link)
        return storage

    def _complete_steps(self):
        return sorted(int(file.parent.name) for file in self.place.durable.glob("*/.metadata"))

    def _prune(self):
        for step in self._complete_steps()[:-KEPT]:
            shutil.rmtree(self.place.durable / str(step))
