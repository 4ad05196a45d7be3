"""Meta's `torch-checkpointing` as it ships: pinned staging beside training, and a process that writes."""

from torch_checkpointing import CheckpointManager

from benchmarks.card.procedure import Contender, Measures
from benchmarks.contenders.measuring import sync_tree


class TorchCheckpointing(Contender):
    def __init__(self, job, folder):
        super().__init__(job, folder)
        self.manager, self._step, self._saving = CheckpointManager(), folder / "iteration_1", None
        self.guard = self.manager.lock

    def start_save(self):
        self._saving = self.manager.save(str(self._step), {"state": self.job.tensors})
        return self._saving

    def end_stall(self):
        with self.guard():
            pass

    def wait(self):
        self._saving.result()
        sync_tree(self._step)

    def load(self):
        self.manager.load(str(self._step), into={"state": self.job.tensors})


def main():
    measures = Measures()
    contender = TorchCheckpointing(measures.job, measures.folder)
    measures.background_saves(contender)
    measures.loads(contender.load)
    measures.time_lost(contender)
    measures.item_waits(contender)
    contender.manager.close()
    measures.report()


if __name__ == "__main__":
    main()
