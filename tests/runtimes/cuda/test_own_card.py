"""A rank touches only its own cards, and restores their generators. Each case has a process of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.runtimes.pytorch.group import PyTorchGroup
from tests.runtimes.cuda.support import MB, mistakes, needs_cards, only_free, opened_cards, weights
from tests.runtimes.pytorch.models import raw_bytes, resume, save
from tests.runtimes.pytorch.processes import in_fresh_process

pytestmark = needs_cards(2)


def use_every_path(folder, caller):
    if caller == "with set_device":
        torch.cuda.set_device(1)
    model, optimizer = weights(2, 2, 0.01, device="cuda:1")
    optimizer.state[model[0]]["momentum_buffer"] = model[0].data + 1
    model.append(torch.randn(300, 500, device="cuda:1").T)
    expected = list(map(raw_bytes, model))

    def save_and_load(name, **options):
        with Checkpointer(folder / name, **options) as ckpt:
            ckpt.prepare(model, optimizer)
            ckpt.save(1, model, optimizer, extra={"tensor": model[2].data + 1})
            ckpt.save(2, model, optimizer, blocking=True)
            ckpt.save(3, model, optimizer)
            optimizer.state.clear()
            ckpt.resume(model, optimizer)
        assert opened_cards() == [1], name

    def run():
        save_and_load("plain")
        save_and_load("set aside", overlap=True)
        save_and_load("tier", overlap=True, local=folder / "local")
        with only_free(40 * MB, "cuda:1"):
            save_and_load("in place", overlap=True)

    ThreadPoolExecutor(1).submit(run).result() if caller == "another thread" else run()
    assert list(map(raw_bytes, model)) == expected
    return opened_cards(), torch.cuda.current_device(), mistakes()


@pytest.mark.parametrize("caller", ["with set_device", "without set_device", "another thread"])
def test_a_rank_on_card_1_opens_no_other(tmp_path, caller):
    assert in_fresh_process(use_every_path, tmp_path, caller) == ([1], int(caller == "with set_device"), 0)


def sum_on_a_group_of_one(sign):
    bound = torch.device("cuda:1") if sign == "device_id" else None
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=bound)
    torch.ones(1, device="cuda:1")
    return PyTorchGroup().all_reduce(torch.arange(3, dtype=torch.int32).numpy()).tolist(), opened_cards()


@pytest.mark.parametrize("sign", ["device_id", "a tensor"])
def test_collectives_find_the_card_without_set_device(sign):
    assert in_fresh_process(sum_on_a_group_of_one, sign) == ([0, 1, 2], [1])


def layers_on(devices):
    return nn.ModuleList(nn.Linear(4, 4).to(device) for device in devices)


def draws(devices):
    return [torch.rand(4, device=device).tolist() for device in devices]


def save_and_draw(root, weights_on, drawing_on):
    torch.manual_seed(1)
    model = layers_on(weights_on)
    for count, device in enumerate(drawing_on, 1):
        draws([device] * 5 * count)
    save(root, 1, model)
    return draws(drawing_on)


def resume_and_draw(root, weights_on, drawing_on):
    torch.manual_seed(2)
    report, opened = resume(root, layers_on(weights_on)), opened_cards()
    return report.rng_restored, draws(drawing_on), opened


# Where the weights are and where the job draws: when it saves, and when it resumes.
PLACES = {
    "on card 1": (["cuda:1"], ["cuda:1"]) * 2,
    "given another card": (["cuda:1"], ["cuda:1"], ["cuda:0"], ["cuda:0"]),
    "two cards in one process": (["cuda:0", "cuda:1"], ["cuda:0", "cuda:1"]) * 2,
    "moved to the card after the resume": (["cuda:0"], ["cuda:0"], ["cpu"], ["cuda:1"]),
    "offloaded weights": (["cpu"], ["cuda:1"]) * 2,
}


@pytest.mark.parametrize("places", PLACES)
def test_the_next_draws_are_those_of_the_saved_run(root, places):
    expected = in_fresh_process(save_and_draw, root, *PLACES[places][:2])
    weights_on, drawing_on = PLACES[places][2:]
    cards = [torch.device(device).index for device in weights_on if device != "cpu"]
    assert in_fresh_process(resume_and_draw, root, weights_on, drawing_on) == (True, expected, cards)


@pytest.mark.parametrize(
    ("saved_on", "resumed_on"),
    [(["cpu"], ["cuda:1"]), (["cuda:0"] * 2, ["cuda:0", "cuda:1"]), (["cuda:0", "cuda:1"], ["cuda:1"] * 2)],
)
def test_the_report_says_so_when_a_card_gets_no_generator_or_a_generator_no_card(root, saved_on, resumed_on):
    expected = in_fresh_process(save_and_draw, root, saved_on, saved_on)
    is_restored, drawn, _ = in_fresh_process(resume_and_draw, root, resumed_on, resumed_on)
    assert not is_restored and drawn != expected
