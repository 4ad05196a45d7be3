"""Loading one DCP folder, with a model and its optimizer, by DCP and by this library."""

import time
import warnings
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from mindformers_ckpt import load_checkpoint

_ROUNDS = 3


def build(layers, width):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    return model, torch.optim.AdamW(model.parameters())


def load_with_dcp(folder, model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


def compare(scale, scratch):
    """The optimizer has its state already, so that DCP is spared the step with which it would make room for it."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    print("| Tensors | Size (MB) | DCP (s) | Ours (s) |\n|---|---|---|---|")
    for layers, width in ((3 * scale, 2048), (500, 64)):
        model, optimizer = build(layers, width)
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=(folder := scratch / str(layers)))
        expected = model[-1].weight.clone()
        seconds = {load_with_dcp: [], load_checkpoint: []}
        for load in [*seconds] * _ROUNDS:
            nn.init.zeros_(model[-1].weight)
            began = time.perf_counter()
            load(folder, model, optimizer)
            seconds[load].append(time.perf_counter() - began)
            assert torch.equal(model[-1].weight, expected)
        megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
        print(
            f"| {8 * layers} | {megabytes:.0f} | " + " | ".join(f"{median(own):.3f}" for own in seconds.values()) + " |"
        )
