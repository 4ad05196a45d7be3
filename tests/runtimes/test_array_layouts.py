"""NumPy arrays are saved and loaded by value, however they lie in memory."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import Checkpointer, InvalidArgumentError, load_checkpoint, open_checkpoint
from tests.convert.folders import imported, llama_weights, write_folder


def strided(values):
    return np.repeat(values, 3, axis=-1)[..., ::3]


def field(values):
    records = np.zeros(values.shape, [("pad", "u1"), ("value", values.dtype)])  # so that none is aligned
    records["value"] = values
    return records["value"]


WRITABLE = {
    "fortran": lambda values: np.array(values, order="F"),
    "strided": strided,
    "reversed": lambda values: np.flip(np.flip(values).copy()),
    "other byte order": lambda values: values.astype(values.dtype.newbyteorder()),
    "other byte order, strided": lambda values: strided(values.astype(values.dtype.newbyteorder())),
    "field": field,
    "matrix": lambda values: values.copy().view(np.matrix) if values.ndim == 2 else values.copy(),
    "masked nowhere": lambda values: np.ma.masked_array(values.copy()),
}


def in_every_form(values):
    read_only = values.copy()
    read_only.flags.writeable = False
    arrays = {name: form(values) for name, form in WRITABLE.items()}
    return arrays | {"read-only": read_only, "broadcast": np.broadcast_to(values[:1], values.shape)}


@pytest.mark.parametrize(("overlap", "blocking"), [(False, False), (False, True), (True, False)])
def test_large_arrays_go_in_parts(root, overlap, blocking):
    values = np.arange(1100 * 1000, dtype="f4").reshape(1100, 1000)
    saved = in_every_form(values)
    with Checkpointer(root, overlap=overlap) as ckpt:
        ckpt.save(1, {"w": values}, saved, blocking=blocking)
    reader = open_checkpoint(root)
    for name, array in saved.items():
        assert np.array_equal(reader.read(name), array), name
    if blocking:
        targets = {name: form(values * 0) for name, form in WRITABLE.items()}
        load_checkpoint(root, {}, targets, memory_budget=1 << 20)
        assert [name for name, array in targets.items() if not np.array_equal(array, values)] == []


@settings(max_examples=15)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=3), st.sampled_from(["f2", "f8", "i2", "u8", "c8", "?"]))
def test_any_shape_and_dtype_as_weights_and_in_extra(tmp_path_factory, shape, dtype):
    values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    kinds = [name for name in WRITABLE if name not in ("matrix", "masked nowhere")]
    weights = {name: form(np.zeros_like(values)) for name, form in WRITABLE.items()}
    extra = {name: WRITABLE[name](np.zeros_like(values)) for name in kinds}
    with Checkpointer(tmp_path_factory.mktemp("root")) as ckpt:
        saved = dict(zip(weights, reversed([form(values) for form in WRITABLE.values()]), strict=True))
        ckpt.save(1, saved, extra=dict(zip(kinds, reversed([WRITABLE[name](values) for name in kinds]), strict=True)))
        ckpt.resume(weights, extra=extra)
    assert all(np.array_equal(array, values) for array in [*weights.values(), *extra.values()])


@pytest.mark.parametrize("form", WRITABLE.values(), ids=WRITABLE)
def test_a_hugging_face_folder_is_fused_and_cast_into_any_of_them(tmp_path, form):
    write_folder(folder := tmp_path / "hf", llama_weights())
    expected = imported(folder)
    targets = {name: form(np.zeros(values.shape, "f8")) for name, values in expected.items()}
    load_checkpoint(folder, targets)
    assert [name for name, values in expected.items() if not np.array_equal(targets[name], values)] == []


def test_arrays_that_cannot_hold_the_values_are_refused(root):
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": np.arange(6.0).reshape(2, 3)})
        shared = np.lib.stride_tricks.as_strided(np.zeros(3), (2, 3), (0, 8))
        with pytest.raises(InvalidArgumentError, match="broadcast array; load into a copy"):
            ckpt.resume({"w": shared})
        ckpt.resume({"w": (copy := shared.copy())})
        assert copy.ravel().tolist() == list(range(6))
        masked = np.ma.masked_less(copy, 2)
        with pytest.raises(InvalidArgumentError, match="only `extra`"):
            ckpt.save(2, {"w": masked})
        ckpt.save(2, {"w": copy}, extra={"masked": masked}).wait()
    assert open_checkpoint(root).extra["masked"].count() == 4
