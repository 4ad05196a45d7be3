"""Run beside a release of MindFormers: `stock_reader.py CHECKPOINT...` loads each with MindFormers' own reader."""

import sys

import numpy as np
from mindformers.checkpoint.checkpoint import get_checkpoint_path
from mindformers.checkpoint.metadata import get_metadata_of_checkpoint
from mindformers.checkpoint.reshard import ReshardLoader
from mindformers.checkpoint.sharded_tensor import build_sharded_tensor

for root in sys.argv[1:]:
    step = get_checkpoint_path(root)
    stored, files = get_metadata_of_checkpoint(step)
    shapes = {name: tuple(shards[0].global_shape) for name, shards in stored.items()}
    wanted = {
        n: build_sharded_tensor(n, stored[n][0].dtype, shape, shape, (1,) * len(shape)) for n, shape in shapes.items()
    }
    loaded = ReshardLoader(step, wanted, stored, files).load()
    np.savez(f"{root}.npz", **{name: tensor.asnumpy() for name, tensor in loaded.items()})
