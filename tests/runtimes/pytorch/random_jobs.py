"""Jobs that are put together at random from `parts`, and that train to the same values on any layout."""

import io
import random
import zlib
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import distributed, nn, optim
from torch.distributed.fsdp import fully_shard

from mindformers_ckpt import Checkpointer, SingleProcess
from tests.runtimes.pytorch import parts
from tests.runtimes.pytorch.parts import like, whole
from tests.support.objects import Box

LATER_STEPS = 3


def float8_layer():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    layer = convert_to_float8_training(nn.Linear(16, 16, bias=False), config=config)
    layer.advance = lambda: 1.0
    return layer


def accelerated(weights, make):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare_optimizer(make(weights))


LAYERS = [parts.Plain, parts.Fused, parts.WithHistory, parts.Derived, parts.Overriding, parts.Growing, float8_layer]
OPTIMIZERS = [optim.AdamW, partial(optim.SGD, momentum=0.9), parts.AdamW, parts.Remembering, parts.Swapping]
WRAPPERS = {
    "none": lambda weights, make: make(weights),
    "accelerate": accelerated,
    "hooks": lambda weights, make: make(weights) if make.func is parts.Swapping else parts.with_hooks(make(weights)),
    "chain": lambda weights, make: parts.Chain(make([weight]) for weight in weights),
    "masters": parts.MixedPrecision,
    "lookahead": lambda weights, make: parts.Lookahead(make(weights)),
}
EXTRAS = ["scheduler", "average", "lazy average", "sampler"]


class Recipe(NamedTuple):
    layers: list
    optimizer: object
    wrapper: str
    extras: list
    steps: int  # before the save


def recipe_from(chance):
    wrapper = chance.choice(list(WRAPPERS))
    layers = [chance.choice(LAYERS[: -1 if wrapper == "masters" else None]) for _ in range(3)]
    extras = [extra for extra in EXTRAS if chance.random() < 0.6]
    return Recipe(layers, chance.choice(OPTIMIZERS), wrapper, extras, chance.choice([0, 1, 2, 4]))


class Job:
    """The layout is "whole", "sharded" over all ranks, or a "pipeline" with the layers dealt out to the ranks."""

    def __init__(self, recipe, layout="whole", seed=0, mesh=None):
        torch.manual_seed(seed)
        layers = {str(number): make() for number, make in enumerate(recipe.layers)}
        if layout == "pipeline":
            layers = dict(list(layers.items())[distributed.get_rank() :: distributed.get_world_size()])
        self.model = nn.ModuleDict(layers).to(torch.bfloat16 if recipe.wrapper == "masters" else torch.float32)
        for layer in layers.values() if layout == "sharded" else ():
            fully_shard(layer, mesh=mesh)
        for layer in layers.values():
            getattr(layer, "derive", lambda: None)()
        self.weights = dict(self.model.named_parameters())
        self.optimizer = WRAPPERS[recipe.wrapper](list(self.weights.values()), partial(recipe.optimizer, lr=0.1))
        self.extra = {key: self._new_extra(key, seed) for key in recipe.extras}

    def train(self, first, count):
        for step in range(first, first + count):
            noise = self._draw()
            for name, weight in self.weights.items():
                generator = torch.Generator().manual_seed(step + zlib.crc32(name.encode()))
                scale = self.model[name.partition(".")[0]].advance() + noise
                weight.grad = like(weight, scale * torch.randn(weight.shape, generator=generator))
            self.optimizer.step()
            for scheduler in self.extra.get("scheduler", ()):
                scheduler.step()
            self._update_averages()
        return self

    def values(self):
        """All that shows on any layout, by names."""
        values = {name: whole(weight) for name, weight in self.weights.items()}
        averages = self.extra.get("average", {}), getattr(self.extra.get("lazy average"), "shadow", None) or {}
        for number, average in enumerate(averages):
            assert average.keys() in (set(), self.weights.keys())
            for name, one in average.items():
                assert getattr(one, "placements", None) == getattr(self.weights[name], "placements", None), name
            values |= {f"average {number} of {name}": whole(one) for name, one in average.items()}
        values["rates"] = torch.tensor(sorted({group["lr"] for group in self.optimizer.param_groups}))
        if sampler := self.extra.get("sampler"):
            assert (type(sampler.inner), sampler.inner.dtype) == (Box, torch.bfloat16)
            values["options"] = torch.tensor([sampler.options.draws, len(sampler.options.file.name)])
        return values

    def copy_from(self, other):
        """As a script would with `torch.save` and `load_state_dict`."""
        torch.save(other._states(), file := io.BytesIO())
        file.seek(0)
        states = torch.load(file, weights_only=False)
        for holder, state in zip(self._holders(), states[1:], strict=True):
            holder.load_state_dict(state)
        self.extra.get("average", {}).update(states[0])
        return self

    def _holders(self):
        objects = [value for value in self.extra.values() if isinstance(value, Box)]
        return [self.model, self.optimizer, *self.extra.get("scheduler", ()), *objects]

    def _states(self):
        return [self.extra.get("average", {}), *(holder.state_dict() for holder in self._holders())]

    def _new_extra(self, key, seed):
        if key == "scheduler":
            inner = getattr(self.optimizer, "optimizers", [getattr(self.optimizer, "optimizer", self.optimizer)])
            return [optim.lr_scheduler.ExponentialLR(one, 0.8) for one in inner]
        if key == "average":
            return {name: weight.detach().float() + 0 for name, weight in self.weights.items()}
        if key == "lazy average":
            return Box(shadow=None)
        inner = Box(new=np.random.default_rng(seed), old=np.random.RandomState(seed), dtype=torch.bfloat16)
        return Box(inner=inner, python=random.Random(seed), options=Namespace(draws=0, file=Path("a")))

    def _draw(self):
        if (sampler := self.extra.get("sampler")) is None:
            return 0.0
        sampler.options.draws += 1
        sampler.options.file = Path(sampler.options.file.name + "a")
        return sampler.python.random() + sampler.inner.new.random() + sampler.inner.old.random_sample()

    def _update_averages(self):
        current = {name: weight.detach().float() + 0 for name, weight in self.weights.items()}
        for name, average in self.extra.get("average", {}).items():
            average.lerp_(current[name], 0.5)
        if lazy := self.extra.get("lazy average"):
            lazy.shadow = {name: (lazy.shadow or current)[name] / 2 + one / 2 for name, one in current.items()}


def save(root, recipe, layout="whole", mesh=None, group=None):
    job = Job(recipe, layout, mesh=mesh).train(0, recipe.steps)
    with Checkpointer(root, group=group) as ckpt:
        ckpt.save(recipe.steps, job.model, job.optimizer, extra=job.extra)


def check_resume(root, recipe, layout="whole", mesh=None, *, has_trained=False):
    """Resume a job that began with other values, and compare it with PyTorch's own way and with an unbroken run."""
    unbroken = Job(recipe).train(0, recipe.steps)
    by_torch = Job(recipe, seed=1).copy_from(unbroken)
    job = Job(recipe, layout, seed=2, mesh=mesh)
    with Checkpointer(root, group=None if distributed.is_initialized() else SingleProcess()) as ckpt:
        if has_trained:  # a rollback
            ckpt.resume(job.model, job.optimizer, extra=job.extra)
            job.train(50, 2)
        report = ckpt.resume(job.model, job.optimizer, extra=job.extra)
    assert not (report.missing or report.unexpected or report.overridden_rates), (recipe, vars(report))
    _assert_close(job.values(), by_torch.values(), recipe, exactly=layout == "whole" and report.same_layout)
    for other in (job, by_torch, unbroken):
        other.train(recipe.steps, LATER_STEPS)
    for other in (by_torch, unbroken):
        _assert_close(job.values(), other.values(), recipe, exactly=layout == "whole" and report.same_layout)


def _assert_close(actual, expected, recipe, *, exactly):
    """Vector instructions round the ends of shards otherwise."""
    tolerance = {"rtol": 0, "atol": 0} if exactly else {}
    assert not exactly or actual.keys() == expected.keys(), recipe
    expected = {name: expected[name] for name in actual}
    torch.testing.assert_close(actual, expected, **tolerance, msg=lambda text: f"{recipe}: {text}")
