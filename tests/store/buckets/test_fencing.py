"""A job is suspended at each request while another takes the root over, or the server carries a request out late."""

from contextlib import suppress
from itertools import count, groupby

import pytest

from mindformers_ckpt import Checkpointer, CheckpointError, StorageError, offline
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import is_unfinished
from mindformers_ckpt.store import lock
from mindformers_ckpt.store.interface import DeniedError
from mindformers_ckpt.store.posix import PosixStore
from tests.support.buckets import in_memory, steps_in, strays_in, value_in, watched
from tests.support.servers import fresh_url, storage_options
from tests.support.steps import folder, resume, resumed, save, write_steps


@pytest.fixture(autouse=True)
def _leases_have_lapsed(monkeypatch):
    monkeypatch.setattr(lock, "is_alive", lambda claim: False)


def crashes(act):
    """The objects after each request of `act` on a root with step 1, with that request's key."""
    write_steps(root := in_memory(), 1)
    states = {}

    def note(verb, key, carry_out):
        result = carry_out()
        states.setdefault(frozenset(root.store.objects.items()), key)
        return result

    act(watched(root, note))
    return states


def suspensions(objects, first, successor):
    """Yields the root and the request at which `first` was held while `successor` ran, for each request."""
    for at in count():
        root, turns, held = in_memory(objects), count(), []

        def hold(verb, key, carry_out, at=at, root=root, turns=turns, held=held):
            if next(turns) == at:
                held.append((verb, key.removeprefix("run/")))
                successor(root)
            return carry_out()

        with suppress(CheckpointError):
            first(watched(root, hold))
        if not held:
            assert at > 10
            return
        yield root, held[0]


def saving(step, value):
    def job(root):
        with Checkpointer(root, keep_last=1) as ckpt:
            resume(ckpt)
            save(ckpt, step, value).wait()

    return job


def with_steps(*steps):
    write_steps(root := in_memory(), *steps)
    return root.store.objects


def as_from_a_disk(root):
    """There a step of one rank has no `metadata.json`, so no other files may go beside its own."""
    for name in folder(root, 1).list():
        if name == paths.METADATA or paths.is_spare(name):
            (folder(root, 1) / name).delete()


def opening(root):
    Checkpointer(root).close()


@pytest.mark.parametrize("successor", [offline.rollback, lambda root: offline.prune(root, delete=True)])
def test_a_change_by_hand_fences_a_job_that_saves_a_step_again(successor):
    for root, request in suspensions(with_steps(1), saving(1, 2), successor):
        assert resumed(root).extra["value"] in (1, 2), request


@pytest.mark.parametrize("change", [offline.rollback, lambda root: offline.prune(root, keep_last=1, delete=True)])
def test_a_change_by_hand_stops_if_it_cannot_fence(change):
    root = in_memory(with_steps(1, 2) | {f"run/{paths.WORK}/0123456789abcdef/marker": b""})

    def refuse(verb, key, carry_out):
        if verb == "remove" and key.endswith("marker"):
            raise DeniedError("injected")
        return carry_out()

    with pytest.raises(StorageError, match="injected"):
        change(watched(root, refuse))
    assert steps_in(root) == [1, 2]


def test_a_suspended_clean_up_spares_its_successor_s_commit():
    crashed = next(objects for objects, key in crashes(saving(2, 2)).items() if "-model-" in key)
    for root, request in suspensions(crashed, opening, saving(2, 102)):
        assert resumed(root).extra["value"] == 102, request


@pytest.mark.parametrize(("prepare", "value"), [(lambda root: None, 2), (as_from_a_disk, 1)], ids=["beside", "aside"])
def test_a_suspended_clean_up_spares_the_step_that_its_successor_has_mended(prepare, value):
    states = crashes(lambda root: (prepare(root), saving(1, 2)(root)))
    crashed = next(objects for objects, key in states.items() if key == f"run/{paths.step_folder(1)}/{paths.MANIFEST}")
    for root, request in suspensions(crashed, opening, opening):
        damage = [one.message for one in offline.verify(root).steps[0].damage]
        assert resumed(root).extra["value"] == value and len(damage) == (value == 1), (request, damage)


def test_a_suspended_pruner_spares_a_step_saved_again():
    late = []
    for root, request in suspensions(
        with_steps(1, 2), lambda root: offline.prune(root, keep_last=1, delete=True), saving(1, 101)
    ):
        assert value_in(folder(root, 1)) == resumed(root).extra["value"] == 101, request
        if request == ("remove", f"{paths.step_folder(1)}/{paths.MANIFEST}"):  # no store can be relied on to refuse it
            offline.copy(root, copy := in_memory().parent / "copy")
            late.append((value_in(copy), offline.verify(root).ok, offline.list_steps(root).resume.step))
    assert late == [(101, True, 1)]


@pytest.mark.parametrize(("value", "loss", "copies"), [(1, 1, 0), (2, 1, 1), (2, float("nan"), 1)])
def test_a_number_that_comes_round_again_costs_one_copy_at_most(value, loss, copies):
    root, written = in_memory(with_steps(1)), []
    with Checkpointer(watched(root, lambda verb, key, go: (written.append((verb, key)), go())[1])) as ckpt:
        resume(ckpt)
        save(ckpt, 1, value, metrics={"loss": loss})
    assert sum(verb == "write to" and "-model-" in key for verb, key in written) == 1 + copies
    assert sorted(value_in(info.path) for info in offline.list_steps(root).steps) == sorted({1, value})
    assert offline.verify(root, all_steps=True).ok and not strays_in(root)


def test_a_suspended_rollback_cannot_move_its_successor_s_tracker():
    def successor(root):
        saving(3, 3)(root)
        has_lease.append(any(name.endswith("lease") for name in seen))

    def first(root):
        seen.clear()
        offline.rollback(watched(root, lambda verb, key, go: (go(), verb == "write to" and seen.append(key))[0]), 2)

    has_lease, seen = [], []
    offline.rollback(start := in_memory(with_steps(1, 2)), 1)
    for root, request in suspensions(start.store.objects, first, successor):
        assert not has_lease[-1] or value_in(root) == 3, request
    assert sum(has_lease) > 10


@pytest.mark.parametrize("step", [1, 2])
def test_a_marker_that_is_copied_late_cannot_undo_a_commit(step):
    for at in count():
        root, turns, late = in_memory(with_steps(1)), count(), []

        def repeat(verb, key, carry_out, at=at, turns=turns, late=late):
            if late and next(turns) == at:
                with suppress(StorageError):
                    late[0]()
            if verb == "write to" and key == f"run/{paths.step_folder(step)}/{paths.METADATA}":
                late.append(carry_out)
            return carry_out()

        saving(step, 7)(watched(root, repeat))
        assert not is_unfinished(folder(root, step)) and resumed(root).extra["value"] == 7, at
        if next(turns) <= at:
            break
    assert at > 10


@pytest.mark.parametrize("saved", [1, 2])
def test_a_hidden_step_is_not_complete_and_cannot_be_rolled_back_to(saved):
    hidden = 0
    for objects, key in crashes(saving(saved, 7)).items():
        listing = offline.list_steps(root := in_memory(objects))
        assert not any(is_unfinished(info.path) for info in listing.steps if info.state == "complete"), key
        assert offline.verify(root).ok and value_in(listing.resume.path) == resumed(in_memory(objects)).extra["value"]
        for step in (1, 2):
            root = in_memory(objects)
            if is_unfinished(path := folder(root, step)) and (path / paths.MANIFEST).exists():
                hidden += 1
                assert "unfinished" in offline.verify(path).steps[0].fatal[0].message
                assert offline.list_steps(path).resume is None
            try:
                offline.rollback(root, step)
            except CheckpointError:
                continue
            assert resumed(root).step == step, key
    assert hidden > 1 if saved == 2 else not hidden  # a step that is saved again stays whole throughout


def test_the_offline_functions_take_storage_options(minio):
    url, given = fresh_url(), {"storage_options": storage_options(minio.endpoint)}
    with Checkpointer(url, **given) as ckpt:
        save(ckpt, 1)
        save(ckpt, 2)
    assert offline.list_steps(url, **given).resume.step == offline.inspect(url, **given).step == 2
    assert offline.verify(url, **given).ok and offline.diff(url, url, **given).same
    assert offline.reshard(url, dry_run=True, weights_only=True, include="shared", **given).step == 2
    assert offline.prune(url, keep_last=1, delete=True, **given).kept == [2]
    assert offline.rollback(url, **given).step == 2


def test_one_stuck_leftover_on_a_disk_stops_no_change_by_hand(tmp_path, monkeypatch):
    write_steps(tmp_path, 1, 2, 3)
    for name in ("stuck", "unstuck"):
        (tmp_path / paths.WORK / name).mkdir(parents=True)
    delete = PosixStore.delete

    def refuse(store, key):
        if key.endswith("/stuck"):
            raise DeniedError("injected")
        delete(store, key)

    monkeypatch.setattr(PosixStore, "delete", refuse)
    assert offline.rollback(tmp_path, 2).step == 2
    assert [path.name for path in (tmp_path / paths.WORK).iterdir()] == ["stuck"]
    pruning = offline.prune(tmp_path, keep_last=1, delete=True)
    assert 1 not in pruning.kept and list(pruning.stuck) == [str(tmp_path / paths.WORK / "stuck")]


@pytest.mark.parametrize(
    ("start", "expected"), [("iteration_00000001", 1), ("kept_2_iteration_00000002", 2), ("", None)]
)
def test_a_crash_while_a_branch_is_recorded_leaves_either_the_old_line_or_the_new(start, expected, tmp_path):
    root = in_memory(with_steps(1, 2))
    with Checkpointer(root) as ckpt:
        resume(ckpt)
        save(ckpt, 2, 20)
    seen = []

    def note(verb, key, carry_out):
        result = carry_out()
        if verb in ("write to", "remove"):
            seen.append((report := resumed(in_memory(root.store.objects))) and report.extra["value"])
        return result

    with Checkpointer(watched(root, note), local=tmp_path, overwrite=True) as ckpt:
        if start:
            resume(ckpt, path=watched(root, note) / start)
        save(ckpt, 3, local_only=True).wait()
    assert [value for value, _ in groupby(seen)] == [20, expected]
