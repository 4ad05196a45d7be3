"""A power loss after every storage call, which drops whatever was not synced."""

import fnmatch
import json
import shutil
from contextlib import suppress

import pytest
import xxhash

from mindformers_ckpt import Checkpointer, CheckpointError, open_checkpoint
from tests.support.disks import PowerLossDisk, restore
from tests.support.ranks import run_ranks
from tests.support.steps import resume, save

# Values never fall, so "no older than" is a comparison of values. Step 20 comes with other weights, then with the same.
SAVES = [(10, 1), (20, 2), (20, 3), (20, 3), (5, 4)]


def ordinary_run(disk, root, world):
    def body(group):
        with Checkpointer(root, keep_last=1, group=group, store=disk) as ckpt:
            for step, value in SAVES:
                save(ckpt, step, value, blocking=value % 2 == 0).wait()
                disk.label = value, None
                disk.note_states()

    run_ranks(world, body)


def run_with_failing_commits(disk, root, world):
    """Each save is first tried with the commit's last sync failing, which makes it undo itself."""
    armed = []

    def is_last_sync(call, path):
        armed.append(call == "rename" and path.name.startswith("tracker"))
        return call == "sync_folder" and armed[-2]

    disk.only = is_last_sync
    with Checkpointer(root, keep_last=1, store=disk) as ckpt:
        for step, value in SAVES:
            disk.arm(persistent=False)
            with pytest.raises(CheckpointError):
                save(ckpt, step, value + 100).wait()
            disk.label = disk.label[0], value + 100
            disk.note_states()
            save(ckpt, step, value).wait()
            disk.label = value, None
            disk.note_states()


def check_whole(step_folder):
    reader = open_checkpoint(step_folder)
    assert {float(value) for name in reader.names() for value in reader.read(name)} == {reader.extra["value"]}
    for name, (digest, _) in json.loads((step_folder / "manifest.json").read_bytes())["body"]["files"][
        "sidecars"
    ].items():
        assert xxhash.xxh3_64_hexdigest((step_folder / name).read_bytes()) == digest


def check_after_power_loss(root, labels, world):
    for step_folder in [*root.glob("iteration_*"), *root.glob("kept_*")]:
        check_whole(step_folder)

    def restart(group):
        with Checkpointer(root, keep_last=1, group=group) as ckpt:
            report = resume(ckpt)
            save(ckpt, 30, 50)
            return report

    had_tracker = (root / "latest_checkpointed_iteration.txt").exists()
    report = run_ranks(world, restart)[0]
    value = report.extra["value"] if report else 0
    assert not (had_tracker and report.skipped)
    for acknowledged, refused in labels:
        assert value >= acknowledged and value != refused
    assert {path.name for path in root.glob(".*")} <= {".branch.json"}


def survives(scenario, world, tmp_path, skipped_sync=None):
    top = tmp_path / "live"
    top.mkdir(parents=True)
    disk = PowerLossDisk(top, skipped_sync)
    disk.label = 0, None
    scenario(disk, top / "out" / "ckpt", world)
    for tree, labels in disk.states.items():
        restore(tree, tmp_path / "after")
        check_after_power_loss(tmp_path / "after" / "out" / "ckpt", labels, world)
        shutil.rmtree(tmp_path / "after")
    return disk


SCENARIOS = [(ordinary_run, 1), (ordinary_run, 2), (run_with_failing_commits, 1)]


@pytest.mark.parametrize(("scenario", "world"), SCENARIOS)
def test_one_whole_acknowledged_step_survives(scenario, world, tmp_path):
    trees = [{path.name for path, _ in tree} for tree in survives(scenario, world, tmp_path).states]
    # Among them is the worst moment: the only step has been set aside, and its replacement is not in yet.
    for aside in (".replaced-kept_*_iteration_00000020", ".replaced-iteration_00000020"):
        assert any(fnmatch.filter(names, aside) and "iteration_00000020" not in names for names in trees)


def test_no_fsync_can_be_removed(tmp_path):
    """Also shows that the simulation can fail."""
    needed, sites = set(), set()
    for number, (scenario, world) in enumerate(SCENARIOS):
        used = survives(scenario, world, tmp_path / f"{number}").sync_sites
        sites |= used
        for site in used - needed:
            needed.add(site)
            with suppress(AssertionError, CheckpointError):
                survives(scenario, world, tmp_path / f"{number}-{hash(site)}", skipped_sync=site)
                needed.remove(site)
    assert len(sites) >= 10
    # The preflight only tries the call out, on a file that it then deletes.
    assert needed == {site for site in sites if site[0][0] != "engine.visibility"}
