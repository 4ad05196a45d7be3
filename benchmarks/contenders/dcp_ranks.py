"""Loads on other layouts with PyTorch DCP: four processes over gloo, and DTensors."""

import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

from benchmarks import workloads
from benchmarks.contenders.in_step import LAYERS, REPEATS, SAVED, TARGETS, timed_together
from benchmarks.contenders.measuring import preload, report
from benchmarks.contenders.pytorch_dcp import tensor


def latest_clock():
    dist.all_reduce(clock := torch.tensor([time.time()], dtype=torch.float64), dist.ReduceOp.MAX)
    return clock.item()


def shards(specs, pp, tp, rank):
    mesh = init_device_mesh("cpu", (pp, tp), mesh_dim_names=("pp", "tp"))["tp"] if tp > 1 else None
    state, pairs = {}, []
    for number, spec in enumerate(specs):
        if part := workloads.local_part(spec, LAYERS, pp, tp, rank):
            array = workloads.values(spec, number)[part].copy()
            pairs.append((local := tensor(array), array))
            placement = Replicate() if spec.tp_dim is None else Shard(spec.tp_dim)
            state[spec.name] = local if mesh is None else DTensor.from_local(local, mesh, [placement])
    return state, pairs


def run(rank, workload, folder):
    torch.set_num_threads(1)  # four processes share two cores
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=4)
    specs, step, results = workloads.parse(workload), folder / "step", defaultdict(list)
    dcp.save(shards(specs, *SAVED, rank)[0], checkpoint_id=step)
    for target, (pp, tp) in TARGETS.items():
        state, pairs = shards(specs, pp, tp, rank)

        def load(state=state, alone=pp * tp == 1):
            if state:
                dcp.load(state, checkpoint_id=step, no_dist=alone)

        for _ in range(REPEATS + 1):
            for local, _ in pairs:
                local.zero_()
            preload(step)
            dist.all_reduce(seconds := torch.tensor([timed_together(latest_clock, load)]), dist.ReduceOp.MAX)
            results[target].append(seconds.item())
            assert all(np.array_equal(local.numpy(), array) for local, array in pairs)
    if rank == 0:
        report(results)
    dist.destroy_process_group()


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True)
    torch.multiprocessing.spawn(run, (sys.argv[1], Path(sys.argv[2])), nprocs=4)
