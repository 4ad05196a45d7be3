"""Local steps that the previous release has left still count."""

import json
import shutil

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import read_summary
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.store.location import locate
from tests.support.buckets import in_memory
from tests.support.steps import resume, save, steps_in, write_steps

EARLIER_FIELDS = ("job", "inherited", "parent", "head", "least", "upload")


def with_a_manifest_in_every_part(*hosts):
    """That release's parts have no record of their own."""
    parts = [part for local in hosts for part in local.glob("*/step-*")]
    manifests = {part.name: (part / paths.MANIFEST).read_bytes() for part in parts if part.name.endswith("-rank-0")}
    for part in parts:
        (part / paths.MANIFEST).write_bytes(manifests[part.name.rpartition("-")[0] + "-0"])
        (part / "part.json").unlink()


def as_the_previous_release_left_it(root, local, **changes):
    """Its record has fewer fields, and it names the local folder after the root alone."""
    stored = json.loads((root / paths.LOCAL_RECORD).get(1 << 20))["record"]
    record = {name: stored[name] for name in EARLIER_FIELDS} | changes
    digest = checksums.digest(json.dumps(record, separators=(",", ":")).encode())
    (root / paths.LOCAL_RECORD).put(json.dumps({"record": record, "digest": digest}).encode())
    with_a_manifest_in_every_part(local)
    (folder,) = local.iterdir()
    shutil.move(folder, local / f"root-{checksums.digest(str(root.resolve()).encode())}")


@pytest.mark.parametrize("lost", [0, 1])
def test_its_parts_are_read_from_peers_and_then_reused(site, lost):
    site.train([0, 1, 2], local=[1, 2])
    with_a_manifest_in_every_part(*map(site.local, range(3)))
    site.replace(lost)
    assert site.resume([0, 1, 2]) == (0, 2, "peer")
    site.train([0, 1, 2], local=[3, 4])
    site.replace(2)
    assert site.resume([0, 1, 2]) == (0, 4, "peer")


def test_a_new_run_with_only_local_steps_does_not_resume_as_the_run_before_it(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    write_steps(root, 10, 20)
    tracker = (root / paths.TRACKER).read_bytes()
    with Checkpointer(root, local=local, overwrite=True) as ckpt:
        save(ckpt, 1, local_only=True)
    # That release said nothing of a new run in the root until its first full save.
    (root / paths.TRACKER).write_bytes(tracker)
    (root / paths.BRANCH).unlink()
    attempt = read_summary(locate(root) / paths.step_folder(20)).attempt
    as_the_previous_release_left_it(locate(root), local, head={"step": 20, "attempt": attempt})

    for step in (1, 2):
        with Checkpointer(root, local=local, keep_last=1) as ckpt:
            assert resume(ckpt).step == step
            save(ckpt, step + 1, local_only=step == 1)
    with Checkpointer(root) as ckpt:
        assert resume(ckpt).step == 3
    assert steps_in(root) == [3, 10, 20]


def test_those_of_a_bucket_with_an_endpoint_of_its_own_are_found(tmp_path):
    root = in_memory()
    root.store.endpoint = "https://server"
    with Checkpointer(root, local=tmp_path) as ckpt:
        save(ckpt, 10)
        save(ckpt, 12, local_only=True)
    as_the_previous_release_left_it(root, tmp_path)
    with Checkpointer(root, local=tmp_path) as ckpt:
        assert resume(ckpt).step == 12


def test_a_server_may_change_its_name_between_two_jobs(tmp_path):
    root = in_memory()
    for step, endpoint in enumerate(["https://10.0.0.1", "https://10.0.0.2"], 1):
        root.store.endpoint = endpoint
        with Checkpointer(root, local=tmp_path) as ckpt:
            report = resume(ckpt)
            assert (report.step if report else 0) == step - 1
            save(ckpt, step, local_only=True)


@pytest.mark.parametrize("is_noted", [True, False])
def test_they_count_beside_a_root_that_has_only_diverged_steps(tmp_path, is_noted):
    root, local = tmp_path / "root", tmp_path / "local"
    with Checkpointer(root, local=local) as ckpt:
        save(ckpt, 1, np.nan).wait()
        save(ckpt, 2, np.nan).wait()
        save(ckpt, 3, local_only=True)
    # That release took the tracked step for the head, diverged or not.
    first, second = (read_summary(locate(root) / paths.step_folder(step)).attempt for step in (1, 2))
    head = {"step": 2, "attempt": second} if is_noted else {"step": 1, "attempt": first}
    as_the_previous_release_left_it(locate(root), local, head=head, upload=None if is_noted else [second, 2])

    for step in (3, 4):
        with Checkpointer(root, local=local) as ckpt:
            assert resume(ckpt).step == step
            save(ckpt, step + 1, local_only=True)
