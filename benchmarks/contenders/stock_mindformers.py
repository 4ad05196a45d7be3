"""MindFormers 2.1.0, through its own save_checkpoint and load_checkpoint."""

import logging
from pathlib import Path

import mindspore as ms
import numpy as np
from mindformers.checkpoint import checkpoint, layout_adapter

from benchmarks.contenders.cells import MindSporeContender
from benchmarks.contenders.measuring import measure, sync_tree

layout_adapter.DTensor = type("DTensor", (), {})  # it insists on hyper-parallel, even for plain parameters
logging.disable(logging.WARNING)


class MindFormers(MindSporeContender):
    def __init__(self, specs, folder):
        super().__init__(specs, folder)
        self.own_memory = np.ones(max(spec.nbytes for spec in specs), np.uint8)

    def _save(self, manager):
        info = checkpoint.CommonInfo(global_step=1)
        checkpoint.save_checkpoint(1, self.model, self.optimizer, manager, info, save_checkpoint_path=str(self.folder))

    def start_save(self):
        self._save(manager := checkpoint.AsyncSaveManager(True))
        return lambda: (manager.maybe_finalize(wait_finish=True), sync_tree(self.folder))

    def save(self):
        self._save(None)
        sync_tree(self.folder)

    def load(self):
        checkpoint.load_checkpoint(str(self.folder), self.model, self.optimizer)
        if str(self.folder) in Path("/proc/self/maps").read_text():
            # The parameters only map the files. Copy each into warm memory: the least that owning them costs.
            for param in self.params:
                data = param.asnumpy().ravel().view(np.uint8)
                self.own_memory[: len(data)] = data

    def scramble(self):
        """Also drops the mappings, which would keep the files in the page cache."""
        for param in self.params:
            param.set_data(ms.ops.zeros(param.shape, ms.float32).astype(param.dtype))


if __name__ == "__main__":
    measure(MindFormers)
