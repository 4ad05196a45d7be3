"""Runs under the peers' Python: `OUT BASE ADAPTER MERGED` writes the logits of the adapter on its base, and merged."""

import sys

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

TOKENS = [3, 17, 42, 99, 5, 64, 8, 23]

if __name__ == "__main__":
    target, base, adapter, merged = sys.argv[1:]
    models = {
        name: AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for name, folder in [("adapter", base), ("merged", merged)]
    }
    models["adapter"] = PeftModel.from_pretrained(models["adapter"], adapter)
    with torch.no_grad():
        np.savez(target, **{name: model(torch.tensor([TOKENS])).logits[0].numpy() for name, model in models.items()})
