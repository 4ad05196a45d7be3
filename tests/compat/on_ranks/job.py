"""One rank of a MindFormers job. It is started twice: first to be killed, and then to resume on other layouts."""

import importlib
import os
import pickle
import signal
import sys
from pathlib import Path

from tests.compat.on_ranks import cpu, parallel

parallel.install()
jobs = importlib.import_module("tests.compat.on_ranks.trainer")  # MindFormers can be imported only now

from mindformers_ckpt import CheckpointError  # noqa: E402
from mindformers_ckpt.callbacks import LossCallback, MaxLogitsMonitor, TrainerCallback, install  # noqa: E402

RESUMED_ON = ["uneven", "tp", "ep", "fsdp", "ddp", "pp", "interleaved"]
KILLED_AFTER = 2
LAST_STEP = KILLED_AFTER + len(RESUMED_ON)
NO_SAVES = {"enable_save": False}
RUN = {"save_path": "run", "load_path": "run", "save_interleaved_steps": 1, "remove_redundancy": True}
# With interleaving, MindFormers applies this to only one of the embedding's two copies, which then drift apart.
DRIFTING = {"weight_decay_exclude": ["*word_embeddings*"]}
EMBEDDING = "embedding.word_embeddings.weight"


class Kill(TrainerCallback):
    def on_step_begin(self, args, state, **kwargs):
        if state.global_step == KILLED_AFTER:
            os.kill(os.getpid(), signal.SIGKILL)


def record(name, value):
    Path(f"{name}.rank{cpu.RANK}.pickle").write_bytes(pickle.dumps(value))


def monitors(name):
    return [LossCallback(jsonl_path=f"{name}.loss.jsonl"), MaxLogitsMonitor(jsonl_path=f"{name}.logits.jsonl")]


def trained(*arguments, **options):
    trainer = jobs.build(*arguments, **options)
    trainer.train()
    return trainer


def own_embedding(trainer):
    weights = (weight for stage in trainer.model for weight in stage.get_parameters())
    return next(cpu.values_of(weight) for weight in weights if weight.name == EMBEDDING)


def first_start():
    record("library", install.__code__.co_filename)
    record("is_real", parallel.IS_REAL)
    record("unbroken", jobs.whole_state(trained(LAST_STEP, "pp", NO_SAVES)))
    record("stock.saved", own_embedding(trained(2, "interleaved", {"save_path": "stock"}, optimizer=DRIFTING)))
    install(overlap=True)
    record("ours.saved", own_embedding(trained(2, "interleaved", {"save_path": "ours"}, optimizer=DRIFTING)))
    trained(LAST_STEP, "interleaved", RUN, callbacks=[Kill()])


def second_start():
    install(overlap=True)
    for step, layout in enumerate(RESUMED_ON, KILLED_AFTER + 1):
        section = RUN | {"load_balanced": layout == "ddp"}
        trainer = trained(step, layout, section, seed=step, callbacks=monitors(layout))
    record("resumed", jobs.whole_state(trainer))
    resume_drifted_copies()
    skip_updates()


def resume_drifted_copies():
    """Each Trainer serves several loads, as it takes no step."""
    for layout, choices in (("interleaved", ["refuse"]), ("fsdp", ["refuse", "first"])):
        trainer = jobs.build(2, layout, NO_SAVES, seed=5, optimizer=DRIFTING)
        for root in ("stock", "ours"):
            for choice in choices:
                install(differing_copies=choice)
                for weight in trainer.optimizer.parameters:
                    cpu.assign(weight, cpu.values_of(weight) * 0)
                try:
                    trainer.train(root)
                    record(f"{root}.{layout}.{choice}", own_embedding(trainer))
                except CheckpointError as error:
                    record(f"{root}.{layout}.{choice}", str(error))


def skip_updates():
    install()
    trainer = jobs.build(4, "pp", NO_SAVES, training={"use_skip_step_on_nan": True}, callbacks=monitors("skipping"))
    trainer.overflows_at = (1, 2)
    trainer.train()
    record("last_rate", jobs.rates_used[-1])


if __name__ == "__main__":
    {"first": first_start, "second": second_start}[sys.argv[1]]()
