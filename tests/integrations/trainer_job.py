"""One rank of a job of Transformers' Trainer."""

import os
import signal
import sys
import time

import peft
import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, Trainer
from transformers.trainer_utils import get_last_checkpoint

from mindformers_ckpt.integrations.transformers import install
from tests.integrations.forking import serve

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


class Subclass(Trainer):
    """It overrides what TRL's trainers do."""

    largest_batch = 8

    def training_step(self, model, inputs, *arguments, **keywords):
        if self.args.auto_find_batch_size and len(inputs["input_ids"]) > self.largest_batch:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(model, inputs, *arguments, **keywords)

    def train(self, *arguments, **keywords):
        return super().train(*arguments, **keywords)

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)


class Script(transformers.TrainerCallback):
    def __init__(self, report, kill_at=None, sigterm_at=None, scores=None):
        self.trainer, self.began = None, 0.0
        self._report, self._kill_at, self._sigterm_at, self._scores = report, kill_at, sigterm_at, scores
        self._times, self._sums = {}, {}

    def on_train_begin(self, args, state, control, **_):
        self._report(first_step=state.global_step + 1, began=self.began, load_seconds=time.perf_counter() - self.began)

    def on_step_end(self, args, state, control, model, **_):
        step, self._times[state.global_step] = state.global_step, time.perf_counter()
        if self._scores:
            self._sums[step] = sum(weights_of(model))
        self._report(times=self._times, sums=self._sums)
        if step == self._sigterm_at and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if step == self._kill_at:
            if hasattr(self.trainer, "checkpoint_callback"):
                self.trainer.checkpoint_callback.checkpointer.wait()
            self.trainer.accelerator.wait_for_everyone()
            os.kill(os.getpid(), signal.SIGKILL)

    def score(self, _):
        return {"score": self._scores[self.trainer.state.global_step - 1]}


def allow_fsdp_on_the_cpu():
    """accelerate takes up an FSDP plugin only on cards. All that it then does also works on gloo."""
    construct = AcceleratorState.__init__

    def construct_with_fsdp(self, *arguments, fsdp_plugin=None, **keywords):
        construct(self, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = construct_with_fsdp


def weights_of(model):
    weights = (tensor for _, tensor in sorted(model.state_dict().items()))
    whole = (weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in weights)
    return torch.cat([weight.flatten() for weight in whole]).tolist()


def train(report, folder, ours=None, resume=None, lora=False, model=None, arguments=None, **script):
    """`ours` are the options of `install`, or None for a stock job. A step has 8 samples on any number of ranks."""
    if ours is not None:
        install(**ours)
    allow_fsdp_on_the_cpu()
    transformers.set_seed(0)
    network = LlamaForCausalLM(LlamaConfig(**SIZES | (model or {})))
    if added_tokens := script.pop("added_tokens", None):
        network = LlamaForCausalLM.from_pretrained(added_tokens["base"])
        with torch.random.fork_rng():
            torch.manual_seed(added_tokens["seed"])
            network.resize_token_embeddings(SIZES["vocab_size"] + 4, mean_resizing=False)
    if batch_norm := script.pop("batch_norm", False):
        network.model.norm = torch.nn.BatchNorm1d(8)  # over the positions
    if lora:
        options = {"r": 2, "target_modules": ["q_proj", "v_proj"]} | (lora if isinstance(lora, dict) else {})
        network = peft.get_peft_model(network, peft.LoraConfig(**options))
    if prompt := script.pop("prompt", None):
        config = peft.get_peft_config({"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, **prompt})
        network = peft.get_peft_model(network, config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (40, 8))]
    usual = {"max_steps": 12, "save_steps": 3, "learning_rate": 0.01, "warmup_steps": 2, "logging_steps": 1}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "log_level": "error"}
    batch = {"per_device_train_batch_size": 8 // int(os.environ.get("WORLD_SIZE", 1))}
    args = transformers.TrainingArguments(folder, **usual | quiet | batch | (arguments or {}))
    save_to, Subclass.largest_batch = script.pop("save_model", None), script.pop("largest_batch", 8)
    watcher = Script(report, **script)
    trainer = watcher.trainer = Subclass(
        network, args, train_dataset=rows, eval_dataset=rows[:4], compute_metrics=watcher.score, callbacks=[watcher]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.accelerator.free_memory = lambda: None  # a collection of garbage, which only takes time
    watcher.began = time.perf_counter()
    trainer.train(get_last_checkpoint(folder) if resume == "last" else resume)
    if save_to:
        trainer.save_model(save_to)
    state = trainer.state
    report(step=state.global_step, best=state.best_model_checkpoint, logged=[log["step"] for log in state.log_history])
    if batch_norm:
        report(normalised_batches=int(trainer.model.get_base_model().model.norm.num_batches_tracked))
    if not model or "hidden_size" not in model:  # those of a benchmark are too many
        report(weights=weights_of(trainer.model))


if __name__ == "__main__":
    sys.modules["deepspeed"] = None  # or accelerate would take seconds to import it on every rank
    serve(train)
