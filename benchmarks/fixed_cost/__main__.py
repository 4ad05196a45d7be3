"""Time saves and resumes of models with thousands of tiny tensors, beside DCP and another checkout of this library."""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks import tables
from benchmarks.fixed_cost.first_save import CONTENDERS
from benchmarks.launching import run_here, run_with_torch
from tests.support.paths import REPO

MEASURES = {"first_stall": "Stall, first save", "stall": "Stall, steady", "resume": "Resume"}


def table(results):
    rows = [["Measure", *results, "Result"]]
    for measure, title in MEASURES.items():
        times = {name: median(own[measure]) for name, own in results.items()}
        ratios = [tables.at_least(time / times["ours"], None, name) for name, time in times.items() if name != "ours"]
        rows.append([title, *times.values(), "; ".join(ratios)])
    return rows


def first_stall(name, workload, parent, memory):
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        given = "benchmarks.fixed_cost.first_save", name, workload, Path(folder) / "data", memory
        if name in ("ours, PyTorch", "DCP"):
            return run_with_torch(*given)["first_stall"]
        return run_here(*given, needs_mindformers=name == "MindFormers")["first_stall"]


def first_saves(workloads, parent, rounds):
    """Each sample is from a process of its own, and the contenders take turns."""
    rows = [["Stall, first save", *CONTENDERS, "Result"]]
    for workload, memory in product(workloads, ("idle", "recent")):
        samples = [[first_stall(name, workload, parent, memory) for name in CONTENDERS] for _ in range(rounds)]
        times = with_pytorch, dcp, with_mindspore, mindformers = list(map(median, zip(*samples, strict=True)))
        ratios = {"DCP": dcp / with_pytorch, "MindFormers": mindformers / with_mindspore}
        verdicts = "; ".join(tables.at_least(ratio, 1, name) for name, ratio in ratios.items())
        rows.append([f"{workload}, {memory} memory", *times, verdicts])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=92, help="of the Llama under FSDP2; 0 leaves it out")
    parser.add_argument("--weights", type=int, default=2000, help="of the MindSpore model; 0 leaves it out")
    parser.add_argument("--first", nargs="+", metavar="WORKLOAD", help="time only first saves, of large:1, say")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each contender's first save")
    parser.add_argument("--against", type=Path, help="another checkout of this library")
    parser.add_argument("--no-dcp", action="store_true")
    parser.add_argument("--folder", type=Path, default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    if arguments.first:
        tables.show(first_saves(arguments.first, arguments.folder.resolve(), arguments.rounds))
        return
    checkouts = {"ours": str(REPO)} | ({"other": str(arguments.against.resolve())} if arguments.against else {})
    common = {"folder": str(arguments.folder.resolve()), "checkouts": checkouts}
    if arguments.layers:
        print(f"A Llama of {arguments.layers} layers with AdamW under FSDP2, on two ranks, overlap=True\n", flush=True)
        given = common | {"layers": arguments.layers, "with_dcp": not arguments.no_dcp}
        tables.show(table(run_with_torch("benchmarks.fixed_cost.fsdp", json.dumps(given))))
    if arguments.weights:
        print(f"\nA MindSpore model of {arguments.weights} weights with Adam\n", flush=True)
        given = common | {"weights": arguments.weights}
        tables.show(table(run_here("benchmarks.fixed_cost.cells", json.dumps(given))))


if __name__ == "__main__":
    main()
