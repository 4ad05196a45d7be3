"""A host holds four shares, whatever survives at each moment, and a container's memory limit is respected."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from mindformers_ckpt import SaveFailedError, StorageError, cores, locate
from mindformers_ckpt.engine.save.protocol import Follower, Outcome
from mindformers_ckpt.engine.tiers import replication, slots
from mindformers_ckpt.store import host_memory
from mindformers_ckpt.store.host_memory import memory_limits
from tests.engine.tiers.conftest import Site
from tests.engine.tiers.test_saving import Gated, save

TWO, THREE = [0, 1], [0, 1, 2]
MB = 1_000_000


def meet(ckpt):
    ckpt.group.all_reduce(np.zeros(1, np.int32))


def shares(site, host):
    return sum(part.is_dir() for part in site.local(host).glob("*/*"))


class Broken(Gated):
    """Its tensor files fail once the gate opens."""

    def create(self, key, *sizes):
        if key.endswith(".safetensors") and self.gate.wait(60):
            raise StorageError("the storage is down")
        return super().create(key, *sizes)


def during_an_upload(site, placement, body, store=None, **options):
    """Run `body(ckpt, model)` while step 1 is on its way to the root."""
    store = store or Gated()

    def job(ckpt, model):
        try:
            ckpt.resume(*model.state)
            ckpt.prepare(*model.state)
            save(ckpt, model, 1)
            body(ckpt, model)
            meet(ckpt)
        finally:
            store.gate.set()

    site.run(placement, job, store=store, **options)


def save_and_copy(ckpt, model, step):
    save(ckpt, model, step, local_only=True)
    ckpt.wait_for_local()


class Crashes:
    """Copies of all hosts' folders, as a crash at some moment would leave them."""

    def __init__(self, site):
        self.site, self.left = site, {}

    def note(self, moment):
        self.left[moment] = Path(tempfile.mkdtemp(dir=self.site.folder.parent))
        shutil.copytree(
            self.site.folder, self.left[moment], dirs_exist_ok=True, ignore=shutil.ignore_patterns("*lock*")
        )

    def resumed(self, moment, lost=None):
        shutil.rmtree(self.site.folder)
        shutil.copytree(self.left[moment], self.site.folder)
        if lost is not None:
            self.site.replace(lost)
        return self.site.resume(THREE)[1]


@pytest.mark.parametrize("is_uploading", [False, True])
def test_what_survives_at_each_moment_of_a_save(tmp_path, monkeypatch, is_uploading):
    (tmp_path / "site").mkdir()
    site = Site(tmp_path / "site")
    crashes, fetch_range, copying = Crashes(site), replication._fetch_range, threading.local()
    all_copy = threading.Barrier(3, lambda: crashes.note("copy"), timeout=60)
    all_took = threading.Barrier(3, lambda: crashes.note("snapshot"), timeout=60)
    complete = "mindformers_ckpt.engine.tiers.committing._PartFiles.complete_payload"

    def fetch_and_pause(source, *arguments):
        fetch_range(source, *arguments)
        if source.parent.name.startswith("step-4-") and not vars(copying):
            copying.has_paused = True
            all_copy.wait()

    monkeypatch.setattr(replication, "_MOST_CONNECTIONS", 1)
    monkeypatch.setattr(replication, "_fetch_range", fetch_and_pause)
    monkeypatch.setattr(complete, lambda files: files.part.step == 4 and all_took.wait())

    def body(ckpt, model):
        if not is_uploading:
            save_and_copy(ckpt, model, 1)
        for step in (2, 3, 4):
            save_and_copy(ckpt, model, step)
            assert shares(site, model.rank) <= 4
        if model.rank == 0:
            crashes.note("end")
        meet(ckpt)

    during_an_upload(site, THREE, body) if is_uploading else site.run(THREE, body)
    assert [crashes.resumed(moment) for moment in ("snapshot", "copy", "end")] == [3, 4, 4]
    fallback = 1 if is_uploading else 3
    for moment, expected in {"snapshot": fallback, "copy": fallback, "end": 4}.items():
        assert [crashes.resumed(moment, lost) for lost in THREE] == [expected] * 3
        assert site.report.tier == "peer"


@pytest.mark.parametrize("placement", [[0], TWO])
def test_no_order_of_saves_and_uploads_takes_more_memory_or_new_pages(site, placement):
    store, most = Gated(), 4 if len(placement) > 1 else 3

    def body(ckpt, model):
        chance, seen = random.Random(5), set()
        ckpt.resume(*model.state)
        ckpt.prepare(*model.state)
        try:
            for step in range(1, 41):
                is_full = chance.random() < 0.2
                if is_full or chance.random() < 0.2:
                    store.gate.set()
                    if ckpt.pending:
                        ckpt.pending.wait()
                    meet(ckpt)
                    store.gate.clear()
                    meet(ckpt)
                save(ckpt, model, step, local_only=not is_full)
                ckpt.wait_for_local()
                seen |= {file.stat().st_ino for file in site.local(model.rank).glob("*/*/*opt*")}
                assert shares(site, model.rank) <= most
            assert len(seen) == most
        finally:
            store.gate.set()

    site.run(placement, body, store=store, keep_last=1)
    assert site.resume(placement) == (0, 40, "local")


def test_a_step_that_diverges_during_an_upload_leaves_the_last_healthy_one(site):
    def body(ckpt, model):
        save_and_copy(ckpt, model, 2)
        model.weights["w"][0, 0] = np.nan
        for step in (3, 4, 5):
            ckpt.save(step, *model.state, local_only=True)
            ckpt.wait_for_local()
            assert shares(site, model.rank) <= 4

    during_an_upload(site, TWO, body)
    assert site.resume(TWO) == (0, 2, "peer")


def lose_the_outcome(monkeypatch, rank, step):
    """The rank is cut off from rank 0 after its receipt, so it alone does not see the commit."""
    run = Follower.run

    def run_unheard(follower):
        outcome, part = run(follower), getattr(follower._own, "part", None)
        return Outcome("cut off", rank=rank) if part and (part.rank, part.step) == (rank, step) else outcome

    monkeypatch.setattr(Follower, "run", run_unheard)


@pytest.mark.parametrize("is_uploaded", [False, True])
@pytest.mark.parametrize("later", ["diverged", "without an optimizer"])
def test_a_step_whose_upload_fails_stays_while_no_other_would_outlive_a_host(site, later, is_uploaded):
    store = Broken()

    def body(ckpt, model):
        upload = ckpt.pending
        save_and_copy(ckpt, model, 2)
        model.weights["w"][0, 0] = np.nan
        ckpt.save(3, *model.state, local_only=True).wait()
        store.gate.set()
        with pytest.raises(SaveFailedError):
            upload.wait()
        for step in (4, 5, 6):
            state = model.state if later == "diverged" else model.become([0, step])[:1]
            with pytest.raises(SaveFailedError) if is_uploaded else nullcontext():
                ckpt.save(step, *state, local_only=not is_uploaded).wait()
            ckpt.wait_for_local()
            assert shares(site, model.rank) <= (4 if later == "diverged" else 7)

    during_an_upload(site, THREE, body, store, finishes=True)
    site.replace(0)
    assert site.resume(THREE) == (0, 1, "peer")


def test_the_memory_of_a_step_that_outlived_its_upload_is_used_again(site):
    store = Gated()

    def body(ckpt, model):
        save_and_copy(ckpt, model, 2)
        model.weights["w"][0, 0] = np.nan
        ckpt.save(3, *model.state, local_only=True).wait()
        store.gate.set()
        ckpt.wait()
        for step in (4, 5, 6):
            save_and_copy(ckpt, model, step)
            assert shares(site, model.rank) <= 4

    during_an_upload(site, TWO, body, store)
    assert site.steps(0) == site.steps(1) == [5, 6]


def test_a_step_that_only_some_ranks_saw_committed_is_kept_if_it_has_overwritten_the_newest(site, monkeypatch):
    def body(ckpt, model):
        save_and_copy(ckpt, model, 2)
        with pytest.raises(SaveFailedError):
            save(ckpt, model, 3, local_only=True).wait()
        ckpt.wait_for_local()

    lose_the_outcome(monkeypatch, rank=2, step=3)
    during_an_upload(site, THREE, body, finishes=True)
    assert site.resume(THREE)[:2] == (0, 3)


@pytest.mark.parametrize("reason", ["no copy", "no optimizer"])
def test_a_step_that_cannot_be_spared_is_not_overwritten_during_an_upload(site, monkeypatch, reason):
    fetch = replication.Copies.fetch

    def fetch_unless_step_2(copies, peer, summary, *more):
        if (reason, peer, summary.progress.step) == ("no copy", 1, 2):
            raise StorageError("no way through")
        fetch(copies, peer, summary, *more)

    def body(ckpt, model):
        save_and_copy(ckpt, model, 2)
        ckpt.save(3, *model.state[: 1 if reason == "no optimizer" else 2], local_only=True)
        ckpt.wait_for_local()
        assert site.files(model.rank, 2, model.rank) and shares(site, model.rank) <= 5

    monkeypatch.setattr(replication.Copies, "fetch", fetch_unless_step_2)
    during_an_upload(site, TWO, body)


def test_a_third_slot_goes_once_it_is_no_longer_needed(site):
    def body(ckpt, model):
        save_and_copy(ckpt, model, 1)
        for step in range(2, 8):
            ckpt.save(step, *model.state[: 1 if step < 4 else 2], local_only=True)
            ckpt.wait()
        assert shares(site, model.rank) == 4

    site.run(TWO, body)


def test_a_restarted_job_maps_the_step_that_it_resumed_from_and_leaves_it_as_it_is(site, monkeypatch):
    def prepare(ckpt, model):
        ckpt.resume(*model.state)
        model.become("other values")
        ckpt.prepare(*model.state)

    def train(ckpt, model):
        prepare(ckpt, model)
        monkeypatch.setattr(slots, "Slot", None)  # so none is made during training
        for step in (3, 4, 5):
            save_and_copy(ckpt, model, step)

    site.train(TWO, local=[1, 2])
    for body, step in ((prepare, 2), (train, 5)):
        site.run(TWO, body)
        assert site.resume(TWO) == (0, step, "local")


def v2(limit, used, **counts):
    stat = "".join(f"{name} {count}\n" for name, count in counts.items())
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def v1(limit, used, **counts):
    stat = "".join(f"{name} {count}\n" for name, count in counts.items())
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def make(own, folders):
        for folder, files in folders.items():
            (tmp_path / "cgroups" / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / "cgroups" / folder / name).write_text(f"{text}".strip() + "\n")
        (tmp_path / "own").write_text(own + "\n")

    monkeypatch.setattr(cores, "CGROUPS", tmp_path / "cgroups")
    monkeypatch.setattr(cores, "OWN_CGROUPS", tmp_path / "own")
    return make


@pytest.mark.parametrize(
    ("own", "folders", "rooms"),
    [
        ("0::/", {".": v2("max", 5, file=0)}, []),
        ("0::/", {".": v2(100, 90, file=70, shmem=20, active_file=10, inactive_file=40, slab_reclaimable=5)}, [65]),
        ("0::/a/b/c", {"a/b/c": v2("max", 5, file=0), "a/b": v2(90, 10, file=0), "a": v2(100, 70, file=0)}, [80, 30]),
        ("4:memory:/a", {"memory/a": v1(9223372036854771712, 5, cache=0)}, []),
        ("4:memory:/a", {"memory/a": v1(100, 90, total_cache=70, total_inactive_file=50)}, [60]),
        ("4:memory:/docker/1f", {"memory": v1(9223372036854771712, 30, hierarchical_memory_limit=100)}, [70]),
    ],
)
def test_a_limit_has_room_for_its_caches_but_not_for_tmpfs(cgroups, own, folders, rooms):
    cgroups(own, folders)
    assert [limit.room for limit in memory_limits(locate("/dev/shm"))] == rooms
    assert memory_limits(locate("/proc")) == []


def test_prepare_adds_up_the_ranks_of_a_container_and_takes_off_what_is_there(site, cgroups, monkeypatch):
    def prepare(ckpt, model):
        ckpt.resume(*model.state)
        ckpt.prepare(*model.state)

    monkeypatch.setattr(host_memory, "_is_in_memory", lambda _: True)
    cgroups("0::/", {".": v2(MB, 700_000, file=0)})  # enough for either host alone
    with pytest.raises(StorageError, match=r"takes 0.5 MB more .* limit of 1.0 MB leaves only 0.3 MB"):
        site.run(TWO, prepare)
    cgroups("0::/", {".": v2(MB, 500_000, file=0)})
    site.run(TWO, prepare)
    site.train(TWO, local=[1, 2])
    cgroups("0::/", {".": v2(MB, MB, file=0)})
    site.run(TWO, prepare)


JOB = """
import os, sys, numpy, mindformers_ckpt as m
root, local, megabytes, cached, prepares = *sys.argv[1:3], *map(int, sys.argv[3:])
with open(root + ".cache", "wb") as file:
    for _ in range(cached):
        file.write(bytes(1_000_000))
        file.flush()
    os.fsync(file.fileno())
model = {"w": numpy.ones(megabytes * 1_000_000, numpy.uint8)}
try:
    with m.Checkpointer(root, local=local) as ckpt:
        if prepares:
            ckpt.prepare(model)
        for step in (1, 2):
            ckpt.save(step, model, local_only=True).wait()
    print("saved")
except m.CheckpointError as error:
    print(type(error).__name__, error)
"""


@pytest.fixture
def container():
    """A real cgroup, within one that has a limit of 300 MB, within this process's own."""
    own = next((path for path in cores.cgroups_of("memory", cores.CGROUPS, cores.OWN_CGROUPS) if path.exists()), None)
    outer = (own or Path("/proc")) / f"mfckpt-test-{os.getpid()}"
    try:
        outer.mkdir()
    except OSError:
        pytest.skip("no cgroup can be made")
    try:
        limit = next(
            (file for name in ("memory.max", "memory.limit_in_bytes") if (file := outer / name).exists()), None
        )
        if limit is None:
            pytest.skip("the new cgroup has no memory controller")
        limit.write_text(str(300 * MB))
        (outer / "inner").mkdir()
        yield outer / "inner"
    finally:
        for folder in (outer / "inner", outer):
            if folder.exists():
                folder.rmdir()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("megabytes", "cached", "prepares", "expected"),
    [(40, 250, 1, "saved"), (100, 0, 1, "StorageError"), (100, 0, 0, "SaveFailedError")],
)
def test_a_job_in_a_real_cgroup_is_refused_and_not_killed(tmp_path, container, megabytes, cached, prepares, expected):
    if cached and host_memory._is_in_memory(locate(tmp_path)):
        pytest.skip("the test's folder has no page cache")
    enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', container / "cgroup.procs"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as local:
        job = [sys.executable, "-c", JOB, tmp_path / "root", local, *map(str, (megabytes, cached, prepares))]
        said = subprocess.run([*enter, *job], check=True, capture_output=True, text=True, timeout=120).stdout
    assert said.startswith(expected) and (expected == "saved" or "memory limit of 300.0 MB" in said)
