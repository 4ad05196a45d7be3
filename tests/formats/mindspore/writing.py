"""Rank folders and strategy files of any layout, written by MindSpore's own serialisers."""

import mindspore as ms
from mindspore.train.node_strategy_pb2 import ParallelStrategyMap

from tests.support.tensors import tensor


def save_ranks(job, arrays_by_rank, name="net.ckpt"):
    for rank, arrays in enumerate(arrays_by_rank):
        (job / f"rank_{rank}").mkdir(parents=True, exist_ok=True)
        listed = [{"name": key, "data": tensor(array)} for key, array in arrays.items()]
        ms.save_checkpoint(listed, str(job / f"rank_{rank}" / name.format(rank)))


def write_strategy(path, layouts):
    """Takes a mesh, a tensor map and other fields for each name."""
    message = ParallelStrategyMap(current_stage=2)
    message.parallel_strategy_item.add(node_name="MatMul").parallel_strategys.stage = 0
    for name, (mesh, tensor_map, fields) in layouts.items():
        layout = message.parallel_layout_item.add(param_name=name).parallel_layouts
        layout.dev_matrix.add(dim=mesh), layout.tensor_map.add(dim=tensor_map), layout.param_split_shape.add()
        for field, value in ({"field": 0, "opt_weight_shard_step": 0, "opt_weight_shard_size": 0} | fields).items():
            setattr(layout, field, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(message.SerializeToString())
    return str(path)
