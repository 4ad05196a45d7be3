import os
import shutil
import time

from benchmarks.contenders import machine
from benchmarks.contenders.cells import MindSporeContender
from benchmarks.contenders.measuring import (
    REPEATS,
    TRAINING_MARGIN,
    measure,
    peak_growth,
    repeats,
    steps_lasting,
    timed,
    train,
)
from mindformers_ckpt import Checkpointer, load_checkpoint
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from mindformers_ckpt.store import buffers


class Ours(MindSporeContender):
    def __init__(self, specs, folder):
        super().__init__(specs, folder)
        self.specs, self.checkpointer = specs, Checkpointer(folder)

    def clear(self):
        for step in self.folder.glob("iteration_*"):
            shutil.rmtree(step)
        os.sync()

    def start_save(self):
        return self.checkpointer.save(1, self.model, self.optimizer).wait

    def save(self):
        self.checkpointer.save(1, self.model, self.optimizer, blocking=True)

    def load(self):
        load_checkpoint(self.folder, self.model, self.optimizer)

    def more(self, results):
        self._reopen()
        buffers.spare_buffers.clear()  # so that they count
        results["blocking_memory"].append(peak_growth(self.save))
        buffers.spare_buffers.clear()
        results["load_memory"].append(peak_growth(self.load))
        self._in_turn_with_the_disk(results)
        self._reopen()
        self.checkpointer.prepare(self.model, self.optimizer)
        results["prepared_stall"].append(timed(self.start_save))
        self._reopen(overlap=True)
        self.checkpointer.prepare(self.model, self.optimizer)
        copy = timed(lambda: (self.start_save(), self.checkpointer.fence()))
        self.checkpointer.wait()
        steps = steps_lasting(2 * copy)
        for _ in repeats():
            self.clear()
            start = time.perf_counter()
            wait = self.start_save()
            stall = time.perf_counter() - start
            train(steps)  # the next forward and backward, longer than the copy
            results["overlap_stall"].append(stall + timed(self.optimizer))
            wait()
        steps = steps_lasting(TRAINING_MARGIN * max(results["background"]))
        for _ in repeats():
            self.clear()
            alone = timed(lambda: train(steps))
            results["overlap_lost"].append(timed(lambda: (self.start_save(), train(steps), self.optimizer())) - alone)
            self.checkpointer.wait()
        self.checkpointer.close()
        self._through_the_callback(results)

    def _in_turn_with_the_disk(self, results):
        """The disk's speed drifts by more within a minute than the gap that is to be measured."""
        data, path = machine.filled(self.specs), self.folder / "plain"
        flags = os.O_WRONLY | os.O_CREAT | machine.direct_flag(self.folder)
        for _ in range(REPEATS):
            for threads in machine.THREADS:
                self.clear()
                results[f"turn_write/{threads}"].append(timed(lambda: machine.transfer(path, flags, data, threads)))
                path.unlink()
                self.clear()
                results["turn_save"].append(timed(self.save))

    def _through_the_callback(self, results):
        self.clear()
        callback = CheckpointCallback(self.folder, save_interleaved_steps=1000, async_save=True)
        handler, state = (
            CallbackHandler([callback], self.model, optimizer=self.optimizer),
            TrainerState(max_steps=10**6),
        )

        def steps(count):
            for _ in range(count):
                handler.on_step_begin(None, state)
                state.global_step += 1
                handler.on_step_end(None, state, loss=1.0)

        handler.on_train_begin(None, state)
        for _ in repeats():
            self.clear()
            results["callback_idle"].append(timed(lambda: steps(999)) / 999)
            results["callback_stall"].append(timed(lambda: steps(1)))
            callback.checkpointer.wait()
        handler.on_train_end(None, state)

    def _reopen(self, **options):
        self.checkpointer.close()
        self.clear()
        self.checkpointer = Checkpointer(self.folder, **options)


if __name__ == "__main__":
    measure(Ours)
