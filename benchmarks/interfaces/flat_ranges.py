"""Two ranks that each hold a flat range of every weight, which ends within a row.

DCP has no such shards, so it is given each weight as a DTensor of one dim, and cannot restore their shapes.
"""

import warnings
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from benchmarks.contenders.measuring import preload
from benchmarks.interfaces.foreign import convert_with_dcp
from benchmarks.interfaces.measuring import Row, mfckpt, seconds_of, seconds_to_write
from mindformers_ckpt import Checkpointer, load_checkpoint, mark_sharded
from tests.runtimes.pytorch.processes import on_ranks


def values_of(shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32)


def on_rank(rank, shapes, scratch):
    """Return the seconds of each call, by what it does and whose it is."""
    warnings.simplefilter("ignore")
    mesh, marked, chunked, seconds = init_device_mesh("cpu", (2,)), {}, {}, {}
    for name, shape in shapes.items():
        values = values_of(shape)
        start, stop = (0, len(values) // 2 + 1, len(values))[rank : rank + 2]
        marked[name] = mark_sharded(values[start:stop].clone(), shape, flat_range=(start, stop))
        chunked[name] = DTensor.from_local(values.chunk(2)[rank].clone(), mesh, [Shard(0)])
    with Checkpointer(scratch / "ours", keep_last=1) as ckpt:
        calls = {
            ("save", "ours"): partial(ckpt.save, 1, marked, blocking=True),
            ("save", "theirs"): partial(dcp.save, chunked, checkpoint_id=scratch / "dcp"),
            ("resume", "ours"): partial(ckpt.resume, marked),
            ("resume", "theirs"): partial(dcp.load, chunked, checkpoint_id=scratch / "dcp"),
        }
        for key, call in calls.items():
            seconds[key] = seconds_of(call, partial(_get_ready, scratch), patience=float("inf"))
    return seconds


def _get_ready(scratch):
    distributed.barrier()
    preload(scratch)
    distributed.barrier()


def rows(size, scratch):
    shapes = {name: tuple(weight.shape) for name, weight in size.model().state_dict().items()}
    seconds = on_ranks(2, "gloo", on_rank, shapes, scratch)[0]
    for what in ("save", "resume"):
        yield Row(f"{what} on two ranks, API", "DCP", seconds[what, "ours"], seconds[what, "theirs"])
    whole = {name: torch.zeros(shape) for name, shape in shapes.items()}
    ours = seconds_of(partial(load_checkpoint, scratch / "ours", whole))
    assert all(torch.equal(one.flatten(), values_of(one.shape)) for one in whole.values())
    flat = {name: one.flatten() for name, one in whole.items()}
    yield Row("load whole, API", "DCP", ours, seconds_of(partial(dcp.load, flat, checkpoint_id=scratch / "dcp")))
    out = scratch / "out"
    ours = seconds_to_write(partial(mfckpt, "reshard", scratch / "ours", out), out)
    theirs = seconds_to_write(partial(convert_with_dcp, scratch / "dcp", out), out)
    yield Row("`mfckpt reshard`", "`dcp_to_torch_save`", ours, theirs)
