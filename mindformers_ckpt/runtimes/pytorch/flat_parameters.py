"""Finding each weight's range in the flat buffers of FSDP1 and of DeepSpeed's ZeRO. Neither is imported."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import distributed

from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.layout.sharding import Flat, Placement, Sharding
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, Marks

_LOSS_SCALING = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Segment(NamedTuple):
    """A weight's part of a flat buffer on this rank."""

    marks: Marks
    start: int
    length: int

    def of(self, buffer: Any) -> Any:
        return buffer.detach()[self.start : self.start + self.length]


class FlatWeight(NamedTuple):
    """One of the weights that FSDP1 has flattened."""

    module: torch.nn.Module
    key: str
    buffer: Any  # this rank's shard of the flat parameter
    segment: Segment
    parameter: (
        torch.Tensor
    )  # what an optimizer has for it: the flat parameter, or with `use_orig_params` a view of its segment


def fsdp1_weights(wrapper: Any) -> Iterator[FlatWeight]:
    """The weights that one FullyShardedDataParallel manages. A tied one comes once for each of its places."""
    if (handle := wrapper._handle) is None:
        return
    flat = handle.flat_param
    # After a forward pass alone the root keeps its gathered weights, and would use them again after a load.
    if handle.uses_sharded_strategy and hasattr(flat, "_local_shard") and not handle.needs_unshard():
        handle.reshard(True)
        handle.post_reshard()
    found = {}
    for number, (place, shape, own) in enumerate(
        zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    ):
        first, length = own.intra_param_start_idx or 0, own.numel_in_shard or 0
        marks = Marks(tuple(shape), flat_range=(first, first + length))
        parameter = flat if flat._params is None else flat._params[number]
        segment = Segment(marks, own.offset_in_shard or 0, length)
        found[id(place.module), place.param_name] = FlatWeight(
            place.module, place.param_name, getattr(flat, "_local_shard", flat), segment, parameter
        )
    yield from found.values()
    for place in flat._shared_param_infos:
        yield found[id(place.prim_module), place.prim_param_name]._replace(module=place.module, key=place.param_name)


def zero3_shard(name: str, weight: Any) -> tuple[Any, Marks]:
    """This rank's part of a weight without its padding. ZeRO-3 cuts the flattened weight as `torch.chunk` does."""
    shard, shape = weight.ds_tensor, tuple(weight.ds_shape)
    if shard.numel() != shard.ds_numel or shard.dtype != weight.dtype:
        raise InvalidArgumentError(
            f"ZeRO-3 has swapped {name!r} out to a file or quantized it; offload it to the CPU instead, and turn "
            "zero_quantized_nontrainable_weights off",
            tensor=name,
        )
    placement, position = _chunks_on(weight.ds_process_group or distributed.group.WORLD)
    length = max(0, min(shard.ds_numel, prod(shape) - position * shard.ds_numel))
    marks = vars(weight).get(ATTRIBUTE, NO_MARKS)._replace(global_shape=shape, placement=placement)
    return shard.detach()[:length], marks


def is_deepspeed(optimizer: Any) -> bool:
    """Whether this is the optimizer of a ZeRO stage, which trains flat master copies."""
    return any(key in vars(optimizer) for key in ("fp32_partitioned_groups_flat", "single_partition_of_fp32_groups"))


def deepspeed_masters(optimizer: Any) -> Iterator[tuple[int, Any, list[tuple[Any, Segment]]]]:
    """Each flat master copy, after the number of its group and before the weights that have a segment in it."""
    is_offloaded_in_part = getattr(optimizer, "partial_offload", 1) != 1 and optimizer.offload_optimizer
    if getattr(optimizer, "swap_optimizer", False) or is_offloaded_in_part:
        raise InvalidArgumentError(
            "ZeRO has some of its state in files or in a second optimizer; offload all of it to the CPU, or none"
        )
    if "single_partition_of_fp32_groups" in vars(optimizer):
        for number, master in enumerate(optimizer.single_partition_of_fp32_groups):
            yield number, master, [(weight, _fragment(weight)) for weight in optimizer.bit16_groups[number]]
        return
    for number, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        segments, start = [], 0
        for weight in optimizer.fp16_groups[number]:
            shard, marks = zero3_shard("a weight", weight)
            segments.append((weight, Segment(marks, start, len(shard))))
            start += weight.ds_tensor.ds_numel
        yield optimizer.sub_group_to_group_id[number], master, segments


def loss_scaling_of(optimizer: Any) -> dict[str, Any]:
    """All that a ZeRO optimizer's own state has besides its masters and the state of the optimizer within."""
    scaler = vars(optimizer.loss_scaler)
    return {key: scaler[key] for key in _LOSS_SCALING if key in scaler and optimizer.dynamic_loss_scale}


def regather_zero3(weights: list[Any]) -> None:
    """Collective. ZeRO-3 keeps small weights whole between steps, and those copies are stale after a load."""
    optimizers = {id(one): one for weight in weights if (one := getattr(weight, "_z3_optimizer", None)) is not None}
    for optimizer in optimizers.values():
        optimizer.checkpoint_event_prologue()
        optimizer.checkpoint_event_epilogue()
    for weight in () if optimizers else weights:
        weight.partition()


def _fragment(weight: Any) -> Segment:
    """Under ZeRO-1 and ZeRO-2 the weight is whole, and knows which of its elements this rank's master has."""
    marks, mapping = vars(weight).get(ATTRIBUTE, NO_MARKS), weight._hp_mapping
    marks = marks._replace(global_shape=marks.global_shape or tuple(weight.shape), flat_range=(0, 0))
    if mapping is None:
        return Segment(marks, 0, 0)
    first, length = int(mapping.lp_fragment_address.start), int(mapping.lp_fragment_address.numel)
    return Segment(marks._replace(flat_range=(first, first + length)), int(mapping.hp_fragment_address.start), length)


@lru_cache(maxsize=8)
def _chunks_on(group: Any) -> tuple[Placement, int]:
    ranks = tuple(distributed.get_process_group_ranks(group))
    return Placement(Sharding((len(ranks),), ((0,),), (0,), Flat()), ranks), ranks.index(distributed.get_rank())
