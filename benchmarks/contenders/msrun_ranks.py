"""Four ranks under msrun, for us and for MindFormers: replicas saved, and loads on other layouts."""

import logging
import os
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

import mindspore as ms
import numpy as np
from mindformers.checkpoint import metadata, reshard, sharded_tensor
from mindspore import communication

from benchmarks import workloads
from benchmarks.contenders import machine
from benchmarks.contenders.cells import cells, parameter
from benchmarks.contenders.in_step import LAYERS, REPEATS, SAVED, TARGETS, timed_together
from benchmarks.contenders.measuring import preload, report, sync_tree
from mindformers_ckpt import Checkpointer, SingleProcess, load_checkpoint, mark_sharded
from mindformers_ckpt.engine.collectives import gather
from mindformers_ckpt.runtimes.runtime import world

logging.disable(logging.WARNING)


def latest_clock():
    return int(gather(GROUP, lambda: [time.time_ns()], 1).max()) / 1e9


def tensor_map(spec):
    return tuple(0 if dim == spec.tp_dim else -1 for dim in range(len(spec.shape)))


def shards(pp, tp):
    """This rank's specs, parameters, and the values that they should have."""
    own = [
        (n, spec, part) for n, spec in enumerate(SPECS) if (part := workloads.local_part(spec, LAYERS, pp, tp, RANK))
    ]
    arrays = [workloads.values(spec, n)[part].copy() for n, spec, part in own]
    ranks = range(RANK // tp * tp, RANK // tp * tp + tp)
    specs = [spec for _, spec, _ in own]
    params = [
        mark_sharded(parameter(s.name, a), s.shape, (tp,), tensor_map(s), ranks)
        for s, a in zip(specs, arrays, strict=True)
    ]
    return specs, params, arrays


def clear(folder):
    latest_clock()
    if RANK == 0:
        for step in folder.glob("iteration_*"):
            shutil.rmtree(step)
        os.sync()


def save_replicas(folder, results):
    params = [parameter(spec.name, workloads.values(spec, n)) for n, spec in enumerate(SPECS)]
    for param in params:
        mark_sharded(param, param.shape, (4,), (-1,) * param.ndim)
    model, optimizer = cells(SPECS, params)

    def as_mindformers_does():
        """Its default has each rank call MindSpore's save_checkpoint twice; its barriers are left out."""
        own = folder / f"iteration_of_{RANK}"
        own.mkdir()
        for name, cell in (("model", model), ("opt", optimizer)):
            ms.save_checkpoint(cell, str(own / name), format="safetensors")
        sync_tree(own)

    with Checkpointer(folder) as ckpt:
        for _ in range(REPEATS + 1):
            clear(folder)
            results["replicas/MindFormers"].append(timed_together(latest_clock, as_mindformers_does))
            clear(folder)
            results["replicas/ours"].append(
                timed_together(latest_clock, lambda: ckpt.save(1, model, optimizer, blocking=True))
            )
    results["written"].append(sum(path.stat().st_size for path in folder.glob(f"*/*-{RANK:07d}-*")))
    clear(folder)


def load_with_mindformers(step, specs, params, tp):
    """Its metadata reader and resharder; its load_checkpoint needs hyper-parallel to find these layouts."""
    layout = ms.Layout((tp,), ("tp",), list(range(RANK // tp * tp, RANK // tp * tp + tp)))
    wanted = {}
    for spec, param in zip(specs, params, strict=True):
        fragments = tuple(whole // part for whole, part in zip(spec.shape, param.shape, strict=True))
        cut = layout(*("tp" if ways > 1 else "None" for ways in fragments)) if max(fragments) > 1 else None
        wanted[spec.name] = sharded_tensor.build_sharded_tensor(
            spec.name, param.dtype, param.shape, spec.shape, fragments, layout=cut
        )
    loaded = reshard.ReshardLoader(str(step), wanted, *metadata.get_metadata_of_checkpoint(str(step))).load()
    for param in params:
        np.copyto(param.asnumpy(), loaded[param.name].asnumpy())


def read_and_hash(step, into, threads):
    """The machine's limit: as many bytes as our load reads, with no layout, no checks and no collective."""
    files = sorted(step.glob("*.safetensors"))
    for path in files[RANK:] + files[:RANK]:
        part, into = np.split(into, [path.stat().st_size])
        if len(part):
            machine.transfer(path, os.O_RDONLY, part, threads, chunk=machine.CACHE_CHUNK, hashed=True)


def load_on(target, step, results):
    pp, tp = TARGETS[target]
    specs, params, arrays = shards(pp, tp)
    job, group = cells(specs, params), SingleProcess() if pp * tp == 1 else GROUP

    def measure(name, action):
        """A rank that waited in the next collective would take a core from the one that works."""
        done = step.parent / f"done-{target}-{name}-{len(results[f'{target}/{name}'])}"
        preload(step)
        results[f"{target}/{name}"].append(timed_together(latest_clock, action if params else lambda: None))
        if params:
            done.touch()
        while not done.exists():
            time.sleep(0.05)

    def ours():
        loaded = load_checkpoint(step, *job, group=group)
        results[f"{target}/read"] = [loaded.bytes_read]
        results[f"{target}/needed"] = [sum(array.nbytes for array in arrays)]

    for _ in range(REPEATS + 1):
        for name, load in (("ours", ours), ("MindFormers", lambda: load_with_mindformers(step, specs, params, tp))):
            for param in params:
                param.asnumpy()[...] = 0
            measure(name, load)
            assert all(np.array_equal(param.asnumpy(), array) for param, array in zip(params, arrays, strict=True)), (
                name
            )
    into = machine.buffer(sum(results.get(f"{target}/read", [1])))
    for _ in range(REPEATS + 1):
        measure("limit", lambda: read_and_hash(step, into, 2 if pp * tp == 1 else 1))


def main():
    folder, results = Path(sys.argv[2]), defaultdict(list)
    for _ in range(REPEATS + 1):
        results["collective"].append(timed_together(latest_clock, latest_clock))
    save_replicas(folder, results)
    with Checkpointer(folder, overwrite=True) as ckpt:
        step = ckpt.save(1, *cells(*shards(*SAVED)[:2]), blocking=True).path
    for target in TARGETS:
        load_on(target, step, results)
    report(results)


if __name__ == "__main__":
    communication.init("mccl")
    GROUP, RANK, SPECS = world(), communication.get_rank(), workloads.parse(sys.argv[1])
    main()
