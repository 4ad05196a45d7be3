"""A PyTorch job carries on from the rank folders of a graph-mode MindSpore job."""

import numpy as np
import torch

from mindformers_ckpt import Checkpointer
from tests.formats.mindspore.values import JOBS, WEIGHTS, values


def test_weights_moments_and_the_step_arrive(root):
    model = torch.nn.Module()
    shapes = {name.rpartition(".")[2]: shape for name, shape in WEIGHTS.items()}
    model.blocks = torch.nn.ModuleList(
        torch.nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()}) for _ in range(2)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(root) as ckpt:
        assert ckpt.resume(model, optimizer, path=JOBS / "dp2_tp2" / "checkpoint").step == 4
    for name, weight in model.named_parameters():
        state = optimizer.state[weight]
        assert state["step"] == 4
        for prefix, tensor in {"": weight, "adam_m.": state["exp_avg"], "adam_v.": state["exp_avg_sq"]}.items():
            np.testing.assert_array_equal(tensor.detach().numpy(), values(prefix + name, 4))
