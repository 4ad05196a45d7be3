"""DLRover's shared memory and Orbax's peer-to-peer tier. Each loads in the process that saved, which is to its gain."""

import os
import sys

from benchmarks.tiers.measuring import arrays, holds, report, timed

TURNS = 3


def dlrover(gigabytes):
    import torch
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

    state = {name: torch.from_numpy(array) for name, array in arrays(gigabytes, 1).items()}
    checkpointer = DdpCheckpointer(os.path.abspath("dlrover"))
    checkpointer.save_checkpoint(1, state, storage_type=StorageType.MEMORY)
    for _ in range(TURNS):
        for tensor in state.values():
            tensor.zero_()
        with timed("load, DLRover"):
            loaded = checkpointer.load_checkpoint()
            for name, tensor in state.items():
                tensor.copy_(loaded[name])
        assert holds(state, 1)


def orbax(gigabytes):
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    from orbax.checkpoint.experimental.emergency.p2p import args, checkpoint_manager

    jax.distributed.initialize("127.0.0.1:29700", 1, 0, cluster_detection_method="deactivate")
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(1, 1), ("replica", "data"))
    state = jax.device_put(arrays(gigabytes, 1), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))
    abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    os.mkdir("orbax")
    with checkpoint_manager.CheckpointManager(mesh, abstract, os.path.abspath("orbax")) as manager:
        assert manager.save(1, args=args.Composite(state=ocp.args.PyTreeSave(state)), force=True)
        manager.wait_until_finished()
    with checkpoint_manager.CheckpointManager(mesh, abstract, os.path.abspath("orbax")) as manager:
        for _ in range(TURNS):
            del state
            with timed("load, Orbax"):
                restored = manager.restore(1, args=args.Composite(state=ocp.args.PyTreeRestore(abstract)))
                state = jax.block_until_ready(restored["state"])
            del restored
            assert holds(state, 1)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
    report("samples0.json")
