"""The side-by-side benchmark: `python -m benchmarks --help`. docs/performance.md explains the method."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.card import case as card
from benchmarks.launching import run, run_under_msrun
from tests.support.environments import PEERS_PYTHON

CONTENDERS = {
    "machine": "machine",
    "ours": "ours",
    "MindFormers": "stock_mindformers",
    "DCP": "pytorch_dcp",
    "Orbax": "jax_orbax",
}
USUAL = ["large:1", "mixed:1", "small:10000", "tmpfs:large:1", "ranks:large:1", "scale:4096"]
HEAVY = [
    *("large:6", "mixed:6", "small:100000", "scale:16384"),
    *("huggingface:3", "cli:6", "tiers:1", "copying:1.5", "mindspore_files:2.5"),
    *("fixed:92", "first:large:1", "first:small:10000"),
]
MOST_RANKS_FOR_MINDFORMERS = 4096  # its memory grows by 0.7 GB for every 1,000


def in_scratch(parent, action):
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        return action(Path(folder).resolve() / "data")


def one_process(workload, parent, rounds):
    """Contenders take turns, each in a fresh process, and their samples are pooled."""
    kind, size, *_ = workload.split(":")
    is_heavy = float(size) > (20_000 if kind == "small" else 2)
    results = {name: {} for name in CONTENDERS}
    for _ in range(1 if is_heavy or kind == "small" else rounds):
        for name, module in CONTENDERS.items():
            depth = "brief" if is_heavy and name != "ours" else "full"
            samples = in_scratch(
                parent, lambda folder, module=module, depth=depth: run(module, workload, folder, depth)
            )
            for measure, values in samples.items():
                results[name].setdefault(measure, []).extend(values)
    return results


def four_ranks(workload, parent):
    return {
        "msrun": in_scratch(parent, lambda folder: run_under_msrun(workload, folder)),
        "DCP": in_scratch(parent, lambda folder: run("dcp_ranks", workload, folder)),
        "Orbax": in_scratch(parent, lambda folder: run("orbax_ranks", workload, folder)),
    }


def at_scale(ranks, parent):
    results = {"ours": in_scratch(parent, lambda folder: run("ours_at_scale", ranks, folder))}
    if int(ranks) <= MOST_RANKS_FOR_MINDFORMERS:
        results["MindFormers"] = in_scratch(parent, lambda folder: run("mindformers_at_scale", ranks, folder))
    return results


def on_card(workload, parent, names, repeats):
    return {name: in_scratch(parent, lambda folder: card.measure(name, workload, folder, repeats)) for name in names}


def run_case(case, arguments):
    kind, rest = case.split(":", 1)
    parent, rounds = arguments.folder, arguments.rounds
    if kind in ("huggingface", "cli", "copying", "mindspore_files"):
        command = [sys.executable, "-m", f"benchmarks.{kind}", "--gigabytes", rest, "--folder"]
        in_scratch(parent, lambda folder: subprocess.run([*command, folder.parent], check=True))
        return None
    if kind == "tiers":
        subprocess.run([sys.executable, "-m", "benchmarks.tiers", "--gigabytes", rest], check=True)
        return None
    if kind in ("fixed", "first"):
        options = ["--layers" if kind == "fixed" else "--first", rest, "--folder", parent]
        options += ["--against", arguments.against] if arguments.against else []
        subprocess.run([sys.executable, "-m", "benchmarks.fixed_cost", *options], check=True)
        return None
    if kind == "card":
        results = on_card(rest, parent, arguments.contenders, arguments.repeats)
        tables.show(card.table(rest, results))
    elif kind == "ranks":
        results = four_ranks(rest, parent)
        tables.show(tables.four_ranks(results))
    elif kind == "scale":
        results = at_scale(rest, parent)
        tables.show(tables.at_scale(results))
    else:
        workload = rest if kind == "tmpfs" else case
        results = one_process(workload, "/dev/shm" if kind == "tmpfs" else parent, rounds)
        tables.show(tables.one_process(workload, results))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        help="large:GB[:LAYERS], mixed:GB[:LAYERS] (bfloat16 with masters), small:COUNT, tmpfs:<one of those>, "
        "card:GB[:WIDTH] and card:small:COUNT (PyTorch on a CUDA card), "
        "ranks:large:GB, scale:RANKS, huggingface:GB, cli:GB, tiers:GB, copying:GB (copy and average), "
        "fixed:LAYERS (thousands of tiny tensors), first:<large:GB or small:COUNT> (a first save in a fresh process), "
        f"mindspore_files:GB. Default: {' '.join(USUAL)}",
    )
    parser.add_argument("--all", action="store_true", help=f"also {' '.join(HEAVY)}; needs 20 GB of memory")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument(
        "--rounds", type=int, default=2, help="turns that each contender gets at a large case up to 2 GB"
    )
    parser.add_argument("--repeats", type=int, default=3, help="samples of each measure on a card")
    parser.add_argument(
        "--contenders", nargs="+", choices=card.CONTENDERS, default=list(card.CONTENDERS), help="on a card"
    )
    parser.add_argument("--against", help="another checkout of this library, to run beside this one in fixed:LAYERS")
    parser.add_argument("--json", type=Path, help="write all samples here")
    parser.add_argument("--chart", type=Path, help="draw large:1 and small:10000 to this image")
    arguments = parser.parse_args()
    results = {}
    for case in arguments.cases or USUAL + HEAVY * arguments.all:
        print(f"\n### {case}\n", flush=True)
        results[case] = run_case(case, arguments)
        if arguments.json:
            arguments.json.write_text(json.dumps(results))
    if arguments.chart:
        command = [PEERS_PYTHON, "-m", "benchmarks.chart", arguments.chart]
        subprocess.run(command, input=json.dumps(results), text=True, check=True)


if __name__ == "__main__":
    main()
