"""After a card's error, a save or a load raises it. It neither hangs nor commits old bytes."""

import pytest

from mindformers_ckpt import Checkpointer, CheckpointError, open_checkpoint
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
from tests.runtimes.ascend.pipeline import Optimizer
from tests.runtimes.ascend.tensors import LARGE, noise, on_card
from tests.support.steps import steps_in

MANNERS = {
    "background": {},
    "overlap": {"overlap": True},
    "blocking": {},
    "local": {"local": "memory", "overlap": True},
}
FAULTS = {"has_failed": "SyncStream failed", "failing_launches": "aclnnInplaceCopy failed"}


@pytest.fixture
def weight():
    return on_card(noise(LARGE))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("manner", MANNERS)
def test_a_save_raises_the_error_of_the_step_before_it(root, card, weight, monkeypatch, manner, fault):
    monkeypatch.chdir(root.parent)
    job, update = ({"w": weight}, Optimizer([weight])), on_card(noise(LARGE, seed=1))
    with Checkpointer(root, **MANNERS[manner]) as ckpt:
        ckpt.save(1, *job, blocking=manner == "blocking").wait()
        setattr(card, fault, 1)
        weight.copy_(update)
        with pytest.raises(CheckpointError, match=FAULTS[fault]):
            ckpt.save(2, *job, blocking=manner == "blocking").wait()
        card.has_failed = False
        assert ckpt.resume(*job).step == 1


def test_the_first_overlapped_copy_does_not_take_an_error_for_a_want_of_sums(card, caplog):
    weight, copy = on_card(noise((1 << 20,))), MindSporeTransfer().overlapped_copy()
    card.has_failed = True
    with pytest.raises(RuntimeError, match=FAULTS["has_failed"]):
        copy.begin([weight], [noise((weight.nbytes,), "uint8")])
    assert "copies at once" not in caplog.text


@pytest.mark.parametrize("is_loading", [False, True])
def test_a_fault_that_comes_just_before_the_copies_is_raised(root, card, weight, monkeypatch, is_loading):
    """MindSpore's own wait for a stream only logs it."""
    method = "copy_to_device" if is_loading else "copy_to_host"
    copy = getattr(MindSporeTransfer, method)

    def copy_on_a_failed_card(*arguments):
        card.has_failed = True
        copy(*arguments)
        card.has_failed = False  # so that nothing later can notice it instead

    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": weight}).wait()
        monkeypatch.setattr(MindSporeTransfer, method, copy_on_a_failed_card)
        with pytest.raises(CheckpointError, match=FAULTS["has_failed"]):
            if is_loading:
                ckpt.resume({"w": weight})
            else:
                ckpt.save(2, {"w": weight}).wait()
    assert steps_in(root) == [1]


def test_a_read_that_fails_beside_training_fails_that_save_and_frees_the_optimizer(root, card, weight):
    job = {"w": weight}, Optimizer([weight])
    with Checkpointer(root, overlap=True) as ckpt:
        card.failing_reads = 1
        handle = ckpt.save(1, *job)
        job[1](seed=5)
        with pytest.raises(CheckpointError, match="aclrtMemcpy with error 507015"):
            handle.wait()
        ckpt.save(2, *job)
    assert steps_in(root) == [2]
    assert open_checkpoint(root).read("w").tobytes() == noise(LARGE, seed=5).tobytes()
