"""A step that is rewritten with `rename` resumes under the new names, with all that goes by them."""

import pytest
import torch
from torch import nn, optim

from mindformers_ckpt import Checkpointer, InvalidArgumentError, mark_sharded, offline
from tests.runtimes.pytorch.models import assert_same, resume, save
from tests.runtimes.pytorch.parts import Fused, Overriding, WithHistory
from tests.support.objects import Box
from tests.support.ranks import run_ranks


def job(name, kind):
    model = nn.ModuleDict({name: kind()})
    table = mark_sharded(torch.zeros(10, 3), (10, 3), (1,), (0, -1))
    # The object's own key "old" is no weight's name, and stays.
    sums = Box(old={f"{name}.weight": torch.zeros(10, 3)}, tables=[table], count=0)
    return model, optim.Adam(model.parameters(), 0.1), sums


def train(model, optimizer, sums, steps):
    ((name, layer),) = model.items()
    for _ in range(steps):
        shift = sums.old[f"{name}.weight"].add_(layer.weight.detach()) + sums.tables[0].add_(1)
        ((layer.weight - shift) * layer.advance()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return layer.weight


@pytest.mark.parametrize("kind", [WithHistory, Overriding, Fused])
@pytest.mark.parametrize(
    "rename",
    [{"old": "new"}, lambda name: name.replace("old.", "new.").replace("tables", "other")],
    ids=["mapping", "function"],
)
def test_extra_state_and_shards_in_extra_follow(tmp_path, kind, rename):
    saved, fresh = job("old", kind), job("new", kind)
    train(*saved, 2)
    save(tmp_path / "run", 2, *saved[:2], extra={"sums": saved[2]})
    offline.reshard(tmp_path / "run", tmp_path / "out", rename=rename)
    report = resume(tmp_path / "out", *fresh[:2], extra={"sums": fresh[2]})
    assert report.missing == report.unexpected == []
    assert vars(fresh[2]).keys() == vars(saved[2]).keys()
    assert_same(train(*fresh, 3), train(*saved, 3))


def test_the_extra_state_of_each_stage_follows(tmp_path):
    def save_stage(group):
        (layer := WithHistory()).history = [group.rank + 1]
        with Checkpointer(tmp_path / "run", group=group) as ckpt:
            ckpt.save(1, nn.ModuleDict({"ab"[group.rank]: layer}))

    run_ranks(2, save_stage)
    offline.reshard(tmp_path / "run", tmp_path / "out", rename={"a": "b", "b": "a"})
    resume(tmp_path / "out", model := nn.ModuleDict({name: WithHistory() for name in "ab"}))
    assert (model["a"].history, model["b"].history) == ([2], [1])


def test_two_modules_extra_states_cannot_get_one_name(tmp_path):
    model = nn.ModuleDict({name: WithHistory() for name in "ab"})
    model["b"].other = model["b"].weight
    del model["b"].weight
    save(tmp_path / "run", 1, model)
    with pytest.raises(InvalidArgumentError, match="rename turns two keys"):
        offline.reshard(tmp_path / "run", tmp_path / "out", rename={"a": "b"})
