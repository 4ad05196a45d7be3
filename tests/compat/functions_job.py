"""MindFormers' calls, as its users write them, on two real ranks that are replicas of each other."""

import json
import sys

import mindspore as ms
import numpy as np
from mindspore import communication

from mindformers_ckpt import (
    AsyncSaveManager,
    CommonInfo,
    apply_balance_shard_strategy,
    get_all_sharded_tensor,
    get_checkpoint_path,
    load_checkpoint,
    save_checkpoint,
)
from tests.support.oracle import unique
from tests.support.tensors import cell_of, sharded


def build(rank, scale):
    weights = [sharded(f"w{n}", scale * unique(f"w{n}", (64, 64)), (2,), (-1, -1), (0, 1), rank) for n in range(4)]
    optimizer = ms.nn.Adam(weights, 0.1)
    for moment in (*optimizer.moment1, *optimizer.moment2):
        moment.set_data(ms.Tensor(scale * unique(moment.name, moment.shape)))
    return [cell_of(weights[:2]), cell_of(weights[2:])], optimizer


def is_filled(optimizer):
    tensors = (*optimizer.parameters, *optimizer.moment1, *optimizer.moment2)
    return all(np.array_equal(tensor.asnumpy(), unique(tensor.name, tensor.shape)) for tensor in tensors)


communication.init("mccl")
root, rank = sys.argv[1], communication.get_rank()
stages, optimizer = build(rank, 1)
metas, manager = get_all_sharded_tensor([*stages, optimizer]), AsyncSaveManager(True)
manager.prepare_before_save()
save_checkpoint(5, stages, optimizer, manager, CommonInfo(global_step=5), 2, "demo", root, metas, True, [], {}, set())
manager.maybe_finalize(wait_finish=True)

result = {"writes": len(apply_balance_shard_strategy([*stages, optimizer], lambda name: name[-2] == "w")[rank])}
for balanced in (False, True):
    stages, optimizer = build(rank, 0)
    reports = [load_checkpoint(get_checkpoint_path(root), stage, optimizer, 5, balanced) for stage in stages]
    result[f"balanced={balanced}"] = {"filled": is_filled(optimizer), "bytes": reports[0].bytes_read}
print("RESULT", json.dumps(result))
