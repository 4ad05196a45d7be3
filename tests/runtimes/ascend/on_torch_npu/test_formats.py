"""Under torch_npu, weights in FRACTAL_NZ are saved and loaded by their values."""

import pytest
import torch
import torch_npu

from mindformers_ckpt import Checkpointer, PosixStore, open_checkpoint
from tests.runtimes.pytorch.models import raw_bytes, resume, save

FRACTAL_NZ = 29
SHAPES = {"small": (48, 64), "padded": (50, 70), "large": (768, 1024)}


@pytest.fixture
def values(card):
    torch.npu.config.allow_internal_format = True
    yield {name: torch.randn(shape).half() for name, shape in SHAPES.items()}
    torch.npu.config.allow_internal_format = False


def in_nz(tensor):
    weight = torch.nn.Parameter(torch_npu.npu_format_cast(tensor.to("npu"), FRACTAL_NZ))
    assert torch_npu.get_npu_format(weight) == FRACTAL_NZ and raw_bytes(weight) == raw_bytes(tensor)
    return weight


@pytest.mark.parametrize("manner", ["background", "overlap", "blocking"])
def test_a_save_stores_the_values_and_fetches_them_once(root, card, values, monkeypatch, manner):
    monkeypatch.setattr(PosixStore, "limits", PosixStore.limits._replace(part_bytes=256 << 10))
    weights = {name: in_nz(tensor) for name, tensor in values.items()}
    card.reset()
    with Checkpointer(root, overlap=manner == "overlap") as ckpt:
        ckpt.save(1, weights, torch.optim.SGD(weights.values()), blocking=manner == "blocking")
    assert card.bytes_to_host < 1.1 * values["large"].nbytes
    assert all(open_checkpoint(root).read(name).tobytes() == raw_bytes(tensor) for name, tensor in values.items())


@pytest.mark.parametrize("budget", [256 << 10, 64 << 20])
def test_a_load_gives_the_values_and_keeps_the_format(root, values, budget):
    save(root, 1, values)
    weights = {name: in_nz(torch.zeros_like(tensor)) for name, tensor in values.items()}
    resume(root, weights, memory_budget=budget)
    for name, weight in weights.items():
        assert raw_bytes(weight) == raw_bytes(values[name]) and torch_npu.get_npu_format(weight) == FRACTAL_NZ
