"""Loading what `torch.save` and DCP have written."""

import argparse
import ast
import io
import re
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from mindformers_ckpt import Box, Checkpointer, MismatchError, load_checkpoint, open_checkpoint
from tests.formats.pytorch.writing import WRITERS, Run, adamw, save_dcp, save_file
from tests.runtimes.pytorch.models import assert_same, network, raw_bytes, resume, train

every_writer = pytest.mark.parametrize("write", WRITERS)


def advised_rename(error, number=0):
    return ast.literal_eval(re.findall(r"rename=(\{.*?\})", str(error.value))[number])


@every_writer
def test_a_run_carries_on(write, root, tmp_path):
    saved, fresh = Run(steps=3), Run()
    report = fresh.resume(root, write(saved.state(step=3, best={"loss": 0.5}), tmp_path / "theirs"))
    assert (report.step, report.extra["best"], report.missing, report.unexpected) == (3, {"loss": 0.5}, [], [])
    fresh.assert_trains_like(saved)


@pytest.mark.parametrize("flatten", [False, True])
def test_an_optimizer_that_names_its_parameters(flatten, root, tmp_path):
    saved, fresh = Run(steps=3), Run()
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, optimizer = get_state_dict(saved.model, saved.optimizer, options=options)
    state = {"app": {"net": weights, "optim": optimizer, "scheduler": saved.scheduler.state_dict(), "global_step": 3}}
    assert fresh.resume(root, save_dcp(state, tmp_path / "theirs")).step == 3
    fresh.assert_trains_like(saved)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
        lambda model: torch.optim.SGD(model.parameters(), 0.1),
        lambda model: torch.optim.Adam(model.named_parameters(), torch.tensor(0.1), amsgrad=True),
        lambda model: torch.optim.RAdam(model.parameters(), 0.1),
        lambda model: torch.optim.Adafactor(model.parameters(), 0.1),
        lambda model: torch.optim.AdamW(list(model.parameters())[::-1], 0.1),
        lambda model: torch.optim.AdamW(model[3].parameters(), 0.1),
    ],
    ids=["momentum", "stateless", "named", "RAdam", "factored", "in another order", "one of two like layers"],
)
def test_optimizers(optimizer, root, tmp_path):
    saved, fresh = Run(optimizer, steps=3), Run(optimizer)
    fresh.resume(root, save_file(saved.state(step=3), tmp_path / "theirs"))
    fresh.assert_trains_like(saved)


def test_adamw_stays_adamw_with_the_state_of_adam(root, tmp_path):
    saved = Run(lambda model: torch.optim.Adam(model.parameters(), 0.1, weight_decay=0.1), steps=3)
    ours, theirs = (Run(lambda model: torch.optim.AdamW(model.parameters())) for _ in range(2))
    ours.resume(root, path := save_file(saved.state(), tmp_path / "theirs"))
    for key, state in torch.load(path).items():
        getattr(theirs, key).load_state_dict(state)
    ours.assert_trains_like(theirs)


def test_two_optimizers_of_one_model(root, tmp_path):
    def build():
        model = network()
        matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == ndim] for ndim in (2, 1))
        return model, [torch.optim.Muon(matrices), torch.optim.AdamW(vectors)]

    (model, optimizers), (fresh, fresh_optimizers) = build(), build()
    train(model, optimizers, 2)
    state = {"state_dict": model.state_dict(), "optimizer_states": [one.state_dict() for one in optimizers]}
    resume(root, fresh, fresh_optimizers, path=save_file(state | {"global_step": 2}, tmp_path / "theirs"))
    assert_same(
        [one.state_dict()["state"] for one in fresh_optimizers], [o["state"] for o in state["optimizer_states"]]
    )


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("write", [save_file, save_dcp])
def test_tied_weights(named, write, root, tmp_path):
    def tied(model):
        model[3].weight = model[0].weight
        return adamw(model)

    saved, fresh = Run(tied, steps=3), Run(tied)
    state = saved.state() | ({"optimizer": get_state_dict(saved.model, saved.optimizer)[1]} if named else {})
    fresh.resume(root, write(state, tmp_path / "theirs"))
    fresh.assert_trains_like(saved)


def test_another_kind_of_optimizer_is_refused(root, tmp_path):
    path = save_file(Run(lambda model: torch.optim.AdamW(model.parameters()), 1).state(), tmp_path / "theirs")
    with pytest.raises(MismatchError, match="settings_"):
        Run(lambda model: torch.optim.SGD(model.parameters(), 0.1)).resume(root, path)


def test_numbers_that_leave_a_choice_are_refused_until_they_are_named(root, tmp_path):
    def grouped(model, layers):
        return torch.optim.AdamW([{"params": [model[n].weight for n in group]} for group in layers], 0.1)

    saved, fresh = Run(lambda model: grouped(model, [[3], [0]]), 2), Run(lambda model: grouped(model, [[0, 3]]))
    path = save_file({"model": saved.model.state_dict(), "optimizer": saved.optimizer.state_dict()}, tmp_path / "a")
    with pytest.raises(MismatchError, match=r"only numbers its parameters.*rename="):
        resume(root, fresh.model, fresh.optimizer, path=path)
    resume(root, fresh.model, fresh.optimizer, path=path, rename={"param_0": "3.weight", "param_1": "0.weight"})
    for layer in (0, 3):
        assert_same(fresh.optimizer.state[fresh.model[layer].weight], saved.optimizer.state[saved.model[layer].weight])


def test_groups_that_have_been_joined_are_told_by_their_shapes_unless_the_order_differs(root, tmp_path):
    def grouped(model):
        return torch.optim.AdamW([{"params": group["params"]} for group in adamw(model).param_groups])

    saved = Run(grouped, steps=3)
    path = save_file({"model": saved.model.state_dict(), "optimizer": saved.optimizer.state_dict()}, tmp_path / "a")
    model = network()
    resume(root, model, optimizer := torch.optim.AdamW(model.parameters()), path=path)
    for ours, theirs in zip(model.parameters(), saved.model.parameters(), strict=True):
        assert_same(optimizer.state[ours], saved.optimizer.state[theirs])
    with pytest.raises(MismatchError, match="only numbers its parameters"):
        resume(root, model, torch.optim.AdamW(list(model.parameters())[::-1]), path=path)


def test_with_no_job_the_shapes_name_the_numbers(tmp_path):
    saved = Run(steps=2)
    reader = open_checkpoint(save_file(saved.state(), tmp_path / "theirs"))
    assert (reader.format, reader.step, reader.has_optimizer) == ("pytorch", 2, True)
    for name, weight in saved.model.named_parameters():
        assert np.array_equal(reader.read(f"exp_avg.{name}"), saved.optimizer.state[weight]["exp_avg"])
    assert reader.extra["scheduler"]["milestones"] == Counter([2, 4])


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model."])
@pytest.mark.parametrize("write", [save_file, save_dcp])
def test_wrappers_are_taken_off(prefix, write, tmp_path):
    saved, fresh = Run(steps=1).model, network()
    load_checkpoint(write({prefix + name: one for name, one in saved.state_dict().items()}, tmp_path / "a"), fresh)
    assert_same(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("write", [save_file, save_dcp])
@pytest.mark.parametrize("choice", [0, 1])
def test_two_models_that_fit_are_ambiguous(write, choice, root, tmp_path):
    def build():
        model = nn.ModuleDict({"model": network(), "head": nn.Linear(8, 2)})  # as Transformers names its parts
        return model, adamw(model)

    (model, optimizer), (average, _), (fresh, fresh_optimizer) = build(), build(), build()
    train(nn.Sequential(*model.values()), optimizer)
    state = {"model": model.state_dict(), "ema": average.state_dict(), "optimizer": optimizer.state_dict()}
    path = write(state, tmp_path / "theirs")
    with pytest.raises(MismatchError, match=r"ambiguous.*'model', 'ema'") as error:
        resume(root, fresh, fresh_optimizer, path=path)
    resume(root, fresh, fresh_optimizer, path=path, rename=advised_rename(error, choice))
    assert_same(fresh.state_dict(), (model, average)[choice].state_dict())
    assert_same(fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_two_optimizers_that_fit_are_ambiguous(root, tmp_path):
    first, second, fresh = Run(steps=1), Run(steps=2), Run()
    state = {"model": first.model.state_dict(), "a": first.optimizer.state_dict(), "b": second.optimizer.state_dict()}
    path = save_file(state, tmp_path / "theirs")
    with pytest.raises(MismatchError, match=r"ambiguous.*'a' and 'b'") as error:
        resume(root, fresh.model, fresh.optimizer, path=path)
    resume(root, fresh.model, fresh.optimizer, path=path, rename=advised_rename(error))
    assert_same(fresh.optimizer.state_dict()["state"], state["a"]["state"])


@pytest.mark.parametrize("write", [save_file, save_dcp])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_optimizers_of_like_networks_are_paired_by_rename(write, order, root, tmp_path):
    runs = {"a": Run(steps=1), "b": Run(steps=2)}
    model = nn.ModuleDict({key: run.model for key, run in runs.items()})
    state = {"model": model.state_dict(), "step": 2} | {f"opt_{key}": runs[key].optimizer.state_dict() for key in order}
    path, fresh = write(state, tmp_path / "theirs"), {"a": Run(), "b": Run()}
    job = nn.ModuleDict({key: run.model for key, run in fresh.items()}), [run.optimizer for run in fresh.values()]
    with pytest.raises(MismatchError, match=r"own_optimizer_0 has 'a\..*own_optimizer_1 has 'b\.") as error:
        resume(root, *job, path=path)
    rename = {"opt_a": "own_optimizer_0", "opt_b": "own_optimizer_1"}
    resume(root, *job, path=path, rename=advised_rename(error) if order == "ab" else rename)
    for key, run in fresh.items():
        assert_same(run.optimizer.state_dict()["state"], state[f"opt_{key}"]["state"])


def test_a_model_takes_the_optimizer_that_is_nested_with_it(root, tmp_path):
    actor, critic, fresh = Run(steps=1), Run(steps=2), Run()
    path = save_file({"actor": actor.state(), "critic": critic.state(), "step": 2}, tmp_path / "theirs")
    resume(root, fresh.model, fresh.optimizer, path=path, rename={"critic.model": ""})
    assert_same(fresh.model.state_dict(), critic.model.state_dict())
    assert_same(fresh.optimizer.state_dict()["state"], critic.optimizer.state_dict()["state"])


def test_a_scheduler_under_another_key_is_not_passed_over(root, tmp_path):
    saved, fresh = Run(steps=3), Run()
    state = saved.state()
    state["lr_sched"] = state.pop("scheduler")
    path = save_file(state, tmp_path / "theirs")
    with pytest.raises(MismatchError, match=r"no state for extra 'scheduler'.*'lr_sched'.*rename="):
        fresh.resume(root, path)
    fresh.resume(root, path, rename={"lr_sched": "scheduler"})
    fresh.assert_trains_like(saved)


@pytest.mark.parametrize(
    ("name", "more", "step"),
    [
        ("a", {"step": 7, "epoch": 1}, 7),
        ("a", {"train_state": {"step": torch.tensor(7)}, "dataloader": {"step": 9}}, 7),
        ("step-8", {"dataloader": {"step": 9}}, 8),
        ("a", {"epoch": 1}, 2),
        ("a", {"config": {"steps": 1000}, "hyper_parameters": {"iter": 1000}}, 2),
        ("a", {"args": {"iter": 1000}, "best": {"step": 1}, "metadata": {"iter": 7}}, 7),
        ("a", {"steps": 1000, "iter": 7}, 7),
    ],
)
@pytest.mark.parametrize("write", [save_file, save_dcp])
def test_the_step(name, more, step, write, root, tmp_path):
    assert Run().resume(root, write(Run(steps=2).state(**more), tmp_path / name)).step == step


class Calibrated(nn.Linear):
    def __init__(self, scale):
        super().__init__(2, 2)
        self.calibration = {"scale": torch.tensor(scale), "rounds": int(scale)}

    def get_extra_state(self):
        return self.calibration

    def set_extra_state(self, state):
        self.calibration = state


@every_writer
def test_a_modules_extra_state(write, root, tmp_path):
    saved, fresh = nn.Sequential(Calibrated(3.0)), nn.Sequential(Calibrated(1.0))
    report = resume(root, fresh, path=write({"model": saved.state_dict(), "step": 1}, tmp_path / "theirs"))
    assert_same(fresh.state_dict(), saved.state_dict())
    assert report.extra == {"step": 1}


@pytest.mark.parametrize("write", [save_file, save_dcp])
def test_a_moving_average_goes_into_extra_or_takes_the_place_of_the_weights(write, root, tmp_path):
    saved, average, fresh, fresh_average = (network() for _ in range(4))
    path = write({**saved.state_dict(), "ema": average.state_dict(), "step": 1}, tmp_path / "theirs")
    resume(root, fresh, extra={"ema": fresh_average}, path=path)
    assert_same([fresh.state_dict(), fresh_average.state_dict()], [saved.state_dict(), average.state_dict()])
    load_checkpoint(path, fresh, weights="ema")
    assert_same(fresh.state_dict(), average.state_dict())


def test_the_usual_values_are_admitted(tmp_path):
    values = {
        "args": argparse.Namespace(lr=0.1, out=tmp_path, device=torch.device("cpu")),
        "generator": np.random.get_state(),
        "others": [np.float64(0.25), {1, 2}, b"\xff\0", b"", 2**70, 1j, torch.Size([2]), np.eye(2, dtype=">i4").T],
    }
    saved = nn.Linear(2, 2)
    path = save_file(
        {"model": dict(saved.named_parameters()), "buffer": io.BytesIO(b"abc"), **values}, tmp_path / "theirs"
    )
    load_checkpoint(path, fresh := nn.Linear(2, 2))
    assert_same(fresh.state_dict(), saved.state_dict())
    extra = open_checkpoint(path).extra
    np.testing.assert_equal([extra["generator"], extra["others"]], [values["generator"], values["others"]])
    assert extra["buffer"] == b"abc"
    assert extra["args"] == argparse.Namespace(lr=0.1, out=tmp_path, device="cpu")


@st.composite
def views(draw):
    """Any view that slicing, permuting and expanding can make, and a box of it."""
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.float8_e4m3fn, torch.uint16]))
    shape = draw(st.lists(st.integers(1, 5), max_size=4))
    tensor = (torch.arange(int(np.prod(shape))) % 200).reshape(shape).to(dtype)
    tensor = tensor[tuple(slice(draw(st.integers(0, n)), None, draw(st.integers(1, 2))) for n in shape)]
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor.expand(draw(st.integers(1, 2)), *tensor.shape) if draw(st.booleans()) else tensor
    offset = [draw(st.integers(0, n // 2)) for n in tensor.shape]
    return tensor, Box(tuple(offset), tuple(n - start for n, start in zip(tensor.shape, offset, strict=True)))


@settings(max_examples=120)
@given(views(), st.sampled_from(WRITERS[:3]))
def test_any_view_reads_as_torch_reads_it(tmp_path_factory, view, write):
    tensor, box = view
    if tensor.dtype in (torch.float8_e4m3fn, torch.uint16) and write is WRITERS[1]:
        write = save_file  # the old format is from before these
    reader = open_checkpoint(write({"w": tensor}, tmp_path_factory.mktemp("view") / "theirs"))
    assert reader.read("w", box).tobytes() == raw_bytes(tensor[box.slices])


@every_writer
def test_only_the_bytes_asked_for_are_read(write, root, tmp_path):
    state = {"model": {"w": torch.randn(1024, 512)}, "other": {"nested": [torch.randn(1024, 512)]}, "step": 1}
    reader = open_checkpoint(path := write(state, tmp_path / "theirs"))
    assert np.array_equal(reader.read("w", Box((512, 0), (64, 512))), state["model"]["w"][512:576])
    assert reader.bytes_read < 64 * 512 * 4 + 40_000
    assert resume(root, {"w": torch.zeros(1024, 512)}, path=path).bytes_read < 1024 * 512 * 4 + 40_000


def test_a_root_of_another_trainer_is_carried_on_in_place(root):
    saved, fresh = Run(steps=9), Run()
    save_dcp(saved.state(), root / "step-9")
    saved.train(1)
    save_dcp(saved.state(), root / "step-10")
    (save_dcp(saved.state(), root / "step-11") / ".metadata").unlink()  # it was killed while it saved
    with Checkpointer(root, keep_last=1) as ckpt:
        extra = {"scheduler": fresh.scheduler}
        assert ckpt.resume(fresh.model, fresh.optimizer, extra=extra).step == 10
        fresh.assert_trains_like(saved)
        for step in (13, 14):
            ckpt.save(step, fresh.model, fresh.optimizer, extra=extra)
    again = Run()
    assert again.resume(root, None).step == 14
    again.assert_trains_like(saved)
    assert open_checkpoint(root / "step-9").step == 9


def test_a_damaged_step_of_theirs_is_passed_over(root):
    for step in (1, 2):
        save_dcp(Run(steps=step).state(), root / f"step-{step}")
    (root / "step-2/__0_0.distcp").unlink()
    report = Run().resume(root, None)
    assert (report.step, list(report.skipped)) == (1, ["step-2"])
