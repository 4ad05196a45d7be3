"""Runs under the peers' Python. `OUT BASE ADAPTER MERGED` writes the logits of each of the three folders."""

import sys

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

TOKENS = [3, 17, 42, 99, 5, 64, 8, 23]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logits(model):
    return model(torch.tensor([TOKENS])).logits[0].numpy()


if __name__ == "__main__":
    target, base, adapter, merged = sys.argv[1:]
    untuned = logits(model := load(base))
    np.savez(
        target, base=untuned, adapter=logits(PeftModel.from_pretrained(model, adapter)), merged=logits(load(merged))
    )
