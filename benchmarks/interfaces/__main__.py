"""Time each interface beside its peer, on models of several shapes. Run it where the peers are installed.

A cell has our figure, and how many times as fast or as small that is as the peer's. "Growth" is our figure for four
times the layers or numbers over that for one time: well above 4, something grows faster than its input.
"""

import argparse
import logging
import tempfile
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import transformers

from benchmarks.interfaces import exports, flat_ranges, foreign, hooks, long_list, trainers
from benchmarks.interfaces.measuring import Input
from tests.integrations.forking import TORCHTITAN, Jobs

IN_THIS_PROCESS = {"hooks": hooks, "flat": flat_ranges, "foreign": foreign, "exports": exports}
TRAINERS = {
    "torchtitan": ("torchtitan_job", trainers.torchtitan_job, "DCP, async"),
    "transformers": ("trainer_job", trainers.trainer_job, "Trainer"),
    "transformers-lora": ("trainer_job", partial(trainers.trainer_job, lora=True), "Trainer"),
}
CASES = [*IN_THIS_PROCESS, "list", *TRAINERS]


def show(case, rows_of, inputs, folder):
    """The last input is four times the one before."""
    columns = []
    for size in inputs.values():
        with tempfile.TemporaryDirectory(prefix="bench-", dir=folder) as scratch:
            columns.append(list(rows_of(size, Path(scratch).resolve())))
    print(f"\n| {case} | Peer | {' | '.join(inputs)} | Growth |\n" + "|---" * (len(inputs) + 3) + "|")
    for rows in zip(*columns, strict=True):
        cells = " | ".join(f"{row.ours:.3f} {row.unit}, {row.theirs / row.ours:.2f}x" for row in rows)
        print(f"| {rows[0].what} | {rows[0].peer} | {cells} | {rows[-1].ours / rows[-2].ours:.1f} |", flush=True)


def llamas(*sizes):
    return {f"{layers} layers of {width}": Input(layers, width) for layers, width in sizes}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--width", type=int, default=1024, help="of the model with large tensors")
    parser.add_argument("--layers", type=int, default=80, help="of the deepest model; a trainer's has half as many")
    parser.add_argument("--numbers", type=int, default=300_000, help="in the longest list")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.cases) - set(CASES)):
        parser.error(f"there is no case {unknown[0]}")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()
    layers, servers = arguments.layers, {}
    with ExitStack() as stack:
        for case in arguments.cases or CASES:
            if case in IN_THIS_PROCESS:
                rows_of = IN_THIS_PROCESS[case].rows
                inputs = llamas((2, 32), (2, arguments.width), (layers // 4, 32), (layers, 32))
            elif case in TRAINERS:
                module, describe, peer = TRAINERS[case]
                if module not in servers:
                    servers[module] = stack.enter_context(Jobs(f"tests.integrations.{module}", TORCHTITAN))
                rows_of = partial(trainers.rows, servers[module], describe, peer)
                inputs = llamas((1, arguments.width), (layers // 8, 32), (layers // 2, 32))
            else:
                rows_of = long_list.rows
                inputs = {f"{count:,} numbers": count for count in (arguments.numbers // 4, arguments.numbers)}
            show(case, rows_of, inputs, arguments.folder)


if __name__ == "__main__":
    main()
