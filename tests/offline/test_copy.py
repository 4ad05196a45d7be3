"""What `copy` brings to a target, and what it leaves alone there."""

import json
import os
import shutil
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    InvalidArgumentError,
    Location,
    MismatchError,
    RootInUseError,
    StorageError,
    load_checkpoint,
    locate,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.formats import paths
from mindformers_ckpt.offline import copying
from mindformers_ckpt.root.catalog import read_catalog
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.holds import set_pin
from mindformers_ckpt.store.gcs_azure import ObstoreBucket
from mindformers_ckpt.store.lock import RootLock
from tests.convert import folders
from tests.offline.jobs import DATA, FOREIGN, everything, file_in, flip, foreign_root, save_whole
from tests.support.buckets import in_memory, value_in, watched
from tests.support.disks import FailingDisk, WatchedDisk
from tests.support.servers import BUCKET, KEY, SECRET, fresh_url, storage_options
from tests.support.steps import folder, resume, resumed, save, steps_in, write_steps
from tests.support.tensors import parameter


@pytest.fixture(params=["posix", "bucket"])
def target(request, out):
    return locate(out) if request.param == "posix" else in_memory()


def files(root):
    """Every byte of the steps and of the tracker."""
    root = locate(root)
    return {name: bytes((root / name).get(1 << 30)) for name in root.files() if not name.startswith(".")}


def story(root):
    """What a resume would try in turn, and what else is there."""
    catalog = read_catalog(locate(root))
    return [e.summary for e in run_history(catalog).resumable], {e.summary.attempt for e in catalog.all_entries}


def numbers(steps):
    return [done.step for done in steps]


def test_a_root_arrives_byte_for_byte_and_a_second_call_writes_no_step(saved, target):
    write = []
    done = offline.copy(saved, target, progress=lambda *state: write.append(state))
    assert files(target) == files(saved) and offline.verify(target).ok
    assert (numbers(done.copied), done.latest, done.notes) == ([7], 7, [])
    assert write[-1] == (done.copied[0].nbytes,) * 2 == (sum(locate(folder(saved, 7)).files().values()),) * 2
    again = offline.copy(saved, target)
    assert (again.copied, numbers(again.already_there)) == ([], [7])
    assert sorted(target.list()) == [".copied.json", "iteration_00000007", paths.TRACKER]


def test_between_two_real_servers_that_have_the_same_url_and_back(servers, root, out):
    weights = {"large": np.arange(9 << 20, dtype="u4"), "odd": np.ones(12345, "u1"), "empty": np.ones((0, 2))}
    save_whole(root, weights)
    (folder(root, 7) / "empty").touch()
    (folder(root, 7) / "samples.bin").write_bytes(weights["large"].tobytes()[: 17 << 20] + b"odd")
    url, (first, second) = fresh_url(), (storage_options(servers(name).endpoint) for name in ("minio", "rclone"))
    offline.copy(root, url, storage_options=first)
    offline.copy(url, url, storage_options=first, target_storage_options=second)
    keys = {"endpoint": first["endpoint_url"], "access_key_id": KEY, "secret_access_key": SECRET}
    client = ObstoreBucket("s3", BUCKET, {**keys, "client_options": {"allow_http": True}})  # that of gs:// and az://
    offline.copy(
        url, third := Location(client, f"{locate(url).key}-third"), storage_options=second, target_storage_options={}
    )
    offline.copy(third, out)
    assert files(out) == files(root)
    with pytest.raises(InvalidArgumentError, match="is its source"):
        offline.copy(url, url, storage_options=first)


ACTIONS = st.lists(st.sampled_from(["save", "save", "diverge", "again", "back", "copy", "copy"]), max_size=9)


@settings(max_examples=20)
@given(actions=ACTIONS, keep=st.sampled_from([None, 2]))
def test_a_mirror_resumes_as_its_source_does_through_any_history(actions, keep):
    source, mirror, ever = in_memory(), in_memory().parent / "mirror", set()
    for value, action in enumerate(["save", *actions, "copy"]):
        if action == "copy":
            offline.copy(source, mirror)
            ever |= story(source)[1]
            order, present = story(mirror)
            assert present == ever and resumed(mirror).extra == resumed(source).extra
            assert [summary for summary in order if summary.attempt in story(source)[1]] == story(source)[0]
            assert offline.verify(mirror, all_steps=True).ok
        elif action == "back":
            offline.rollback(source, run_history(read_catalog(source)).trackable[-1].step)
        else:
            with Checkpointer(source, keep_last=keep) as ckpt:
                step = getattr(resume(ckpt), "step", 0) + (action != "again")
                save(ckpt, step, value, metrics={"loss": float("nan") if action == "diverge" else 1.0})


def test_one_step_becomes_the_latest_unless_the_target_has_a_later_one(root, target):
    write_steps(root, 1, 2, 3)
    (root / "best").symlink_to(folder(root, 3))
    assert offline.copy(folder(root, 2), folder(target, 2)).latest == 2
    assert offline.copy(folder(root, 1), target).latest == 2
    assert offline.copy(root / "best", target).latest == 3
    assert story(target) == story(root)


def test_last_takes_the_newest_healthy_steps_and_pins_come_along(root, out):
    with Checkpointer(root) as ckpt:
        for step in (1, 2, 3, 4):
            save(ckpt, step, metrics={"loss": float("nan") if step == 4 else 1.0})
    set_pin(locate(root), 2, read_catalog(locate(root)).entries[2].summary, True)
    (root / "train.log").write_text("")
    done = offline.copy(root, out, last=2)
    assert numbers(done.copied) == [3, 2] and "train.log" in done.notes[0]
    write_steps(out, 5, keep_last=1)
    assert steps_in(out) == [2, 5]


def test_what_users_have_put_into_a_step_comes_along_but_not_the_notes_of_other_roots(root, target):
    write_steps(root, 1)
    for name in ("eval/scores.json", "empty", "used_by/note"):
        (path := folder(root, 1) / name).parent.mkdir(exist_ok=True)
        path.write_text(name * (name != "empty"))
    (folder(root, 1) / "common.json").write_text("{}")
    assert "common.json" in offline.copy(root, target).notes[0]
    assert files(target) == {name: data for name, data in files(root).items() if "used_by" not in name}


@pytest.mark.parametrize("name", FOREIGN)
def test_mindformers_steps_arrive_whole(name, target):
    offline.copy(DATA / name, target)
    assert files(target) == {path: data for path, data in files(DATA / name).items() if path != "expected.json"}
    assert not offline.copy(DATA / name, target).copied


def test_a_mindformers_step_waits_for_its_tracker_and_is_told_from_another_by_its_bytes(root, tmp_path, target):
    foreign_root(root, 1, 2, 3, tracked=2)
    assert "step 3 is later" in offline.copy(root, target).notes[0]
    shutil.rmtree(folder(root, 1)), shutil.rmtree(folder(root, 2))
    (root / paths.TRACKER).write_text("3")
    assert offline.copy(root, target).latest == 3
    flip(file_in(other := foreign_root(tmp_path / "other", 3), "*model*", 3))
    with pytest.raises(RootInUseError, match="another job"):
        offline.copy(other, target)
    offline.copy(other, target, overwrite=True)
    assert files(folder(target, 3)) == files(folder(other, 3))
    assert files(target / "kept_0_iteration_00000003") == files(folder(root, 3))


def test_format_1_stays_as_it_is_and_takes_its_base_along(tmp_path, target):
    source = shutil.copytree(DATA.parent / "format_1", tmp_path / "source")
    expected, stored = open_checkpoint(source, with_base=True).read("blocks"), files(folder(source, 3))
    offline.copy(folder(source, 3), target)
    shutil.rmtree(source)
    assert files(folder(target, 3)) == stored and offline.verify(target).ok
    np.testing.assert_array_equal(open_checkpoint(target, with_base=True).read("blocks"), expected)


def tuned_on(base, root):
    """Saves two trainable-only steps, and returns a check that a root resumes from the second and trains on."""
    frozen = folders.imported(base) if (base / "config.json").exists() else everything(base)
    state = {name for name, info in open_checkpoint(base).tensors.items() if info.role != "model"}
    frozen = {name: array for name, array in frozen.items() if name not in state}

    def model(scale):
        weights = {name: parameter(array * (scale > 0), name, trainable=False) for name, array in frozen.items()}
        return weights | {"lora": parameter(np.full(2, scale, "f4"), "lora")}

    with Checkpointer(root, base=base) as ckpt:
        for step in (1, 2):
            ckpt.save(step, model(step), trainable_only=True)

    def check(copy):
        with Checkpointer(copy, base=base, keep_last=1) as ckpt:
            weights = model(0)
            assert ckpt.resume(weights).step == 2
            ckpt.save(3, weights, trainable_only=True)
        assert open_checkpoint(copy).names() == ["lora"] and offline.verify(copy).ok
        load_checkpoint(copy, weights := model(0))
        for name, expected in model(2).items():
            assert weights[name].asnumpy().tobytes() == expected.asnumpy().tobytes()

    return check


def write_file(path):
    path.parent.mkdir()
    for name, value in ((path.name, 1), ("another.safetensors", 2)):
        save_file({"w": np.full(3, value, "f4")}, path.with_name(name))
    return path


BASES = {
    "ours": lambda path: save_whole(path, {"w": np.arange(6, dtype="f4")}, {"adam_m.w": np.ones(6, "f4")}),
    "hugging face": lambda path: folders.write_folder(path, folders.llama_weights(), shards=2),
    "mindformers": lambda path: shutil.copytree(DATA / "pp2_tp2", path),
    "mindspore": lambda path: shutil.copytree(DATA.parent / "mindspore/dp2_tp2", path) / "checkpoint",
    "one file": lambda path: write_file(path / "net.safetensors"),
}


@pytest.mark.parametrize("kind", BASES)
def test_a_copy_and_its_copy_resume_once_the_original_and_its_base_are_gone(kind, tmp_path, root, target):
    check = tuned_on(BASES[kind](tmp_path / "base"), root)
    offline.copy(root, target)
    shutil.rmtree(root), shutil.rmtree(tmp_path / "base")
    assert not any("-opt-" in name for name in target.files())
    offline.copy(target, tmp_path / "second")
    offline.average(tmp_path / "second", tmp_path / "mean", last=2)
    check(target)
    check(tmp_path / "second")
    shutil.rmtree(tmp_path / "second")
    assert open_checkpoint(tmp_path / "mean", with_base=True).read("lora")[0] == 1.5


def test_a_base_that_has_moved_or_changed_is_asked_for(tmp_path, root, out):
    check = tuned_on(base := BASES["hugging face"](tmp_path / "base"), root)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(MismatchError, match=r"step 1, 2 was not copied.*cannot be read.*pass `base`"):
        offline.copy(root, out)
    flip(min(shutil.copytree(moved, base).glob("*.safetensors")))
    with pytest.raises(MismatchError, match=r"other base weights.*pass `base`"):
        offline.copy(root, out)
    assert not files(out)
    offline.copy(root, out, base=moved)
    min(out.glob("base_*/*.safetensors")).unlink()
    assert numbers(offline.copy(root, out, base=moved).copied) == [2]
    shutil.rmtree(base)
    check(out)


def test_another_run_s_steps_are_refused_and_with_overwrite_kept(root, tmp_path, target):
    write_steps(root, 1, 2)
    with Checkpointer(target) as ckpt:
        for step in (2, 3, 4):
            save(ckpt, step, 100 + step)
    before = files(target)
    with pytest.raises(RootInUseError, match="overwrite=True"):
        offline.copy(root, target)
    assert files(target) == before
    assert "kept_1_iteration_00000002" in offline.copy(root, target, overwrite=True).notes[0]
    assert resumed(target).extra["value"] == 2
    write_steps(root, 5)
    offline.copy(root, target)
    write_steps(target, 6, keep_last=1)
    names = ("kept_1_iteration_00000002", "iteration_00000003", "iteration_00000004")
    assert [value_in(target / name) for name in names] == [102, 103, 104]


def test_a_copy_of_another_run_is_refused_too(root, tmp_path, out):
    write_steps(root, 1), write_steps(tmp_path / "other", 2)
    offline.copy(root, out)
    with pytest.raises(RootInUseError, match="does not come from"):
        offline.copy(tmp_path / "other", out)


def test_a_run_moves_there_and_back_but_two_lines_of_it_are_never_mixed(root, target):
    write_steps(root, 1, 2)
    offline.copy(root, target)
    write_steps(target, 3, 4, keep_last=1)
    with pytest.raises(RootInUseError):
        offline.copy(root, target)
    assert offline.copy(target, root).latest == 4
    write_steps(target, 5)
    assert "tracker was not moved" in offline.copy(root, target, last=1).notes[0]
    write_steps(root, 6, 7, 8, keep_last=1)  # which prunes the step whose sequence number the target has used too
    with pytest.raises(RootInUseError, match="iteration_00000005 does not come from"):
        offline.copy(root, target)
    assert resumed(target).step == 5


def test_a_job_that_is_writing_to_the_target_is_left_alone(root, out):
    write_steps(root, 1)
    with Checkpointer(out) as ckpt:
        with pytest.raises(RootInUseError, match="being written by"):
            offline.copy(root, out, overwrite=True)
        save(ckpt, 5)
    assert steps_in(out) == [5]


HARM = {
    "a value": lambda step: flip(min(step.glob("*opt*"))),
    "a header": lambda step: flip(min(step.glob("*model*")), 30),
    "the manifest": lambda step: flip(step / "manifest.json", 200),
    "a lost file": lambda step: min(step.glob("*.state")).unlink(),
    "a short file": lambda step: os.truncate(min(step.glob("*model*")), 4100),
}


@pytest.mark.parametrize("harm", HARM)
def test_a_damaged_step_is_named_and_left_out_and_the_others_arrive(harm, root, target):
    write_steps(root, 1, 2, 3)
    HARM[harm](folder(root, 3))
    with pytest.raises(DamagedCheckpointError, match=r"step 3 was not copied.*The other steps are in"):
        offline.copy(root, target)
    assert sorted(target.list()) == [".copied.json", "iteration_00000001", "iteration_00000002", paths.TRACKER]
    assert value_in(target) == 2


def test_each_block_of_a_large_file_is_checked(root, out):
    save_whole(root, {"a": np.zeros(2_300_001, "f4"), "b": np.zeros(70_001, "u1")})
    for offset, name in ((4096, "a"), (4096 + (4 << 20), "a"), (-70_002, "a"), (-70_001, "b"), (-1, "b")):
        flip(file_in(root, "*model*"), offset)
        with pytest.raises(DamagedCheckpointError) as raised:
            offline.copy(root, out)
        assert raised.value.tensor == name
        flip(file_in(root, "*model*"), offset)


def test_a_file_with_no_checksums_is_read_back(root):
    target = in_memory()

    def spoil(verb, key, carry_out):
        result = carry_out()
        if verb == "write to" and key.endswith(".safetensors"):
            target.store.objects[key] = target.store.objects[key][:-1] + b"?"
        return result

    with pytest.raises(StorageError, match="does not read back"):
        offline.copy(foreign_root(root, 1), watched(target, spoil))
    offline.copy(root, target)
    assert files(target) == files(root)


def test_files_that_a_copy_has_lost_are_put_back(saved, target):
    offline.copy(saved, target)
    (folder(target, 7) / file_in(saved, "*opt*").name).delete()
    (folder(target, 7) / file_in(saved, "*model*").name).put(b"short")
    assert numbers(offline.copy(saved, target).copied) == [7] and files(target) == files(saved)


def test_the_step_in_hand_is_not_pruned_and_one_that_went_before_its_turn_is_noted(root, out):
    write_steps(root, 1, 2, 3)
    jobs = [lambda: write_steps(root, 4, keep_last=1)]
    done = offline.copy(root, out, progress=lambda *_: jobs and jobs.pop()())
    assert numbers(done.copied) == [3] and "step 2 was pruned" in done.notes[0] and value_in(out) == 3


def test_a_source_that_takes_no_hold_may_prune_its_latest_step_under_the_copy(root, target):
    write_steps(root, 1)
    (read_only := FailingDisk(lambda call, _: call in ("create", "make_folder"))).arm()
    jobs = [lambda: write_steps(root, 2, keep_last=1)]
    done = offline.copy(locate(root, store=read_only), target, progress=lambda *_: jobs and jobs.pop()())
    assert numbers(done.copied) == [2] and files(target) == files(root)


def test_following_a_job_that_has_yet_to_start(root, target):
    arrived = threading.Semaphore(0)

    def job():
        with Checkpointer(root, keep_last=1) as ckpt:
            for step in (1, 2, 3):
                save(ckpt, step).wait()
                arrived.acquire(timeout=60)

    class Enough(Exception):
        pass

    def on_step(done):
        arrived.release()
        if done.step == 3:
            raise Enough

    (thread := threading.Thread(target=job)).start()
    with pytest.raises(Enough):
        offline.copy(root, target, follow=True, on_step=on_step)
    thread.join()
    assert [value_in(folder(target, step)) for step in (1, 2, 3)] == [1, 2, 3]
    done = offline.copy(root, target, follow=True, timeout=0)
    assert (done.copied, done.latest) == ([], 3) and numbers(done.already_there).count(3) == 1


def test_a_follower_waits_while_something_else_has_the_target_for_a_moment(root, out, monkeypatch):
    write_steps(root, 1)
    other, real = RootLock(locate(out) / paths.WORK), copying.polls
    turns = [other.release, lambda: (other.acquire(), write_steps(root, 2)), lambda: None]

    def polls(*arguments):
        for _ in real(*arguments):
            turns and turns.pop()()
            yield

    monkeypatch.setattr(copying, "polls", polls)
    assert numbers(offline.copy(root, out, follow=True, timeout=0).copied) == [1, 2] and not turns


def test_a_full_disk_is_found_before_a_byte_is_written(root, out):
    class Full(WatchedDisk):
        def free_bytes(self, key):
            return 100

    write_steps(root, 1)
    with pytest.raises(StorageError, match="MB free"):
        offline.copy(root, locate(out, store=Full()))


def test_bad_arguments_are_refused_before_anything_is_made(root, out, tmp_path):
    write_steps(root, 1)
    hf = folders.write_folder(tmp_path / "hf", folders.llama_weights())
    for source, target, options, words in [
        (root, root, {}, "is its source"),
        (root, root / "inner", {}, "within it"),
        (folder(root, 1), root, {}, "is its source"),
        (folder(root, 1), folder(out, 2), {}, "keeps its number"),
        (root, tmp_path, {}, "is not a root, but holds"),
        (root, hf / "config.json", {}, "is a file"),
        (hf, out, {}, "import-hf"),
        (folder(root, 1), out, {"last": 1}, "is one step"),
        (folder(root, 1), out, {"follow": True}, "is one step"),
        (root, out, {"last": 0}, "at least 1"),
        (root, out, {"timeout": 3}, "only with `follow`"),
        (root, out, {"base": hf}, "no effect"),
        (root, out, {"overwrite": "false"}, "True or False"),
        (root, out, {"folow": True}, "'follow'"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            offline.copy(source, target, **options)
    with pytest.raises(CheckpointNotFoundError):
        offline.copy(tmp_path / "typo", out)
    assert not out.exists()


def test_the_command(servers, root, out, capsys):
    write_steps(root, 1, 2)
    url, settings = fresh_url(), storage_options(servers("minio").endpoint, timeout="20")

    def flags(flag):
        return [word for pair in settings.items() for word in (flag, "=".join(pair))]

    assert run(["copy", str(root), url, "--follow", "--timeout", "0", *flags("--target-option")]) == 0
    assert f"2 steps copied, 0 already there. The latest step of {url} is 2." in capsys.readouterr().out
    assert run(["copy", url, str(out), "--last", "1", "--json", *flags("--source-option")]) == 0
    text = capsys.readouterr().out
    assert json.loads(text)["copied"][0]["path"] == str(folder(out, 2)) and KEY not in text
    write_steps(out, 3)
    assert run(["copy", str(root), str(out)]) == 4 and "pass --overwrite" in capsys.readouterr().err
    assert run(["copy", str(root), url, "--target-option", SECRET]) == 2 and SECRET not in capsys.readouterr().err
