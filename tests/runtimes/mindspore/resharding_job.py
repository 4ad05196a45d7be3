"""Under msrun with four ranks: DTensor parameters, saved on one FSDP x TP split and resumed on others."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from mindspore import Tensor, communication
from mindspore._c_expression import CollectiveManager
from mindspore.mint import distributed

from mindformers_ckpt import Checkpointer, CommunicationError, InvalidArgumentError
from mindformers_ckpt.runtimes.mindspore import group as group_module
from mindformers_ckpt.runtimes.mindspore import transfer
from mindformers_ckpt.runtimes.runtime import world
from tests.support.oracle import oracle_slice, unique
from tests.support.tensors import cell_of, dtensor, raw_bytes, tensor

# On the mesh (fsdp, tp): both axes on one dim, one axis each, uneven FSDP only, and replicated.
TENSORS = {"fc1": ((16, 6), ((0, 1), -1)), "fc2": ((8, 12), (1, 0)), "norm": ((7,), (1,)), "scale": ((), ())}
TENSORS |= {f"adam_m.{name}": spec for name, spec in TENSORS.items()}


def local(name, mesh, ranks, offset):
    shape, tensor_map = TENSORS[name]
    return oracle_slice(
        np.asarray(unique(name, shape) + offset, np.float32), mesh, tensor_map, ranks, communication.get_rank()
    )


def build(mesh, ranks):
    params = {
        n: dtensor(n, local(n, mesh, ranks, -0.5), shape, mesh, cut, ranks) for n, (shape, cut) in TENSORS.items()
    }
    parts = [[param for name, param in params.items() if name.startswith("adam") == wanted] for wanted in (False, True)]
    return params, [cell_of(parts[0][:2]), cell_of(parts[0][2:])], cell_of(parts[1])


def run(root):
    mesh, ranks = (2, 2), (2, 0, 3, 1)
    params, stages, optimizer = build(mesh, ranks)
    with Checkpointer(root) as ckpt:
        for step in (1, 2):
            for name, param in params.items():
                param.local = tensor(local(name, mesh, ranks, step))  # as FSDP swaps it
            ckpt.save(step, stages, optimizer)
        try:
            ckpt.save(-1 if communication.get_rank() == 3 else 3, stages, optimizer)
        except InvalidArgumentError as error:
            print("refused", error)
        for mesh, balanced in [((4, 1), False), ((1, 4), True), ((2, 2), True)]:
            params, stages, optimizer = build(mesh, (0, 1, 2, 3))
            if balanced:  # also among some of the ranks only
                assert ckpt.resume(stages, optimizer, path=root / "iteration_00000001", balanced=True).step == 1
            else:
                assert ckpt.resume(stages, optimizer).step == 2
            for name, param in params.items():
                assert raw_bytes(param) == local(name, mesh, (0, 1, 2, 3), 2 - balanced).tobytes(), name
            print("verified", mesh)


def check_sums(group):
    """Lengths on both sides of the number of ranks, and values that a float would not hold."""
    group_module._LONGEST_SLEEP = 3600  # a rank that failed to see the sum arrive would hang the job
    for length in (1, 3, 4, 5, 1001):
        own = [np.random.default_rng([rank, length]).integers(-(2**29), 2**29, length, np.int32) for rank in range(4)]
        assert np.array_equal(group.all_reduce(own[group.rank]), sum(own))
    assert group.sees_progress


def live_groups():
    """MindSpore goes on listing a group that has been destroyed, but no longer knows its ranks."""
    manager, names = CollectiveManager.get_instance(), set()
    for name in manager.get_group_map():
        with suppress(RuntimeError):
            manager.get_group_ranks(name)
            names.add(name)
    return names


def check_subgroups(root):
    """A balanced load leaves the groups as they were, even the job's own of the same ranks, and even if it fails."""
    pair = [0, 1] if communication.get_rank() < 2 else [2, 3]
    own = distributed.new_group(pair)
    before = live_groups()
    assert own in before
    _, stages, optimizer = build((2, 2), (0, 1, 2, 3))
    with Checkpointer(root) as ckpt:
        with (
            patch.object(group_module, "create_group", wraps=communication.create_group) as create,
            patch.object(group_module, "destroy_group", wraps=communication.destroy_group) as destroy,
        ):
            create.side_effect = RuntimeError("out of memory") if pair == [2, 3] else None
            try:
                ckpt.resume(stages, optimizer, balanced=True)
            except CommunicationError as error:
                print("no group:", error)
            create.side_effect = None
            assert ckpt.resume(stages, optimizer, balanced=True).step == 2
        assert (create.call_count, destroy.call_count) == (2, 1 if pair == [2, 3] else 2)
    assert live_groups() == before
    distributed.all_reduce(total := Tensor([1.0]), group=own)
    assert total.asnumpy() == 2


def save_across_the_shutdown(folder):
    """Returns a Checkpointer that is left for the interpreter's exit to finish."""
    _, stages, optimizer = build((2, 2), (0, 1, 2, 3))
    closed, left_open = Checkpointer(folder / "closed"), Checkpointer(folder / "left-open")
    for ckpt in (closed, left_open):
        ckpt.save(1, stages, optimizer)
    distributed.barrier(communication.GlobalComm.WORLD_COMM_GROUP)
    time.sleep(2)  # MindSpore crashes if a rank shuts down while another is still leaving a collective
    distributed.destroy_process_group()
    closed.close()
    print("closed after the shutdown")
    return left_open


if __name__ == "__main__":
    communication.init("mccl")
    check_sums(world())
    run(Path(sys.argv[1]) / "zero-copy")
    transfer.is_addressable = lambda: False
    run(Path(sys.argv[1]) / "device")
    check_subgroups(Path(sys.argv[1]) / "device")
    left_open = save_across_the_shutdown(Path(sys.argv[1]))
