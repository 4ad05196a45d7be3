"""Under msrun with four ranks, each on a stand-in card of its own, connected by HCCL."""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import communication
from mindspore.mint import distributed

from mindformers_ckpt import Checkpointer, CheckpointError, InvalidArgumentError
from mindformers_ckpt.runtimes.mindspore import group
from tests.runtimes.ascend.pipeline import Rank
from tests.runtimes.ascend.stand_in.controls import card
from tests.runtimes.ascend.tensors import noise, on_card
from tests.support.tensors import raw_bytes

SLACK = 256 << 10


def nbytes_of(job):
    return sum(tensor.nbytes for tensor in job.optimizer.changed())


def pass_an_activation_on():
    """From each rank of the first stage to its peer in the second."""
    values = noise((64, 64), seed=RANK % 2)
    if RANK < 2:
        distributed.send(on_card(values), RANK + 2)
    else:
        distributed.recv(received := on_card(0 * values), RANK - 2)
        assert raw_bytes(received) == values.tobytes()


def a_pipeline_saves_in_every_manner(folder):
    job = Rank(RANK, pp=2, tp=2)
    for step, manner in enumerate(["blocking", "background", "overlap"], 1):
        with Checkpointer(folder / "pipeline", overlap=manner == "overlap") as ckpt:
            ckpt.resume(job.stages, job.optimizer)
            job.check_is_at(step - 1)
            job.optimizer(step)
            ckpt.save(step, job.stages, job.optimizer, blocking=manner == "blocking")
            pass_an_activation_on()
            job.optimizer(9)


def a_balanced_load_passes_bytes_on_in_small_messages(folder):
    group.MESSAGE_WORDS = 1 << 18
    for layout in ({"dp": 2, "tp": 2, "dim": 1}, {"dp": 4}):
        job, communicators = Rank(RANK, **layout), card.communicators
        card.reset()
        ms.runtime.reset_max_memory_allocated()
        before = ms.runtime.memory_allocated()
        with Checkpointer(folder / "pipeline") as ckpt:
            assert ckpt.resume(job.stages, job.optimizer, balanced=True).step == 3
        assert ms.runtime.max_memory_allocated() - before < 2 * 4 * group.MESSAGE_WORDS + SLACK
        assert card.communicators == communicators
        assert card.bytes_to_host == pytest.approx(nbytes_of(job), abs=SLACK)  # each byte was sent or received
        job.check_is_at(3)


def the_local_tier_overlaps_and_resumes(folder):
    for life, tier in enumerate([None, "local"]):
        job = Rank(RANK, pp=2, tp=2)
        with Checkpointer(folder / "tiered", local=folder / "memory", overlap=True) as ckpt:
            report = ckpt.resume(job.stages, job.optimizer)
            assert (report and report.tier) == tier
            job.check_is_at(2 * life)
            for step in (2 * life + 1, 2 * life + 2):
                job.optimizer(step)
                card.reset()
                ckpt.save(step, job.stages, job.optimizer, local_only=step > 1)
                ckpt.wait()
                assert card.bytes_to_host > nbytes_of(job) and card.pageable_bytes < SLACK


def an_error_of_one_card_fails_the_save_on_every_rank(folder):
    job = Rank(RANK, pp=2, tp=2)
    with Checkpointer(folder / "failing", overlap=True) as ckpt:
        ckpt.save(1, job.stages, job.optimizer).wait()
        for switch, message in [("failing_reads", "aclrtMemcpy"), ("failing_launches", "aclnnInplaceCopy")]:
            job.optimizer(2)
            values = on_card(np.ones(1, np.int32))
            setattr(card, switch, int(RANK == 2))
            job.optimizer.global_step.copy_(values)
            with pytest.raises(CheckpointError, match=message):
                ckpt.save(2, job.stages, job.optimizer).wait()
        assert ckpt.resume(job.stages, job.optimizer).step == 1


def some_of_the_ranks_save_and_load_on_their_own(folder):
    if RANK == 0:
        with pytest.raises(InvalidArgumentError, match="in no MindSpore group named 'others'"):
            Checkpointer(folder / "others", group="others")
        return
    communication.create_group("others", [1, 2, 3])
    saved, fresh = {"w": on_card(noise((300, 300)))}, {"w": on_card(np.zeros((300, 300), np.float32))}
    with Checkpointer(folder / "others", group="others") as ckpt:
        ckpt.save(1, saved)
        ckpt.resume(fresh, balanced=True)
    assert raw_bytes(fresh["w"]) == raw_bytes(saved["w"])


def only_its_own_card_was_opened(_):
    assert card.opened() == [RANK]


if __name__ == "__main__":
    communication.init("hccl")
    RANK = communication.get_rank()
    for check in (
        a_pipeline_saves_in_every_manner,
        a_balanced_load_passes_bytes_on_in_small_messages,
        the_local_tier_overlaps_and_resumes,
        an_error_of_one_card_fails_the_save_on_every_rank,
        some_of_the_ranks_save_and_load_on_their_own,
        only_its_own_card_was_opened,
    ):
        check(Path(sys.argv[1]))
        assert not card.calls_without_device
        print("verified:", check.__name__, flush=True)
    distributed.barrier()
