"""How bytes leave and reach PyTorch tensors, on the CPU and on a card."""

import math
import threading
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributed, nn

from mindformers_ckpt import Checkpointer, SaveFailedError, open_checkpoint
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.runtimes.host import blocks
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.host.write_watch import WriteWatch
from mindformers_ckpt.runtimes.pytorch import device_copies, spare_memory, transfer
from mindformers_ckpt.runtimes.pytorch.group import PyTorchGroup
from tests.runtimes.pytorch.models import CARD, assert_same, network, raw_bytes, resume, save, train

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")

WIDTH = 768  # a weight of this width is large enough to overlap


def every_kind_of_tensor(device):
    """Random bits, so that NaN and negative zero are among them."""
    tensors = {}
    for name, dtype in DTYPES.items():
        for shape in [(), (0,), (3, 5), (0, 4), (300, 250)]:
            size = int(np.prod(shape)) * dtype.numpy.itemsize
            bits = torch.randint(2 if name == "bool" else 256, (size + 8,), dtype=torch.uint8).to(device)
            tensors[f"{name}{shape}"] = bits.view(getattr(torch, name))[: int(np.prod(shape))].view(shape)
    for rows in (3, 300):
        tensors[f"transposed{rows}"] = torch.randn(rows, 250, device=device).T
        tensors[f"column{rows}"] = torch.randn(rows, 250, device=device)[:, 7]
    tensors["one strided element"] = torch.randn(1, 5, device=device)[:, 2]
    tensors["at an odd offset"] = torch.randn(600_001).bfloat16().to(device)[1:]
    return tensors


@pytest.mark.parametrize("blocking", [False, True])
def test_every_dtype_shape_and_stride_comes_back_bit_for_bit(root, device, blocking):
    saved, fresh = every_kind_of_tensor(device), every_kind_of_tensor(device)
    addresses = [tensor.data_ptr() for tensor in fresh.values()]
    with Checkpointer(root, allow_non_finite="*") as ckpt:
        ckpt.save(1, saved, extra={"all": saved}, blocking=blocking)
    report, reader = resume(root, fresh, memory_budget=200_000), open_checkpoint(root)
    for name, tensor in saved.items():
        assert reader.read(name).tobytes() == raw_bytes(tensor) == raw_bytes(fresh[name]), name
        returned = report.extra["all"][name]
        assert (raw_bytes(returned), returned.dtype, returned.shape) == (raw_bytes(tensor), tensor.dtype, tensor.shape)
    assert addresses == [tensor.data_ptr() for tensor in fresh.values()]


def test_a_model_built_on_the_meta_device_loads_after_to_empty(root, device):
    save(root, 1, model := network(device))
    with torch.device("meta"):
        fresh = network("meta")
    resume(root, fresh.to_empty(device=device))
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.fixture
def held_copy(monkeypatch, device):
    """Overlapped copies do not happen until this event is set, or on a card until a long kernel has ended."""
    event, complete, copy, held = threading.Event(), Snapshot.complete, torch._foreach_copy_, []

    def held_back(*arguments, non_blocking=False):
        if not non_blocking or device == "npu":  # which copies only within `complete`
            return copy(*arguments, non_blocking=non_blocking)
        if device == "cuda":
            torch.cuda._sleep(2_000_000_000)
            return copy(*arguments, non_blocking=True)
        return held.append(arguments)

    def complete_late(snapshot):
        event.wait(60)
        while held:
            copy(*held.pop())
        complete(snapshot)

    monkeypatch.setattr(torch, "_foreach_copy_", held_back)
    monkeypatch.setattr(Snapshot, "complete", complete_late)
    return event


@pytest.fixture
def full_card(monkeypatch):
    monkeypatch.setattr(spare_memory, "spare_bytes", lambda _: 0)


def skip_unless_changes_show(device):
    if transfer.is_on_host(torch.empty(1, device=device)):
        try:
            WriteWatch().close()
        except OSError:
            pytest.skip("this kernel makes overlap=True copy at once")


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_any_optimizer_waits_for_an_overlapped_copy(root, device, kind):
    model = network(device, WIDTH)
    train(model, optimizer := kind(model.parameters(), lr=0.1))
    with Checkpointer(root, overlap=True) as ckpt:
        for step in (1, 2):
            expected = deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
            ckpt.save(step, model, optimizer)
            train(model, optimizer)
    assert not optimizer._optimizer_step_pre_hooks
    resume(root, model, optimizer)
    assert_same((model.state_dict(), optimizer.state_dict()["state"]), expected)


def swap_neighbours(weight):
    weight[100, 100:104] = weight[100, 100:104].flip(0)


CHANGES = {
    "one element": lambda weight: weight[100, 100].add_(1),
    "every sign": lambda weight: weight.neg_(),
    "a swap": swap_neighbours,
}


@pytest.mark.usefixtures("full_card")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_under_an_overlapped_copy_fails_that_save_and_no_later_one(root, device, held_copy, change):
    skip_unless_changes_show(device)
    model = nn.Linear(WIDTH, WIDTH, device=device)
    optimizer = torch.optim.SGD(model.parameters())
    CHANGES[change](model.weight.data)  # a card stops everything while it loads a kernel for the first time
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(0, model, optimizer, blocking=True)
        handle = ckpt.save(1, model, optimizer)
        CHANGES[change](model.weight.data)  # which no version counter notices
        device_copies.wait_for(model.weight.device)
        held_copy.set()
        with pytest.raises(SaveFailedError, match="'weight' changed while"):
            handle.wait()
        assert open_checkpoint(root).step == 0
        ckpt.save(2, model, optimizer)
    assert open_checkpoint(root).read("weight").tobytes() == raw_bytes(model.weight)


@pytest.mark.usefixtures("full_card")
def test_the_last_elements_and_swapped_storage_are_saved_as_they_were(root, device, held_copy):
    model = nn.Linear(WIDTH, WIDTH, device=device)
    expected = raw_bytes(model.weight)
    with Checkpointer(root, overlap=True) as ckpt:
        handle = ckpt.save(1, model, torch.optim.SGD(model.parameters()))
        if not transfer.is_on_host(model.weight):
            model.weight.data[-1, -1] = 5  # beyond the rows that are summed
        model.weight.data = torch.zeros_like(model.weight)
        _ = [torch.ones_like(model.weight) for _ in range(4)]  # would reuse freed memory
        held_copy.set()
        handle.wait()
    assert open_checkpoint(root).read("weight").tobytes() == expected


@pytest.mark.parametrize("device", ["as a card", pytest.param("cuda", marks=needs_cuda)], indirect=True)
@pytest.mark.parametrize("fitting", [2, 4])
def test_weights_that_were_set_aside_on_the_card_may_change_at_once(root, device, held_copy, monkeypatch, fitting):
    model = nn.ParameterList(torch.randn(WIDTH, WIDTH, device=device) for _ in range(4))
    monkeypatch.setattr(spare_memory, "spare_bytes", lambda _: fitting * model[0].nbytes)
    expected = list(map(raw_bytes, model))
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, model, torch.optim.SGD(model.parameters()))
        for weight in list(model)[-fitting:]:
            weight.data.zero_()
        held_copy.set()
    assert [open_checkpoint(root).read(str(number)).tobytes() for number in range(4)] == expected


@pytest.mark.parametrize("budget", [1, 300_000, 64 << 20])
def test_a_load_passes_large_tensors_up_in_slabs(root, device, budget):
    shapes = [(700, 301), (2, 3, 40_000), (500_001,), (5,)]
    saved, fresh = ({str(shape): torch.randn(shape, device=device) for shape in shapes} for _ in range(2))
    saved["strided"], fresh["strided"] = (torch.randn(300, 7, 90, device=device).permute(2, 0, 1) for _ in range(2))
    save(root, 1, saved)
    resume(root, fresh, memory_budget=budget)
    assert_same(fresh, saved)


@pytest.mark.skipif(CARD != "npu", reason="these optimizers come with torch_npu")
@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "RMSprop", "Adadelta"])
def test_a_fused_optimizer_of_torch_npu_drops_its_private_copy_of_the_state_in_a_rollback(root, name):
    from torch_npu import optim

    def new_job():
        model = nn.Linear(8, 8).to("npu")
        options = {"momentum": 0.9} if name == "SGD" else {}
        return model, getattr(optim, f"NpuFused{name}")(model.parameters(), lr=0.01, **options)

    train(*(job := new_job()), steps=2)
    save(root, 2, *job)
    losses = train(*job, steps=3)
    for resumed in (job, new_job()):
        resume(root, *resumed)
        assert train(*resumed, steps=3) == losses


@st.composite
def strided_ranges(draw):
    """The shape of a tensor, the order and the steps of its dims in memory, and a range of its 2-byte elements."""
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    steps = draw(st.lists(st.integers(1, 2), min_size=len(shape), max_size=len(shape)))
    first = draw(st.integers(0, math.prod(shape) - 1))
    return shape, draw(st.permutations(range(len(shape)))), steps, first, draw(st.integers(first + 1, math.prod(shape)))


@settings(max_examples=40)
@given(case=strided_ranges(), small_bytes=st.sampled_from([0, 1 << 16]))
def test_any_range_of_a_strided_tensor_crosses_in_blocks(device, case, small_bytes):
    shape, order, steps, first, end = case
    values = torch.randint(-999, 999, [shape[dim] * steps[dim] for dim in order], dtype=torch.int16)
    memory = values.to(device, copy=True)
    tensor, expected = (
        one.permute(np.argsort(order).tolist())[tuple(slice(None, None, step) for step in steps)]
        for one in (memory, values)
    )
    with (
        patch.object(blocks, "BLOCK_BYTES", 24),
        patch.multiple(device_copies, BLOCK_BYTES=24, SMALL_BYTES=small_bytes),
    ):
        for cut in (0, 1):  # which ends the range within an element
            device_copies.copy_to_host([Range(tensor, 2 * first, buffer := np.zeros(2 * (end - first) - cut, "u1"))])
            assert buffer.tobytes() == raw_bytes(expected)[2 * first : 2 * end - cut]
        device_copies.copy_to_device([Range(tensor, 2 * first, np.arange(end - first, dtype=np.int16).view("u1"))])
    expected.numpy().flat[first:end] = np.arange(end - first)
    assert_same(memory.cpu(), values)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=needs_cuda, id="cuda")])
def test_fsdp_and_the_collectives_on_a_process_group_of_one(root, backend, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    device = "cuda" if backend == "nccl" else "cpu"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh, group = distributed.init_device_mesh(device, (1,)), PyTorchGroup()
        models = [fully_shard(network(device, WIDTH), mesh=mesh) for _ in range(2)]
        first, second = ((model, torch.optim.AdamW(model.parameters(), fused=True)) for model in models)
        train(*first, steps=2)
        with Checkpointer(root, group=group, overlap=True) as ckpt:
            ckpt.save(2, *first)
            losses = train(*first, steps=2)
            assert ckpt.resume(*second, balanced=True).rng_restored
        assert train(*second, steps=2) == losses
        group.broadcast(values := np.arange(4, dtype=np.int32), 0, [0])
        assert group.all_reduce(values).tolist() == [0, 1, 2, 3]
    finally:
        distributed.destroy_process_group()
    assert not group.is_connected
