"""MindFormers' real Trainer on the stand-in card, under `install()`. Only its training step is replaced."""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.callbacks import install
from tests.compat.inside.main import StubFinder
from tests.runtimes.ascend.pipeline import Rank
from tests.support.ranks import run_ranks


def train(rank, steps, checkpoint):
    """Returns the step that the Trainer began at."""
    from mindformers.pynative.callback import LossCallback
    from mindformers.pynative.trainer.trainer import Trainer

    taken = []

    class CopyingTrainer(Trainer):
        def training_step(self, step):
            if step:
                rank.check_is_at(step)
            taken.append(step)
            rank.optimizer(step + 1)
            return 1.0, 1.0

    for stage in rank.stages:
        stage.to_empty = stage.init_states = lambda: None
    config = {
        "train_dataset": {"dataloader": {"type": "unused"}},
        "model": {"model_type": "unused", "architectures": "unused"},
        "optimizer": {"type": "AdamW"},
        "lr_scheduler": {"type": "unused"},
        "training": {"steps": steps, "global_batch_size": 2, "local_batch_size": 2},
        "checkpoint": checkpoint,
    }
    trainer = CopyingTrainer(
        config=config,
        model=rank.stages,
        train_dataset=ms.dataset.NumpySlicesDataset({"sample": np.arange(24)}, shuffle=False).batch(2),
        optimizer=rank.optimizer,
        lr_scheduler=lambda step: 0.1,
    )
    trainer.callback_handler.remove_callback(LossCallback)  # it needs a real model's config
    trainer.train()
    return taken[0]


def main():
    sys.meta_path.insert(0, StubFinder())
    install(overlap=True)
    first, second, third = (str(Path(name).absolute()) for name in ("first", "second", "third"))
    assert train(Rank(chunks=2), 2, {"save_path": first, "save_interleaved_steps": 1}) == 0

    def carry_on_with_four_ranks(group):
        rank = Rank(group.rank, pp=2, tp=2, dim=1)
        with Checkpointer(second, group=group) as ckpt:
            ckpt.resume(rank.stages, rank.optimizer, path=first)
            rank.check_is_at(2)
            rank.optimizer(3)
            ckpt.save(3, rank.stages, rank.optimizer, consumed_samples=6, global_batch_size=2)

    run_ranks(4, carry_on_with_four_ranks)
    assert train(Rank(chunks=4), 4, {"save_path": third, "load_path": second, "no_load_optim": False}) == 3
    print("resumed bit for bit")


if __name__ == "__main__":
    main()
