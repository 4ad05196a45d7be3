"""Trains a pipeline and saves in the background. Started again, on any layout, it carries on.

python train.py out --virtual-stages 1
msrun --worker_num=2 --local_worker_num=2 --join=True train.py out --virtual-stages 2
"""

import argparse
import os
import signal
from pathlib import Path

from mindspore import nn
from pipeline import Pipeline
from transformer import batch

from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, LossCallback, TrainerState

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path)
parser.add_argument("--virtual-stages", type=int, default=1, help="stages on each rank")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--save-every", type=int, default=2, help="steps between saves to the output folder")
parser.add_argument("--memory", help="a folder on tmpfs, such as /dev/shm/run, to save every step to")
parser.add_argument("--die-in", type=int, help="a step in which to be killed, to try out a restart")
args = parser.parse_args()

pipeline = Pipeline(args.virtual_stages)
optimizer = nn.AdamWeightDecay(pipeline.weights(), learning_rate=0.01, weight_decay=0.01)

callbacks = [
    LossCallback(jsonl_path=args.output / "losses.jsonl"),
    CheckpointCallback(
        args.output / "checkpoints",
        save_interleaved_steps=args.save_every,
        async_save=True,
        auto_resume=True,
        local_path=args.memory,
        local_interval_steps=1 if args.memory else None,
    ),
]
handler = CallbackHandler(callbacks, model=pipeline.stages, optimizer=optimizer)
state = TrainerState(max_steps=args.steps, global_batch_size=8)

handler.on_train_begin(args, state)  # loads the latest checkpoint, if any, into the stages, the optimizer and `state`
while state.global_step < state.max_steps:
    handler.on_step_begin(args, state)
    position = state.consumed_samples + state.skipped_samples
    loss, gradients = pipeline.forward_and_backward(*batch(position, state.global_batch_size))
    optimizer(gradients)
    state.advance()
    if state.global_step == args.die_in:
        os.kill(os.getpid(), signal.SIGKILL)
    handler.on_step_end(args, state, loss=loss)  # logs, and saves when it is time or on SIGTERM
handler.on_train_end(args, state)  # saves the last step, and waits for it
