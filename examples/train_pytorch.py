"""Trains a small transformer with an interleaved pipeline and FSDP2. Stop it, and start it again on any layout.

torchrun --nproc-per-node 4 examples/train_pytorch.py --pp 2 --steps 20
torchrun --nproc-per-node 2 examples/train_pytorch.py --pp 1 --steps 40
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.nn import functional

from mindformers_ckpt import Checkpointer, batch_indices

VOCABULARY, WIDTH, HEAD_WIDTH, LAYERS, BATCH = 61, 32, 8, 8, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down, self.norm = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x):
        heads = (one(self.norm(x)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for one in (self.q, self.k, self.v))
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + functional.dropout(self.down(functional.gelu(self.up(self.norm(x)))), 0.1)


class Stage(nn.Module):
    """One of `count` parts. Its layers have the names that they have in the whole model."""

    def __init__(self, index, count):
        super().__init__()
        numbers = range(index * LAYERS // count, (index + 1) * LAYERS // count)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH) if index == 0 else nn.Identity()
        self.layers = nn.ModuleDict({str(number): Block() for number in numbers})
        self.head = nn.Linear(WIDTH, VOCABULARY) if index == count - 1 else nn.Identity()

    def forward(self, x):
        x = self.embedding(x)
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x)


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(root, pp, steps):
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    mesh = distributed.init_device_mesh(
        device.type, (pp, distributed.get_world_size() // pp), mesh_dim_names=("pp", "dp")
    )
    stages = [
        PipelineStage(
            fully_shard(Stage(index, 2 * pp), mesh=mesh["dp"]), index, 2 * pp, device, group=mesh.get_group("pp")
        )
        for index in range(mesh.get_local_rank("pp"), 2 * pp, pp)
    ]
    schedule = ScheduleInterleaved1F1B(stages, n_microbatches=4, loss_fn=loss_of)
    optimizer = torch.optim.AdamW([weight for stage in stages for weight in stage.submod.parameters()], lr=0.003)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=100)
    texts = (torch.arange(1000)[:, None] + torch.arange(9)).to(device) % VOCABULARY
    extra, logged = {"scheduler": scheduler}, {}

    with Checkpointer(root, keep_last=2) as ckpt:
        resumed = ckpt.resume(stages, optimizer, extra=extra)
        done = resumed.step if resumed else 0
        batches = batch_indices(
            len(texts), BATCH, done * BATCH, dp_rank=mesh.get_local_rank("dp"), dp_size=mesh.size(1)
        )
        for step, indexes in zip(range(done + 1, steps + 1), batches, strict=False):
            inputs, losses = [texts[indexes, :-1]] if stages[0].is_first else [], []
            schedule.step(*inputs, target=texts[indexes, 1:] if stages[-1].is_last else None, losses=losses)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if losses:
                logged[step] = torch.stack(losses).mean().item()
                print(f"rank {distributed.get_rank()}, step {step}: loss {logged[step]:.4f}")
            if step % 2 == 0:  # this returns once the state is copied, and writes in the background
                ckpt.save(step, stages, optimizer, extra=extra, consumed_samples=step * BATCH, global_batch_size=BATCH)
    return stages, optimizer, logged


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--root", default="output/pytorch")
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    if torch.accelerator.is_available():
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group()
    train(**vars(parser.parse_args()))
    distributed.destroy_process_group()
