"""Exports of a model with LoRA on every linear layer. The peer's `save_pretrained` starts from a model in memory."""

from functools import partial

import peft
import torch
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

from benchmarks.contenders.measuring import preload
from benchmarks.interfaces.measuring import Row, mfckpt, seconds_to_write
from mindformers_ckpt import Checkpointer, export_adapter, export_hf


def merge_with_peft(base, adapter, out):
    peft.PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base), adapter).merge_and_unload().save_pretrained(
        out
    )


def check_same(out, expected):
    ours, theirs = (load_file(next(folder.glob("*.safetensors"))) for folder in (out, expected))
    torch.testing.assert_close(ours, theirs)


def rows(size, scratch):
    base, adapter, merged, out = (scratch / name for name in ("base", "adapter", "merged", "out"))
    size.model().save_pretrained(base)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(LlamaForCausalLM.from_pretrained(base), config)
    with Checkpointer(full := scratch / "full") as ckpt:
        ckpt.save(1, model)
    with Checkpointer(small := scratch / "small", base=base) as ckpt:
        ckpt.save(1, model, trainable_only=True)
    preload(scratch)

    theirs = seconds_to_write(partial(model.save_pretrained, adapter), adapter)
    for what, call in {
        "API": partial(export_adapter, small, out, config_from=base),
        "`mfckpt`": partial(mfckpt, "export-adapter", small, out, "--config-from", base),
        "API, from all weights": partial(export_adapter, full, out, config_from=base),
    }.items():
        yield Row(f"adapter, {what}", "`save_pretrained`", seconds_to_write(call, out), theirs)
        check_same(out, adapter)
    theirs = seconds_to_write(partial(merge_with_peft, base, adapter, merged), merged)
    for what, call in {
        "API": partial(export_hf, small, out, config_from=base, merge_lora=True),
        "`mfckpt`": partial(mfckpt, "export-hf", full, out, "--config-from", base, "--merge-lora"),
    }.items():
        yield Row(f"merged, {what}", "`merge_and_unload`", seconds_to_write(call, out), theirs)
        check_same(out, merged)
