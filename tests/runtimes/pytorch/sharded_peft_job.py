"""One rank of a job that shards a tied model with two adapters, imports the active one, and saves what it trains."""

import sys
from pathlib import Path

import peft
import torch
import transformers
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from mindformers_ckpt import Checkpointer, load_hf_checkpoint


def with_adapter(base):
    config = peft.LoraConfig(r=2, use_dora=True, target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)


def main(base, folder):
    distributed.init_process_group("gloo")
    if distributed.get_rank() == 0:
        torch.manual_seed(0)
        expected = with_adapter(base)
        for weight in expected.parameters():
            weight.data += weight.requires_grad * torch.randn_like(weight) / 8
        expected.save_pretrained(folder / "expected")
    distributed.barrier()

    model = with_adapter(base)
    model.add_adapter("idle", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    layers = model.get_base_model().model.layers
    for number, layer in enumerate(layers):
        fully_shard(layer.self_attn.q_proj)
        layers[number] = fully_shard(checkpoint_wrapper(layer))
    fully_shard(model)
    load_hf_checkpoint(folder / "expected", model, base=base, exclude="*.idle.*")
    with Checkpointer(folder / "run", base=base) as ckpt:
        ckpt.save(1, model, trainable_only=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
