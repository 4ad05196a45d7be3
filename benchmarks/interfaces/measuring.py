"""What the cases share: their inputs, the interfaces that they call, and how two calls are compared."""

import contextlib
import io
import shutil
import time
from statistics import median
from typing import NamedTuple

import torch

from benchmarks.contenders.measuring import files_in, preload, sync_tree
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from mindformers_ckpt.cli.main import run

_ROUNDS = 3
_SECONDS_PER_CALL = 0.6  # slow calls are repeated less often


class Input(NamedTuple):
    """The sizes of a Llama. It has nine weights in each layer."""

    layers: int
    width: int

    @property
    def config(self):
        sizes = {"hidden_size": self.width, "intermediate_size": 11 * self.width // 4, "vocab_size": 500}
        return sizes | {"num_hidden_layers": self.layers, "num_attention_heads": 4}

    def model(self):
        from transformers import LlamaConfig, LlamaForCausalLM  # which the ranks of a case can do without

        return LlamaForCausalLM(LlamaConfig(**self.config))


class Row(NamedTuple):
    what: str
    peer: str
    ours: float
    theirs: float
    unit: str = "s"


def trained(model):
    """Return an optimizer of the model that has state."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for weight in model.parameters():
        weight.grad = weight.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def seconds_of(call, before=lambda: None, after=lambda: None, patience=_SECONDS_PER_CALL):
    """The median of a few calls. `before` and `after` are not timed."""
    samples = []
    while len(samples) < _ROUNDS and sum(samples) < patience:
        before()
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
        after()
    return median(samples)


def seconds_to_write(call, out):
    """Until `out` is durable, which the peers leave undone."""

    def check():
        assert files_in(out)

    return seconds_of(lambda: (call(), sync_tree(out)), lambda: shutil.rmtree(out, ignore_errors=True), check)


def seconds_to_load(call, folder, model, optimizer):
    """From the page cache, into an optimizer with no state, as at a restart. Each load is checked."""
    last = list(model.parameters())[-1]
    weight, moment = last.detach().clone(), optimizer.state[last]["exp_avg"].clone()

    def spoil():
        last.detach().zero_()
        optimizer.state.clear()

    def check():
        assert torch.equal(last, weight) and torch.equal(optimizer.state[last]["exp_avg"], moment)

    preload(folder)
    return seconds_of(call, spoil, check)


def start_callback(model, optimizer, **options):
    callback = CheckpointCallback(**options)
    callback.on_train_begin(None, state := TrainerState(), model=model, optimizer=optimizer)
    return callback, state


def mfckpt(*arguments):
    """Run a command in this process, since the peers do not pay for their imports either."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        status = run(list(map(str, arguments)))
    assert not status, errors.getvalue()
