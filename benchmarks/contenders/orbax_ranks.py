"""Loads on other layouts with Orbax: one process and four CPU devices, so it pays for no collectives."""

import sys
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from benchmarks import workloads
from benchmarks.contenders.in_step import LAYERS, REPEATS, SAVED, TARGETS
from benchmarks.contenders.measuring import preload, report, timed


def sharding(spec, pp, tp):
    stage = spec.layer * pp // LAYERS
    mesh = jax.sharding.Mesh(np.array(jax.devices()[stage * tp : (stage + 1) * tp]), ("tp",))
    return jax.NamedSharding(mesh, jax.P(*("tp" if dim == spec.tp_dim else None for dim in range(len(spec.shape)))))


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    specs, folder, results = workloads.parse(sys.argv[1]), Path(sys.argv[2]), defaultdict(list)
    checkpointer = ocp.StandardCheckpointer()
    state = {
        spec.name: jax.device_put(workloads.values(spec, n), sharding(spec, *SAVED)) for n, spec in enumerate(specs)
    }
    checkpointer.save(folder, state)
    checkpointer.wait_until_finished()
    for target, layout in TARGETS.items():
        wanted = {s.name: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=sharding(s, *layout)) for s in specs}
        for _ in range(REPEATS + 1):
            state.clear()
            preload(folder)
            results[target].append(
                timed(lambda: state.update(jax.block_until_ready(checkpointer.restore(folder, wanted))))
            )
            assert np.array_equal(state[specs[0].name], workloads.values(specs[0], 0))
    report(results)


if __name__ == "__main__":
    main()
