"""Card memory and pinned memory stay within what docs/devices.md says, and each byte crosses once."""

import gc
from contextlib import contextmanager

import pytest
import torch

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.runtimes.pytorch import pinned_memory
from tests.runtimes.cuda.support import MB, weights
from tests.runtimes.pytorch.models import assert_same, network, resume, save, train


@contextmanager
def taking_at_most(nbytes):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    assert torch.cuda.max_memory_allocated() - before <= nbytes


def strided_state():
    """40 MB."""
    large = torch.randn(2048, 4096, device="cuda").T
    small = {str(number): torch.randn(64, 64, device="cuda").T for number in range(64)}
    return {"large": large, "channels": torch.randn(7, 4, 256, 256, device="cuda").permute(0, 2, 3, 1), **small}


@pytest.mark.parametrize("blocking", [False, True])
def test_strided_tensors_cross_once_and_in_blocks(root, card, blocking):
    saved, fresh = strided_state(), strided_state()
    with taking_at_most(16 * MB):
        save(root, 1, saved, blocking=blocking)
    assert card.bytes_to_host == 40 * MB
    gc.collect()
    card.peak_pinned = pinned = card.pinned
    with taking_at_most(16 * MB):
        resume(root, fresh, memory_budget=16 * MB)
    assert card.bytes_to_card == 40 * MB
    assert card.peak_pinned - pinned == 8 * MB
    assert_same({name: one.cpu() for name, one in fresh.items()}, {name: one.cpu() for name, one in saved.items()})


def test_a_snapshot_pins_its_own_size_until_close(root, card):
    model, optimizer = weights(16, 16)
    gc.collect()
    card.peak_pinned = before = card.pinned
    with Checkpointer(root) as ckpt:
        ckpt.save(1, model, optimizer).wait()
        assert 32 * MB <= card.pinned - before <= card.peak_pinned - before < 33 * MB
    assert (card.pinned, card.pageable_bytes) == (before, 0)


def test_a_model_in_host_memory_pins_nothing(root, card):
    torch.ones(1, device="cuda")
    before = card.peak_pinned
    save(root, 1, *weights(4, device="cpu"))
    assert card.peak_pinned == before


def test_exactly_the_bytes_asked_for_are_pinned_until_the_last_view_goes(monkeypatch):
    buffer = pinned_memory.allocate(nbytes := 5 * MB + 1, torch.device("cuda:0"))
    assert len(buffer.base) - nbytes < 4096 and torch.from_numpy(buffer[-1:]).is_pinned()
    released, unregister = [], torch.cuda.cudart().cudaHostUnregister
    gc.collect()
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostUnregister", lambda at: released.append(int(unregister(at))))
    view, buffer = buffer[8:], None
    assert pinned_memory.is_pinned(view) and not released
    del view
    assert released == [0]


def test_memory_from_pytorchs_pool_serves_a_device_that_cannot_pin_ours(root, monkeypatch):
    monkeypatch.setattr(pinned_memory, "allocate", pinned_memory._from_pool)
    model = network("cuda", 768)
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, model, torch.optim.SGD(model.parameters()))
    buffer = pinned_memory.allocate(100, torch.device("cuda:0"))
    assert pinned_memory.is_pinned(buffer) and torch.from_numpy(buffer).is_pinned()
    resume(root, fresh := network("cuda", 768))
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("refusal", ["with an error", "in silence"])
def test_a_refusal_to_pin_costs_one_warning_and_no_later_kernel(root, monkeypatch, caplog, refusal):
    model, runtime = network("cuda", 768), torch.cuda.cudart()
    register = runtime.cudaHostRegister
    gc.collect()
    pinned_memory.warn_unpinned.cache_clear()
    if refusal == "in silence":
        monkeypatch.setattr(runtime, "cudaHostRegister", lambda *_: 0)
        monkeypatch.setattr(runtime, "cudaHostUnregister", lambda *_: 0)
    else:
        monkeypatch.setattr(runtime, "cudaHostRegister", lambda _, size, flags: register(0, size, flags))
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, model, optimizer := torch.optim.SGD(model.parameters()))
    resume(root, fresh := network("cuda", 768))
    assert_same(fresh.state_dict(), model.state_dict())
    train(model, optimizer)
    assert not pinned_memory.is_pinned(pinned_memory.allocate(MB))
    assert caplog.text.count("could not be pinned") == 1
    gc.collect()
