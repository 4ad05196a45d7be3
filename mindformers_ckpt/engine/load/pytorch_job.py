"""Describing a job to the formats that name their tensors after it: those of PyTorch and its trainers."""

from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.convert.wrappers import ModelNames
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.formats.pytorch.job import Job
from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.layout.shard import MODEL


def describe_job(
    layout: JobLayout, model: ModelNames, state: LocalState, options: LoadOptions, extra: Mapping[str, Any] | None
) -> Job:
    """`extra` is what a resume is to restore, and None in any other load."""
    weights = [tensor for tensor in layout.tensors if tensor.role == MODEL]
    restored = None
    if extra is not None and not options.weights_only:
        selected = {key: value for key, value in extra.items() if options.selects(f"extra.{key}")}
        holders = {key: state.transfer.stateful(value) for key, value in selected.items()}
        restored = {key: selected[key] if holder is None else holder for key, holder in holders.items()}
    return Job(
        weights={one.name: one.packing.plain_shape(one.shape) if one.packing else one.shape for one in weights},
        buffers={tensor.name for tensor in weights if tensor.buffer},
        has=model.has,
        renamed=options.renamed,
        wants_optimizer=state.has_optimizer and not options.weights_only,
        optimizers=state.optimizers,
        extra=restored,
        strict=options.strict,
    )
