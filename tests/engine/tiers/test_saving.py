"""What a local save costs and survives, and what is left afterwards."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    RootInUseError,
    SaveFailedError,
    StorageError,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.config.schema import load_config
from mindformers_ckpt.engine.group import SingleProcess
from mindformers_ckpt.engine.tiers import committing, hosts
from mindformers_ckpt.store.posix import PosixStore
from tests.engine.tiers.cluster import wait_until
from tests.engine.tiers.model import Model
from tests.support.ranks import raises_everywhere, run_ranks

TWO = [0, 1]


class Gated(PosixStore):
    """Shared storage whose tensor files wait for a gate, and which notes every key that it is asked about."""

    def __init__(self):
        self.gate, self.keys = threading.Event(), []

    def create(self, key, *sizes):
        assert not key.endswith(".safetensors") or self.gate.wait(60)
        return super().create(key, *sizes)

    def __getattribute__(self, name):
        if name in ("open", "create", "put", "get", "list", "stat", "delete", "make_folder", "free_bytes", "rename"):
            self.keys.append(name)
        return super().__getattribute__(name)


def save(ckpt, model, step, **options):
    return ckpt.save(step, *model.become([0, step]), extra={"seed": [0, step]}, **options)


def test_local_saves_touch_no_shared_storage_and_reuse_their_pages(site):
    store = Gated()

    def body(ckpt, model):
        ckpt.resume(*model.state)
        ckpt.prepare(*model.state)
        for step in range(1, 16):
            save(ckpt, model, step, local_only=True)
            ckpt.wait()
            files = {file.stat().st_ino for file in site.local(model.rank).glob("*/*/*.safetensors")}
            if step == 2:
                first, store.keys[:] = files, []
            assert step <= 2 or files == first
            assert len([part for part in site.local(model.rank).glob("*/*") if part.is_dir()]) <= 4
        assert store.keys == []
        ckpt.group.all_reduce(np.zeros(1, np.int32))  # before rank 0 unlocks the root

    site.run(TWO, body, store=store, keep_last=1)
    assert site.resume(TWO) == (0, 15, "local")


def test_a_restarted_job_takes_over_the_pages_and_stays_within_its_bound(site):
    def body(ckpt, model):
        start = ckpt.resume(*model.state).step
        ckpt.prepare(*model.state)
        for step in range(start + 1, start + 5):
            save(ckpt, model, step, local_only=True)
            ckpt.wait()
            assert len([part for part in site.local(model.rank).glob("*/*") if part.is_dir()]) <= 4

    site.train(TWO, local=[1, 2, 3])
    for _ in range(2):
        site.run(TWO, body)
    site.train([1, 0], local=[12, 13])
    assert site.steps(0) == site.steps(1) == [12, 13]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_slow_upload_holds_up_no_local_save_and_none_overwrites_its_bytes(site, overlap):
    store = Gated()

    def body(ckpt, model):
        upload = save(ckpt, model, 1)
        for step in range(2, 9):
            ckpt.fence()
            save(ckpt, model, step, local_only=True).wait()
        assert not upload.done()
        ckpt.group.all_reduce(np.zeros(1, np.int32))
        store.gate.set()

    site.run(TWO, body, store=store, overlap=overlap)
    assert site.resume(TWO) == (0, 8, "local")
    assert site.resume([5, 6]) == (0, 1, "root")


def test_a_full_save_has_the_same_files_in_every_tier(site):
    site.train(TWO, full=[1])
    in_root = {file.name: file.read_bytes() for file in site.root.glob("iteration_*/*") if file.suffix != ".json"}
    for host in TWO:
        assert {file.name: file.read_bytes() for file in site.files(host) if file.suffix != ".json"} == in_root


def test_a_blocking_save_returns_committed(site):
    def body(ckpt, model):
        assert (
            save(ckpt, model, 1, blocking=True).done() and save(ckpt, model, 2, blocking=True, local_only=True).done()
        )

    site.run(TWO, body)
    assert site.resume(TWO) == (0, 2, "local")


def test_a_full_local_folder_fails_local_saves_on_all_ranks_but_costs_no_save_to_the_root(site, monkeypatch):
    reserve = os.posix_fallocate

    def full_on_one_host(descriptor, *extent):
        if "host1" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left on device")
        reserve(descriptor, *extent)

    def body(ckpt, model):
        ckpt.resume(*model.state)
        with pytest.raises(SaveFailedError, match=r"rank 1 .*No space"):
            save(ckpt, model, 2, local_only=True).wait()
        save(ckpt, model, 3, local_only=True)
        with pytest.raises(SaveFailedError, match="step 3"):
            save(ckpt, model, 4, local_only=True)
        save(ckpt, model, 5, local_only=True)
        save(ckpt, model, 6).wait()

    site.train(TWO, local=[1])
    monkeypatch.setattr(os, "posix_fallocate", full_on_one_host)
    site.run(TWO, body)
    assert site.steps(1) == [1]
    assert site.resume(TWO) == (0, 6, "root")


def test_a_failed_local_save_is_raised_by_close(site, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: os.close(-1))
    for after_error in (False, True):
        ckpt = Checkpointer(site.root, local=site.local(0))
        save(ckpt, Model(ckpt.group), 1, local_only=True)
        with pytest.raises(SaveFailedError):
            ckpt.close(after_error=after_error)


@pytest.mark.parametrize("harm", ["removed", "truncated"])
def test_a_local_folder_that_is_harmed_during_the_run_is_made_again(site, harm):
    def body(ckpt, model):
        for step in range(1, 9):
            save(ckpt, model, step, local_only=step != 4)
            ckpt.wait()
            if (step, model.rank, harm) == (3, 1, "removed"):
                site.replace(1)
            for file in site.files(1) if (step, model.rank, harm) == (3, 1, "truncated") else ():
                os.truncate(file, 0)

    site.run(TWO, body)
    assert open_checkpoint(site.root).step == 4
    assert site.resume([1, 9]) == (0, 8, "peer")


@pytest.mark.parametrize("dead", [0, 1])
def test_a_dead_peer_costs_only_the_copies_of_its_own_parts(site, caplog, dead):
    def body(ckpt, model):
        own = ckpt._saver.local.hosts
        if model.rank == dead:
            own._server.close()
        else:
            own._client._patience = 0.3
        for step in (1, 2):
            save(ckpt, model, step).wait()

    site.run(TWO, body)
    assert f"Local step 2 has no second copy of the part of rank {dead}" in caplog.text
    assert site.resume([dead, 9]) == (0, 2, "peer")
    assert site.resume([5, 6]) == (0, 2, "root")


def test_a_rank_0_that_is_silent_in_a_local_save_costs_no_save_to_the_root(site, monkeypatch, caplog):
    monkeypatch.setattr(committing, "LONGEST_WAIT", 0.1)
    monkeypatch.setattr(committing._LocalLeader, "announce", lambda _, outcome: outcome)
    monkeypatch.setattr("mindformers_ckpt.engine.save.protocol.grace", lambda _: 0.1)
    site.run(TWO, lambda ckpt, model: save(ckpt, model, 1).wait())
    assert "Saving local step 1 failed: rank 0 gave no word" in caplog.text
    assert site.resume([5, 6]) == (0, 1, "root")


def test_prepare_refuses_a_folder_with_too_little_room(site, monkeypatch):
    monkeypatch.setattr(PosixStore, "free_bytes", lambda _, key: 150_000 if "host1" in key else 1 << 40)
    with pytest.raises(StorageError, match=r"rank 1: the local tier takes 0.2 MB"):
        site.run(TWO, lambda ckpt, model: ckpt.prepare(*model.state))


def test_hosts_that_cannot_reach_each_other_show_before_training(site, monkeypatch):
    def refuse(*_):
        raise StorageError("no way through")

    monkeypatch.setattr(hosts.Offers, "__call__", refuse)
    with pytest.raises(StorageError, match="MFCKPT_ADDRESS"):
        site.train(TWO)
    Checkpointer(site.root).close()


def test_ranks_that_cannot_reach_rank_0_show_before_training(site, monkeypatch):
    def refuse(*_):
        raise StorageError("no way through")

    monkeypatch.setattr("mindformers_ckpt.store.board.BoardServer", refuse)
    with pytest.raises(StorageError, match=r"no way through\. MFCKPT_ADDRESS"):
        site.train(TWO)
    Checkpointer(site.root).close()


def test_a_folder_that_hosts_share_is_refused(site, monkeypatch):
    monkeypatch.setattr(hosts, "this_kernel", lambda: os.urandom(8))  # as on a network file system
    with pytest.raises(InvalidArgumentError, match="own tmpfs or disk"):
        site.train([0, 0])


def test_a_folder_in_which_another_job_is_at_work_is_refused(site):
    with Checkpointer(site.root, local=site.local(0)):
        shutil.rmtree(site.root)  # and its lock with it
        with pytest.raises(RootInUseError, match="still at work"):
            Checkpointer(site.root, local=site.local(0))


def test_ranks_that_differ_in_having_a_tier_are_refused(site):
    def job(group):
        Checkpointer(site.root, local=site.local(0) if group.rank else None, group=group)

    raises_everywhere(2, job, InvalidArgumentError, "all ranks need one")


def test_a_local_save_that_nothing_waits_for_is_finished_at_exit(site):
    code = (
        "import sys, numpy, mindformers_ckpt as m; ckpt = m.Checkpointer(sys.argv[1], local=sys.argv[2]); "
        "ckpt.save(7, {'w': numpy.ones(1 << 22)}, local_only=True)"
    )
    subprocess.run([sys.executable, "-c", code, site.root, site.local(0)], check=True, timeout=60)
    with Checkpointer(site.root, local=site.local(0)) as ckpt:
        assert ckpt.resume(model := {"w": np.zeros(1 << 22)}).step == 7 and model["w"].all()


def test_a_tensor_that_changes_under_an_overlapped_copy_fails_both_saves_once(site, monkeypatch):
    monkeypatch.setattr("mindformers_ckpt.runtimes.host.transfer.WatchedCopy.is_intact", lambda *_: False)
    with Checkpointer(site.root, local=site.local(0), overlap=True) as ckpt:
        with pytest.raises(SaveFailedError, match="changed while"):
            save(ckpt, model := Model(ckpt.group, rows=64), 1).wait()
        assert not site.steps(0) and not list(site.root.glob("iteration_*"))
        for step in range(2, 6):
            save(ckpt, model, step).wait()


def test_an_interrupt_in_the_copy_leaves_the_last_step_and_a_usable_checkpointer(site, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with Checkpointer(site.root, local=site.local(0)) as ckpt:
        save(ckpt, model := Model(ckpt.group), 1, local_only=True)
        for is_local in (True, False):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr("mindformers_ckpt.engine.save.snapshot.Snapshot._copy", interrupt)
                save(ckpt, model, 2, local_only=is_local)
        ckpt.wait()
        assert site.steps(0) == [1]
        save(ckpt, model, 3, local_only=True)
    assert site.resume([0]) == (0, 3, "local")


def test_a_forked_worker_holds_nothing_of_the_local_folder(site):
    with Checkpointer(site.root, local=site.local(0)) as ckpt:
        save(ckpt, Model(ckpt.group), 1, local_only=True).wait()
        assert str(site.local(0)) in Path("/proc/self/maps").read_text()
        if not (child := os.fork()):
            held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
            os._exit(str(site.local(0)) in f"{held} {Path('/proc/self/maps').read_text()}")
        assert os.waitpid(child, 0)[1] == 0
    assert str(site.local(0)) not in Path("/proc/self/maps").read_text()


def test_a_job_that_finishes_cleans_up_but_keeps_a_step_that_the_root_lacks(site):
    site.train(TWO, full=[2], local=[1, 3, 4], finishes=True)
    assert site.steps(0) == site.steps(1) == [4]
    assert site.resume(TWO, finishes=True) == (0, 4, "local")
    assert site.resume([1, 9], finishes=True) == (0, 4, "peer")
    site.train(TWO, full=[5], finishes=True)
    assert not list(site.local(0).iterdir()) and not list(site.local(1).iterdir())
    assert sorted(os.listdir(site.root)) == [
        "iteration_00000002",
        "iteration_00000005",
        "latest_checkpointed_iteration.txt",
    ]


def test_mfckpt_lists_and_clears_what_a_dead_job_has_left(site, capsys):
    def listed():
        assert run(["local", local, "--json"]) == 0
        return [[(s["step"], s["status"]) for s in one["steps"]] for one in json.loads(capsys.readouterr().out)["runs"]]

    local = str(site.local(0))
    site.train([0], full=[2], local=[3])
    assert listed() == [[(2, "in root"), (3, "newer")]]
    assert run(["local", local, "--clear"]) == 1 and "--force" in capsys.readouterr().out
    with Checkpointer(site.root, local=local):
        assert run(["local", local, "--clear", "--force", "--root", str(site.root)]) == 4
        assert run(["local", local, "--clear", "--force"]) == 0 and "a job is running" in capsys.readouterr().out
    offline.rollback(site.root, 2)
    assert listed() == [[(2, "obsolete"), (3, "obsolete")]]
    assert run(["local", local, "--clear"]) == 0 and not os.listdir(local)
    site.train([0], local=[3])
    shutil.rmtree(site.root)
    assert [run(["local", local, "--clear", *more]) for more in ([], ["--force"])] == [1, 0] and not os.listdir(local)


def test_options_that_cannot_be_used_are_refused(site):
    model = Model(SingleProcess())
    for local in (site.root / "inside", "s3://bucket/run", ""):
        with pytest.raises(InvalidArgumentError):
            Checkpointer(site.root, local=local)
    for local, options in ((None, {}), (site.local(0), {"pin": True})):
        with Checkpointer(site.root, local=local) as ckpt, pytest.raises(InvalidArgumentError, match="local_only"):
            save(ckpt, model, 1, local_only=True, **options)
    with pytest.raises(InvalidArgumentError, match="local_path"):
        CheckpointCallback(site.root, local_interval_steps=2)


def loop(site, group, steps, *, dies=False, stop_at=None, **options):
    options |= {"local_path": site.local(group.rank), "local_interval_steps": 2, "check_interval": 1}
    callback = CheckpointCallback(site.root, None, 10, auto_resume=True, async_save=True, group=group, **options)
    model, state = Model(group), TrainerState(max_steps=steps, global_batch_size=4)
    given = {"model": model.weights, "optimizer": model.optimizer}
    callback.on_train_begin(None, state, **given)
    start = state.global_step, callback.loaded and callback.loaded.tier
    assert not callback.loaded or model.holds(state.global_step)
    while state.global_step < state.max_steps:
        state.advance()
        model.become(state.global_step)
        if (state.global_step, group.rank) == (stop_at, 0):
            callback.request_stop()
        callback.on_step_end(None, state, **given)
    if dies:
        callback.checkpointer.wait()
        callback.close(after_error=True)
    else:
        callback.on_train_end(None, state, **given)
    return start


def test_the_callback_saves_locally_resumes_and_ends_with_its_step_in_the_root(site):
    assert run_ranks(2, lambda group: loop(site, group, 7, dies=True)) == [(0, None)] * 2
    assert run_ranks(2, lambda group: loop(site, group, 14, dies=True)) == [(6, "local")] * 2
    assert open_checkpoint(site.root).step == 10
    assert run_ranks(2, lambda group: loop(site, group, 14)) == [(14, "local")] * 2
    assert open_checkpoint(site.root).step == 14 and not site.steps(0)


def test_on_a_stop_the_local_step_is_committed_while_the_root_is_still_stuck(site):
    store, seen = Gated(), []

    def release():
        seen.append(wait_until(lambda: len(site.files(0, 13, name="part.json")) == 2))
        seen.append(list(site.root.glob("iteration_*")))
        store.gate.set()

    (watcher := threading.Thread(target=release)).start()
    run_ranks(2, lambda group: loop(site, group, 99, stop_at=13, store=store))
    watcher.join()
    assert seen == [True, []] and open_checkpoint(site.root).step == 13
    assert run_ranks(2, lambda group: loop(site, group, 13)) == [(13, "local")] * 2


def test_failed_local_saves_never_end_training(site, monkeypatch):
    def body(group):
        return loop(site, group, 21)

    publish = committing.Slot.publish
    monkeypatch.setattr(committing.Slot, "publish", lambda slot, part, *_: publish(slot, f"no/{part}"))
    run_ranks(2, body)
    assert open_checkpoint(site.root).step == 21


def test_the_yaml_takes_both_options(tmp_path):
    (path := tmp_path / "job.yaml").write_text("checkpoint: {save_path: a, local_path: b, local_interval_steps: 5}")
    options = load_config(path).checkpoint
    assert (options.local_path, options.local_interval_steps) == ("b", 5)
