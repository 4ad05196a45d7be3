"""Run on two ranks: what DCP writes from a sharded job loads on other layouts, and so does one `torch.save` file."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from mindformers_ckpt import Checkpointer, load_checkpoint
from tests.formats.pytorch.writing import adamw
from tests.runtimes.pytorch.models import assert_same, train

WIDTH = 254


def build(layout, seed=1):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)), nn.Linear(WIDTH, 1))
    if layout == "fsdp":
        fully_shard(model, mesh=mesh)
    elif layout == "columns":
        parallelize_module(model, mesh, {str(layer): RowwiseParallel() for layer in range(4)})
    elif layout == "interleaved":
        model = nn.ModuleDict({str(layer): model[layer] for layer in range(dist.get_rank(), 4, 2)})
    return model, adamw(model)


def whole(model, optimizer=None):
    tensors = {}
    for name, weight in model.named_parameters():
        own = {"weight": weight, **(optimizer.state[weight] if optimizer else {})}
        tensors[name] = {key: one.full_tensor() if isinstance(one, DTensor) else one for key, one in own.items()}
    return tensors


def check(path, layout, expected):
    model, optimizer = build(layout)
    with Checkpointer(folder / "ours") as ckpt:
        report = ckpt.resume(model, optimizer, path=path)
    found = whole(model, optimizer)
    assert_same(found, {name: expected[name] for name in found})
    assert report.step == 2
    if layout == "fsdp":
        assert report.bytes_read < 0.6 * 3 * 3 * WIDTH * WIDTH * 4, (path, report.bytes_read)


dist.init_process_group("gloo")
folder, mesh = Path(sys.argv[1]), init_device_mesh("cpu", (2,))
model, optimizer = build("fsdp", seed=0)
train(model, optimizer, 2)
expected = whole(model, optimizer)
weights, named = get_state_dict(model, optimizer)
state = {"model": weights, "optimizer": named, "step": 2}
as_safetensors = dcp.FileSystemWriter(folder / "safetensors", serialization_format=SerializationFormat.SAFETENSORS)
dcp.save(state, checkpoint_id=folder / "dcp")
dcp.save(state, storage_writer=as_safetensors)
dcp.save(state, checkpoint_id=folder / "alone", use_collectives=False)
dcp.save(state | {"optimizer": optimizer.state_dict()}, checkpoint_id=folder / "numbered")
dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "shards"), save_distributed=True))
single, single_optimizer = build("whole", seed=0)
train(single, single_optimizer, 2)
if dist.get_rank() == 0:
    torch.save({"model": single.state_dict(), "optimizer": single_optimizer.state_dict()}, folder / "single.pt")
dist.barrier()

for layout in ("whole", "fsdp", "columns", "interleaved"):
    for name in ("dcp", "safetensors", "alone", "numbered"):
        check(folder / name, layout, expected)
    check(folder / "single.pt", layout, whole(single, single_optimizer))
    fresh, _ = build(layout)
    load_checkpoint(folder / "shards", fresh)
    assert_same(found := whole(fresh), {name: {"weight": expected[name]["weight"]} for name in found})
dist.destroy_process_group()
