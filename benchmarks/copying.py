"""Measures `copy` beside a plain durable copy, and `average` beside a plain read, and prints their targets.

python -m benchmarks.copying --gigabytes 1.5 --folder DIR --json OUT

DIR needs room for twice the size. The contenders take turns, each run starts with its source dropped from the page
cache, and the figures are medians. The machine's rate is that of its best plain way.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.cli import BUDGET_MIB, MIB, RandomModel, mfckpt, read_seconds, result, show_results, write_model
from benchmarks.contenders.measuring import evict, files_in, sync_tree
from mindformers_ckpt import locate, offline
from mindformers_ckpt.formats.native.manifest import Progress
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.merge import GlobalTensor
from mindformers_ckpt.offline.placing import Placer
from mindformers_ckpt.offline.streaming import Origin
from mindformers_ckpt.offline.writing import Contents, write_root
from mindformers_ckpt.store.buffers import aligned_buffer

STEPS = 4


def plain_copy(source, target, threads, copy_file):
    def one(path):
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        copy_file(path, copy)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(one, files_in(source)))
    sync_tree(target)


def copy_past_the_cache(path, copy):
    """As `dd iflag=direct oflag=direct` does."""
    buffer, flags = aligned_buffer(4 * MIB), os.O_WRONLY | os.O_CREAT | os.O_DIRECT
    with open(os.open(path, os.O_DIRECT), "rb", 0) as original, open(os.open(copy, flags), "wb", 0) as file:
        while count := original.readinto(buffer):
            file.write(buffer[: count + -count % 4096])
        file.truncate(path.stat().st_size)


def rates(ways, source, out, rounds):
    """In GB/s of the source's bytes."""
    nbytes, seconds = sum(path.stat().st_size for path in files_in(source)), {way: [] for way in ways}
    for _, (way, run) in product(range(rounds), ways.items()):
        evict(source)
        start = time.perf_counter()
        run()
        seconds[way].append(time.perf_counter() - start)
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
    return {way: nbytes / 1e9 / statistics.median(own) for way, own in seconds.items()}


def measure_copy(folder, gigabytes, rounds):
    source, out = folder / "run", folder / "out"
    write_model(source, gigabytes * 1e9)
    ways = {
        "plain durable copy, through the page cache": partial(plain_copy, source, out, 4, shutil.copyfile),
        "plain durable copy, direct": partial(plain_copy, source, out, 1, copy_past_the_cache),
        "plain durable copy, direct, 4 files at once": partial(plain_copy, source, out, 4, copy_past_the_cache),
    }
    found = rates(ways | {"copy": partial(offline.copy, source, out)}, source, out, rounds)
    rows = [(way, rate, "GB/s", None) for way, rate in found.items()]
    rows.append(("copy / the best plain copy", 100 * found["copy"] / max(map(found.get, ways)), "%", (">=", 80)))
    rows.append(memory_row("copy", source, out))
    shutil.rmtree(out)
    shutil.rmtree(source)
    return rows


def write_steps(folder, gigabytes, dtype):
    """Each has other values. They hold only weights, so that a plain read of the files reads what the mean needs."""
    model = RandomModel(gigabytes * 1e9)
    weights = {name: info for name, info in model.tensors.items() if info.role == "model"}
    tensors = [GlobalTensor(name, dtype, info.shape, info.role, ()) for name, info in weights.items()]
    assignment = assign_writers(Placer(tensors, offline.TargetLayout(pp=2, fsdp=2, tp=2)).place())
    origins = {name: Origin(model, name, cast_to=dtype) for name in weights}
    roots = [folder / str(step) for step in range(STEPS)]
    for step, root in enumerate(roots):
        root.mkdir(parents=True)
        write_root(locate(root), Contents(assignment, origins, Progress(step), None, {}, {}, lambda _: None), None)
    return roots


def measure_average(folder, gigabytes, rounds, dtype):
    steps, out = folder / "steps", folder / "out"
    roots = write_steps(steps, gigabytes, dtype)
    ways = {way: partial(read_seconds, steps, *way) for way in product((1, 4), (0, os.O_DIRECT))}
    found = rates(ways | {"average": partial(offline.average, roots[0], out, steps=roots)}, steps, out, rounds)
    machine, label = max(map(found.get, ways)), f"average of {STEPS} {dtype} steps"
    rows = [(f"plain read of {dtype} steps", machine, "GB/s", None), (label, found["average"], "GB/s", None)]
    rows.append((f"{label} / plain read", 100 * found["average"] / machine, "%", (">=", 60)))
    rows.append(memory_row("average", roots[0], out, *(word for root in roots for word in ("--step", root))))
    shutil.rmtree(out)
    shutil.rmtree(steps)
    return rows


def memory_row(command, source, *arguments):
    extra = mfckpt(command, source, *arguments)[1] - mfckpt("list", source)[1]
    return f"{command}: memory above that of list", extra / MIB, "MiB", ("<", BUDGET_MIB)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=1.5, help="of a step with Adam's state")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mfckpt-bench-", dir=arguments.folder) as name:
        sizes = Path(name), arguments.gigabytes, arguments.rounds
        rows = measure_copy(*sizes) + measure_average(*sizes, "bfloat16") + measure_average(*sizes, "float32")
    show_results([result(*row) for row in rows], arguments.json)


if __name__ == "__main__":
    main()
