"""Random lives of a root and its local tier. After each move, every entry point has to name the oracle's step."""

import shutil
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    DivergedError,
    follow,
    get_checkpoint_path,
    hold,
    load_checkpoint,
    locate,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.formats import paths
from tests.engine.test_interrupts import Unsynced
from tests.support.buckets import in_memory

FROZEN = np.arange(4.0)
BASE_STEP = 0
STEPS, WEIGHTS_ONLY_STEPS = st.integers(1, 3), st.integers(4, 5)  # apart, as weights alone may not replace the others
SELDOM = st.sampled_from([False, False, False, True])
FAULTS = st.sampled_from([None, None, None, None, "weight", "moment"])


@dataclass(frozen=True)
class Save:
    serial: int  # it is in every tensor that trains
    step: int
    run: int
    is_healthy: bool
    has_optimizer: bool


class Oracle:
    """What the user has done, and so where the run stands. It knows nothing of trackers, records or folders."""

    def __init__(self):
        self.run = 0
        self.root_line = []  # the saves to the root that the run rests on, oldest first
        self.job_line = []  # the same for the job, which the root follows from its first save on
        self.lines = {}  # for each save to the root, the line that ends in it
        self.local = []  # the healthy local steps that count, oldest first
        self.has_own_local = False  # whether they are the job's

    def best(self, *, needs_optimizer, with_local=False):
        steps = [save for save in self.root_line if save.is_healthy] + (self.local if with_local else [])
        with_optimizer = [save for save in steps if save.has_optimizer]
        return next(reversed(with_optimizer if needs_optimizer and with_optimizer else steps), None)

    def saved(self, save, *, to_root, has_tier):
        head = self.best(needs_optimizer=False)
        is_fork = not self.job_line and (self.root_line or save.is_healthy)
        self.root_line = self.job_line = [*self.job_line, save] if to_root else self.job_line
        self.lines |= {save: self.job_line} if to_root else {}
        if has_tier:
            self.local = (self.local if self.has_own_local else []) + [save] * save.is_healthy
            self.has_own_local = True
        elif is_fork or head != self.best(needs_optimizer=False):
            self.local = []

    def resumed(self, save, *, is_local, has_tier):
        self.run = save.run if save else self.run
        self.job_line = self.root_line if is_local or not save else self.lines[save]
        if has_tier:
            self.local, self.has_own_local = [save] if is_local else [], True

    def go_to(self, line, run):
        self.job_line, self.run, self.has_own_local = line, run, False


class Life(RuleBasedStateMachine):
    """A job is always open. It ends either properly or as a killed one does."""

    is_bucket = False

    @initialize(keep_last=st.sampled_from([1, 1, 2, None]), has_base=st.booleans())
    def start(self, keep_last, has_base):
        self.top = Path(tempfile.mkdtemp())
        self.root = in_memory() if self.is_bucket else locate(self.top / "root", store=Unsynced())
        self.reader = Checkpointer(self.top / "other", store=Unsynced())
        self.keep_last, self.serial, self.runs = keep_last, 0, 0
        self.oracle, self.must_stay = Oracle(), set()
        self.open_and_resume(has_tier=True)
        if has_base:
            self.commit(BASE_STEP)
            self.restart(has_tier=True, is_killed=False)

    def teardown(self):
        if hasattr(self, "top"):
            self.ckpt.close(after_error=True)
            self.reader.close()
            shutil.rmtree(self.top)

    def open(self, has_tier, **options):
        base = self.root / paths.step_folder(BASE_STEP)
        self.has_tier, self.has_base = has_tier, base.exists()
        options |= {"local": self.top / "local" if has_tier else None, "base": base if self.has_base else None}
        self.ckpt = Checkpointer(self.root, keep_last=self.keep_last, **options)

    def open_and_resume(self, has_tier):
        self.open(has_tier)
        expected = self.oracle.best(needs_optimizer=True, with_local=has_tier)
        try:
            report, serial = load(self.ckpt.resume, expected is None or expected.has_optimizer)
        except DivergedError:
            assert expected is None
            self.new_run(has_tier)
            return
        assert serial == (expected and expected.serial)
        assert report or not self.oracle.root_line
        self.oracle.resumed(expected, is_local=bool(report) and report.tier == "local", has_tier=has_tier)
        self.forget_pruned()

    def commit(self, step, *, fault=None, has_optimizer=True, local_only=False, **options):
        self.serial += 1
        weights, moments = tensors(self.serial)
        if fault == "weight" or (fault == "moment" and not has_optimizer):
            weights["w"][1] = np.nan
        elif fault == "moment":
            moments["adam_v.w"][1] = np.inf
        self.ckpt.save(step, weights, moments if has_optimizer else None, local_only=local_only, **options)
        self.ckpt.wait()
        save = Save(self.serial, step, self.oracle.run, fault is None, has_optimizer)
        self.oracle.saved(save, to_root=not local_only, has_tier=self.has_tier)
        return save

    def on_disk(self):
        names = [name for name in self.root.list() if paths.any_step_of(name) is not None]
        folders = {serial_in(open_checkpoint(self.root / name)): self.root / name for name in names}
        return {save: folders[save.serial] for save in self.oracle.lines if save.serial in folders}

    def forget_pruned(self):
        """The run may go back to a step whose ancestors retention had let go of."""
        found = self.on_disk()
        self.oracle.job_line = [save for save in self.oracle.job_line if save in found]

    def draw_healthy(self, data, is_wanted=lambda folder: True):
        choices = [(save, folder) for save, folder in self.on_disk().items() if save.is_healthy and is_wanted(folder)]
        return data.draw(st.sampled_from(choices)) if choices else (None, None)

    @rule(
        step=STEPS, fault=st.sampled_from([None, None, None, "weight", "moment"]), trainable=st.booleans(), pin=SELDOM
    )
    def save_to_root(self, step, fault, trainable, pin):
        others = {save for save in self.on_disk() if save.run != self.oracle.run}
        save = self.commit(step, fault=fault, trainable_only=trainable and self.has_base, pin=pin)
        self.must_stay |= {save} if pin else set()
        assert others <= self.on_disk().keys()

    @precondition(lambda self: self.has_tier)
    @rule(step=STEPS, fault=FAULTS, trainable=st.booleans())
    def save_locally(self, step, fault, trainable):
        self.commit(step, fault=fault, trainable_only=trainable and self.has_base, local_only=True)

    @rule(step=WEIGHTS_ONLY_STEPS, local_only=st.booleans())
    def save_weights(self, step, local_only):
        self.commit(step, has_optimizer=False, local_only=local_only and self.has_tier)

    @rule(has_tier=SELDOM.map(lambda rare: not rare), is_killed=st.booleans())
    def restart(self, has_tier, is_killed):
        self.ckpt.close(after_error=is_killed)
        self.open_and_resume(has_tier)

    @rule()
    def restart_on_other_hosts(self):
        self.ckpt.close(after_error=True)
        shutil.rmtree(self.top / "local", ignore_errors=True)
        self.oracle.local = []
        self.open_and_resume(has_tier=True)

    @rule(has_tier=st.booleans())
    def new_run(self, has_tier):
        self.ckpt.close(after_error=True)
        self.open(has_tier, overwrite=True)
        self.runs += 1
        self.oracle.go_to([], self.runs)

    @rule(data=st.data())
    def go_back_by_path(self, data):
        save, folder = self.draw_healthy(data)
        if save:
            assert load(self.ckpt.resume, save.has_optimizer, path=folder)[1] == save.serial
            self.oracle.go_to(self.oracle.lines[save], save.run)
            self.forget_pruned()

    @rule(data=st.data())
    def roll_back_by_command(self, data):
        save, _ = self.draw_healthy(data, lambda folder: paths.step_of(folder.name) is not None)
        if save:
            self.ckpt.close(after_error=True)
            offline.rollback(self.root, save.step, quick=True)
            self.oracle.go_to(self.oracle.lines[save], save.run)
            self.forget_pruned()
            self.oracle.root_line, self.oracle.local = self.oracle.job_line, []
            self.open_and_resume(has_tier=True)

    @rule(data=st.data())
    def pin(self, data):
        save, folder = self.draw_healthy(data)
        if save:
            offline.pin(folder)
            self.must_stay.add(save)

    @rule()
    def prune_by_command(self):
        self.ckpt.close(after_error=True)
        with suppress(CheckpointNotFoundError):  # a root that has only local steps
            offline.prune(self.root, keep_last=1, delete=True)
        self.open_and_resume(has_tier=True)

    @precondition(lambda self: self.oracle.best(needs_optimizer=False))
    @rule()
    def copy_the_root(self):
        offline.copy(self.root, copy := self.root.parent / "copy")
        assert serial_in(open_checkpoint(copy)) == self.oracle.best(needs_optimizer=False).serial
        copy.delete()

    @precondition(lambda self: self.serial % 3 == 2)  # or few runs would grow old
    @rule(keeps_hidden_files=st.booleans())
    def empty_the_root(self, keeps_hidden_files):
        self.ckpt.close(after_error=True)
        for name in self.root.list() if self.root.exists() else ():
            if not (keeps_hidden_files and name.startswith(".")):
                (self.root / name).delete()
        self.oracle, self.must_stay = Oracle(), set()
        self.open_and_resume(has_tier=True)

    @invariant()
    def every_entry_point_names_the_oracles_step(self):
        found, head = self.on_disk(), self.oracle.best(needs_optimizer=False)
        assert self.must_stay <= found.keys()
        self.check_tracker(found)
        self.check_local_listing()
        if head is None:
            for call in READERS.values():
                with pytest.raises(DivergedError if self.oracle.root_line else CheckpointNotFoundError):
                    call(self.root)
            assert offline.list_steps(self.root).resume is None
            return
        assert {name: call(self.root) for name, call in READERS.items()} == dict.fromkeys(READERS, head.serial)
        with closing(follow(self.root, timeout=0)) as followed:
            assert serial_in(next(followed)) == head.serial
        assert locate(offline.list_steps(self.root).resume.path) == found[head]
        assert locate(offline.verify(self.root, quick=True).steps[0].path) == found[head]
        best = self.oracle.best(needs_optimizer=True)
        assert load(self.reader.resume, best.has_optimizer, path=self.root)[1] == best.serial
        assert load(load_checkpoint, best.has_optimizer, self.root)[1] == best.serial

    def check_tracker(self, found):
        """Stock MindFormers follows it. It may name a diverged step only if the run has no other."""
        tracker, line = self.root / paths.TRACKER, self.oracle.root_line
        in_place = [save for save in line if save in found and paths.step_of(found[save].name) is not None]
        step = int(tracker.get(100)) if tracker.exists() else None
        if any(save.is_healthy for save in line):
            assert step == next((save.step for save in reversed(in_place) if save.is_healthy), None)
        else:
            assert step in [None, *(save.step for save in in_place)]

    def check_local_listing(self):
        if not self.is_bucket and (self.top / "local").exists():
            listed = [step for run in offline.list_local(self.top / "local") for step in run.steps]
            newer = {step.step for step in listed if step.status == "newer"}
            best = self.oracle.best(needs_optimizer=True, with_local=True)
            assert newer <= {save.step for save in self.oracle.local}
            assert best is None or best in self.oracle.lines or best.step in newer


def tensors(value):
    return {"w": np.full(2, float(value)), "frozen": FROZEN.copy()}, {"adam_v.w": np.full(2, float(value))}


def serial_in(reader):
    return int(reader.read("w")[0])


def load(call, with_optimizer, *arguments, **options):
    """The report, and the save that every tensor has come from."""
    weights, moments = tensors(-1)
    weights["frozen"][:] = -1
    report = call(*arguments, weights, moments if with_optimizer else None, **options)
    if report is None:
        return None, None
    assert (weights["frozen"] == FROZEN).all() and (not with_optimizer or (moments["adam_v.w"] == weights["w"]).all())
    return report, int(weights["w"][0])


def held_serial(root):
    with hold(root) as reader:
        return serial_in(reader)


READERS = {
    "open_checkpoint": lambda root: serial_in(open_checkpoint(root)),
    "get_checkpoint_path": lambda root: serial_in(open_checkpoint(root.locate(get_checkpoint_path(root)))),
    "load_checkpoint": lambda root: load(load_checkpoint, False, root)[1],
    "hold": held_serial,
}


class LifeInABucket(Life):
    is_bucket = True


TestOnAFolder, TestInABucket = Life.TestCase, LifeInABucket.TestCase
TestOnAFolder.settings = TestInABucket.settings = settings(max_examples=25, stateful_step_count=25)
