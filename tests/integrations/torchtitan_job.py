"""One rank of a torchtitan job."""

import os
import signal
import time

import torch

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.integrations.torchtitan import install
from tests.integrations import torchtitan_on_cpu
from tests.integrations.forking import serve
from tests.project.run_page import marked_blocks
from tests.support.paths import REPO


def train(report, folder, model="llama", sizes=None, steps=12, layout=(1, 1, 1), checkpoint=None, ours=None, **script):
    """`layout` is the degrees of PP, TP and EP. `ours` are the options of `install`, or None for a stock job."""
    config = torchtitan_on_cpu.configure(folder, model, **sizes or {})
    config.training.steps, parallelism = steps, config.parallelism
    parallelism.pipeline_parallel_degree, parallelism.tensor_parallel_degree, parallelism.expert_parallel_degree = (
        layout
    )
    config.checkpoint = type(config.checkpoint)(enable=checkpoint is not None, **checkpoint or {})
    if ours is not None:
        install(**ours)
    trainer = torchtitan_on_cpu.build(config)
    if script.get("go_back"):
        go_back(trainer)
    elif config.checkpoint.create_seed_checkpoint:
        trainer.checkpointer.save(curr_step=0, last_step=True)
    else:
        watch(trainer, report, script.get("kill_at"), script.get("sigterm_at"))
        trainer.train()
    trainer.close()
    report(step=trainer.step)


def go_back(trainer):
    ((_, code),) = marked_blocks(REPO / "docs/recipes/way-back.md", "run by")
    exec(code, {"trainer": trainer, "Checkpointer": Checkpointer})


def watch(trainer, report, kill_at, sigterm_at):
    losses, rates, times, load = {}, {}, {}, trainer.checkpointer.load

    def timed_load(step):
        began = time.perf_counter()
        load(step)
        report(began=began, load_seconds=time.perf_counter() - began, first_step=trainer.step + 1)

    def log(step, loss, *_, **__):
        losses[step], rates[step] = loss, trainer.optimizers.optimizers[0].param_groups[0]["lr"]
        times[step] = time.perf_counter()
        report(losses=losses, rates=rates, times=times)
        if step == sigterm_at and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if step == kill_at:
            trainer.checkpointer.maybe_wait_for_saving()
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.checkpointer.load, trainer.metrics_processor.log = timed_load, log


if __name__ == "__main__":
    serve(train)
