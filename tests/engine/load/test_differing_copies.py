"""A tensor whose saved copies differ can still move to another layout, and is never merged in silence."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    MismatchError,
    load_checkpoint,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.cli.main import run
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.tensors import sharded

SHAPE = (64, 48)  # larger than the sample that a stock step's copies are first compared by
ADVICE = 'differing_copies="first"'


def embedding(stage, drift=np.s_[:]):
    values = np.arange(np.prod(SHAPE), dtype="f4").reshape(SHAPE)
    values[drift] += stage
    return values


def pipeline(rank, tp=1, drift=np.s_[:], blank=False):
    """Two stages of `tp` ranks each. Both hold the embedding."""
    stage = rank // tp
    wholes = {"embedding": embedding(stage, drift), f"layers.{stage}": np.full(SHAPE, stage, "f4")}
    ranks = list(range(stage * tp, (stage + 1) * tp))
    return {name: sharded(name, whole * (not blank), (tp,), (0, -1), ranks, rank) for name, whole in wholes.items()}


def whole_model():
    return {name: np.zeros(SHAPE, "f4") for name in ("embedding", "layers.0", "layers.1")}


def save_ours(root, tp=1, drift=np.s_[:], steps=(1,), **options):
    def body(group):
        with Checkpointer(root, group=group, **options) as ckpt:
            for step in steps:
                ckpt.save(step, pipeline(group.rank, tp, drift))

    run_ranks(2 * tp, body)


def save_stock(root, tp=1, drift=np.s_[:]):
    """As MindFormers 2.1 writes without remove_redundancy: only the first stage's mesh is recorded."""
    folder, described, stored = root / "iteration_00000001", {}, {}
    folder.mkdir(parents=True)
    for rank in range(2 * tp):
        file, state = f"checkpoint-model-{rank:07d}-{2 * tp:07d}.safetensors", pipeline(rank, tp, drift)
        save_file({name: piece.asnumpy() for name, piece in state.items()}, folder / file)
        for name in state:
            layout = {"device_matrix": [tp], "tensor_map": [0, -1], "rank_list": list(range(rank, rank + tp))}
            described.setdefault(name, {"properties": {"dtype": "Float32"}, "global_shape": SHAPE, "layout": layout})
            stored.setdefault(str((name, (rank % tp,))), []).append({"file_name": file, "storage_rank": rank})
    (folder / "metadata.json").write_text(json.dumps({"state_dict_metadata": described, "storage_data": stored}))
    (root / "latest_checkpointed_iteration.txt").write_text("1")


def load(root, build, **options):
    def body(group):
        state = build(group.rank)
        return state, load_checkpoint(root, state, group=group, **options)

    return body


either_writer = pytest.mark.parametrize("save", [save_ours, save_stock])


@either_writer
@pytest.mark.parametrize("choice", ["refuse", "first"])
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("drift", [np.s_[:], np.s_[-1, -1:]])
def test_the_layout_that_saved_it_gets_each_stage_s_own_copy(root, save, choice, tp, drift):
    save(root, tp, drift)
    body = load(root, lambda rank: pipeline(rank, tp, blank=True), differing_copies=choice)
    for rank, (state, report) in enumerate(run_ranks(2 * tp, body)):
        np.testing.assert_array_equal(state["embedding"].asnumpy(), pipeline(rank, tp, drift)["embedding"].asnumpy())
        assert report.first_copies == []


@either_writer
@pytest.mark.parametrize("balanced", [False, True])
def test_two_stages_copies_never_go_to_two_replicas(root, save, balanced, caplog):
    save(root)
    raises_everywhere(2, load(root, lambda _: whole_model()), MismatchError, "nothing was loaded", ADVICE)
    body = load(root, lambda _: whole_model(), differing_copies="first", balanced=balanced)
    for state, report in run_ranks(2, body):
        np.testing.assert_array_equal(state["embedding"], embedding(0))
        assert report.first_copies == ["embedding"]
    assert caplog.text.count("every rank got the lowest rank's") == 1


@settings(max_examples=20)
@given(
    st.sampled_from([save_ours, save_stock]),
    st.sampled_from([1, 2, 4]),
    st.integers(0, SHAPE[0] - 1),
    st.integers(0, SHAPE[1] - 1),
)
def test_a_difference_in_any_one_element_is_found(tmp_path_factory, save, tp, row, column):
    root, state = tmp_path_factory.mktemp("drift") / "ckpt", whole_model()
    save(root, tp, np.s_[row, column : column + 1])
    with pytest.raises(MismatchError, match=ADVICE):
        load_checkpoint(root, whole_model())
    load_checkpoint(root, state, differing_copies="first")
    np.testing.assert_array_equal(state["embedding"], embedding(0))


@either_writer
def test_equal_copies_need_no_option(root, save):
    save(root, 2, np.s_[:0])
    state = whole_model()
    assert load_checkpoint(root, state).first_copies == []
    np.testing.assert_array_equal(state["embedding"], embedding(0))


def test_a_stock_step_loads_without_the_files_of_its_later_copies(root):
    save_stock(root)
    next(root.glob("*/*-0000001-*")).unlink()
    np.testing.assert_array_equal(open_checkpoint(root).read("embedding"), embedding(0))


@either_writer
def test_the_command_names_its_flag_and_the_flag_works(root, tmp_path, save, capsys):
    save(root, 2)
    command = ["reshard", str(root), str(tmp_path / "whole")]
    assert run(command) != 0
    assert "--differing-copies first" in " ".join(capsys.readouterr().err.split())
    assert run([*command, "--differing-copies", "first"]) == 0
    np.testing.assert_array_equal(open_checkpoint(tmp_path / "whole").read("embedding"), embedding(0))


def test_an_average_takes_the_first_copy_of_every_step(root, tmp_path):
    save_ours(root, steps=(1, 2))
    with pytest.raises(MismatchError, match=ADVICE):
        offline.average(root, tmp_path / "mean", last=2)
    assert run(["average", str(root), str(tmp_path / "mean"), "--last", "2", "--differing-copies", "first"]) == 0
    np.testing.assert_array_equal(open_checkpoint(tmp_path / "mean").read("embedding"), embedding(0))


def test_another_choice_is_refused_by_name(root):
    save_ours(root)
    with pytest.raises(InvalidArgumentError, match=r"differing_copies must be .* not 'last'"):
        load_checkpoint(root, whole_model(), differing_copies="last")


def replicas(rank, drift):
    return {"embedding": sharded("embedding", embedding(rank, drift), (4,), (-1, -1), range(4), rank)}


def cut_differently(rank, drift):
    stage = rank // 2
    cut, ranks = [((0, -1), [0, 1]), ((-1, 0), [2, 3])][stage]
    return {"embedding": sharded("embedding", embedding(stage, drift), (2,), cut, ranks, rank)}


@pytest.mark.parametrize("build", [lambda rank, drift: pipeline(rank, 2, drift), replicas, cut_differently])
@pytest.mark.parametrize("differs", [False, True])
def test_prepare_reports_copies_that_differ(root, caplog, build, differs):
    def body(group):
        state = build(group.rank, np.s_[-1, -1:] if differs else np.s_[:0])
        with Checkpointer(root, group=group) as ckpt:
            ckpt.prepare(state | {"norm.running_mean": np.full(2, group.rank, "f4")})

    run_ranks(4, body)
    assert [ADVICE in line and "of 'embedding'. " in line for line in caplog.messages] == [True] * differs
