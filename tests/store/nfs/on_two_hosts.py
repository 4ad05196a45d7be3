"""The tests that run inside User-Mode Linux, on two NFS clients with the default caching."""

import logging
import os
import random
import secrets
import signal
import time
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import mindformers_ckpt.store.board  # noqa: F401  (once, and not in each forked process)
from mindformers_ckpt import (
    Checkpointer,
    CheckpointPrunedError,
    PosixStore,
    RootInUseError,
    SaveFailedError,
    follow,
    locate,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.store import lock
from tests.store.nfs.hosts import Process, TwoRanks
from tests.store.test_every_store import *  # noqa: F403
from tests.support.buckets import value_in
from tests.support.steps import resume, save, steps_in, write_steps


@pytest.fixture(params=["v3", "v4.2"])
def root(request, monkeypatch):
    """A new folder, by the path that both hosts have for it."""
    monkeypatch.setattr(lock, "LEASE_SECONDS", 6)
    return Path("/mnt", request.param, secrets.token_hex(4))


@pytest.fixture
def on():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(Process(*arguments)))


def on_the_server(root):
    return Path("/run/export", root.name)


class ReadByTheOtherHost(PosixStore):
    """Host a writes, and host b reads. Before each write, b looks, so that its cache holds what was there before."""

    limits = PosixStore.limits._replace(part_bytes=1 << 20)


def _through_b(name):
    def read(self, key, *arguments):
        try:
            return getattr(PosixStore(), name)(key.replace("hosts/a", "hosts/b"), *arguments)
        except Exception as error:
            error.file = self.url(key)
            raise

    return read


def _after_a_look(name):
    def write(self, key, *arguments, **options):
        self.stat(key)
        self.present(key.rpartition("/")[0], [])
        return getattr(PosixStore(), name)(key, *arguments, **options)

    return write


for _name in ("open", "get", "list", "stat"):
    setattr(ReadByTheOtherHost, _name, _through_b(_name))
for _name in ("create", "put", "delete", "make_folder"):
    setattr(ReadByTheOtherHost, _name, _after_a_look(_name))


@pytest.fixture
def top(root):
    """For the suite of every store."""
    top = locate(Path("/run/hosts/a", *root.parts[2:]), store=ReadByTheOtherHost())
    top.make_folder()
    return top


def test_the_clients_do_cache(root):
    """Without this, the other tests would show nothing."""
    here, there = (Path("/run/hosts", host, *root.parts[2:]) for host in "ab")
    here.mkdir()
    assert there.exists() and not (there / "new").exists()
    (here / "new").touch()
    assert not (there / "new").exists() and locate(there / "new").exists()


def test_a_live_job_keeps_its_root_and_a_dead_one_loses_it(root, on):
    def first():
        with Checkpointer(root) as ckpt:
            save(ckpt, 1).wait()
            time.sleep(lock.LEASE_SECONDS / 3)  # past the first renewal, after which the lock's size stays the same
            yield

    def second():
        with pytest.raises(RootInUseError):
            Checkpointer(root)
        yield
        with Checkpointer(root) as ckpt:
            assert resume(ckpt).step == 1
            save(ckpt, 2)

    a, b = on("a", first), on("b", second)
    next(a), next(b)
    a.close()
    next(b)
    assert steps_in(on_the_server(root)) == [1, 2]


def test_a_suspended_job_commits_nothing_after_its_successor(root, on):
    def first():
        with Checkpointer(root, keep_last=1) as ckpt:
            yield save(ckpt, 1).wait()
            with pytest.raises((SaveFailedError, RootInUseError)):
                save(ckpt, 2, value=-2).wait()

    def second():
        write_steps(root, 2, 3)
        yield

    a = on("a", first)
    next(a)
    os.kill(a.pid, signal.SIGSTOP)
    next(on("b", second))
    os.kill(a.pid, signal.SIGCONT)
    next(a)
    assert steps_in(on_the_server(root)) == [1, 2, 3]
    assert open_checkpoint(on_the_server(root) / "iteration_00000002").extra["value"] == 2


def trainer(root, steps):
    with Checkpointer(root, keep_last=1) as ckpt:
        for step in steps:
            yield save(ckpt, step).wait()


def test_a_follower_sees_each_step_at_once_and_holds_it(root, on):
    def follower():
        for reader in follow(root, timeout=20):  # less than a client caches a folder
            yield reader.step
            yield float(reader.read("shared")[0])

    a, b = on("a", trainer, root, range(1, 6)), on("b", follower)
    next(a)
    assert next(b) == 1
    next(a), next(a)
    assert steps_in(on_the_server(root)) == [1, 3] and next(b) == 1
    assert next(b) == 3
    next(a)
    assert steps_in(on_the_server(root)) == [3, 4] and next(b) == 3


def test_a_pin_from_another_host_counts_at_once(root, on):
    def operator():
        yield offline.pin(root, 2) and None
        yield offline.unpin(root, 2) and None

    a, b = on("a", trainer, root, range(1, 6)), on("b", operator)
    next(a), next(a), next(b), next(a)
    assert steps_in(on_the_server(root)) == [2, 3]
    next(b), next(a)
    assert steps_in(on_the_server(root)) == [4]


def test_a_step_that_is_pruned_under_its_reader_is_no_damage(root, on):
    def job():
        with Checkpointer(root, keep_last=1) as ckpt:
            for step in (1, 2):
                yield ckpt.save(step, {name: np.full(1 << 20, step, "f4") for name in "xy"}).wait()

    def reader():
        step = open_checkpoint(root)
        yield float(step.read("x")[0])
        Path("/proc/sys/vm/drop_caches").write_text("1")
        with pytest.raises(CheckpointPrunedError):
            step.read("y")
        yield open_checkpoint(root).step

    a, b = on("a", job), on("b", reader)
    next(a)
    assert next(b) == 1
    next(a)
    assert next(b) == 2


def two_ranks(on, body, *arguments):
    ranks = [on(host, body, group, *arguments) for host, group in zip("ab", TwoRanks.pair(), strict=True)]
    for rank in ranks:
        rank.go()
    return ranks


def test_a_step_that_is_saved_again_is_the_new_one_on_both_hosts(root, on, caplog):
    def rank(group):
        with Checkpointer(root, keep_last=2, group=group) as ckpt:
            for value in range(1, 5):
                path = save(ckpt, 4, value).wait()
                assert open_checkpoint(path).extra["value"] == resume(ckpt).extra["value"] == value
        assert "cannot carry" not in caplog.text
        yield

    for one in two_ranks(on, rank):
        one.result()


def test_the_local_tier_connects_hosts_whose_names_lead_to_loopback(root, on):
    def rank(group):
        os.environ["MASTER_ADDR"] = "a" if group.rank == 0 else "10.0.1.2"
        with Checkpointer(root, local=f"/dev/shm/{root.name}", group=group, timeout=20) as ckpt:
            resume(ckpt)
            save(ckpt, 1, local_only=True)
            ckpt.wait()
            yield len(list(Path("/dev/shm", root.name).rglob("part.json")))

    assert [one.result() for one in two_ranks(on, rank)] == [2, 2]  # its own part, and a copy of the other's


def test_kills_on_either_host_lose_no_acknowledged_step(root, on):
    log, rng = Path(f"/run/{root.name}.log"), random.Random(0)
    log.write_text("0\n")

    def rank(group):
        logging.disable()
        with Checkpointer(root, keep_last=1, group=group) as ckpt:
            report = resume(ckpt)
            for value in count(report.extra["value"] + 1 if report else 1):
                save(ckpt, value // 2, value).wait()  # so each number comes round again
                with open(log, "a") as file:
                    file.write(f"{value}\n")
        yield

    def judge():
        while True:
            yield value_in(root)

    judges = [on(host, judge) for host in "ab"]  # which stay, and so keep their caches
    for life in range(int(os.environ.get("KILLS", 4))):
        before, groups = log.read_text(), TwoRanks.pair()
        ranks = [on(host, rank, group) for host, group in zip("ab" if life % 2 else "ba", groups, strict=True)]
        for one in ranks:
            one.go()
        deadline = time.monotonic() + 120
        while log.read_text() == before:
            assert time.monotonic() < deadline, ranks[0].result()
            time.sleep(0.05)
        time.sleep(rng.uniform(0, 0.5))
        for one in rng.sample(ranks, 2):
            one.close()
        assert min(map(next, judges)) >= max(map(int, log.read_text().split()))
