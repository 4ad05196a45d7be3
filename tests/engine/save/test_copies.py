"""Copies that no layout declares are compared at every save, and all kept if they differ."""

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, MismatchError, load_checkpoint, open_checkpoint
from tests.support.oracle import unique
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.steps import folder
from tests.support.tensors import raw_bytes, sharded

EMBEDDING = unique("e", (6, 4))
ROWS, COLUMNS, REPLICATED = (0, -1), (-1, 0), (-1, -1)


def save_all(root, world, build, **options):
    def body(group):
        with Checkpointer(root, group=group, **options) as ckpt:
            for step in (1, 2):
                ckpt.save(step, build(group.rank), blocking=step == 1)

    run_ranks(world, body)


def loaded(root, world, build, **options):
    def body(group):
        state = build(group.rank)
        load_checkpoint(root, state, group=group, **options)
        return state

    return run_ranks(world, body)


def test_equal_copies_are_written_once(root, caplog):
    save_all(root, 4, lambda rank: {f"w{n}": np.ones(1000) for n in range(4)})
    sizes = [path.stat().st_size for path in folder(root, 2).glob("*.safetensors")]
    assert len(sizes) == 4 and max(sizes) < 2 * 8000
    assert not list(root.glob("*/*.copies")) and not caplog.records


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("remove_redundancy", [True, False])
def test_each_rank_gets_its_own_back_and_another_layout_is_refused(root, caplog, remove_redundancy, balanced):
    def build(rank):
        drifted = np.zeros(50_000, np.float32)
        drifted[-1] = -0.0 if rank == 2 else 0.0  # one bit, on one rank
        return {"same": np.ones(3), "drifted": drifted, "own": np.full(2, rank)}

    def blank(rank):
        return {name: np.full_like(array, 9) for name, array in build(0).items()}

    save_all(root, 4, build, remove_redundancy=remove_redundancy)
    assert len(caplog.records) == 1 and "'drifted', 'own'" in caplog.text
    for rank, state in enumerate(loaded(root, 4, blank, balanced_load=balanced)):
        assert {n: a.tobytes() for n, a in state.items()} == {n: a.tobytes() for n, a in build(rank).items()}
    for world in (1, 2, 5):
        raises_everywhere(world, lambda g: load_checkpoint(root, blank(0), group=g), MismatchError, "'own' differ")
    assert loaded(root, 2, blank, exclude=["own", "drifted"])[1]["same"].tolist() == [1, 1, 1]
    assert open_checkpoint(root).read("own", rank=3).tolist() == [3, 3]
    with pytest.raises(MismatchError, match="name the rank"):
        open_checkpoint(root).read("own")


@pytest.mark.parametrize("last_stage_cut", [ROWS, COLUMNS, REPLICATED])
@pytest.mark.parametrize("drift", [0, 1])
def test_an_embedding_on_the_first_and_the_last_stage(root, last_stage_cut, drift):
    def build(rank, scale=1):
        whole = EMBEDDING * scale
        whole[-1, -1] += drift * (rank >= 2)
        cut, ranks = (ROWS, (0, 1)) if rank < 2 else (last_stage_cut, (3, 2))
        return {"e": sharded("e", whole, (2,), cut, ranks, rank)}

    save_all(root, 4, build)
    assert bool(list(root.glob("*/*.copies"))) == bool(drift)
    for rank, state in enumerate(loaded(root, 4, lambda rank: build(rank, 0))):
        assert raw_bytes(state["e"]) == raw_bytes(build(rank)["e"])
    if drift:
        with pytest.raises(MismatchError, match="'e' differ"):
            load_checkpoint(root, {"e": EMBEDDING * 0})
    else:
        np.testing.assert_array_equal(open_checkpoint(root).read("e"), EMBEDDING)


def test_copies_that_only_swap_elements_are_told_apart(root):
    def build(rank):
        return {"e": sharded("e", EMBEDDING, (2,), ROWS, (0, 1), rank) if rank < 2 else EMBEDDING[::-1].copy()}

    save_all(root, 3, build)
    assert open_checkpoint(root).differing == {"e"}


def test_declared_replicas_that_differ_are_kept_when_all_are_written(root):
    def build(rank, scale=1):
        return {"e": sharded("e", (EMBEDDING + rank) * scale, (2,), REPLICATED, (0, 1), rank)}

    save_all(root, 2, build, remove_redundancy=False)
    assert raw_bytes(loaded(root, 2, lambda rank: build(rank, 0))[1]["e"]) == (EMBEDDING + 1).tobytes()


def test_scratch_differs_in_silence_and_other_layouts_get_the_lowest_ranks(root, caplog):
    def build(rank, value=None):
        counts = np.full(4, rank + 1 if value is None else value, np.float32)
        declared = sharded("mlp.tokens_per_expert", counts, (3,), (-1,), (2, 0, 1), rank)
        return {"big": np.ones(99), declared.name: declared, "bn.moving_mean": counts.copy(), "my.hits": counts.copy()}

    save_all(root, 3, build, scratch="hits")
    assert not caplog.records
    for rank, state in enumerate(loaded(root, 3, lambda rank: build(rank, 0))):
        assert (
            raw_bytes(state["mlp.tokens_per_expert"])
            == state["my.hits"].tobytes()
            == np.full(4, rank + 1, "f4").tobytes()
        )
    single = {name: np.zeros(4, "f4") for name in ("mlp.tokens_per_expert", "bn.moving_mean", "my.hits")}
    load_checkpoint(root, single)
    assert all((array == 1).all() for array in single.values())


def test_optional_scratch_may_be_absent_on_either_side_or_change_its_size(root):
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": np.ones(2), "a.max_logits_val": np.ones(4), "b.max_logits_val": np.ones(4)})
        report = ckpt.resume({"w": np.zeros(2), "a.max_logits_val": np.zeros(2), "router.ga_steps": np.zeros(1)})
    assert (report.missing, report.unexpected) == (["a.max_logits_val", "router.ga_steps"], ["b.max_logits_val"])


def test_extra_that_differs_or_that_only_some_ranks_have(root):
    def resume(group, **options):
        with Checkpointer(root, group=group) as ckpt:
            return ckpt.resume({"w": np.zeros(2)}, **options).extra

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            only_last = {"best": 0.5} if group.rank == 2 else {}
            ckpt.save(1, {"w": np.ones(2)}, extra={"run": "x", "cursor": group.rank // 2, **only_last})

    run_ranks(3, body)
    assert run_ranks(3, resume) == [{"run": "x", "cursor": rank // 2, "best": 0.5} for rank in range(3)]
    raises_everywhere(2, resume, MismatchError, "extra 'cursor' differ")
    assert run_ranks(2, lambda group: resume(group, exclude="extra.cursor")) == [{"run": "x", "best": 0.5}] * 2


def test_stages_with_their_own_moments_and_learning_rates(root):
    def job(ranks, value=None):
        weights = {f"layers.{rank}.w": np.zeros(2) for rank in ranks}
        moments = {f"adam_m.layers.{rank}.w": np.full(2, rank + 1.0 if value is None else value) for rank in ranks}
        return weights, {**moments, "learning_rate": np.array(ranks[0] + 0.5 if value is None else value)}

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, *job([group.rank]))
            return ckpt.resume(*job([group.rank], 9.0)).learning_rates

    assert run_ranks(2, body) == [{"learning_rate": (9.0, 0.5)}, {"learning_rate": (9.0, 1.5)}]
    weights, state = job([0, 1], 9.0)
    with pytest.raises(MismatchError, match="'learning_rate' differ"):
        load_checkpoint(root, weights, state)
    load_checkpoint(root, weights, state, exclude="learning_rate")
    assert [array.sum() for array in state.values()] == [2, 4, 9]
