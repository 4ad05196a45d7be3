"""Our saves and loads, through the public API and through the callback."""

from itertools import count

from benchmarks.card.procedure import Contender, Measures, timed
from mindformers_ckpt import Checkpointer
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState

INTERVAL = 10**6


class ThroughTheApi(Contender):
    def __init__(self, job, folder, **options):
        super().__init__(job, folder)
        self.clear()
        self.checkpointer, self._steps = Checkpointer(folder, **options), count(1)
        self.checkpointer.prepare(job.model, job.optimizer)

    def start_save(self, **options):
        return self.checkpointer.save(next(self._steps), self.job.model, self.job.optimizer, **options)

    def wait(self):
        self.checkpointer.wait()


class ThroughTheCallback(Contender):
    def __init__(self, job, folder):
        super().__init__(job, folder)
        self.clear()
        self.callback = CheckpointCallback(folder, None, INTERVAL, async_save=True, overlap=job.optimizer is not None)
        self._handler = CallbackHandler([self.callback], job.model, optimizer=job.optimizer)
        self._state = TrainerState(max_steps=INTERVAL**2)
        self._handler.on_train_begin(None, self._state)

    def start_save(self):
        self._state.global_step += INTERVAL - self._state.global_step % INTERVAL
        self._handler.on_step_end(None, self._state, loss=1.0)
        return self.callback.checkpointer.pending

    def wait(self):
        self.callback.checkpointer.wait()

    def step(self, kind):
        self._handler.on_step_begin(None, self._state)
        loss = self.job.step(kind)
        self._state.global_step += 1
        self._handler.on_step_end(None, self._state, loss=loss)


def main():
    measures = Measures()
    job, folder = measures.job, measures.folder
    plain = ThroughTheApi(job, folder)
    measures.background_saves(plain)
    measures.time_lost(plain)
    measures.blocking_saves(plain, lambda: plain.start_save(blocking=True))
    measures.loads(lambda: plain.checkpointer.resume(job.model, job.optimizer))
    plain.checkpointer.close()
    if job.optimizer:
        overlapped = ThroughTheApi(job, folder, overlap=True, keep_last=1)
        measures.background_saves(overlapped, "overlap_")
        measures.time_lost(overlapped, "overlap_")
        measures.item_waits(overlapped, "overlap_")
        measures.samples["overlap_pruning"].append(timed(lambda: overlapped.start_save().wait()))
        expected = job.fingerprint()
        job.wipe()
        overlapped.checkpointer.resume(job.model, job.optimizer)
        assert job.fingerprint() == expected, "an overlapped save holds other values than the job had"
        overlapped.checkpointer.close()
    callback = ThroughTheCallback(job, folder)
    measures.background_saves(callback, "callback_")
    measures.time_lost(callback, "callback_")
    callback.callback.close()
    measures.report()


if __name__ == "__main__":
    main()
