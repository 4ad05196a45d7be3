"""Rank 0's work in the same simulated job, by MindFormers 2.1.0's planner, with its collectives replayed."""

import logging
import sys
import time
from pathlib import Path

from mindformers.checkpoint import fully_parallel, layout_adapter, metadata, sharded_tensor
from mindformers.checkpoint.utils import FileType

from benchmarks.contenders.measuring import memory, report, timed
from benchmarks.simulated_job import STAGES, stage_mesh, stage_tensors

logging.disable(logging.WARNING)


def stage_layouts(stage, ranks):
    mesh, rank_list = stage_mesh(stage, ranks)
    common = {"device_matrix": mesh, "alias_name": ("fsdp", "tp"), "rank_list": rank_list, "type": "Float32"}
    return {name: {**common, "tensor_map": cut, "full_shape": shape} for name, shape, cut in stage_tensors(stage)}


def replay_other_ranks(ranks):
    stages, size = [stage_layouts(stage, ranks) for stage in range(STAGES)], ranks // STAGES
    # Every rank sends its names, and the first of each stage the layouts too.
    sent = [({rank: list(stages[rank // size])}, {} if rank % size else stages[rank // size]) for rank in range(ranks)]

    def gather_object(_own, received, dst=0):
        received[:] = sent

    layout_adapter.gather_object = gather_object
    layout_adapter.get_current_layout = lambda _network: {"0": stages[0]}
    layout_adapter.DTensor = type("DTensor", (), {})
    for module in (layout_adapter, fully_parallel, metadata, sharded_tensor):
        module.get_group_size = module.get_real_group_size = lambda: ranks


def main():
    ranks, root = int(sys.argv[1]), Path(sys.argv[2])
    path = root / "iteration_00000001" / "metadata.json"
    path.parent.mkdir(parents=True)
    replay_other_ranks(ranks)
    start = time.perf_counter()
    shards = sharded_tensor.get_all_sharded_tensor_on_rank0(None)
    assignment = fully_parallel._compute_balanced_assignment_on_rank0(shards, ranks)[1]
    plan = fully_parallel.BalancedShardPlan(total_files_num=len(assignment), full_assignment=assignment)
    fully_parallel.save_balanced_metadata(str(root), 1, "checkpoint", [(plan, FileType.MODEL, None)], shards)
    seconds = time.perf_counter() - start
    del shards, assignment, plan
    results = {
        "plan": seconds,
        "index_bytes": path.stat().st_size,
        "open": timed(lambda: metadata.load_metadata(str(path))),
    }
    report({name: [value] for name, value in {**results, "peak_memory": memory("VmHWM")}.items()})


if __name__ == "__main__":
    main()
