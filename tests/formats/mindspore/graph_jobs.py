"""Writes tests/data/mindspore: `python -m tests.formats.mindspore.graph_jobs`, which takes a few minutes.

Each rank is a dry run on the stand-in card. MindSpore's compiler cuts the parameters and writes the strategy file, and
MindFormers' `CheckpointMonitor` saves them. No kernel runs, so a "step" adds a number to every tensor.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.formats.mindspore.values import BATCH_SIZE, JOBS, MOMENTS, WEIGHTS, values
from tests.runtimes.ascend.stand_in.building import build
from tests.support.environments import mindformers_path
from tests.support.paths import REPO
from tests.support.processes import environment


class Job(NamedTuple):
    data: int
    tensor: int
    stages: int = 1
    optimizer_shards: int = -1
    format: str = "ckpt"
    remove_redundancy: bool = False
    steps: tuple[int, ...] = (4,)
    strategy_format: str = "ckpt"
    frozen: str = ""  # the strategy file leaves such a weight out
    cuts_twice: bool = False  # two axes of the mesh cut one dim


KINDS = {
    "dp2_tp2": Job(2, 2, steps=(2, 4)),
    "pp2_dp2_tp2_deduplicated": Job(2, 2, stages=2, format="safetensors", remove_redundancy=True),
    "dp4_tp2_partly_sharded": Job(4, 2, optimizer_shards=2, remove_redundancy=True, cuts_twice=True),
    "dp4_tp2_json": Job(4, 2, strategy_format="json", cuts_twice=True),
    "pp2": Job(1, 1, stages=2),
    "tp2_frozen": Job(1, 2, format="safetensors", strategy_format="json", frozen="blocks.0.up"),
}


def network(job):
    import mindspore as ms
    from mindspore import nn, ops

    class Block(nn.Cell):
        def __init__(self, number):
            super().__init__()
            for name in ("up", "bias", "down", "gain"):
                setattr(self, name, ms.Parameter(values(f"blocks.{number}.{name}"), name=name))
            data, tensor = job.data, job.tensor
            self.widen = ops.MatMul().shard(((data, 1), (1, tensor)))
            self.add = ops.Add().shard(((data, tensor), (tensor,)))
            self.narrow = ops.MatMul().shard(((data, tensor), (tensor, 1)))
            self.scale = ops.Mul().shard(((data, 1), (1,)))
            if job.cuts_twice and number:
                mesh = ms.Layout((2, data // 2, tensor), ("a", "b", "c"))
                self.widen = ops.MatMul().shard((mesh("b", "None"), mesh("None", ("c", "a"))))
                self.add = ops.Add().shard((mesh("b", ("c", "a")), mesh(("c", "a"))))

        def construct(self, x):
            return self.scale(self.narrow(self.add(self.widen(x, self.up), self.bias), self.down), self.gain)

    class Network(nn.Cell):
        @ms.lazy_inline
        def __init__(self):
            super().__init__()
            self.blocks = nn.CellList([Block(0), Block(1)])
            for stage, block in enumerate(self.blocks if job.stages > 1 else ()):
                block.pipeline_stage = stage

        def construct(self, x):
            return self.blocks[1](self.blocks[0](x)).sum()

    return Network()


def run_rank(job, output, rank, lists_frozen):
    """With `lists_frozen`, this only compiles, for a second set of strategy files."""
    sys.modules["hccl"] = SimpleNamespace(sys_version=SimpleNamespace(__sys_version__="0.0"))  # a part of CANN
    import mindspore as ms
    from mindformers.core.callback.callback import CheckpointMonitor
    from mindspore import nn

    ms.set_context(mode=ms.GRAPH_MODE)
    ms.communication.init()
    ms.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel",
        full_batch=True,
        pipeline_stages=job.stages,
        enable_parallel_optimizer=True,
        parallel_optimizer_config={
            "parallel_optimizer_threshold": 0,
            "optimizer_weight_shard_size": job.optimizer_shards,
        },
        strategy_ckpt_config={
            "save_file": f"{output}/{'full_' * lists_frozen}strategy/ckpt_strategy_rank_{rank}.{job.strategy_format}",
            "only_trainable_params": not lists_frozen,
        },
    )
    model = network(job)
    for weight in model.get_parameters():
        weight.requires_grad = weight.name != job.frozen
    optimizer = nn.AdamWeightDecay(model.trainable_params())
    for moment in (*optimizer.moments1, *optimizer.moments2):
        moment.set_data(ms.Tensor(values(moment.name)))
    wrapped = nn.PipelineCell(model, 2) if job.stages > 1 else model
    trainer = nn.TrainOneStepCell(wrapped, optimizer)
    if job.stages > 1:
        trainer = nn.wrap.cell_wrapper._TrainGradAccuStepCell(wrapped, optimizer)
    trainer.set_train().compile(ms.Tensor(np.ones((BATCH_SIZE, 8), "float32")))
    if lists_frozen:
        return
    monitor = CheckpointMonitor(
        "toy",
        output,
        checkpoint_format=job.format,
        remove_redundancy=job.remove_redundancy,
        global_batch_size=BATCH_SIZE,
    )
    os.makedirs(f"{output}/checkpoint/rank_{rank}", exist_ok=True)
    for last, step in zip((0, *job.steps), job.steps, strict=False):
        for tensor in trainer.get_parameters():
            if tensor.name in WEIGHTS | MOMENTS:
                tensor.assign_value(ms.Tensor(tensor.asnumpy() + 1000 * (step - last)))
        optimizer.global_step.assign_value(ms.Tensor([step], ms.int32))
        progress = {"cur_step_num": step, "cur_epoch_num": step // 2, "batch_num": 2}
        monitor.save_checkpoint(SimpleNamespace(**progress, optimizer=optimizer, train_network=trainer, net_outputs=0))


def main(kinds):
    with tempfile.TemporaryDirectory() as scratch:
        variables = build(scratch) | {"MS_SIMULATION_LEVEL": "0", "PYTHONPATH": f"{REPO}:{mindformers_path('1.9.0')}"}
        for kind in kinds:
            job = KINDS[kind]
            shutil.rmtree(JOBS / kind, ignore_errors=True)
            size = job.data * job.tensor * job.stages
            for rank, full in [*((rank, "") for rank in range(size)), *[(0, "1")] * bool(job.frozen)]:
                own = environment(**variables, RANK_SIZE=str(size), RANK_ID=str(rank), GRAPH_JOB=kind, FULL=full)
                subprocess.run([sys.executable, "-m", __spec__.name], cwd=scratch, env=own, check=True)


if __name__ == "__main__":
    if kind := os.environ.get("GRAPH_JOB"):
        run_rank(KINDS[kind], str(JOBS / kind), int(os.environ["RANK_ID"]), bool(os.environ["FULL"]))
    else:
        main(sys.argv[1:] or KINDS)
