import torch
from torch.optim.swa_utils import AveragedModel

from mindformers_ckpt import Checkpointer
from tests.runtimes.pytorch.models import assert_same, network, train


def test_a_moving_average_comes_from_the_last_local_step_that_has_an_optimizer(root, tmp_path):
    model, fresh = network("cpu", 8), network("cpu", 8)
    optimizer, fresh_optimizer = (torch.optim.AdamW(one.parameters()) for one in (model, fresh))
    average, fresh_average = AveragedModel(model), AveragedModel(fresh)
    with Checkpointer(root, local=tmp_path / "local") as ckpt:
        for step in range(1, 4):
            train(model, optimizer)
            average.update_parameters(model)
            ckpt.save(step, model, optimizer, extra={"ema": average}, local_only=step > 1)
        ckpt.save(4, model, extra={"ema": average}, local_only=True)
    losses = train(model, optimizer, 2)
    with Checkpointer(root, local=tmp_path / "local") as ckpt:
        report = ckpt.resume(fresh, fresh_optimizer, extra={"ema": fresh_average})
    assert (report.step, report.tier) == (3, "local")
    assert_same(fresh_average.state_dict(), average.state_dict())
    assert train(fresh, fresh_optimizer, 2) == losses


def test_weights_with_their_average_displace_no_step_that_has_an_optimizer(root):
    model = network("cpu", 8)
    train(model, optimizer := torch.optim.AdamW(model.parameters()))
    extra = {"ema": AveragedModel(model)}
    with Checkpointer(root, keep_last=1) as ckpt:
        ckpt.save(1, model, optimizer, extra=extra)
        ckpt.save(2, model, extra=extra)
    assert sorted(step.name for step in root.glob("iteration_*")) == ["iteration_00000001", "iteration_00000002"]
