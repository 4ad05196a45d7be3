"""Under msrun with four ranks: DTensor parameters, saved on one FSDP x TP split and resumed on others."""

import sys
from pathlib import Path

import numpy as np
from mindspore import communication

from mindformers_ckpt import Checkpointer, InvalidArgumentError
from mindformers_ckpt.runtime import group as group_module
from mindformers_ckpt.runtime import host_memory
from tests.support.tensors import cell_of, dtensor, oracle_slice, raw_bytes, tensor, unique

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


if __name__ == "__main__":
    communication.init("mccl")
    check_sums(group_module.world())
    run(Path(sys.argv[1]) / "zero-copy")
    host_memory.is_addressable = lambda: False
    run(Path(sys.argv[1]) / "device")
