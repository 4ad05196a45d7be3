"""Random lives of a root, judged by a simple model of what has to survive."""

import fnmatch
import tempfile
from dataclasses import dataclass

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mindformers_ckpt import Checkpointer, CheckpointPrunedError, KeepBest, locate, offline, open_checkpoint
from tests.engine.test_interrupts import Unsynced
from tests.support.interrupting import interrupted_at, raise_interrupt
from tests.support.steps import state

STEPS = st.integers(1, 5)  # so few that they keep coming round


@dataclass(frozen=True)
class Commit:
    serial: int  # it is in every tensor, and is the count of samples
    step: int
    loss: float
    is_healthy: bool
    pinned: bool


class Root(RuleBasedStateMachine):
    """The model is the line of commits that the job descends from, and the set of those that must be on disk."""

    @initialize(keep_last=st.sampled_from([None, 1, 2, 3]), keeps_best=st.booleans())
    def start(self, keep_last, keeps_best):
        self.root, self.keep_last = self.new_root(), keep_last
        self.keep = [KeepBest("loss")] if keeps_best and keep_last else []
        self.serial, self.lines, self.line, self.reader, self.protected = 0, {}, [], None, set()
        self.open()
        self.save(1, 5.0, "healthy", pin=False, blocking=True)

    def new_root(self):
        return locate(tempfile.mkdtemp(), store=Unsynced())

    def open(self):
        self.ckpt = Checkpointer(self.root, keep_last=self.keep_last, keep=self.keep)

    def teardown(self):
        if hasattr(self, "ckpt"):
            self.ckpt.close()
            self.root.delete()

    def on_disk(self):
        found = {}
        for path in (self.root / name for name in fnmatch.filter(self.root.list(), "[!.]*teration_0*")):
            reader = open_checkpoint(path)
            assert {float(v) for name in reader.names() if name != "shared" for v in reader.read(name)} == {
                reader.consumed_samples
            }
            found[reader.consumed_samples] = path
        return found

    def call_save(self, commit, blocking):
        weights, moments = state(commit.serial)
        weights["shared"][3] = commit.serial if commit.is_healthy else np.nan
        arguments = {"consumed_samples": commit.serial, "metrics": {"loss": commit.loss}, "pin": commit.pinned}
        self.ckpt.save(commit.step, weights, moments, blocking=blocking, **arguments).wait()

    def committed(self, commit, keep_last):
        self.line = self.lines[commit] = [*self.line, commit]
        self.protected.add(commit)
        self.let_go(keep_last)

    def let_go(self, keep_last):
        if keep_last is not None:
            healthy = [commit for commit in self.line if commit.is_healthy and commit in self.protected]
            wanted = {*healthy[-keep_last:], self.line[-1], *(commit for commit in self.protected if commit.pinned)}
            if self.keep:
                wanted.add(min((c for c in self.protected if c.is_healthy), key=lambda c: (c.loss, -c.serial)))
            self.protected &= wanted

    @rule(
        step=STEPS,
        loss=st.floats(0, 9),
        health=st.sampled_from(["healthy"] * 3 + ["diverged"]),
        pin=st.sampled_from([False] * 6 + [True]),
        blocking=st.booleans(),
    )
    def save(self, step, loss, health, pin, blocking):
        self.serial += 1
        self.call_save(commit := Commit(self.serial, step, loss, health == "healthy", pin), blocking)
        self.committed(commit, self.keep_last)
        if self.keep_last:
            on_disk = [commit for commit in self.lines if commit.serial in self.on_disk() and not commit.pinned]
            assert sum(not commit.is_healthy for commit in on_disk) <= 1
            assert len(on_disk) <= 2 * (self.keep_last + len(self.keep)) + 1

    @rule(step=STEPS, at=st.integers(0, 1500), blocking=st.booleans())
    def interrupt_and_restart(self, step, at, blocking):
        self.serial += 1
        commit = Commit(self.serial, step, 9.0, True, False)
        with interrupted_at(at if blocking else at // 6, raise_interrupt):
            self.call_save(commit, blocking)
        self.ckpt.close()
        self.open()
        if self.ckpt.resume(*state(0)).consumed_samples == commit.serial:
            self.committed(commit, self.keep_last)
        self.restart()

    @rule()
    def restart(self):
        self.ckpt.close()
        self.open()
        weights, moments = state(0)
        newest = next(commit for commit in reversed(self.line) if commit.is_healthy)
        assert self.ckpt.resume(weights, moments).step == newest.step
        assert (weights["shared"] == newest.serial).all()
        self.line = self.lines[newest]

    @rule(data=st.data())
    def roll_back(self, data):
        on_disk = self.on_disk()
        choices = [c for c in self.lines if c.is_healthy and on_disk.get(c.serial, self.root).name.startswith("iter")]
        if choices:
            target = data.draw(st.sampled_from(choices))
            self.ckpt.close()
            offline.rollback(self.root, target.step)
            self.line = self.lines[target]
            self.protected.add(target)
            self.restart()

    @rule(keep_last=st.integers(1, 3))
    def prune(self, keep_last):
        self.restart()
        self.ckpt.close()
        offline.prune(self.root, keep_last=keep_last, keep=self.keep, delete=True)
        self.let_go(keep_last)
        self.restart()

    @rule()
    def open_a_reader(self):
        self.reader = open_checkpoint(self.root)
        assert self.reader.consumed_samples == next(c.serial for c in reversed(self.line) if c.is_healthy)

    @precondition(lambda self: self.reader is not None)
    @rule()
    def read(self):
        try:
            assert (self.reader.read("shared") == self.reader.consumed_samples).all()
        except CheckpointPrunedError:
            assert self.on_disk().get(self.reader.consumed_samples) != self.reader.location

    @invariant()
    def what_must_survive_is_there_and_right(self):
        assert {commit.serial for commit in self.protected} <= self.on_disk().keys()


TestRoot = Root.TestCase
TestRoot.settings = settings(max_examples=60, stateful_step_count=25)
