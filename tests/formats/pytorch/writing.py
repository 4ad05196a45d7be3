"""Checkpoints as PyTorch's own code writes them, and jobs to compare them with."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat

from mindformers_ckpt import Checkpointer
from tests.runtimes.pytorch.models import assert_same, network, train


def save_file(state, path):
    torch.save(state, path := path.with_suffix(".pt"))
    return path


def save_old_file(state, path):
    torch.save(state, path := path.with_suffix(".pth"), _use_new_zipfile_serialization=False)
    return path


def save_dcp(state, path, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, **options))
    return path


def save_dcp_safetensors(state, path):
    return save_dcp(state, path, serialization_format=SerializationFormat.SAFETENSORS)


WRITERS = [save_file, save_old_file, save_dcp, save_dcp_safetensors]


def adamw(model):
    """In two groups, which do not follow each other in the model."""
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == ndim] for ndim in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=0.05)


class Run:
    def __init__(self, optimizer=adamw, steps=0):
        self.model = network()
        self.optimizer = optimizer(self.model)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4], 0.3)
        self.train(steps)

    def train(self, steps):
        torch.manual_seed(steps)
        return train(self.model, self.optimizer, steps, [self.scheduler])

    def state(self, **more):
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return {key: part.state_dict() for key, part in parts.items()} | more

    def resume(self, root, path, **options):
        with Checkpointer(root) as ckpt:
            return ckpt.resume(self.model, self.optimizer, extra={"scheduler": self.scheduler}, path=path, **options)

    def assert_trains_like(self, other):
        assert self.train(3) == other.train(3)
        assert_same(self.model.state_dict(), other.model.state_dict())
