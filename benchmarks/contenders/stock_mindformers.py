"""MindFormers 2.1.0, through its own save_checkpoint and load_checkpoint."""

import gc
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
        self.own_memory = [param.asnumpy() for param in self.params]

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
        if self._maps_files():
            # Copy the bytes into the parameters' first memory, which is warm: the least that owning them costs.
            for param, memory in zip(self.params, self.own_memory, strict=True):
                np.copyto(memory, param.asnumpy())

    def scramble(self):
        """Also drops the mappings, which would keep the files in the page cache."""
        for param in [*self.params, *self.optimizer.get_parameters()]:
            untouched = np.zeros(param.shape, f"u{param.asnumpy().itemsize}")
            param.set_data(ms.Tensor.from_numpy(untouched).view(param.dtype))
        self.last_tensor()
        gc.collect()
        assert not self._maps_files()

    def _maps_files(self):
        return str(self.folder) in Path("/proc/self/maps").read_text()


if __name__ == "__main__":
    measure(MindFormers)
