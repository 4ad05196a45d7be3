"""The stock Trainer first, since hooking it up cannot be undone."""

import json
import os
import signal
import sys
from functools import partial
from importlib import import_module
from unittest.mock import patch

import mindformers
import mindspore as ms
import numpy as np
from mindformers.pynative.callback import CallbackHandler, TrainerCallback
from mindformers.pynative.trainer import TrainerState
from safetensors.numpy import save_file

from mindformers_ckpt import open_checkpoint
from mindformers_ckpt.callbacks import CheckpointCallback, DropIn, LossCallback, MaxLogitsMonitor, install
from tests.compat.inside.jobs import (
    IS_NEWEST,
    IS_OLDEST,
    CpuTrainer,
    Half,
    Trainer,
    build,
    error_of,
    train,
    without_stock_loss_callback,
)

NO_SAVES = {"enable_save": False}


def stock(*args, **kwargs):
    return without_stock_loss_callback(build(*args, **kwargs))


def steps_in(root):
    return sorted(int(folder.name[-8:]) for folder in root.glob("iteration_*"))


def unbroken(folder):
    return train(stock(9, NO_SAVES))


def real_handler(folder):
    stages = [Half("first", 0), Half("second", 1)]
    ours = [LossCallback(jsonl_path=folder / "log.jsonl"), CheckpointCallback(folder / "root", 5, 2, True, True)]
    handler = CallbackHandler([*ours, MaxLogitsMonitor(jsonl_path=folder / "log.jsonl")], model=stages)
    state = TrainerState(max_steps=3, global_batch_size=4)
    handler.on_train_begin(None, state)
    for state.global_step in (1, 2, 3):
        for event in (handler.on_epoch_begin, handler.on_step_begin, handler.on_epoch_end):
            event(None, state)
        handler.on_step_end(None, state, loss=ms.Tensor(2.0), grad_norm=None)
    handler.on_train_end(None, state)
    monitor = sys.modules.get("mindformers.pynative.tools.monitor_utils")
    return {
        "steps": steps_in(folder / "root"),
        "names": sorted(open_checkpoint(folder / "root").names()),
        "upkeep": [[stage.bias_updates, stage.logit_resets] for stage in stages],
        "lines": len((folder / "log.jsonl").read_text().splitlines()),
        "monitor": monitor and dict(monitor.get_monitor_data_tracker().data),
    }


def throughput_of_a_real_config(folder):
    config = import_module("mindformers.parallel_core.transformer_config").TransformerConfig(
        num_layers=2, num_attention_heads=2, hidden_size=64, seq_length=16, vocab_size=128
    )
    stage, state = Half("only", 0), TrainerState(global_step=1, global_batch_size=4)
    stage.get_gpt_transformer_config = lambda: config
    LossCallback().on_step_end(None, state, model=[stage], loss=1.0)
    counting = import_module("mindformers.models.utils")
    shape = counting.convert_transformer_config_to_args_for_tflops(config)
    return [state.total_flops, counting.num_floating_point_operations(shape, 4)]


def our_callback_in_the_stock_trainer(folder):
    def ours(**options):
        return [CheckpointCallback(folder, async_save=True, save_interleaved_steps=3, **options)]

    runs = {"first": train(stock(4, NO_SAVES, callbacks=ours()))}
    runs["stock_loader"] = train(stock(6, {**NO_SAVES, "load_path": folder}, seed=1))
    resuming = stock(9, NO_SAVES, seed=1, callbacks=ours(auto_resume=True))
    runs["our_loader"] = error_of(resuming.train) if IS_NEWEST else train(resuming)
    return runs


def stock_saves(folder):
    """As one stage: with several on one card, 2.0.0 writes a weight to both of its files."""
    return train(stock(4, {"save_path": folder}, split=False))


def stock_saves_an_adapter(folder):
    train(stock(2, {"save_path": folder / "base"}))
    section = {"save_path": folder / "adapter", "base_load_path": folder / "base", "save_trainable_only": True}
    with patch("tests.compat.inside.jobs.Half", adapted_half):
        trainer = stock(2, {**section, "base_load_path": str(folder / "base")})
        trainer.train()
    return [stage.weight.asnumpy().tolist() for stage in trainer.model]


def adapted_half(name, seed):
    half = Half(name, seed)
    if name == "second":
        half.weight.name = "second.lora_a"
    else:
        half.weight.requires_grad = False
    return half


def refusals(folder):
    found = {"option": error_of(lambda: install(overlapp=True))}
    with patch.object(mindformers, "__version__", "2.2.0"):
        found["release"] = error_of(install)
    with patch.object(Trainer, "_load_checkpoint", lambda self, path: None):
        found["signature"] = error_of(install)
    with patch.object(Trainer, "train", lambda self, checkpoint_path=None, mode="pretrain": None):
        found["unused"] = error_of(install)
    return found


def yaml_entry(folder):
    """Nothing is hooked up yet when this Trainer is built."""
    (folder / "shim.py").write_text("from mindformers_ckpt.callbacks import DropIn\n")
    entries = [
        {"type": "DropIn", "auto_register": "shim.DropIn", "keep_every": 2},
        {"type": "LossCallback", "jsonl_path": str(folder / "log.jsonl")},
    ]
    section = {"save_path": folder / "root", "save_interleaved_steps": 1, "save_max": 1}
    with patch.dict(os.environ, REGISTER_PATH=str(folder)):
        run = train(build(5, section, yaml_callbacks=entries))
    logged = [json.loads(line)["step"] for line in (folder / "log.jsonl").read_text().splitlines()]
    return {**run, "steps": steps_in(folder / "root"), "format": open_checkpoint(folder / "root").format, "log": logged}


class Listing(TrainerCallback):
    def on_train_begin(self, args, state, **kwargs):
        callbacks = self.trainer.callback_handler.callbacks
        self.seen = [f"{type(one).__module__.partition('.')[0]}.{type(one).__name__}" for one in callbacks]


def hooked_up(folder):
    install()
    install()
    section = {"save_path": folder, "load_path": folder, "save_interleaved_steps": 2, "save_max": 2, "prefix": "toy"}
    section["async_save"] = True
    listing, monitors = Listing(), [] if IS_OLDEST else [{"type": "MaxLogitsMonitor", "step_interval": 2}]
    listing.trainer = first = build(5, section, callbacks=[listing], yaml_callbacks=monitors)
    runs = {"first": train(first), "callbacks": listing.seen, "kept": steps_in(folder)}
    runs["upkeep"] = [] if IS_OLDEST else [[stage.bias_updates, stage.logit_resets] for stage in first.model]
    runs["files"] = sorted(file.name for file in folder.glob("*5/*.safetensors"))
    runs["second"] = train(build(7, section, seed=1))
    runs["third"] = train(build(9, section, seed=2))
    runs["finished"] = train(build(9, section, seed=3))
    runs["kept_at_last"] = steps_in(folder)
    return runs


def shuffled_data(folder):
    section = {"save_path": folder, "load_path": folder}
    runs = [train(build(steps, section, shuffle=True))["losses"] for steps in (4, 8, 14)]
    return {"parts": runs, "unbroken": train(build(14, NO_SAVES, shuffle=True))["losses"]}


def from_a_stock_checkpoint(folder):
    return train(build(9, {**NO_SAVES, "load_path": folder.parent / "stock_saves"}, seed=1))


def from_a_stock_adapter(folder):
    source = folder.parent / "stock_saves_an_adapter"
    section = {**NO_SAVES, "load_path": source / "adapter", "base_load_path": source / "base"}
    with patch("tests.compat.inside.jobs.Half", adapted_half):
        trainer = build(2, section, seed=1, callbacks=[DropIn(load_exclude=["second.weight"])])
        trainer.train()
    return [stage.weight.asnumpy().tolist() for stage in trainer.model]


def batch_size_change(folder):
    section = {"save_path": folder, "load_path": folder}
    train(build(4, section))
    run = train(build(3, section, batch=8, seed=1))
    return {**run, "saved": [open_checkpoint(folder).step, open_checkpoint(folder).consumed_samples]}


def master_weights(folder):
    section = {"save_path": folder / "root", "load_path": folder / "root"}
    with patch("tests.compat.inside.jobs.Half", partial(Half, dtype=ms.float16)):
        runs = {"parts": [train(build(steps, section, seed=seed))["losses"] for seed, steps in enumerate((3, 6))]}
        runs["unbroken"] = train(build(6, NO_SAVES))["losses"]
        fresh = build(0, {**NO_SAVES, "load_path": folder / "root", "no_load_optim": True}, seed=2)
        fresh.train()
    stored = open_checkpoint(folder / "root").read("first.weight")
    return {**runs, "refreshed": bool((fresh.optimizer.fp32_params[0].asnumpy() == stored).all())}


def from_hugging_face(folder):
    weights = {f"model.{name}.weight": np.full((4, 4), n, "f4") for n, name in enumerate(["first", "second"], 1)}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    rules = [{"hf": f"model.{name}.weight", "name": f"{name}.weight"} for name in ("first", "second")]
    section = {**NO_SAVES, "load_path": folder, "no_load_optim": True}
    trainer = build(0, section, yaml_conversion={"family": "none", "rules": rules})
    trainer.train()
    return [float(weight.mean()) for weight in trainer.whole.trainable_params()]


def ramp_up(folder):
    section, ramp = {"save_path": folder, "load_path": folder}, {"rampup_batch_size": [2, 2, 12]}
    parts = [train(build(steps, section, batch=6, training=ramp)) for steps in (4, 9)]
    return {"parts": parts, "unbroken": train(build(9, NO_SAVES, batch=6, training=ramp))}


def other_starts(folder):
    train(build(3, {"save_path": folder / "a"}, rate=0.5))
    configured = build(3, {**NO_SAVES, "load_path": folder / "a"}, rate=0.25)
    weights_only = build(0, {"save_path": folder / "b", "no_load_optim": True}, seed=1)
    runs = {"full": train(configured), "weights_only": train(weights_only, checkpoint_path=str(folder / "a"))}
    stored = open_checkpoint(folder / "a").read("second.weight")
    runs["weights_loaded"] = bool((weights_only.whole.second.weight.asnumpy() == stored).all())
    runs["rate"] = float(configured.optimizer.learning_rate)
    runs["missing"] = error_of(build(1, {"save_path": folder / "c", "load_path": folder / "typo"}).train)
    runs["occupied"] = error_of(build(1, {"save_path": folder / "a"}).train)
    return runs


def skipped_data(folder):
    section = {"save_path": folder / "run", "load_path": folder / "run"}

    def run(steps, skipped, **options):
        trainer = build(steps, section, callbacks=[DropIn(skipped_samples=skipped)], **options)
        return train(trainer) | {"position": [trainer.state.global_step, trainer.state.skipped_samples]}

    runs = [run(2, 0), run(3, 8), run(4, 8), run(3, 0, batch=8)]
    fresh = train(build(1, NO_SAVES, callbacks=[DropIn(skipped_samples=8)]))
    return {"runs": runs, "fresh": fresh, "odd": error_of(lambda: run(4, 9))}


class Terminate(TrainerCallback):
    def on_step_begin(self, args, state, **kwargs):
        if state.global_step == 2:
            signal.raise_signal(signal.SIGTERM)


def sigterm(folder):
    section = {"save_path": folder, "load_path": folder}
    trainers = build(9, section, callbacks=[Terminate()]), build(9, section, seed=1)
    return [train(trainer) | {"was_stopped": trainer.state.was_stopped} for trainer in trainers]


def own_callbacks(folder):
    listing = Listing()
    ours = [CheckpointCallback(folder, save_interleaved_steps=1), LossCallback(), listing]
    listing.trainer = build(2, {"save_path": folder, "load_path": folder}, callbacks=ours)
    train(listing.trainer)
    resumed = train(build(3, {"save_path": folder, "load_path": folder}, callbacks=[CheckpointCallback(folder)]))
    return {"callbacks": listing.seen, "steps": steps_in(folder), "resumed_at": resumed["step"]}


def own_callback_with_other_options(folder):
    section = {"save_path": folder, "save_interleaved_steps": 1, "save_max": 4}
    rules = {"qkv": "blocks"}
    train(build(5, section, callbacks=[CheckpointCallback(folder, 1), DropIn(keep_every=2)], yaml_conversion=rules))
    conflict = build(5, section, callbacks=[CheckpointCallback(folder, keep_every=3), DropIn(keep_every=2)])
    return [steps_in(folder), open_checkpoint(folder).extra["hf_conversion"]["qkv"], error_of(conflict.train)]


def advice_followed(folder):
    """For each of the drop-in's refusals: its text, and then the steps that are saved once its advice is followed."""
    stock_kind = import_module("mindformers.pynative.callback").CheckpointCallback
    cases = {
        "one place": [
            [CheckpointCallback(folder / "one place", keep_every=3), DropIn(keep_every=2)],
            [DropIn(keep_every=2)],
        ],
        "second": [
            [kind(str(folder / "other"), save_interleaved_steps=2)] for kind in (stock_kind, CheckpointCallback)
        ],
    }
    results = {}
    for name, (refused, advised) in cases.items():
        section = {"save_path": folder / name, "save_interleaved_steps": 1, "save_max": 1}
        results[name] = error_of(build(3, section, callbacks=refused).train)
        train(build(3, section, callbacks=advised))
    saved = {name: steps_in(folder / name) for name in (*cases, "other")}
    resuming = CheckpointCallback(folder.parent / "our_callback_in_the_stock_trainer", auto_resume=True)
    return results, saved, train(build(9, NO_SAVES, seed=1, callbacks=[resuming]))


def subclass_with_its_own_loader(folder):
    trainer = build(1, NO_SAVES)
    trainer.__class__ = type("Custom", (CpuTrainer,), {"_load_checkpoint": lambda *args: None})
    return error_of(trainer.train)


SCENARIOS = [
    *(unbroken, real_handler, our_callback_in_the_stock_trainer, stock_saves, refusals),
    *([stock_saves_an_adapter, throughput_of_a_real_config] if IS_NEWEST else []),
    *(yaml_entry, hooked_up, shuffled_data, from_a_stock_checkpoint, batch_size_change, other_starts, sigterm),
    *(skipped_data, advice_followed),
    *(from_hugging_face, own_callbacks, own_callback_with_other_options, subclass_with_its_own_loader),
    *([] if IS_OLDEST else [master_weights]),
    *([from_a_stock_adapter, ramp_up] if IS_NEWEST else []),
]
