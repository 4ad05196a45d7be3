"""Modules with their own code for their state, together with wrappers, stages, older steps and damage."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mindformers_ckpt import Checkpointer, MismatchError, open_checkpoint, renumber_layers
from tests.runtimes.pytorch.models import assert_same, resume, save
from tests.runtimes.pytorch.parts import Derived, Fused, Overriding, Plain, WithHistory
from tests.runtimes.pytorch.processes import on_ranks


def stage(*layers):
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


def with_hook(module):
    module.register_state_dict_post_hook(lambda *_: None)
    return module


@pytest.mark.parametrize("outermost", [lambda model: model, with_hook])
def test_entries_have_the_whole_plain_models_names(root, outermost):
    last = renumber_layers(stage(checkpoint_wrapper(Fused()), torch.compile(WithHistory())), 1)
    last.layers[1].advance()
    save(root, 1, [stage(Overriding()), outermost(nn.DataParallel(last))])
    resume(root, whole := stage(Overriding(), Fused(), WithHistory()))
    assert open_checkpoint(root).names() == ["layers.0.weight", "layers.1.k", "layers.1.q", "layers.2.weight"]
    assert_same(whole.layers[1].weight, last.layers[0].weight)
    assert whole.layers[2].history == [1]


class Renaming(Plain):
    def state_dict(self, **options):
        entries = super().state_dict(**options)
        entries[options.get("prefix", "") + "gamma"] = entries.pop(options.get("prefix", "") + "weight")
        return entries

    def load_state_dict(self, entries):
        super().load_state_dict({"weight": entries["gamma"]})


@pytest.mark.parametrize("kind", [Fused, Renaming])
@pytest.mark.parametrize("view", [lambda model: model, lambda model: dict(model.named_parameters())])
def test_a_step_may_have_the_entries_or_the_parameters_themselves(root, kind, view):
    save(root, 1, view(saved := stage(kind())))
    report = resume(root, fresh := stage(kind()))
    assert_same(fresh.layers[0].weight, saved.layers[0].weight)
    assert not (report.missing or report.unexpected)


def test_an_entry_that_is_left_out_keeps_its_values(root):
    saved, fresh = Fused(), Fused()
    before = fresh.state_dict()
    save(root, 1, saved)
    resume(root, fresh, exclude="k")
    assert_same(dict(fresh.state_dict()), {"q": saved.state_dict()["q"], "k": before["k"]})


def test_a_step_that_lacks_a_modules_extra_state_is_refused_unless_that_may_stay(root):
    save(root, 1, Plain())
    (fresh := WithHistory()).advance()
    with pytest.raises(MismatchError, match=r"lacks '_extra_state' \(see `rename`, `exclude` and strict=False\)"):
        resume(root, fresh)
    assert resume(root, fresh, strict=False).missing == ["_extra_state"] and fresh.advance() == 3


@pytest.mark.parametrize("options", [{"overlap": True}, {"local": "local"}])
def test_such_modules_go_with_overlap_and_the_local_tier(tmp_path, monkeypatch, options):
    def job():
        model = stage(Fused(), WithHistory(), Derived())
        return model, torch.optim.AdamW(model.parameters())

    monkeypatch.chdir(tmp_path)
    saved, fresh = job(), job()
    saved[0].layers[1].advance()
    with Checkpointer("run", **options) as ckpt:
        ckpt.save(1, *saved, local_only="local" in options)
        ckpt.resume(*fresh)
    assert_same(fresh[0].state_dict(), saved[0].state_dict())
    assert fresh[0].layers[2].scale == saved[0].layers[2].scale


class Meeting(nn.Linear):
    """Its load hook needs all ranks."""

    def __init__(self, values):
        super().__init__(1, 1, bias=False)
        nn.init.constant_(self.weight, values)
        self.register_load_state_dict_post_hook(Meeting.meet)

    def meet(self, _):
        self.total = self.weight.detach().clone()
        torch.distributed.all_reduce(self.total)


def fall_back(rank, root):
    with Checkpointer(root) as ckpt:
        for step in (1, 2):
            folder = ckpt.save(step, nn.ModuleDict({str(rank): Meeting(step)})).wait()
        if rank == 1:
            file = next(folder.glob("*-model-0000001-*"))
            file.write_bytes(file.read_bytes()[:-1] + b"\x55")
        torch.distributed.barrier()
        return ckpt.resume(nn.ModuleDict({str(rank): (layer := Meeting(0))})).step, layer.total.item()


@pytest.mark.slow
def test_collective_hooks_run_on_no_rank_if_one_finds_damage(root):
    assert on_ranks(2, "gloo", fall_back, root) == [(1, 2), (1, 2)]
