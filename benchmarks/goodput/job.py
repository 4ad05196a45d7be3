"""One process of the job: residual layers under AdamW, on data that follows from the step."""

import time
import warnings
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import nn

from benchmarks.goodput.storage import Link

BYTES_PER_WEIGHT = 12  # float32, with two moments


class Sizes(NamedTuple):
    layers: int
    width: int
    tokens: int  # in a step
    steps: int


class Place(NamedTuple):
    durable: Path
    memory: Path
    link: Link


def import_everything():
    """Do so before the first fork, or each process would import these within its first resume or step."""
    for name in ("runtimes.pytorch.runtime", "engine.tiers.destination"):
        import_module(f"mindformers_ckpt.{name}")
    import_module("torch._dynamo")


def train(sizes, place, make_checkpointer, pipe):
    """Send an event, its time and a value down the pipe for each thing that happens."""

    def say(event, value=None):
        pipe.send((event, time.perf_counter(), value))

    warnings.simplefilter("ignore")  # DCP's, that it runs on one process
    torch.set_num_threads(1)  # as beside a card, the host has a core for the background
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(sizes.width, sizes.width, bias=False) for _ in range(sizes.layers))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    say("started")
    checkpointer = make_checkpointer(model, optimizer, place)
    say("resumed", last := checkpointer.resume())
    for step in range(last + 1, sizes.steps + 1):
        values = torch.randn(sizes.tokens, sizes.width, generator=torch.Generator().manual_seed(step))
        for layer in model:
            values = values + layer(values).tanh()
        values.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        say("step", step)
        if step < sizes.steps:
            checkpointer.after_step(step)
    say("trained")
    say("weights", xxhash.xxh3_128_hexdigest(b"".join(one.detach().numpy().tobytes() for one in model.parameters())))
    time.sleep(60)  # until it is killed, like the others
