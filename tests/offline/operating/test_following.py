"""`follow` and `hold` beside a job in the same process, which makes each order of events certain."""

import os
import time

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DeniedError,
    InvalidArgumentError,
    PosixStore,
    follow,
    hold,
    locate,
    offline,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root import holds
from tests.support.buckets import in_memory, steps_in, strays_in, watched
from tests.support.steps import resume, save, write_steps


def value(reader):
    assert {float(number) for name in reader.names() for number in reader.read(name)} == {reader.extra["value"]}
    return reader.extra["value"]


def commit(ckpt, *steps, **options):
    for step in steps:
        save(ckpt, step, blocking=True, **options)


def test_it_yields_the_latest_and_then_each_new_step_which_stays_until_it_moves_on(root):
    with Checkpointer(root, keep_last=2) as ckpt:
        commit(ckpt, 1, 2)
        readers = follow(root, timeout=0)
        first = next(readers)
        commit(ckpt, 3, 4, 5)
        assert steps_in(root) == [2, 4, 5] and value(first) == 2
        assert value(next(readers)) == 4  # step 3 went before a slow follower came to it
        commit(ckpt, 6)
        assert steps_in(root) == [4, 5, 6]
        assert [value(reader) for reader in readers] == [5, 6]
        commit(ckpt, 7)
    assert steps_in(root) == [6, 7] and not strays_in(root)


def test_after_and_latest_only(root):
    write_steps(root, 0, 1, 2, 3)
    assert [reader.step for reader in follow(root, after=-1, timeout=0)] == [0, 1, 2, 3]
    assert [reader.step for reader in follow(root, after=1, timeout=0)] == [2, 3]
    assert list(follow(root, after=3, timeout=0)) == []
    readers = follow(root, latest_only=True, timeout=0)
    assert next(readers).step == 3
    write_steps(root, 4, 5, 6)
    assert [reader.step for reader in readers] == [6]


def test_leaving_the_loop_ends_the_hold(root):
    write_steps(root, 1)
    for _ in follow(root):
        assert len(holds.read_holds(root).notes) == 1
        break
    assert not holds.read_holds(root).notes


def test_diverged_and_damaged_steps_are_passed_over(root, caplog):
    with Checkpointer(root) as ckpt:
        commit(ckpt, 1)
        next(readers := follow(root, timeout=0))
        commit(ckpt, 2, metrics={"loss": float("nan")})
        commit(ckpt, 3, 4)
        (root / paths.step_folder(4) / paths.MANIFEST).put(b"{")
        assert value(next(readers)) == 3 and "Step 4 is damaged" in caplog.text
        commit(ckpt, 5)
        assert [value(reader) for reader in readers] == [5]


@pytest.mark.parametrize("new_value", [3, 30], ids=["the same weights", "other weights"])
def test_the_step_in_hand_is_still_read_after_a_rollback_has_replaced_it(root, new_value):
    write_steps(root, 1, 2, 3)
    in_hand = next(readers := follow(root, timeout=0))
    write_steps(root, 4)
    offline.rollback(root, 2)
    with Checkpointer(root, keep_last=1) as ckpt:
        resume(ckpt)
        commit(ckpt, 3, value=new_value)
        assert value(in_hand) == 3 and in_hand.path.name.startswith("kept_")
        assert [(reader.step, value(reader)) for reader in readers] == [(3, new_value)]
        commit(ckpt, 4)
    assert [info.path.name for info in offline.list_steps(root).steps] == [paths.step_folder(4)]


def test_a_root_that_never_appears_is_an_error_and_is_not_created(root):
    started = time.monotonic()
    with pytest.raises(CheckpointNotFoundError, match=r"no healthy step after 0\.1 s"):
        list(follow(root, timeout=0.1))
    assert time.monotonic() - started >= 0.1 and not root.exists()


@pytest.mark.parametrize("keep", ["hold", "pin"])
def test_the_base_of_a_trainable_only_step_stays_with_it(root, keep):
    frozen = np.ones(4, np.float32)
    frozen.flags.writeable = False
    write = lambda ckpt, step, **options: ckpt.save(  # noqa: E731
        step, {"frozen": frozen, "lora": np.full(4, step, np.float32)}, blocking=True, **options
    )
    with Checkpointer(root) as ckpt:
        write(ckpt, 1)
    with Checkpointer(root, base=root / paths.step_folder(1), keep_last=1) as ckpt:
        ckpt.resume({"frozen": frozen.copy(), "lora": frozen.copy()})
        write(ckpt, 2, trainable_only=True)
        with hold(root, with_base=True) as reader:
            if keep == "pin":
                offline.pin(root)
            write(ckpt, 3)
            assert steps_in(root) == [1, 2, 3]
            assert reader.read("frozen")[0] == 1 and reader.read("lora")[0] == 2
        write(ckpt, 4)
        assert steps_in(root) == ([1, 2, 4] if keep == "pin" else [4])


def test_a_root_that_cannot_be_written_to_says_how_to_follow_it():
    def read_only(verb, key, carry_out):
        if verb in ("write to", "remove"):
            raise DeniedError(f"cannot {verb} {key}: Access Denied")
        return carry_out()

    write_steps(root := in_memory(), 1)
    with pytest.raises(DeniedError, match="required=False"):
        next(follow(watched(root, read_only)))
    reader = next(follow(watched(root, read_only), required=False))
    assert value(reader) == 1
    write_steps(root, 2, keep_last=1)
    with pytest.raises(CheckpointPrunedError):
        value(reader)


def test_notes_that_the_job_may_not_read_stop_its_pruning_but_not_its_saves(caplog):
    def private(verb, key, carry_out):
        if paths.HOLDS in key:
            raise DeniedError(f"cannot {verb} {key}: Permission denied")
        return carry_out()

    write_steps(root := in_memory(), 1)
    offline.pin(root)
    write_steps(watched(root, private), 2, 3, keep_last=1)
    assert steps_in(root) == [1, 2, 3] and "cannot be removed" in caplog.text


def test_another_hosts_hold_lasts_while_it_is_renewed_by_the_stores_clock(tmp_path, monkeypatch):
    write_steps(root := locate(tmp_path), 1)
    monkeypatch.setattr(holds, "is_alive", lambda claim: None)
    with hold(root):
        (note,) = holds.read_holds(root).notes
        with monkeypatch.context() as wrong_clock:
            wrong_clock.setattr(time, "time_ns", lambda: int(4e18))
            write_steps(root, 2, keep_last=1)
        assert steps_in(root) == [1, 2]
        os.utime(str(note), (long_ago := time.time() - holds.HOLD_SECONDS - 1, long_ago))
        write_steps(root, 3, keep_last=1)
        assert steps_in(root) == [3] and not note.exists()


def test_a_hold_is_renewed(tmp_path, monkeypatch):
    write_steps(tmp_path, 1)
    monkeypatch.setattr(holds, "HOLD_SECONDS", 0.1)
    with hold(tmp_path):
        (note,) = holds.read_holds(locate(tmp_path)).notes
        first, deadline = note.stat().modified_ns, time.monotonic() + 30
        while note.stat().modified_ns == first:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_follower_reads_as_little_in_a_root_of_many_steps(tmp_path):
    class Counting(PosixStore):
        reads = 0

        def get(self, key, limit):
            self.reads += 1
            return super().get(key, limit)

    with Checkpointer(tmp_path) as ckpt:
        commit(ckpt, *range(20))
        next(readers := follow(locate(tmp_path, store=(store := Counting())), timeout=0))
        commit(ckpt, 20)
        store.reads = 0
        assert next(readers).step == 20 and store.reads < 8


def test_hold_takes_a_link_and_only_opens_what_is_outside_a_root(tmp_path):
    write_steps(root := tmp_path / "ckpt", 1, 2)
    (tmp_path / "best").symlink_to(root / paths.step_folder(1))
    with hold(tmp_path / "best") as reader:
        write_steps(root, 3, keep_last=1)
        assert value(reader) == 1
    (root / paths.step_folder(1)).rename(tmp_path / "moved")
    with hold(tmp_path / "moved") as reader:
        assert value(reader) == 1 and not (tmp_path / paths.HOLDS).exists()
    with pytest.raises(CheckpointNotFoundError), hold(root / paths.step_folder(1)):
        pass


@pytest.mark.parametrize(
    "options", [{"timeout": -1}, {"timeout": "5"}, {"timeout": float("nan")}, {"after": 1.5}, {"latest_only": "no"}]
)
def test_bad_arguments_are_refused_at_the_call(tmp_path, options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        follow(tmp_path, **options)


def test_a_step_or_a_file_is_not_followed(tmp_path):
    write_steps(tmp_path, 1)
    for path, complaint in ((paths.step_folder(1), "is one step"), (paths.TRACKER, "is a file")):
        with pytest.raises(InvalidArgumentError, match=complaint):
            follow(tmp_path / path)


def test_a_folder_that_no_step_will_come_to_is_refused_and_not_waited_on(tmp_path):
    write_steps(tmp_path / "checkpoints", 1)
    with pytest.raises(InvalidArgumentError, match=r"not a root, but holds .*checkpoints.*start its job first"):
        follow(tmp_path)
    with Checkpointer(tmp_path) as ckpt:
        save(ckpt, 2)
        assert next(follow(tmp_path)).step == 2


def test_the_path_of_a_held_step_follows_it_when_its_number_is_saved_again(root):
    with Checkpointer(root) as ckpt:
        save(ckpt, 1, blocking=True)
        with hold(root) as reader:
            save(ckpt, 1, 5, blocking=True)
            assert paths.kept_step_of(reader.path.name) == 1 and value(reader) == 1
