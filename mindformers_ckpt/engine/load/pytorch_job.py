"""Describing a job to the formats that name their tensors after it: those of PyTorch and its trainers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mindformers_ckpt.convert.wrappers import ModelNames, plain_name
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.formats.pytorch.job import Job, OptimizerGroups
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.layout.shard import MODEL


def describe_job(
    layout: JobLayout, model: ModelNames, state: LocalState, options: LoadOptions, extra: Mapping[str, Any] | None
) -> Job:
    """`extra` is what a resume is to restore, and None in any other load."""
    return _LoadingJob(layout, model, state, options, None if options.weights_only else extra)


class _LoadingJob:
    """It works out only what it is asked, so a load of any other format pays nothing for it."""

    def __init__(
        self,
        layout: JobLayout,
        model: ModelNames,
        state: LocalState,
        options: LoadOptions,
        extra: Mapping[str, Any] | None,
    ) -> None:
        self._layout, self._model, self._state, self._options, self._extra = layout, model, state, options, extra
        self.renamed, self.strict = options.renamed, options.strict
        self.wants_optimizer = state.has_optimizer and not options.weights_only
        self.optimizers: Sequence[OptimizerGroups] = state.optimizers

    @cached_property
    def weights(self) -> dict[str, Shape]:
        return {tensor.name: tensor.plain_shape for tensor in self._layout.tensors if tensor.role == MODEL}

    @cached_property
    def buffers(self) -> set[str]:
        return {tensor.name for tensor in self._layout.tensors if tensor.buffer}

    @cached_property
    def tied(self) -> list[list[str]]:
        names = defaultdict(list)
        for shard, tensor in zip(self._state.shards, self._state.tensors, strict=True):
            if shard.role == MODEL:
                names[id(tensor)].append(shard.name)
        return [own for own in names.values() if len(own) > 1]

    @cached_property
    def extra(self) -> dict[str, Any] | None:
        if self._extra is None:
            return None
        selected = {key: value for key, value in self._extra.items() if self._options.selects(f"extra.{key}")}
        holders = {key: self._state.transfer.stateful(value) for key, value in selected.items()}
        return {key: selected[key] if holder is None else holder for key, holder in holders.items()}

    def has(self, stored: str) -> bool:
        return self._model.has(self.respelled(stored))

    def respelled(self, stored: str) -> str:
        if not self._adapters or self._model.has(stored):
            return stored
        names = self._adapters.get(plain_name(stored), ())
        return names[0] if len(names) == 1 else stored

    @cached_property
    def _adapters(self) -> dict[str, list[str]]:
        """The weights that PEFT has added, by their plain names."""
        names = defaultdict(list)
        for name in self.weights:
            if ".lora_" in name or ".modules_to_save." in name:
                names[plain_name(name)].append(name)
        return names
