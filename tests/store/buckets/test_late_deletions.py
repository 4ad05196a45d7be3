"""A store may carry out a dead job's DELETE long after the next job has saved a step of the same number."""

import pytest

from mindformers_ckpt import Checkpointer, offline
from mindformers_ckpt.store.lock import LOCK_FILES
from tests.support.buckets import in_memory, value_in, watched
from tests.support.steps import resume, resumed, save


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
        report = resumed(root)
        assert (report.step, report.extra["value"], report.skipped) == (step, 9, {}), key
        # MindFormers' own two files must have their fixed names, so they can be lost to it. `verify` then says so.
        missed = {damage.file for check in offline.verify(root).steps for damage in check.damage}
        assert value_in(root) == 9 and missed <= {"common.json", "metadata.json"} & {key.rpartition("/")[2]}, key
        with Checkpointer(root, keep_last=1) as ckpt:
            resume(ckpt)
            save(ckpt, 3).wait()
        assert [name for name in root.list() if "iteration_0" in name] == ["iteration_00000003"], key
