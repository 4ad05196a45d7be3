"""Events, their outputs, and the hooks that get them."""

import json
import sys
import threading

import pytest

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    MismatchError,
    SaveFailedError,
    StorageError,
    locate,
    open_checkpoint,
)
from mindformers_ckpt.formats import paths
from tests.offline.operating.test_following import commit, value
from tests.support.buckets import Failing, in_memory, steps_in, strays_in, watched
from tests.support.ranks import run_ranks
from tests.support.steps import resume, save, state, write_steps


def kinds(events):
    return [(event.kind, event.step) for event in events]


def test_a_life_of_saves_failures_prunes_and_resumes_reaches_hooks_and_files(tmp_path):
    events, root, failing = [], in_memory(), Failing()
    outputs = {"on_event": events.append, "jsonl_path": tmp_path / "new/events.jsonl", "tensorboard_dir": tmp_path}
    with Checkpointer(watched(root, failing), keep_last=2, **outputs) as ckpt:
        commit(ckpt, 1, 2, 3, metrics={"loss": 2.5})
        failing.arm(8, "once")  # a write; the save would outlast a failure of its first looks
        save(ckpt, 4)
        with pytest.raises(SaveFailedError):
            save(ckpt, 5)
        with pytest.raises(InvalidArgumentError):
            save(ckpt, 6, pin="yes")
        commit(ckpt, 7, metrics={"loss": float("inf")})
    with Checkpointer(root, **outputs) as ckpt:
        resume(ckpt)
        resume(ckpt, path=root / paths.step_folder(2))
        with pytest.raises(MismatchError):
            ckpt.resume(*state(0, size=3))
    assert kinds(events) == [
        *(("saved", 1), ("saved", 2), ("saved", 3), ("pruned", 1), ("save_failed", 4), ("save_failed", 6)),
        *(("saved", 7), ("fallback", 3), ("resumed", 2), ("resume_failed", 3)),
    ]
    saved = events[2]
    assert (saved.metrics, saved.tier, saved.path) == ({"loss": 2.5}, "root", root / paths.step_folder(3))
    assert saved.nbytes > 0 and saved.commit_seconds > 0 and saved.divergence is None
    assert "injected" in events[4].reason and events[6].divergence and "not finite" in events[7].reason

    lines = [json.loads(line) for line in outputs["jsonl_path"].read_text().splitlines()]
    assert [(line["kind"], line["step"]) for line in lines] == kinds(events)
    assert lines[2]["path"] == str(saved.path) and lines[6]["metrics"] == {"loss": None}
    board = b"".join(file.read_bytes() for file in tmp_path.glob("events.out.*"))
    for name, times in {"saved": 4, "diverged": 4, "save_failed": 2, "pruned": 1, "fallback": 1}.items():
        assert board.count(f"checkpoint/{name}".encode()) == times


def test_a_hook_that_hangs_holds_up_no_save_and_keeps_only_its_own_step(root):
    entered, gate, seen, events = threading.Event(), threading.Event(), [], []

    def upload(event):
        entered.set()
        assert gate.wait(60) and threading.current_thread() is not threading.main_thread()
        seen.append((event.step, event.path and value(open_checkpoint(event.path))))

    with Checkpointer(root, keep_last=1, on_commit=upload, on_event=events.append) as ckpt:
        commit(ckpt, 1)
        assert entered.wait(60)
        commit(ckpt, 2, 3)
        assert steps_in(root) == [1, 3] and not seen
        gate.set()
    assert seen == [(1, 1), (2, None), (3, 3)] and not strays_in(root)  # `close` has waited for them
    assert kinds(events) == [("saved", 1), ("saved", 2), ("saved", 3), ("pruned", 2)]


@pytest.mark.parametrize("fail", [lambda event: 1 / 0, lambda event: sys.exit(1)])
def test_a_hook_that_raises_fails_nothing_else(tmp_path, fail, caplog):
    steps, lines = [], tmp_path / "events.jsonl"
    hooks = {"on_commit": [fail, lambda event: steps.append(event.step)], "on_event": fail}
    write_steps(tmp_path / "ckpt", 1, 2, jsonl_path=lines, **hooks)
    assert steps == steps_in(locate(tmp_path / "ckpt")) == [1, 2] and "Traceback" in caplog.text
    assert lines.read_text().count('"hook_failed"') == 2 + 4  # on_commit's, and on_event's for those and the saves


def test_close_unlocks_the_root_first_and_gives_up_on_a_hook_after_the_timeout(tmp_path, caplog):
    gate = threading.Event()
    try:
        write_steps(tmp_path, 1, timeout=0.2, on_commit=lambda event: gate.wait(60))
        assert "no longer waited for" in caplog.text
        write_steps(tmp_path, 2)
    finally:
        gate.set()


def test_a_diverged_step_is_not_offered_to_on_commit(tmp_path):
    commits = []
    with Checkpointer(tmp_path, on_commit=commits.append) as ckpt:
        commit(ckpt, 1)
        commit(ckpt, 2, value=float("nan"))
    assert kinds(commits) == [("saved", 1)]


def test_only_rank_0_reports_and_it_has_the_last_stages_loss(tmp_path):
    def body(group):
        events = []
        with Checkpointer(tmp_path, group=group, on_commit=events.append) as ckpt:
            save(ckpt, 1, metrics={"loss": 0.5} if group.rank == 1 else {})
        return [event.metrics for event in events]

    assert run_ranks(2, body) == [[{"loss": 0.5}], []]


def test_local_steps_are_events_but_not_commits(tmp_path):
    events, commits = [], []
    with Checkpointer(
        tmp_path / "ckpt", local=tmp_path / "local", on_event=events.append, on_commit=commits.append
    ) as ckpt:
        save(ckpt, 1).wait()
        save(ckpt, 2, local_only=True).wait()
        resume(ckpt)
    expected = {("saved", 1, "local"), ("saved", 1, "root"), ("saved", 2, "local"), ("resumed", 2, "local")}
    assert {(event.kind, event.step, event.tier) for event in events} == expected and kinds(commits) == [("saved", 1)]


def test_hooks_and_outputs_that_could_never_work_are_refused_at_the_start(tmp_path):
    async def never_awaited(event):
        pass

    for hook in ("upload", lambda: None, lambda step, path: None, never_awaited):
        with pytest.raises(InvalidArgumentError, match="on_commit takes plain functions of one argument"):
            Checkpointer(tmp_path, on_commit=hook)
    with pytest.raises(InvalidArgumentError, match="local file"):
        Checkpointer(tmp_path, jsonl_path="s3://bucket/events.jsonl")
    with pytest.raises(StorageError, match="jsonl_path"):
        Checkpointer(tmp_path / "ckpt", jsonl_path=tmp_path)
    write_steps(tmp_path / "ckpt", 1)


def test_the_callback_takes_its_outputs_from_yaml_and_records_the_loss(tmp_path):
    from mindformers_ckpt.callbacks import CallbackHandler, TrainerState, build_callbacks

    lines, commits = str(tmp_path / "log.jsonl"), []
    config = {
        "checkpoint": {"save_path": str(tmp_path / "ckpt"), "save_interleaved_steps": 2, "jsonl_path": lines},
        "callbacks": [{"type": "LossCallback", "jsonl_path": lines}],
    }
    handler = CallbackHandler(build_callbacks(config, on_commit=commits.append), model=state(0)[0])
    handler.on_train_begin(None, progress := TrainerState(max_steps=2, global_batch_size=1))
    for loss in (3.0, 2.0):
        progress.advance()
        handler.on_step_end(None, progress, loss=loss)
    handler.on_train_end(None, progress)
    assert [(event.step, event.metrics) for event in commits] == [(2, {"loss": 2.0})]
    written = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(line.get("kind"), line["step"]) for line in written] == [(None, 1), (None, 2), ("saved", 2)]
