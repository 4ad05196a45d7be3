"""PyTorch's part in a run that changes frameworks: resume, take one step on given gradients, and save."""

import json
import sys

import numpy as np
import torch

from mindformers_ckpt import Checkpointer

root, gradients = sys.argv[1], np.load(sys.argv[2])
model = torch.nn.ModuleDict({"dense": torch.nn.Linear(4, 3)})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.01)
extra = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 100), "best": torch.zeros(2)}
with Checkpointer(root) as ckpt:
    report = ckpt.resume(model, optimizer, extra=extra)
    counts = [int(state["step"]) for state in optimizer.state.values()]
    for name, weight in model.named_parameters():
        weight.grad = torch.from_numpy(gradients[name])
    optimizer.step()
    extra["best"] += 1
    ckpt.save(report.step + 1, model, optimizer, extra=extra, consumed_samples=report.consumed_samples + 8)
assert "mindspore" not in sys.modules and extra["scheduler"].last_epoch == 0
fields = ("other_runtime", "not_carried_over", "missing", "rng_restored")
print(json.dumps({"counts": counts, **{name: getattr(report, name) for name in fields}}))
