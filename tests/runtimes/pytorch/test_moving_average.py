"""A moving average of a PyTorch model reshards like the weights."""

import io

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from mindformers_ckpt import Checkpointer, MismatchError, mark_sharded, renumber_layers
from tests.support.ranks import run_ranks


def stage_of(numbers, rank, ranks):
    stage = nn.Module()
    stage.layers = nn.ModuleList(nn.Module() for _ in numbers)
    for layer, number in zip(stage.layers, numbers, strict=True):
        own = (torch.arange(10.0).reshape(5, 2) + 100 * number).tensor_split(len(ranks))[ranks.index(rank)]
        layer.weight = mark_sharded(nn.Parameter(own.clone()), (5, 2), (len(ranks),), (0, -1), ranks)
    return renumber_layers(stage, numbers[0])


@pytest.mark.parametrize("place", ["extra", "stages"])
def test_an_averaged_model_reshards(root, place):
    def job(*layout):
        stage = stage_of(*layout)
        average, optimizer = AveragedModel(stage), torch.optim.AdamW(stage.parameters())
        if place == "extra":
            return stage, average, {"stages": stage, "optimizer": optimizer, "extra": {"ema": average}}
        return stage, average, {"stages": [stage, nn.ModuleDict({"ema": average})], "optimizer": optimizer}

    def first_run(group):
        stage, average, passed = job(*(([0], 0, [0]) if group.rank == 0 else ([1], group.rank, [1, 2])))
        for _ in range(2):
            average.update_parameters(stage)
            stage.layers[0].weight.data += 2
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, **passed)

    def second_run(group):
        stage, average, passed = job([0, 1], group.rank, [0, 1])
        with Checkpointer(root, group=group) as ckpt:
            ckpt.resume(**passed)
        assert average.n_averaged == 2
        for averaged, weight in zip(average.parameters(), stage.parameters(), strict=True):
            assert torch.equal(averaged, weight - 3)

    run_ranks(3, first_run)
    run_ranks(2, second_run)


def test_no_part_of_an_average_is_dropped(root):
    model, average = stage_of([0, 1], 0, [0]), stage_of([0, 1], 0, [0])
    average.layers[1].weight.data.fill_(7)
    with Checkpointer(root, keep_last=1) as ckpt:
        ckpt.save(1, model, extra={"ema": average, "ema.slow": stage_of([0, 1], 0, [0])})
        with pytest.raises(MismatchError, match=r"no rank has a place for 'extra:ema\.layers\.1\.weight' "):
            ckpt.resume(model, extra={"ema": stage_of([0], 0, [0])})
        carried = ckpt.resume(model).extra
        for step in (2, 3, 4):  # a job that only hands the averages on, beyond the life of their step
            ckpt.save(step, model, extra=carried)
        ckpt.resume(model, extra={"ema": (again := stage_of([0, 1], 0, [0]))})
    assert torch.equal(again.layers[1].weight, average.layers[1].weight)


def test_a_marked_model_can_still_be_pickled():
    torch.save(stage_of([1], 0, [0]), file := io.BytesIO())
    file.seek(0)
    assert AveragedModel(torch.load(file, weights_only=False)).module.layers[0].weight[0].tolist() == [100, 101]
