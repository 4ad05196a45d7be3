"""Stages and optimizer state are saved from the card, and resumed bit for bit on another layout."""

import pytest

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from tests.runtimes.ascend.pipeline import Rank
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("manner", ["background", "overlap", "blocking"])
def test_through_a_checkpointer(root, manner):
    def save(group):
        rank = Rank(group.rank, pp=2, tp=2)
        with Checkpointer(root, overlap=manner == "overlap", group=group) as ckpt:
            rank.optimizer(1)
            ckpt.save(1, rank.stages, rank.optimizer, blocking=manner == "blocking")
            rank.optimizer(2)

    def resume(group):
        rank = Rank(group.rank, tp=2, dim=1, chunks=4)
        with Checkpointer(root, group=group) as ckpt:
            assert ckpt.resume(rank.stages, rank.optimizer, balanced=manner == "overlap").step == 1
        rank.check_is_at(1)

    run_ranks(4, save)
    run_ranks(2, resume)


def test_through_the_callback(root):
    def train(group, steps, **layout):
        rank, state = Rank(group.rank, **layout), TrainerState(max_steps=steps, global_batch_size=4)
        callback = CheckpointCallback(root, 2, 1, auto_resume=True, overlap=True, group=group)
        handler = CallbackHandler([callback], model=rank.stages, optimizer=rank.optimizer)
        handler.on_train_begin(None, state)
        if first := state.global_step:
            rank.check_is_at(first)
        while state.global_step < steps:
            handler.on_step_begin(None, state)
            rank.optimizer(state.global_step + 1)
            state.advance()
            handler.on_step_end(None, state, loss=1.0)
        handler.on_train_end(None, state)
        return first

    assert run_ranks(2, lambda group: train(group, 2, pp=2)) == [0, 0]
    assert run_ranks(2, lambda group: train(group, 3, tp=2, dim=1)) == [2, 2]
