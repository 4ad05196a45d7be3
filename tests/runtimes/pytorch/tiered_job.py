"""Under torchrun with two ranks, each a host of its own: FSDP resumes from local steps, with a host replaced too."""

import shutil
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mindformers_ckpt import Checkpointer
from tests.runtimes.pytorch.models import train

if __name__ == "__main__":
    mesh = init_device_mesh("cpu", (2,))
    folder, rank, coming = Path(sys.argv[1]), distributed.get_rank(), None
    for life, tier in enumerate([None, "local", "peer"]):
        if (tier, rank) == ("peer", 1):
            shutil.rmtree(folder / "host1")
        torch.manual_seed(life)
        model = fully_shard(nn.Sequential(nn.Linear(7, 7), nn.Dropout(0.3), nn.Linear(7, 7)), mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        with Checkpointer(folder / "root", local=folder / f"host{rank}") as ckpt:
            report = ckpt.resume(model, optimizer)
            assert (report and (report.step, report.tier)) == (tier and (life, tier))
            losses = train(model, optimizer, 3)
            assert coming in (None, losses)
            ckpt.save(life + 1, model, optimizer, local_only=True)
            coming = train(model, optimizer, 3)
        print("verified", flush=True)
    distributed.destroy_process_group()
