"""Which step a resume takes, and from where."""

import os
import shutil

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    DamagedCheckpointError,
    DivergedError,
    MismatchError,
    RootInUseError,
    SaveFailedError,
    StorageError,
    locate,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.engine.tiers import hosts
from mindformers_ckpt.engine.tiers.replication import Copies
from mindformers_ckpt.engine.tiers.slot import Slot
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from mindformers_ckpt.root import local_recorder
from tests.engine.tiers.model import Model
from tests.support.ranks import run_ranks
from tests.support.servers import fresh_url, storage_options

TWO, THREE = [0, 1], [0, 1, 2]


def flip(file, offset=-5):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("before", "after", "tier"),
    [
        ([0], [0], "local"),
        ([0, 0, 1, 1], [0, 0, 1, 1], "local"),
        ([0, 0, 1, 1], [1, 0, 1], "local"),
        ([0, 0, 0, 1], [1], "local"),
        (THREE, [2, 0, 1], "peer"),
        (THREE, [0, 7, 2], "peer"),
        (THREE, [0, 2, 2, 8, 9], "peer"),
    ],
)
def test_the_newest_step_is_found_on_any_hosts_and_any_layout(site, before, after, tier):
    site.train(before, full=[2], local=[1, 3, 4])
    assert site.resume(after) == (0, 4, tier)
    assert open_checkpoint(site.root).step == 2


def test_a_data_iterator_and_each_ranks_own_values_come_back_under_other_ranks_hosts(site):
    class Loader:
        position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    def save(ckpt, model):
        (loader := Loader()).position = 100 + model.rank
        model.become(1)[0]["shared"] += model.rank
        ckpt.save(1, *model.state, extra={"data": loader}, local_only=True)

    def resume(ckpt, model):
        ckpt.resume(*model.state, extra={"data": (loader := Loader())})
        model.weights["shared"] -= model.rank
        return loader.position, model.holds(1)

    site.run(THREE, save)
    assert site.run([1, 5, 0], resume) == [(100, True), (101, True), (102, True)]


def test_the_loss_of_a_host_and_its_partner_falls_back_to_the_root(site):
    site.train(THREE, full=[2], local=[3])
    assert site.resume([0, 8, 9]) == (0, 2, "root")
    assert "rank 1" in site.report.skipped["local step 3"]


@pytest.mark.parametrize("harm", [flip, lambda f: flip(f, 30), lambda f: os.truncate(f, 50), os.unlink])
@pytest.mark.parametrize("name", ["*model*", "*opt*", "*.state", "manifest.json", "part.json"])
def test_a_damaged_copy_gives_way_to_the_next_copy_and_then_the_next_step(site, harm, name):
    site.train(TWO, full=[1], local=[2, 3])
    spare = site.folder / "spare"
    shutil.copytree(site.root, spare)
    rank = 0 if name == "manifest.json" else 1
    harm(site.files(rank, 3, rank, name)[0])
    assert site.resume(TWO)[:2] == (0, 3) and not site.report.skipped
    shutil.copy(spare / ".local.json", site.root)  # as if that resume had never been
    harm(site.files(1 - rank, 3, rank, name)[0])
    assert site.resume(TWO) == (0, 2, "local") and list(site.report.skipped) == ["local step 3"]


def test_two_copies_that_are_damaged_in_different_files_make_a_whole_step(site):
    site.train(TWO, local=[1])
    flip(site.files(1, 1, 1, "*model*")[0])
    flip(site.files(0, 1, 1, "*opt*")[0])
    assert site.resume(TWO) == (0, 1, "peer")


def test_a_step_whose_local_copies_are_damaged_comes_from_the_root(site):
    site.train(TWO, full=[2], local=[1])
    for host in TWO:
        flip(site.files(host, 2, 1, "*opt*")[0])
    assert site.resume(TWO) == (0, 2, "root") and not site.report.skipped


@pytest.mark.parametrize("name", ["*model*", "manifest.json"])
def test_a_step_that_is_damaged_in_the_root_comes_from_the_local_tier(site, name):
    site.train(TWO, full=[1, 2])
    flip(next(site.root.glob(f"iteration_*2/{name}")))
    assert site.resume(TWO) == (0, 2, "local")


def test_a_peer_that_does_not_answer_is_not_damage(site, monkeypatch):
    site.train(THREE, full=[1], local=[2])
    offer = hosts.Offers.__call__

    def refuse_steps(self, key):
        if key.startswith("step-"):
            raise StorageError("the disk is busy")
        return offer(self, key)

    with monkeypatch.context() as patch:
        patch.setattr(hosts.Offers, "__call__", refuse_steps)
        with pytest.raises(StorageError, match="busy"):
            site.resume([0, 1, 9])
    assert site.resume([0, 1, 9]) == (0, 2, "peer")


def test_with_an_empty_root_a_lost_step_is_an_error_and_not_a_fresh_start(site):
    site.train(THREE, local=[1, 2])
    with pytest.raises(DamagedCheckpointError, match="no local step can be resumed"):
        site.resume([0, 8, 9])
    assert site.resume(THREE)[:2] == (0, 2)


@pytest.mark.parametrize("in_root", [[], [1]])
@pytest.mark.parametrize("what", ["record", "manifest.json", "part.json"])
def test_local_steps_that_cannot_be_placed_are_never_passed_over_in_silence(site, what, in_root):
    site.train([0], full=in_root, local=[2])
    flip(site.root / ".local.json" if what == "record" else site.files(0, 2, name=what)[0])
    if in_root:
        assert site.resume([0])[:2] == (0, 1) and "damaged" in site.report.skipped["local step 2"]
    else:
        with pytest.raises(DamagedCheckpointError, match="local step 2"):
            site.resume([0])


def test_a_first_save_that_was_cut_short_leaves_a_fresh_start(site):
    site.train([0, 0], local=[1])
    shutil.rmtree(site.files(0, 1, 1)[0].parent)
    assert site.resume([0, 0]) is None


def test_ranks_that_died_before_they_heard_of_the_commit_still_have_their_parts(site, monkeypatch):
    publish = Slot.publish
    with monkeypatch.context() as patch:
        patch.setattr(Slot, "publish", lambda slot, *more: slot.part or publish(slot, *more))
        patch.setattr(Copies, "fetch", lambda *_: None)
        site.train(THREE, local=[1])
    (run,) = offline.clear_local(site.local(1))
    assert [step.status for step in run.steps] == ["unknown"] and not run.cleared
    assert site.resume([2, 0, 1]) == (0, 1, "peer")


def test_a_step_that_rank_0_never_committed_is_no_damage(site, monkeypatch):
    def fail(*_, **__):
        raise StorageError("no manifest")

    with monkeypatch.context() as patch, pytest.raises(SaveFailedError):
        patch.setattr(IndexWriter, "write", fail)
        site.train(TWO, local=[1])
    assert site.steps(1) == [1]
    assert site.resume(TWO) is None


@pytest.mark.parametrize("lost", THREE)
def test_only_rank_0_and_its_copy_have_the_manifest_and_any_one_host_can_go(site, lost):
    site.train([0, 0, 1, 1, 2, 2], local=[1, 2])
    assert [len(site.files(host, 2, name="manifest.json")) for host in THREE] == [1, 1, 0]
    site.replace(lost)
    assert site.resume(THREE) == (0, 2, "peer")


def test_a_local_step_that_does_not_fit_raises(site):
    site.train([0], full=[1], local=[2])
    with pytest.raises(MismatchError):
        site.run([0], lambda ckpt, model: ckpt.resume({"shared": np.zeros(3, np.float32)}))


def test_the_steps_of_a_run_whose_root_was_deleted_are_never_taken(site):
    site.train(TWO, local=[1, 2])
    shutil.rmtree(site.root)
    assert site.resume(TWO) is None
    site.train(TWO, local=[1], seed=1)
    assert site.resume(TWO) == (1, 1, "local")


def test_two_roots_share_a_local_folder(site):
    first, second = site.root, site.folder / "second"
    for seed, site.root in enumerate((first, second)):
        site.train(TWO, local=[5 - seed], seed=seed)
    for seed, site.root in enumerate((first, second)):
        assert site.resume(TWO) == (seed, 5 - seed, "local")


def test_a_branch_that_a_job_on_other_hosts_has_abandoned_is_never_taken(site):
    site.train(TWO, full=[1], local=[8])
    site.train([2, 3], local=[2], seed=1)
    assert site.resume([0, 1, 2, 3])[:2] == (1, 2)
    assert site.resume(TWO) == (0, 1, "root")


def test_a_branch_that_a_job_with_no_tier_has_abandoned_is_never_taken(site):
    site.train([0], full=[1], local=[8])
    with Checkpointer(site.root) as ckpt:
        model = Model(ckpt.group)
        ckpt.resume(*model.state)
        ckpt.save(2, *model.become([1, 2]), extra={"seed": [1, 2]})
    assert site.resume([0]) == (1, 2, "root")


@pytest.mark.parametrize(("way", "step"), [("command", 1), ("command", 2), ("tracker", 1)])
def test_a_step_from_before_a_rollback_is_never_taken(site, way, step):
    site.train(TWO, full=[1, 2], local=[3])
    if way == "command":
        offline.rollback(site.root, step)
    else:
        (site.root / "latest_checkpointed_iteration.txt").write_text(str(step))
    assert site.resume(TWO) == (0, step, "root")


def test_going_back_by_path_starts_a_branch_that_a_restart_carries_on(site):
    site.train(TWO, full=[1, 5], local=[6])

    def go_back(ckpt, model):
        assert ckpt.resume(*model.state, path=site.root / "iteration_00000001").tier == "root"
        ckpt.save(2, *model.become([1, 2]), extra={"seed": [1, 2]}, local_only=True)

    site.run(TWO, go_back)
    assert site.resume(TWO) == (1, 2, "local")
    site.train(TWO, full=[3], seed=1)
    first, third = (open_checkpoint(site.root / f"iteration_0000000{n}").manifest.summary.lineage for n in (1, 3))
    assert (third.run_id, third.parent) == (first.run_id, first.sequence)


def test_a_crash_between_a_commit_and_its_note_keeps_later_local_steps_and_voids_earlier_ones(site, monkeypatch):
    monkeypatch.setattr(local_recorder.LocalRecorder, "after_commit", lambda *_, **__: None)
    site.train(TWO, full=[2], local=[1, 3])
    shutil.copy(site.root / ".local.json", site.folder)
    assert site.resume(TWO) == (0, 3, "local")
    shutil.copy(site.folder / ".local.json", site.root)
    for host in TWO:
        for file in site.files(host, 3, name="*.json") + site.files(host, 2, name="*.json"):
            file.unlink()
    assert site.resume(TWO) == (0, 2, "root")


def test_a_job_that_did_not_resume_does_not_save_over_local_steps(site):
    site.train(TWO, local=[4])
    with pytest.raises(RootInUseError, match="did not resume"):
        site.train(TWO, local=[1], seed=1, resumes=False)
    assert site.steps(0) == [4]
    site.train(TWO, local=[1], seed=1, resumes=False, overwrite=True)
    assert site.resume(TWO) == (1, 1, "local")


@pytest.mark.parametrize("healthy", [[], [1]])
def test_diverged_steps_are_passed_over_and_displace_no_healthy_one(site, healthy):
    site.train(TWO, local=healthy)

    def diverge(ckpt, model):
        ckpt.resume(*model.state)
        for step in range(2, 8):
            model.become(step)[0]["w"][0, 0] = np.nan if model.rank else 1
            (handle := ckpt.save(step, *model.state, local_only=step != 4 or not healthy)).wait()
            assert "'w'" in handle.divergence

    site.run(TWO, diverge)
    if healthy:
        assert site.resume([0, 9]) == (0, 1, "peer")
    else:
        with pytest.raises(DivergedError):
            site.resume(TWO)


def test_a_trainable_only_step_rests_on_its_base_in_the_tier_too(site):
    def weights():
        return {"frozen": np.arange(5000.0)}

    with Checkpointer(site.folder / "base") as ckpt:
        ckpt.save(0, weights())

    def job(group, saves):
        ckpt = Checkpointer(site.root, local=site.local(group.rank), base=site.folder / "base", group=group)
        model, optimizer = weights() if saves else {"frozen": np.zeros(5000)}, {"moment": np.full(3, float(saves))}
        if saves:
            ckpt.save(1, model, optimizer, trainable_only=True, local_only=True)
        else:
            assert ckpt.resume(model, optimizer).tier == "local"
        ckpt.close()
        return model["frozen"][-1], optimizer["moment"][0]

    run_ranks(2, lambda group: job(group, True))
    assert sum(file.stat().st_size for file in site.files(0, name="*.safetensors")) < 5000 * 8
    assert run_ranks(2, lambda group: job(group, False)) == [(4999, 1)] * 2


def test_a_bucket_root_needs_no_shared_folder(site, servers):
    site.root, options = fresh_url(), {"storage_options": storage_options(servers("minio").endpoint)}
    site.train(TWO, full=[2], local=[1, 3], **options)
    assert site.resume([1, 9], **options) == (0, 3, "peer")
    site.train(TWO, full=[4], local=[5], **options)
    offline.rollback(locate(site.root, **options), 4)
    assert site.resume(TWO, **options) == (0, 4, "root")
    site.train(TWO, full=[6], finishes=True, **options)
    assert not site.steps(0) and not (locate(site.root, **options) / ".local.json").exists()
