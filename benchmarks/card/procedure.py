"""What every contender goes through on a card. Its arguments are the workload, the folder and the repeats."""

import os
import shutil
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.card.training import DEVICE, Job, synchronize, wait_for_training
from benchmarks.contenders.measuring import files_in, preload, report

CORES = len(os.sched_getaffinity(0))
SECONDS_PER_MEASURE = 8  # slow contenders repeat less often
SECONDS_ALONE = 0.8
SECONDS_BETWEEN_ITEMS = 0.002


def timed(action):
    synchronize()
    start = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - start


def remove(folders):
    for folder in folders:
        with ThreadPoolExecutor(CORES) as threads:
            list(threads.map(Path.unlink, files_in(folder)))
        shutil.rmtree(folder)


class Contender:
    """One way to save a job. The last checkpoint is removed before each save, outside the timing."""

    guard = nullcontext  # the context of the optimizer's step

    def __init__(self, job, folder):
        self.job, self.folder = job, folder

    def start_save(self):
        """Start a background save, and return something with `done()`."""
        raise NotImplementedError

    def end_stall(self):
        """Wait for whatever part of the copy counts as the stall, after `start_save` has returned."""

    def wait(self):
        """Wait until the save is durable."""
        raise NotImplementedError

    def step(self, kind):
        self.job.step(kind, self.guard)

    def clear(self):
        remove(self.folder.glob("iteration_*"))


class Measures:
    """Takes the samples, and reports them by the name of their measure."""

    def __init__(self):
        self.job, self.folder, self._repeats = Job(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
        self.folder.mkdir(parents=True)
        self.samples = defaultdict(list, nbytes=[self.job.nbytes], tensors=[len(self.job.tensors)])

    def repeats(self):
        start = time.perf_counter()
        for number in range(self._repeats):
            if number and time.perf_counter() - start > SECONDS_PER_MEASURE:
                return
            yield number

    def background_save(self, contender, prefix=""):
        contender.clear()
        synchronize()
        start = time.perf_counter()
        contender.start_save()
        self.samples[prefix + "call"].append(time.perf_counter() - start)
        contender.end_stall()
        self.samples[prefix + "stall"].append(time.perf_counter() - start)
        contender.wait()
        self.samples[prefix + "background"].append(time.perf_counter() - start)

    def background_saves(self, contender, prefix=""):
        self.background_save(contender, prefix + "first_")
        for _ in self.repeats():
            self.background_save(contender, prefix)

    def time_lost(self, contender, prefix=""):
        """How much longer the steps from a save's start to its end take than as many steps with no save."""
        for kind in self.job.batches:
            contender.step(kind)
            for _ in self.repeats():
                contender.clear()
                end = time.perf_counter() + SECONDS_ALONE
                seconds, steps = _train(contender, kind, lambda: lambda: time.perf_counter() > end)
                self.samples[f"{kind}_step"].append(alone := seconds / steps)
                seconds, steps = _train(contender, kind, lambda: contender.start_save().done)
                contender.wait()
                self.samples[f"{prefix}lost_{kind}"].append(seconds - steps * alone)
                self.samples[f"{prefix}beside_{kind}"].append(seconds)

    def item_waits(self, contender, prefix=""):
        """The longest that reading one number off the card takes, from a save's start to its end."""
        loss = torch.ones((), device=DEVICE)
        for _ in self.repeats() if self.job.optimizer else ():
            contender.clear()
            saving, waits = contender.start_save(), []
            wait_for_training()  # what the save has put on training's own stream counts as time lost
            while not (waits and saving.done()):
                start = time.perf_counter()
                loss.item()
                waits.append(time.perf_counter() - start)
                time.sleep(SECONDS_BETWEEN_ITEMS)
            contender.wait()
            self.samples[f"{prefix}item_wait"].append(max(waits))

    def blocking_saves(self, contender, save):
        for _ in self.repeats():
            contender.clear()
            self.samples["blocking"].append(timed(save))

    def loads(self, load):
        """The job must be as it was last saved."""
        expected = self.job.fingerprint()
        preload(self.folder)
        for _ in self.repeats():
            self.job.wipe()
            self.samples["load"].append(timed(load))
            assert self.job.fingerprint() == expected, "the load gave other values than were saved"

    def report(self):
        remove([self.folder])
        report(self.samples)


def _train(contender, kind, begin):
    """`begin` returns a call that says when to stop. The result is the seconds and the steps that it all took."""
    synchronize()
    start, steps = time.perf_counter(), 0
    is_over = begin()
    while steps < 2 or not is_over():
        contender.step(kind)
        steps += 1
    synchronize()
    return time.perf_counter() - start, steps
