"""Every save and load moves a card's bytes through pinned memory, and only as much of that as it may."""

import mindspore as ms
import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, load_checkpoint, open_checkpoint, save_checkpoint
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.runtimes.mindspore import device_copies
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
from tests.runtimes.ascend.tensors import LARGE, noise, on_card, overwrite
from tests.support.tensors import raw_bytes

SHAPES = {"large": LARGE, "odd": (1101, 501), "small": (3, 5), "one": (1,), "scalar": (), "empty": (0, 4)}
MANNERS = pytest.mark.parametrize("manner", ["background", "overlap", "blocking"])
SLACK = 64 << 10
PROBES = 256 << 10  # the bytes that show a tensor's format, and whether the card has failed


def save(root, weights, manner):
    with Checkpointer(root, overlap=manner == "overlap", threads=2) as ckpt:
        ckpt.save(1, weights, {"global_step": np.ones(1, np.int32)}, blocking=manner == "blocking")


def every_kind(seed):
    dtypes = [dtype for dtype in DTYPES if dtype != "float8_e8m0fnu"]  # which MindSpore lacks
    return {f"{dtype}.{kind}": noise(shape, dtype, seed) for dtype in dtypes for kind, shape in SHAPES.items()}


def uploaded(arrays):
    return {name: on_card(array, name) for name, array in arrays.items()}


@MANNERS
def test_every_dtype_and_shape_goes_out_and_in_through_pinned_memory(root, card, manner):
    arrays = every_kind(1)
    saved, fresh, nbytes = uploaded(arrays), uploaded(every_kind(2)), sum(a.nbytes for a in arrays.values())
    with Checkpointer(root.with_name("first"), overlap=True) as ckpt:  # which tries the card's sums, once
        ckpt.save(1, {"w": saved["float32.large"]}, {"global_step": np.ones(1, np.int32)})
    card.reset()
    save(root, saved, manner)
    assert nbytes <= card.bytes_to_host < 1.01 * nbytes
    assert card.peak_pinned_bytes <= ((16 << 20) + SLACK if manner == "blocking" else 1.1 * nbytes)
    ms.runtime.reset_max_memory_allocated()
    before = ms.runtime.memory_allocated()
    load_checkpoint(root, fresh)
    assert ms.runtime.max_memory_allocated() <= before
    assert card.bytes_to_card == nbytes and card.pageable_bytes < 0.01 * nbytes  # the probes and the sums
    reader = open_checkpoint(root)
    for name, array in arrays.items():
        assert reader.read(name).tobytes() == raw_bytes(fresh[name]) == array.tobytes(), name


@MANNERS
def test_a_save_sees_the_operators_that_are_still_queued(root, manner):
    weight = on_card(noise(LARGE))
    overwrite(weight, noise(LARGE, seed=1))
    save(root, {"w": weight}, manner)
    assert open_checkpoint(root).read("w").tobytes() == noise(LARGE, seed=1).tobytes()


def test_tensors_above_the_budgets_pass_in_parts(root, card):
    shapes = {"huge": (10_500, 1000), **{f"w{n}": LARGE for n in range(5)}}
    arrays = {name: noise(shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    saved, fresh = uploaded(arrays), uploaded({name: np.zeros_like(array) for name, array in arrays.items()})
    card.reset()
    save(root, saved, "blocking")
    load_checkpoint(root, fresh, memory_budget=4 << 20)
    assert card.peak_pinned_bytes <= device_copies.STAGING_BYTES + SLACK and card.pageable_bytes < PROBES
    assert all(raw_bytes(fresh[name]) == array.tobytes() for name, array in arrays.items())


def test_a_load_in_batches_keeps_to_its_budget(root, card):
    arrays = {f"w{n}": noise(LARGE, seed=n) for n in range(6)}
    save(root, arrays, "blocking")
    fresh = uploaded({name: np.zeros_like(array) for name, array in arrays.items()})
    card.reset()
    load_checkpoint(root, fresh, memory_budget=3 << 20)
    assert 0 < card.peak_pinned_bytes <= 3 << 20
    assert all(raw_bytes(fresh[name]) == array.tobytes() for name, array in arrays.items())


@MANNERS
def test_a_transposed_tensor_is_saved_and_loaded_in_its_own_order(root, manner):
    save(root, {"w": on_card(noise(LARGE)).T}, manner)
    assert open_checkpoint(root).read("w").tobytes() == noise(LARGE).T.tobytes()
    fresh = on_card(noise(LARGE, seed=1))
    load_checkpoint(root, {"w": fresh.T})
    assert raw_bytes(fresh) == noise(LARGE).tobytes()


def test_pinned_memory_does_not_pile_up(root, card):
    weights = uploaded({"w": noise(LARGE)})
    for step in range(1, 6):
        save_checkpoint(step, weights, save_checkpoint_path=str(root))
        load_checkpoint(root, weights)
    assert card.peak_pinned_bytes <= 2 * (weights["w"].nbytes + SLACK)


@MANNERS
def test_without_pinned_memory_everything_works_and_says_so_once(root, card, caplog, manner):
    saved, fresh = uploaded({"w": noise(LARGE), "s": noise(())}), uploaded({"w": noise(LARGE, seed=1)})
    card.refuses_pinning = True
    save(root, saved, manner)
    load_checkpoint(root, fresh)
    assert raw_bytes(fresh["w"]) == noise(LARGE).tobytes()
    assert caplog.text.count("could not be pinned") == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int64", "uint8"])
def test_ranges_move_only_their_own_bytes(card, dtype):
    array = noise((40, 50), dtype)
    tensor = on_card(array)
    cases = [(tensor, array, 0, 7), (tensor, array, 1024, 333), (tensor.T, array.T, 160, 801), (tensor, array, 16, 0)]
    buffers = [np.empty(count, np.uint8) for *_, count in cases]
    card.reset()
    MindSporeTransfer().copy_ranges_out([case[0] for case in cases], [case[2] for case in cases], buffers)
    for (_, values, start, count), buffer in zip(cases, buffers, strict=True):
        assert buffer.tobytes() == values.tobytes()[start : start + count]
    assert card.bytes_to_host - card.pageable_bytes <= 7 + 333 + 801 + 3 * array.itemsize


def test_a_bfloat16_tensor_in_extra_comes_back_on_the_host(root):
    weights, value = uploaded({"w": noise((4,))}), noise((4,), "bfloat16")
    with Checkpointer(root) as ckpt:
        ckpt.save(1, weights, extra={"average": on_card(value)})
        restored = ckpt.resume(weights).extra["average"]
    assert (restored.device, restored.dtype, raw_bytes(restored)) == ("CPU", ms.bfloat16, value.tobytes())
