"""Under msrun with two ranks, each a host of its own: a restart from local steps, and one with a host replaced."""

import shutil
import sys
from pathlib import Path

from mindspore import communication, nn

from mindformers_ckpt import Checkpointer, renumber_layers
from tests.support.training import Stage, train_step, values


def build(rank, seed):
    stages = [renumber_layers(Stage(2, seed + rank), 2 * rank)]
    return stages, nn.AdamWeightDecay(stages[0].trainable_params(), learning_rate=0.01)


if __name__ == "__main__":
    communication.init("mccl")
    folder, rank, saved = Path(sys.argv[1]), communication.get_rank(), None
    for life, tier in enumerate([None, "local", "peer"]):
        if (tier, rank) == ("peer", 1):
            shutil.rmtree(folder / "host1")
        state, ckpt = build(rank, 10 * life), Checkpointer(folder / "root", local=folder / f"host{rank}", overlap=True)
        report = ckpt.resume(*state)
        assert (report and (report.step, report.tier, values(*state))) == (tier and (2 * life, tier, saved))
        for step in (2 * life + 1, 2 * life + 2):
            train_step(*state)
            ckpt.save(step, *state, local_only=step > 1)
        saved = values(*state)
        ckpt.wait()
        ckpt.close()
        print("verified")
