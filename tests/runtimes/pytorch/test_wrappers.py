"""Wrappers, containers and master copies round an optimizer, and state that only some ranks have."""

import logging
from functools import partial

import pytest
import torch
from torch import distributed, nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from mindformers_ckpt import Checkpointer, MismatchError, load_checkpoint, open_checkpoint
from mindformers_ckpt.engine.save.saver import Saver
from tests.runtimes.pytorch import parts
from tests.runtimes.pytorch.models import assert_same, network, resume, save, train
from tests.runtimes.pytorch.processes import on_ranks


def step(model, optimizer, count=1):
    for _ in range(count):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()


class InState(optim.Optimizer):
    """Keeps a wide copy of each weight in its state, under a name that says nothing."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3})
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {"velocity": torch.zeros(weight.shape), "z": weight.detach().float()}

    def step(self):
        for weight, state in self.state.items():
            weight.data.copy_(state["z"].sub_(state["velocity"].add_(weight.grad), alpha=1e-3))


class InAttribute(optim.Optimizer):
    """Keeps the copies in a mapping that its `state_dict` leaves out."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3})
        self._exact = {weight: weight.detach().float() for weight in self.param_groups[0]["params"]}

    def step(self):
        for weight, exact in self._exact.items():
            weight.data.copy_(exact.sub_(weight.grad, alpha=1e-3))


class OnWeights(parts.MixedPrecision):
    """Links each master to its weight as hyper-parallel and Megatron do."""

    def __init__(self, params):
        super().__init__(params, optim.AdamW)
        for weight, master in zip(self.weights, self.wide, strict=True):
            weight.main_param = master


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("make", [InState, InAttribute, OnWeights, partial(parts.MixedPrecision, make=optim.AdamW)])
def test_a_load_of_weights_alone_is_not_undone_by_a_master(root, make, is_passed):
    saved, model = (nn.Linear(8, 8, dtype=torch.bfloat16) for _ in range(2))
    optimizer = make(model.parameters())
    save(root, 1, saved)
    report = load_checkpoint(root, model, optimizer if is_passed else None, weights_only=True)
    assert len(report.refreshed_masters) == 2
    for one, its_optimizer in ((model, optimizer), (saved, make(saved.parameters()))):
        step(one, its_optimizer, 3)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_resume_leaves_an_optimizers_copy_of_the_first_weights(root):
    def job():
        optimizer = parts.Remembering((model := seeded_layers()).parameters(), 0.1)
        optimizer.anchors = [weight.detach().clone() for weight in model.parameters()]
        return model, optimizer

    step(*(saved := job()))
    save(root, 1, *saved)
    resume(root, *(fresh := job()))
    assert_same(fresh[1].anchors, saved[1].anchors)


def test_masters_carry_a_run_on_in_fp32_and_back(root):
    narrow, wide, again = (nn.Linear(8, 8, dtype=dtype) for dtype in (torch.bfloat16, torch.float32, torch.bfloat16))
    step(narrow, mixed := OnWeights(narrow.parameters()), 2)
    save(root / "mixed", 2, narrow, mixed)
    resume(root / "mixed", wide, plain := optim.AdamW(wide.parameters()))
    save(root / "plain", 2, wide, plain)
    resume(root / "plain", again, last := OnWeights(again.parameters()), cast=True)
    for job in ((narrow, mixed), (wide, plain), (again, last)):
        step(*job)
    assert_same([wide.weight, again.weight.main_param], [narrow.weight.main_param] * 2)


@pytest.mark.parametrize("kinds", [(parts.AdamW, optim.AdamW), (optim.AdamW, parts.AdamW)])
def test_an_adam_that_counts_in_its_groups_is_an_adam(root, kinds):
    (first, its), (second, other) = ((model := nn.Linear(4, 4), kind(model.parameters())) for kind in kinds)
    step(first, its, 3)
    save(root, 3, first, its)
    resume(root, second, other)
    step(first, its, 2)
    step(second, other, 2)
    torch.testing.assert_close(second.state_dict(), first.state_dict())
    assert open_checkpoint(root).read("step.weight") == 3


class Switching(optim.Optimizer):
    """Has a mode in its groups, as the schedule-free optimizers do."""

    def __init__(self, params, warmup=5):
        super().__init__(params, {"lr": 0.1, "warmup": warmup, "train_mode": False})

    def step(self):
        self.param_groups[0]["warmup"] -= 1


@pytest.mark.parametrize(("warmup", "left"), [(5, 3), (9, 9)])
def test_flags_and_counts_get_their_stored_values_unless_built_otherwise(root, warmup, left):
    model = nn.Linear(2, 2)
    saved, fresh = Switching(model.parameters()), Switching(model.parameters(), warmup)
    with Checkpointer(root) as ckpt:
        ckpt.resume(model, saved)
        step(model, saved, 2)
        ckpt.save(2, model, saved)
        fresh.param_groups[0]["train_mode"] = True  # as `train()` does
        ckpt.resume(model, fresh)
    assert [fresh.param_groups[0][key] for key in ("train_mode", "warmup")] == [False, left]


def test_leaving_the_settings_out_leaves_out_nothing_else(root):
    (model, saved), (fresh, optimizer) = (
        (one := nn.Linear(2, 2), parts.Remembering(one.parameters(), 0.1)) for _ in "ab"
    )
    step(model, saved, 3)
    save(root, 3, model, saved)
    resume(root, fresh, optimizer, exclude="settings_*")
    assert optimizer.state[fresh.bias]["count"] == optimizer.state["total"] == 3
    assert not optimizer.param_groups[0]["is_odd"]


def test_lbfgs_carries_on(root):
    def advance(model, optimizer):
        def loss():
            optimizer.zero_grad()
            value = model(torch.eye(4)).sub(1).pow(4).mean()
            value.backward()
            return value

        return optimizer.step(loss).item()

    first, second = ((model := nn.Linear(4, 4), optim.LBFGS(model.parameters(), max_iter=3)) for _ in range(2))
    advance(*first)
    save(root, 1, *first)
    resume(root, *second)
    assert [advance(*second) for _ in range(2)] == [advance(*first) for _ in range(2)]


@pytest.mark.parametrize(("peak", "warnings"), [(0.1, 0), (0.3, 1)])
def test_a_scheduled_resume_warns_only_if_the_script_has_changed(root, caplog, peak, warnings):
    def job(rate):
        optimizer = optim.AdamW((model := network()).parameters())
        return model, optimizer, optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=9)

    model, optimizer, scheduler = job(0.1)
    train(model, optimizer, 3, [scheduler])
    save(root, 3, model, optimizer, extra={"scheduler": scheduler})
    model, optimizer, scheduler = job(peak)
    with caplog.at_level(logging.WARNING):
        assert resume(root, model, optimizer, extra={"scheduler": scheduler}).learning_rates
    assert len(caplog.records) == warnings


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_scheduler_that_is_restored_without_its_optimizer_sets_the_rate(root, is_wrapped):
    def job():
        optimizer = optim.SGD(nn.Linear(2, 2).parameters(), momentum=0.9)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        wrapper = pytest.importorskip("accelerate.scheduler").AcceleratedScheduler
        return optimizer, wrapper(scheduler, optimizer, step_with_optimizer=False) if is_wrapped else scheduler

    (saved, scheduler), (fresh, other) = job(), job()
    for _ in range(4):
        saved.step()
        scheduler.step()
    save(root, 4, network(), extra={"scheduler": scheduler})
    resume(root, network(), extra={"scheduler": other})
    assert fresh.state_dict()["param_groups"] == saved.state_dict()["param_groups"]


def test_a_wrappers_step_waits_for_an_overlapped_copy(root, monkeypatch):
    model, waits = nn.Linear(2, 2), []
    monkeypatch.setattr(Saver, "fence", lambda _: waits.append(1))
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(0, model, optimizer := OnWeights(model.parameters())).wait()
        waits.clear()
        step(model, optimizer)
        assert waits


class OwnerOnly(optim.Optimizer):
    """Updates each weight on one replica, which sends it to the other, as a distributed Muon does."""

    def __init__(self, params, replicas=None):
        super().__init__(params, {})
        self.replicas = replicas

    @torch.no_grad()
    def step(self):
        for number, weight in enumerate(self.param_groups[0]["params"]):
            if self.replicas is None or number % 2 == self.replicas.rank():
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                weight -= state.setdefault("momentum", torch.zeros_like(weight)).mul_(0.5).add_(weight) / state["count"]
            if self.replicas is not None:
                local = getattr(weight, "_local_tensor", weight)
                distributed.broadcast(local.data, group=self.replicas, group_src=number % 2)


def seeded_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))


def restart_with_owners(_, root):
    hybrid = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    flat, replicas = distributed.init_device_mesh("cpu", (4,)), hybrid.get_group("replica")
    step(right := seeded_layers(), OwnerOnly(right.parameters()), 4)
    for start, mesh in enumerate([hybrid, hybrid, None, flat]):
        model = seeded_layers() if mesh is None else fully_shard(seeded_layers(), mesh=mesh)
        optimizer = OwnerOnly(model.parameters(), None if mesh is flat else replicas)
        with Checkpointer(root) as ckpt:
            report = ckpt.resume(model, optimizer)
            assert start != 1 or report.rng_restored
            ckpt.prepare(model, optimizer)
            step(model, optimizer)
            ckpt.save(start + 1, model, optimizer)
    torch.testing.assert_close([parts.whole(one) for one in model.parameters()], list(right.parameters()))


@pytest.mark.slow
def test_state_that_only_one_replica_holds_survives_restarts_on_any_layout(root):
    on_ranks(4, "gloo", restart_with_owners, root)


def scheduled(kind):
    model = seeded_layers()
    groups = [{"params": list(layer.parameters()), "lr": 0.1 * n} for n, layer in enumerate(model, 1)]
    optimizer = kind(groups)
    return model, optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)


def two_steps(_, root, kind):
    model, optimizer, scheduler = scheduled(kind)
    with Checkpointer(root) as ckpt:
        report = ckpt.resume(model, optimizer, extra={"scheduler": scheduler})
        for _ in range(2):
            for weight in model.parameters():
                weight.grad = weight.detach().sin()
            optimizer.step()
            scheduler.step()
        ckpt.save((report.step if report else 0) + 2, model, optimizer, extra={"scheduler": scheduler})
    return [weight.tolist() for weight in model.parameters()]


@pytest.mark.slow
def test_zero_redundancy_resumes_on_another_size_and_as_a_plain_optimizer(root):
    zero = partial(ZeroRedundancyOptimizer, optimizer_class=optim.AdamW)
    on_ranks(2, "gloo", two_steps, root / "zero", zero)
    on_ranks(3, "gloo", two_steps, root / "zero", zero)
    assert two_steps(0, root / "zero", optim.AdamW) == [two_steps(0, root / "plain", optim.AdamW) for _ in "abc"][-1]


class Averaging(optim.Optimizer):
    """A wrapper that shares the inner optimizer's groups, and has state of its own for each weight."""

    def __init__(self, weights):
        self.inner = optim.SGD(weights, lr=0.1, momentum=0.5)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()
        for weight in self.param_groups[0]["params"]:
            mean = self.state[weight].setdefault("momentum_buffer", weight.detach().clone())
            weight.data.lerp_(mean.lerp_(weight.data, 0.25), 0.5)


class InGroups(optim.Optimizer):
    """Keeps tensors in its groups: one for each weight, and one for all."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})
        self.param_groups[0]["sums"] = [torch.zeros_like(weight) for weight in self.param_groups[0]["params"]]

    def step(self):
        group = self.param_groups[0]
        group["powers"] = group.get("powers", torch.ones(3)) * torch.tensor([0.9, 0.8, 0.7])
        for weight, total in zip(group["params"], group["sums"], strict=True):
            weight.data -= total.add_(weight.grad) * group["powers"].sum()


class ByNames:
    """A container whose state is flattened by the weights' names, and whose `state_dict` takes a step to create it."""

    def __init__(self, weights):
        self.model = nn.ParameterDict(dict(zip("ab", weights, strict=True)))
        self.chained_optimizers = [optim.AdamW([self.model["a"]]), optim.SGD([self.model["b"]], momentum=0.5)]

    def step(self):
        for optimizer in self.chained_optimizers:
            optimizer.step()

    def state_dict(self):
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        return get_optimizer_state_dict(self.model, self.chained_optimizers, options=options)

    def load_state_dict(self, entries):
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        set_optimizer_state_dict(self.model, self.chained_optimizers, entries, options=options)


@pytest.mark.parametrize("make", [Averaging, InGroups, ByNames])
def test_state_that_is_kept_in_other_places_carries_on(root, make):
    first, second = ((model := nn.Linear(3, 2), make(list(model.parameters()))) for _ in range(2))
    step(*first, 2)
    save(root, 2, *first)
    resume(root, *second)
    step(*first, 2)
    step(*second, 2)
    assert_same(second[0].state_dict(), first[0].state_dict())


def test_optimizers_that_differ_in_their_own_state_fit_as_many_or_take_the_first(root):
    def job(counts):
        layers = seeded_layers()
        groups = [layers.parameters()] if len(counts) == 1 else [layer.parameters() for layer in layers]
        optimizers = [parts.with_hooks(optim.SGD(group)) for group in groups]
        for optimizer, count in zip(optimizers, counts, strict=True):
            optimizer.count = count
        return layers, optimizers

    save(root, 1, *job([3, 4]))
    resume(root, *(same := job([0, 0])))
    with pytest.raises(MismatchError, match=r"exclude='SGD\*', or differing_copies"):
        resume(root, *job([0]))
    resume(root, *(first := job([0])), differing_copies="first")
    resume(root, *(neither := job([9])), exclude="SGD*")
    assert [one.count for _, optimizers in (same, first, neither) for one in optimizers] == [3, 4, 3, 9]
