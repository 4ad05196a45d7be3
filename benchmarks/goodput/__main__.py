"""Goodput: a PyTorch job on one rank that is killed every so often. Run it where the peers are installed.

We save every step to the local tier, and DCP saves asynchronously at several intervals. Goodput is the time of an
unbroken run that never saves, over that of the run. Every run must end with the unbroken run's weights.

The sizes are a card's in proportion: 10 GB of state, a copy of 0.25 s, a step of 5 s, and 0.5 GB/s of storage. So a
step takes about as long as twenty copies, and a durable save or load as four steps, for us as for DCP. Kills come far
more often than in a real job. Each process lives for a seeded time, the same for every contender, from when it has
built its model. The contenders take turns, so that a drift in the machine's speed falls on all alike.
"""

import argparse
import math
import multiprocessing
import os
import random
import signal
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.goodput import job
from benchmarks.goodput.checkpointers import Dcp, NoCheckpoints, Ours
from benchmarks.goodput.storage import Link

UNBROKEN = "Unbroken, with no saves"
_LONGEST_START = 60
_MOST_LIVES = 1000
_MOST_LOST = 120  # seconds: a process that never lives to its first save makes no progress


@dataclass
class Tally:
    """The seconds that a run has taken, and what it has done."""

    running: float = 0.0
    starting: float = 0.0  # with the ending of a killed process
    resuming: float = 0.0  # a part of `running`
    kills: int = 0
    steps: int = 0
    weights: str | None = None


class Process:
    """A fork of this one, which has imported PyTorch. It is killed at the end of the `with` block."""

    def __init__(self, train, tally):
        fork, self._tally = multiprocessing.get_context("fork"), tally
        self._events, pipe = fork.Pipe(duplex=False)
        self._process, forked = fork.Process(target=train, args=(pipe,), daemon=True), time.perf_counter()
        self._process.start()
        pipe.close()
        if not self._events.poll(_LONGEST_START):
            raise TimeoutError("the job did not start")
        _, self._since, _ = self._events.recv()
        tally.starting += self._since - forked

    def __enter__(self):
        return self

    def __exit__(self, *_):
        killed = time.perf_counter()
        self._process.kill()
        self._process.join()
        self._tally.starting += 0 if self._tally.weights else time.perf_counter() - killed

    def watch(self, seconds):
        """Return after this long, or once training has ended. A process that fails raises EOFError."""
        tally, end = self._tally, self._since + seconds
        while self._events.poll(max(0, end - time.perf_counter())):
            event, when, _ = self._events.recv()
            tally.steps += event == "step"
            tally.resuming += when - self._since if event == "resumed" else 0
            if event == "trained":
                tally.running += when - self._since
                _, _, tally.weights = self._events.recv()
                return
        tally.running += time.perf_counter() - self._since

    def pause(self):
        os.kill(self._process.pid, signal.SIGSTOP)

    def go_on(self):
        os.kill(self._process.pid, signal.SIGCONT)
        self._since = time.perf_counter()


def killed_run(train, lives, tally):
    """Yields after each kill."""
    for seconds in lives:
        with Process(train, tally) as process:
            process.watch(seconds)
        if tally.weights:
            return
        tally.kills += 1
        os.sync()  # so that the next turn does not pay for this one's writes
        yield True


def unbroken_run(train, lives, tally):
    """Is only paused between its turns."""
    with Process(train, tally) as process:
        for seconds in lives:
            process.watch(seconds)
            if tally.weights:
                return
            process.pause()
            yield True
            process.go_on()


def contenders(arguments):
    ours = partial(Ours, durable_interval=arguments.durable_interval)
    return {
        UNBROKEN: NoCheckpoints,
        "Ours, every step": partial(ours, overlap=False),
        "Ours, every step, `overlap=True`": partial(ours, overlap=True),
        **{f"DCP, interval {interval}": partial(Dcp, interval=interval) for interval in arguments.intervals},
    }


def compare(arguments, sizes, durable, memory):
    chance = random.Random(arguments.seed)
    lives = [arguments.life * chance.uniform(0.5, 1.5) for _ in range(_MOST_LIVES)]
    tallies, runs = {}, []
    for number, (name, make) in enumerate(contenders(arguments).items()):
        place = job.Place(durable / str(number), memory / str(number), Link(arguments.storage * 1e6 or math.inf))
        run, tallies[name] = unbroken_run if name == UNBROKEN else killed_run, Tally()
        runs.append(run(partial(job.train, sizes, place, make), lives, tallies[name]))
    try:
        while runs := [run for run in runs if next(run, False)]:
            if max(tally.running for tally in tallies.values()) > 2 * tallies[UNBROKEN].running + _MOST_LOST:
                raise SystemExit("a run is killed too often to end; choose a longer --life")
    finally:
        for run in runs:
            run.close()
    return tallies


def show(tallies, sizes):
    unbroken = tallies[UNBROKEN]
    megabytes = sizes.layers * sizes.width**2 * job.BYTES_PER_WEIGHT / 1e6
    print(f"{sizes.steps} steps of {unbroken.running / sizes.steps:.3f} s, with {megabytes:.0f} MB of state\n")
    print("| Checkpointer | Kills | Steps done again | Resuming (s) | Lost (s) | Goodput | With the starts |")
    print("|---|---|---|---|---|---|---|")
    lost = {name: tally.running - unbroken.running for name, tally in tallies.items()}
    for name, tally in tallies.items():
        if not tally.weights or tally.weights != unbroken.weights:
            raise SystemExit(f"{name}: the run did not end with the weights of the unbroken run")
        shares = (unbroken.running / seconds for seconds in (tally.running, tally.running + tally.starting))
        counts = f"{tally.kills} | {tally.steps - sizes.steps} | {tally.resuming:.2f} | {lost[name]:.2f}"
        print(f"| {name} | {counts} | " + " | ".join(f"{share:.1%}" for share in shares) + " |")
    best = min((name for name in lost if name.startswith("DCP")), key=lost.get)
    print("\nEvery run ended with the weights of the unbroken run.")
    for name in (name for name in lost if name.startswith("Ours")):
        print(f"{name} lost {lost[name] / lost[best]:.2f}x the time of {best}. The target is at most 0.5x.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=512, help="in a step")
    parser.add_argument("--life", type=float, default=6.0, help="the mean seconds from a start to its kill")
    parser.add_argument("--storage", type=float, default=100, help="its MB/s, or 0 for the disk's own")
    parser.add_argument("--intervals", type=int, nargs="+", default=[1, 6, 8], help="DCP's least steps between saves")
    parser.add_argument("--durable-interval", type=int, default=12, help="our steps between durable saves")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", default=".", help="on the disk that is the durable storage")
    parser.add_argument("--small", action="store_true", help="take other defaults, for a check of a few seconds")
    if parser.parse_args().small:
        parser.set_defaults(steps=300, layers=2, width=256, life=0.7, intervals=[4])
    arguments = parser.parse_args()
    sizes = job.Sizes(arguments.layers, arguments.width, arguments.tokens, arguments.steps)
    job.import_everything()
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.folder) as durable,
        tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as memory,
    ):
        show(compare(arguments, sizes, Path(durable).resolve(), Path(memory)), sizes)


if __name__ == "__main__":
    main()
