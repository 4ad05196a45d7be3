"""Saving on one layout and loading on another, judged by NumPy slicing."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from mindformers_ckpt import Checkpointer, load_checkpoint, open_checkpoint
from tests.support.oracle import oracle_slice, unique
from tests.support.ranks import run_ranks
from tests.support.tensors import HAS_MINDSPORE, dtensor, parameter, raw_bytes, sharded, tensor

pytestmark = pytest.mark.usefixtures("transfer_path")


@st.composite
def meshes(draw, world, ndim):
    """One or two copies of a tensor, each plain or on a mesh of shuffled ranks."""
    ranks, copies = list(draw(st.permutations(range(world)))), []
    while ranks and len(copies) < 2 and (not copies or draw(st.booleans())):
        mesh = []
        for _ in range(draw(st.integers(0, 3))):
            mesh.append(draw(st.integers(1, len(ranks) // int(np.prod(mesh)))))
        entries = [[] for _ in range(ndim + 1)]  # the last takes the axes that hold replicas
        for axis in draw(st.permutations(range(len(mesh)))):
            entries[draw(st.integers(0, ndim))].append(axis)
        size = int(np.prod(mesh))
        copies.append((tuple(mesh), tuple(tuple(entry) or -1 for entry in entries[:-1]), tuple(ranks[:size])))
        ranks = ranks[size:]
    return copies


@st.composite
def jobs(draw):
    shapes = draw(st.lists(st.lists(st.integers(0, 9), max_size=3).map(tuple), min_size=1, max_size=4))
    dtypes = st.sampled_from(["float32", "int64", "float64", "int32"])
    wholes = {f"t{n}": unique(f"t{n}", shape, draw(dtypes)) for n, shape in enumerate(shapes)}
    worlds = draw(st.integers(1, 6)), draw(st.integers(1, 6))
    return wholes, [(world, {n: draw(meshes(world, w.ndim)) for n, w in wholes.items()}) for world in worlds]


def build(wholes, layouts, rank, as_dtensors=False):
    state = {}
    for name, copies in layouts.items():
        for mesh, tensor_map, ranks in copies:
            if rank in ranks and not mesh:
                state[name] = parameter(wholes[name], name)
            elif rank in ranks and as_dtensors and HAS_MINDSPORE:
                local = oracle_slice(wholes[name], mesh, tensor_map, ranks, rank)
                state[name] = dtensor(name, local, wholes[name].shape, mesh, tensor_map, ranks)
            elif rank in ranks:
                state[name] = sharded(name, wholes[name], mesh, tensor_map, ranks, rank)
    return state


def round_trip(root, wholes, source, target, *, blocking=False, balanced=False, as_dtensors=False, **options):
    def save(group):
        with Checkpointer(root, group=group, **options) as ckpt:
            ckpt.save(1, build(wholes, source[1], group.rank, as_dtensors), blocking=blocking)

    def load(group):
        state = build({n: np.full_like(w, -1) for n, w in wholes.items()}, target[1], group.rank, as_dtensors)
        report = load_checkpoint(root, state, balanced_load=balanced, group=group)
        expected = build(wholes, target[1], group.rank)
        assert {n: raw_bytes(t) for n, t in state.items()} == {n: raw_bytes(t) for n, t in expected.items()}
        return report

    run_ranks(source[0], save)
    return run_ranks(target[0], load)


@settings(max_examples=120)
@given(jobs(), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_any_layout_loads_on_any_other(job, blocking, balanced, as_dtensors, remove_redundancy):
    wholes, (source, target) = job
    with tempfile.TemporaryDirectory() as folder:
        options = {"blocking": blocking, "balanced": balanced, "as_dtensors": as_dtensors}
        round_trip(folder, wholes, source, target, remove_redundancy=remove_redundancy, **options)
        reader = open_checkpoint(folder)
        for name, whole in wholes.items():
            np.testing.assert_array_equal(reader.read(name), whole, strict=True)
        stored_bytes = 0
        for path in Path(folder).glob("iteration_*/*"):
            if path.suffix != ".json":
                with safe_open(path, "np") as file:
                    nbytes = sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118
                stored_bytes += nbytes * (path.suffix != ".state")
        if remove_redundancy:
            assert stored_bytes == sum(whole.nbytes for whole in wholes.values())


def cut(world, tensor_map, names=("w",)):
    return world, {name: [((world,), tensor_map, tuple(range(world)))] for name in names}


@pytest.mark.parametrize("target", [3, 8])
def test_short_dims_leave_some_ranks_empty(root, target):
    wholes = {f"len{length}": unique("w", (length,)) for length in (1, 5, 6)}
    round_trip(root, wholes, cut(4, (0,), wholes), cut(target, (0,), wholes))


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("target", [cut(3, (0, -1)), cut(5, (-1, 0)), cut(1, (-1, -1))])
def test_tensors_of_many_blocks_and_buffers(root, target, blocking):
    wholes = {"w": unique("w", (3001, 3203), "int32")}
    round_trip(root, wholes, cut(2, (0, -1)), target, blocking=blocking)


@pytest.mark.parametrize("ways", [3, 4, 5])
def test_a_cut_by_rows_reads_little_more_than_it_needs(root, ways):
    wholes = {"w": unique("w", (1000, 1024))}
    reports = round_trip(root, wholes, cut(2, (0, -1)), cut(ways, (0, -1)))
    assert sum(report.bytes_read for report in reports) < 1.1 * wholes["w"].nbytes


def test_balanced_load_reads_each_byte_once(root):
    wholes = {f"w{n}": unique(f"w{n}", (256, 256)) for n in range(8)}
    reports = round_trip(root, wholes, cut(1, (-1, -1), wholes), cut(4, (-1, -1), wholes), balanced=True)
    assert all(2 * 256 * 1024 <= report.bytes_read < 2.1 * 256 * 1024 for report in reports)


DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "complex64"),
    *("float16", "float32", "float64", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]


@pytest.mark.parametrize("blocking", [False, True])
def test_every_dtype_keeps_its_bytes(root, blocking):
    arrays = {}
    for dtype in map(np.dtype, DTYPES):
        for shape in [(), (0,), (3, 5)]:
            values = [np.nan, -0.0, 1.5, 0, 96] if "float" in dtype.name or dtype.kind == "c" else [1, 0, 127]
            arrays[f"{dtype.name}{shape}"] = np.resize(np.array(values), shape).astype(dtype)
    with Checkpointer(root, allow_non_finite="*") as ckpt:
        ckpt.save(1, {name: tensor(array) for name, array in arrays.items()}, blocking=blocking)
        target = {name: tensor(np.full_like(array, 1)) for name, array in arrays.items()}
        ckpt.resume(target)
    reader = open_checkpoint(root)
    with safe_open(next(root.glob("*/*.safetensors")), "np") as file:
        assert sorted(file.keys()) == sorted(arrays)
        for name, array in arrays.items():
            assert raw_bytes(target[name]) == array.tobytes() == reader.read(name).tobytes(), name
            assert reader.read(name).dtype == array.dtype
            assert tuple(file.get_slice(name).get_shape()) == array.shape
