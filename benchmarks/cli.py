"""Measures `mfckpt` through the real command, and prints the results beside their targets.

python -m benchmarks.cli --gigabytes 6 --folder DIR --json OUT

DIR needs room for twice the size. Every cold run starts with the files dropped from the page cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.contenders.measuring import evict, files_in, preload
from benchmarks.simulated_job import write_simulated_checkpoint
from mindformers_ckpt.engine.load.options import DEFAULT_MEMORY_BUDGET
from mindformers_ckpt.formats.native.manifest import Progress
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.merge import GlobalTensor
from mindformers_ckpt.offline import TargetLayout, verify
from mindformers_ckpt.offline.placing import Placer
from mindformers_ckpt.offline.streaming import Origin
from mindformers_ckpt.offline.writing import Contents, write_root
from mindformers_ckpt.store.buffers import aligned_buffer
from mindformers_ckpt.store.location import locate

MFCKPT = Path(sys.executable).with_name("mfckpt")
MIB = 1 << 20
BUDGET_MIB = DEFAULT_MEMORY_BUDGET / MIB
HIDDEN = 2048
LAYER = {
    "self_attention.linear_qkv": (3 * HIDDEN, HIDDEN),
    "self_attention.linear_proj": (HIDDEN, HIDDEN),
    "mlp.linear_fc1": (4 * HIDDEN, HIDDEN),
    "mlp.linear_fc2": (HIDDEN, 2 * HIDDEN),
    "input_layernorm": (HIDDEN,),
}
STATES = {"": ("bfloat16", "model"), "adam_m.": ("float32", "optimizer"), "adam_v.": ("float32", "optimizer")}
# A small launcher, because a child's peak memory counts that of the process that it was forked from.
LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024, os.waitstatus_to_exitcode(status))
"""


class RandomModel(Source):
    """Weights and Adam state of about `nbytes`. The embedding takes a third, so some tensors exceed the budget."""

    bytes_read = 0

    def __init__(self, nbytes):
        elements = nbytes / sum(np.dtype(dtype).itemsize for dtype, _ in STATES.values())
        layers = max(2, round(elements * 2 / 3 / sum(np.prod(shape) for shape in LAYER.values())))
        shapes = {f"decoder.layers.{n}.{kind}.weight": shape for n in range(layers) for kind, shape in LAYER.items()}
        left = elements - sum(np.prod(shape) for shape in shapes.values())
        shapes["embedding.word_embeddings.weight"] = (max(1, int(left / HIDDEN / 64)) * 64, HIDDEN)
        self.tensors = {
            prefix + name: TensorInfo(dtype, shape, role)
            for name, shape in shapes.items()
            for prefix, (dtype, role) in STATES.items()
        }
        self.random = np.random.default_rng(0)
        self.values = self.random.standard_normal(32 * MIB, np.float32)

    def fill(self, requests, shared=False):
        for request in requests:
            start = self.random.integers(len(self.values) - request.out.size)
            request.out[...] = self.values[start : start + request.out.size].reshape(request.out.shape)

    def check_files(self, **options):
        pass

    def weights_digest(self):
        return ""


def write_model(root, nbytes):
    model = RandomModel(nbytes)
    tensors = [GlobalTensor(name, info.dtype, info.shape, info.role, ()) for name, info in model.tensors.items()]
    assignment = assign_writers(Placer(tensors, TargetLayout(pp=2, fsdp=2, tp=2)).place())
    origins = {name: Origin(model, name) for name in model.tensors}
    root.mkdir()
    write_root(locate(root), Contents(assignment, origins, Progress(100), "checkpoint", {}, {}, lambda _: None), None)


def mfckpt(*arguments):
    """Seconds and peak bytes of memory."""
    command = [sys.executable, "-S", "-c", LAUNCHER, MFCKPT, *map(str, arguments)]
    seconds, peak, code = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout.split()
    if int(code):
        raise SystemExit(f"mfckpt {arguments[0]} exited with {code}")
    return float(seconds), int(peak)


def median_seconds(runs, *arguments):
    return statistics.median(mfckpt(*arguments)[0] for _ in range(runs))


def read_seconds(root, threads, flags):
    """Plain reads into a reused buffer, with nothing done to the bytes."""

    def read(path):
        buffer = aligned_buffer(4 * MIB)
        with open(os.open(path, flags), "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, files_in(root)))
    return time.perf_counter() - start


def verify_rates(root, nbytes, rounds, prepare):
    """In GB/s, taking turns. The machine's rate is that of its best way, direct or not."""
    ways = {way: partial(read_seconds, root, *way) for way in product((1, 4), (0, os.O_DIRECT))}
    ways["command"] = lambda: mfckpt("verify", root)[0]
    ways["function"] = lambda: timeit.timeit(lambda: verify(root), number=1)
    rates = {way: [] for way in ways}
    for _ in range(rounds):
        for way, run in ways.items():
            prepare(root)
            rates[way].append(nbytes / 1e9 / run())
    medians = {way: statistics.median(own) for way, own in rates.items()}
    return medians.pop("command"), medians.pop("function"), max(medians.values())


def measure(folder, gigabytes):
    source, resharded, simulated = folder / "source", folder / "resharded", folder / "simulated"
    write_model(source, gigabytes * 1e9)
    nbytes = sum(path.stat().st_size for path in files_in(source))
    rows = [("checkpoint size", nbytes / 1e9, "GB", None)]
    rows.append(("list: start to exit", median_seconds(7, "list", source), "s", ("<", 0.4)))
    for state, prepare in (("cold", evict), ("warm", preload)):
        command, function, machine = verify_rates(source, nbytes, 3, prepare)
        rows.append((f"plain read, {state}", machine, "GB/s", None))
        rows.append((f"verify, {state}, without start-up", function, "GB/s", None))
        rows.append((f"verify, {state}", command, "GB/s", None))
        rows.append((f"verify / plain read, {state}", 100 * command / machine, "%", (">=", 80)))
    idle = mfckpt("list", source)[1]
    commands = {
        "reshard": ("reshard", source, resharded, "--tp", 4, "--fsdp", 4),
        "diff": ("diff", source, resharded),
    }
    for name, arguments in commands.items():
        seconds, peak = mfckpt(*arguments)
        rows.append((f"{name}: time", seconds, "s", None))
        rows.append((f"{name}: memory above that of list", (peak - idle) / MIB, "MiB", ("<", BUDGET_MIB)))
    write_simulated_checkpoint(simulated, 4096)
    for name in ("list", "inspect"):
        rows.append((f"{name}: 4,096 ranks", median_seconds(3, name, simulated), "s", ("<", 2)))
    return [result(*row) for row in rows]


def result(name, value, unit, target):
    met = target and (value < target[1] if target[0] == "<" else value >= target[1])
    return {"name": name, "value": value, "unit": unit, "target": target and f"{target[0]} {target[1]:g}", "met": met}


def show_results(results, json_path):
    width = max(len(row["name"]) for row in results) + 1
    for row in results:
        verdict = f"{row['target']:<8}{'met' if row['met'] else 'MISSED'}" if row["target"] else ""
        print(f"{row['name']:<{width}}{row['value']:>8.2f} {row['unit']:<6}{verdict}".rstrip())
    if json_path:
        json_path.write_text(json.dumps(results, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=6)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mfckpt-bench-", dir=arguments.folder) as folder:
        # An installed package has its bytecode; give a checkout the same.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        results = measure(Path(folder), arguments.gigabytes)
    show_results(results, arguments.json)


if __name__ == "__main__":
    main()
