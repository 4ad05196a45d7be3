"""A store may carry out a dead job's DELETE long after the next job has saved a step of the same number."""

import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, offline
from mindformers_ckpt.root.fenced_change import INDEX
from mindformers_ckpt.store.lock import LOCK_FILES
from tests.support.buckets import in_memory, value_in, watched
from tests.support.environments import mindformers_path
from tests.support.paths import REPO
from tests.support.processes import environment
from tests.support.ranks import run_ranks
from tests.support.steps import folder, resume, resumed, save, write_steps


def deletions_of_a_job():
    """Each key that a job deletes, with what the bucket held as the request left."""
    root, sent = in_memory(), []

    def note(verb, key, carry_out):
        if verb == "remove" and not key.endswith(LOCK_FILES):
            sent.append(
                (key, {name: data for name, data in root.store.objects.items() if not name.endswith(LOCK_FILES)})
            )
        return carry_out()

    with Checkpointer(watched(root, note), keep_last=1) as ckpt:
        for step, value in ((1, 1), (2, 2), (2, 2), (2, 3), (1, 4)):
            save(ckpt, step, value).wait()
    return sent


@pytest.mark.parametrize("step", [1, 2])
def test_no_deletion_that_comes_late_harms_the_next_jobs_step(step):
    deletions = deletions_of_a_job()
    assert sum(key.endswith("iteration_00000001/manifest.json") for key, _ in deletions) >= 1
    for key, objects in deletions:
        with Checkpointer(root := in_memory(objects), keep_last=1) as ckpt:
            resume(ckpt)
            save(ckpt, step, 9).wait()
        root.store.objects.pop(key, None)
        assert value_in(root) == 9, key  # for one who only reads, before any writer has mended the step
        report = resumed(root)
        assert (report.step, report.extra["value"], report.skipped) == (step, 9, {}), key
        assert value_in(root) == 9 and not any(check.damage for check in offline.verify(root).steps), key
        with Checkpointer(root, keep_last=1) as ckpt:
            resume(ckpt)
            save(ckpt, 3).wait()
        assert [name for name in root.list() if "iteration_0" in name] == ["iteration_00000003"], key


def index_of(root, step):
    return {name: (folder(root, step) / name).get(1 << 20) for name in INDEX}


def lose(root, step, names):
    root.store.delete_files([(folder(root, step) / name).key for name in names])


@pytest.mark.parametrize("root", ["memory", "minio"], indirect=True)
@pytest.mark.parametrize("names", [*combinations(INDEX, 1), *combinations(INDEX, 2)], ids="+".join)
def test_a_job_mends_its_latest_step_when_it_saves_again_and_when_it_closes(root, names):
    with Checkpointer(root) as ckpt:
        save(ckpt, 1, consumed_samples=7).wait()
        first = index_of(root, 1)
        lose(root, 1, names)
        save(ckpt, 2).wait()
        second = index_of(root, 2)
        lose(root, 2, names)
    assert (index_of(root, 1), index_of(root, 2)) == (first, second)


@pytest.mark.parametrize("mindformers_metadata", [True, False])
def test_a_rollback_mends_the_step_of_several_ranks_that_it_goes_to(mindformers_metadata):
    def body(group):
        with Checkpointer(root, group=group, mindformers_metadata=mindformers_metadata) as ckpt:
            save(ckpt, 1)
            save(ckpt, 2)

    root = in_memory()
    run_ranks(2, body)
    before = index_of(root, 1)
    lose(root, 1, ["common.json", "metadata.json"])
    offline.rollback(root, 1)
    assert (
        index_of(root, 1) == before
        and (b"mindformers_metadata=False" in before["metadata.json"]) != mindformers_metadata
    )


def test_a_spare_that_has_changed_is_not_put_back():
    write_steps(root := in_memory(), 1)
    (spare,) = (name for name in folder(root, 1).list() if name.startswith("common.") and name not in INDEX)
    (folder(root, 1) / spare).put(b"{}")
    lose(root, 1, ["common.json"])
    assert resumed(root).step == 1 and not (folder(root, 1) / "common.json").exists()


@pytest.mark.slow
def test_stock_mindformers_does_not_read_a_step_that_has_lost_its_refusal(root, minio, tmp_path):
    """Without `metadata.json` it would give rank 0's copy of a weight to ranks that had their own."""

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, {"own": np.full(8, group.rank, np.float32)})

    run_ranks(2, body)
    assert b"copies of own differ" in index_of(root, 1)["metadata.json"]
    lose(root, 1, ["metadata.json"])
    minio.download(root.key, tmp_path / "run")
    stock = subprocess.run(
        [sys.executable, REPO / "tests/offline/stock_reader.py", "run"],
        env=environment(PYTHONPATH=str(mindformers_path("2.1.0")), LOCAL_DEFAULT_PATH=str(tmp_path / "logs")),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert stock.returncode and "refusal." in stock.stderr and not (tmp_path / "run.npz").exists(), stock.stderr
