"""The two files that let stock MindFormers read what we write: metadata.json and common.json."""

import json
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from math import prod
from typing import Any

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Progress
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.layout.ownership import Assignment, Holders

_NAME = b"\0"  # where a template takes the tensor's name; JSON never holds this byte


def render_common(progress: Progress, given: Mapping[str, Any]) -> bytes:
    """Exactly the keys that every release accepts, and `consumed_samples` only if it cannot be inferred."""
    common: dict[str, Any] = {
        "epoch_num": given.get("epoch_num"),
        "step_num": given.get("step_num"),
        "global_step": progress.step if given.get("global_step") is None else given["global_step"],
        "loss_scale": given.get("loss_scale"),
        "global_batch_size": progress.global_batch_size,
        "ckpt_status": given.get("ckpt_status"),
    }
    inferred = progress.global_batch_size and common["global_step"] * progress.global_batch_size
    if progress.skipped_samples:  # MindFormers finds its place in the data from this one number
        common["consumed_samples"] = (progress.consumed_samples or inferred or 0) + progress.skipped_samples
    elif progress.consumed_samples not in (None, inferred):
        common["consumed_samples"] = progress.consumed_samples
    return json.dumps(common, indent=4).encode()


def why_inexpressible(assignment: Assignment) -> str | None:
    """What in a layout MindFormers would misread, if anything."""
    job = assignment.job
    for tensor in job.tensors:
        if tensor.packing and tensor.packing.groups > 1:
            return f"{tensor.name} is fused per rank"
        sharding = job.layouts[tensor.layouts[0]].sharding
        if sharding.axes and not sharding.grid(tensor.shape).is_even:
            return f"{tensor.name} has uneven shards"
    return None


def why_copies_inexpressible(assignment: Assignment, differing: Collection[str]) -> str | None:
    tensors = assignment.job.tensors if differing else ()
    return next((f"copies of {t.name} differ" for t in tensors if t.name in differing and not t.scratch), None)


def render_refusal(reason: str) -> bytes:
    """A metadata.json that stops MindFormers, which quotes the "file" it cannot find."""
    message = f"Load this checkpoint with mindformers_ckpt, because {reason[:150]}".replace("/", " ")
    return json.dumps({"state_dict_metadata": None, "storage_data": {"all": [{"file_name": message}]}}).encode()


def render_metadata(assignment: Assignment, prefix: str | None, tag: str | None) -> Iterator[bytes]:
    """One tensor at a time, since the whole grows with tensors x ranks.

    MindFormers' ranks are only labels, so each piece is labelled with its own number.
    """
    job, holders = assignment.job, Holders(assignment.job, assignment.write_all)

    @lru_cache(maxsize=64)
    def locations(kind: paths.FileKind, writers: Shape, part: int) -> bytes:
        entries = []
        for piece, rank in enumerate(writers):
            file = paths.rank_file(kind, prefix, rank, job.world_size, tag, part)
            location = _compact([{"file_name": file, "storage_rank": piece, "rank_group": [piece]}])
            entries.append(b'"(%b, (%d,))":%b' % (_NAME, piece, location))
        return b",".join(entries)

    yield b'{"state_dict_metadata":{'
    for number, tensor in enumerate(job.tensors):
        fragments = job.layouts[tensor.layouts[0]].sharding.fragments(len(tensor.shape))
        yield b"," * bool(number) + _compact(tensor.name) + b":" + _description(tensor.dtype, tensor.shape, fragments)
    yield b'},"storage_data":{'
    for number, (tensor, rule) in enumerate(zip(job.tensors, assignment.writers, strict=True)):
        template = locations(tensor.role, tuple(holders.writers(tensor, rule).tolist()), assignment.part(number))
        yield b"," * bool(number) + template.replace(_NAME, _compact(repr(tensor.name))[1:-1])
    yield b"}}"


@lru_cache(maxsize=64)
def _description(dtype: str, shape: Shape, fragments: Shape) -> bytes:
    pieces = prod(fragments)
    cut_dims = [dim for dim, ways in enumerate(fragments) if ways > 1]
    # MindFormers unpacks these five values by position.
    layout = {
        "device_matrix": [fragments[dim] for dim in cut_dims],
        "tensor_map": [cut_dims[::-1].index(dim) if dim in cut_dims else -1 for dim in range(len(shape))],
        "interleaved_parallel": False,
        "alias_name": [f"dim{dim}" for dim in cut_dims],
        "rank_list": list(range(pieces)),
    }
    local_shape = [length // ways for length, ways in zip(shape, fragments, strict=True)]
    properties = {
        "dtype": DTYPES[dtype].mindspore,
        "replica_id": [0] * pieces if cut_dims else 0,
        "allow_shape_mismatch": False,
        "allow_to_save": True,
    }
    return _compact(
        {
            "properties": properties,
            "global_shape": shape,
            "axis_fragmentations": fragments,
            "layout": layout if cut_dims else None,
            "chunk": [{"global_offset": [piece], "local_shape": local_shape} for piece in range(pieces)],
        }
    )


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
