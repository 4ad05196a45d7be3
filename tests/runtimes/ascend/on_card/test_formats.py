"""Tensors in FRACTAL_NZ and other private formats are saved and loaded by their values."""

import mindspore as ms
import numpy as np
import pytest
from mindspore.ops.auto_generate import format_cast

from mindformers_ckpt import Checkpointer, CheckpointError, PosixStore, load_checkpoint, open_checkpoint
from mindformers_ckpt.runtimes.host import cann
from tests.runtimes.ascend.pipeline import Optimizer
from tests.runtimes.ascend.tensors import noise, on_card
from tests.support.tensors import raw_bytes

FRACTAL_NZ, NC1HWC0 = 29, 3
SHAPES = {"small": (48, 64), "padded": (50, 70), "large": (768, 1024)}


def in_nz(values, name="w"):
    weight = on_card(np.zeros_like(values), name)
    weight.set_data(format_cast(on_card(values), FRACTAL_NZ))
    return weight


def memory_of(tensor):
    assert raw_bytes(tensor)  # waits for the card
    cann.read(tensor.data_ptr(), memory := np.empty(tensor.nbytes, np.uint8), int(tensor.device.partition(":")[2]))
    return memory.tobytes()


def test_mindspore_reads_the_stand_ins_cast_back():
    values = noise(SHAPES["padded"], "float16")
    assert raw_bytes(weight := in_nz(values)) == values.tobytes() != memory_of(weight)


@pytest.mark.parametrize("manner", ["background", "overlap", "blocking"])
def test_a_save_stores_the_values_and_fetches_them_once(root, card, monkeypatch, manner):
    monkeypatch.setattr(PosixStore, "limits", PosixStore.limits._replace(part_bytes=256 << 10))
    arrays = {name: noise(shape, "float16") for name, shape in SHAPES.items()}
    weights = {name: in_nz(array, name) for name, array in arrays.items()}
    optimizer = {"adam_m.large": in_nz(-arrays["large"], "adam_m.large"), "global_step": np.ones(1, np.int32)}
    extra = {"average": format_cast(on_card(arrays["small"]), FRACTAL_NZ)}
    card.reset()
    with Checkpointer(root, overlap=manner == "overlap") as ckpt:
        ckpt.save(1, weights, optimizer, extra=extra, blocking=manner == "blocking")
    assert card.bytes_to_host < 2.1 * arrays["large"].nbytes
    reader = open_checkpoint(root)
    assert all(reader.read(name).tobytes() == array.tobytes() for name, array in arrays.items())
    assert reader.read("adam_m.large").tobytes() == (-arrays["large"]).tobytes()
    with Checkpointer(root) as ckpt:
        assert raw_bytes(ckpt.resume(weights, optimizer).extra["average"]) == arrays["small"].tobytes()


@pytest.mark.parametrize("budget", [256 << 10, 64 << 20])
def test_a_load_gives_the_values_and_keeps_the_format(root, budget):
    arrays = {name: noise(shape, "float16") for name, shape in SHAPES.items()}
    with Checkpointer(root) as ckpt:
        ckpt.save(1, arrays)
    weights = {name: in_nz(np.zeros_like(array), name) for name, array in arrays.items()}
    aliases = {name: ms.Tensor(weight) for name, weight in weights.items()}  # as a `state_dict` may hold
    load_checkpoint(root, aliases, memory_budget=budget)
    assert all(raw_bytes(weights[name]) == array.tobytes() for name, array in arrays.items())
    assert memory_of(weights["large"]) == memory_of(in_nz(arrays["large"]))


def test_a_weight_that_is_cast_between_two_saves_is_looked_at_again(root):
    weight = on_card(values := noise(SHAPES["large"], "float16"))
    job = {"w": weight}, Optimizer([weight])
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, *job).wait()
        weight.set_data(format_cast(weight, FRACTAL_NZ))
        ckpt.save(2, *job)
    assert open_checkpoint(root).read("w").tobytes() == values.tobytes()


@pytest.mark.parametrize("shape", [(4, 32, 3, 3), (2, 20, 5, 7)])
def test_another_format_is_saved_and_loaded_into_its_parameter_but_not_into_an_alias(root, shape):
    values = noise(shape, "float16")
    saved, fresh = on_card(values), on_card(np.zeros_like(values))
    for weight in (saved, fresh):
        weight.set_data(format_cast(weight, NC1HWC0))
    assert raw_bytes(saved) == values.tobytes() != memory_of(saved)
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": saved})
    assert open_checkpoint(root).read("w").tobytes() == values.tobytes()
    with pytest.raises(CheckpointError, match="private format"):
        load_checkpoint(root, {"w": ms.Tensor(fresh)})
    load_checkpoint(root, {"w": fresh})
    assert raw_bytes(fresh) == values.tobytes()
