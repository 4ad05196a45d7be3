"""Everything besides the weights: masters, the step, `extra`, the generators and the data position."""

import random
from itertools import islice
from pathlib import Path

import mindspore as ms
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from mindformers_ckpt import Checkpointer, MismatchError, batch_indices, load_checkpoint, open_checkpoint, skip_samples
from mindformers_ckpt.formats.values import decode_value, encode_value
from tests.support.oracle import unique
from tests.support.processes import msrun
from tests.support.ranks import run_ranks
from tests.support.tensors import cell_of, parameter, raw_bytes, tensor
from tests.support.training import build, train_step

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
VALUES = st.recursive(
    LEAVES
    | hnp.arrays(
        hnp.scalar_dtypes() | hnp.unicode_string_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
    ),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.integers() | st.text() | st.tuples(st.integers()), inner)
    ),
    max_leaves=8,
)


def described(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple | dict):
        return type(value), [described(member) for member in (value.items() if isinstance(value, dict) else value)]
    return repr(value)


@given(VALUES)
def test_values_keep_their_types(value):
    assert described(decode_value(encode_value(value, "x"), "x")) == described(value)


class Scaler:
    def __init__(self, scale):
        self.state = {"scale": ms.Tensor(scale, ms.float32), "good_steps": 3}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.usefixtures("transfer_path")
def test_extra_comes_back(root):
    plain = {
        "run": "é",
        "tags": {"a", "b"},
        "mean": np.float32(2),
        "table": np.ones(2, ml_dtypes.bfloat16),
        "big": 2**70,
    }
    with Checkpointer(root) as ckpt:
        ckpt.save(7, {"w": np.ones(1)}, consumed_samples=50, extra={"scaler": Scaler(1024), **plain})
        scaler = Scaler(1)
        report = ckpt.resume({"w": np.ones(1)}, extra={"scaler": scaler, "run": "new", "added": 1})
        with pytest.raises(MismatchError, match="no state for extra 'other'"):
            ckpt.resume({"w": np.ones(1)}, extra={"other": Scaler(1)})
    assert (report.step, report.consumed_samples, report.extra["scaler"], report.extra["added"]) == (7, 50, scaler, 1)
    assert isinstance(scaler.state["scale"], ms.Tensor) and float(scaler.state["scale"]) == 1024
    assert report.extra["tags"] == plain.pop("tags")
    assert described({key: report.extra[key] for key in plain}) == described(plain)
    assert open_checkpoint(root).extra["scaler"]["scale"] == 1024


@pytest.mark.slow
def test_four_ranks_get_their_own_generators_back(root, tmp_path):
    logs = msrun(4, Path(__file__).with_name("random_ranks.py"), [root], tmp_path / "logs")
    draws = [[line for line in log.splitlines() if line.startswith("draws")] for log in logs]
    assert all(len(pair) == 2 and pair[0] == pair[1] for pair in draws)
    assert len({pair[0] for pair in draws}) == 4

    random.seed(5)
    before = random.getstate()
    with Checkpointer(root) as ckpt:
        report = ckpt.resume({"w": np.ones(1)})
    assert not report.same_layout and not report.rng_restored and random.getstate() == before


@given(
    st.integers(1, 30),
    st.none() | st.integers(0, 9),
    st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=1, max_size=4),
)
def test_no_sample_is_repeated_or_skipped(dataset_size, seed, phases):
    consumed, seen, streamed = 0, [], []
    for dp_size, per_rank, steps in phases:
        ranks = [{"dp_rank": rank, "dp_size": dp_size} for rank in range(dp_size)]
        batches = [
            islice(batch_indices(dataset_size, dp_size * per_rank, consumed, seed=seed, **r), steps) for r in ranks
        ]
        seen += np.array([list(own) for own in batches]).transpose(1, 2, 0).ravel().tolist()
        streamed += [
            sample for r in ranks for sample in islice(skip_samples(range(999), consumed, **r), per_rank * steps)
        ]
        consumed += dp_size * per_rank * steps
    assert seen == next(batch_indices(dataset_size, consumed, seed=seed)).tolist()
    epochs = [seen[start : start + dataset_size] for start in range(0, consumed, dataset_size)]
    assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
    assert sorted(streamed) == list(range(consumed))


@pytest.mark.parametrize(("batch_size", "step"), [(None, 6), (8, 6), (16, 3), (4, 12), (5, 9)])
def test_a_new_batch_size_rescales_the_step_in_the_optimizer_too(root, batch_size, step):
    job = build([1])
    for _ in range(6):
        train_step(*job)
    stages, optimizer = build([1], learning_rate=0.5)
    with Checkpointer(root) as ckpt:
        ckpt.save(6, *job, consumed_samples=48, global_batch_size=8)
        report = ckpt.resume(stages, optimizer, global_batch_size=batch_size)
    assert (report.step, report.saved_step, report.consumed_samples) == (step, 6, 48)
    assert optimizer.global_step.asnumpy().tolist() == [step]
    assert report.kept_learning_rates == {"learning_rate": (0.5, pytest.approx(0.01))}


def test_the_counter_may_change_its_width_or_be_absent(root):
    weights = {"w": np.ones(1)}
    with Checkpointer(root) as ckpt:
        for step, state, expected in [(3, {"global_step": np.array([2], "i8")}, 2), (4, {}, 4)]:
            ckpt.save(step, weights, {"adam_m.w": np.ones(1), **state})
            ckpt.resume(weights, {"adam_m.w": np.ones(1), "global_step": (counter := np.zeros(1, "i4"))})
            assert counter[0] == expected


def mixed_precision(value):
    master = np.asarray(value, np.float32)
    stage = cell_of(
        [
            parameter(master.astype(ml_dtypes.bfloat16), "w"),
            parameter(master.astype(ml_dtypes.bfloat16), "frozen", False),
        ]
    )
    stage.register_buffer("buffer", tensor(master))
    return stage, {name: parameter(master, name) for name in ("main_param.w", "adam_m.w")}


@pytest.mark.usefixtures("transfer_path")
def test_frozen_weights_buffers_and_masters_all_return(root):
    source, (stage, optimizer) = mixed_precision(unique("w", (5,)) / 7), mixed_precision(np.full(5, np.nan))
    with Checkpointer(root) as ckpt:
        ckpt.save(1, *source)
        assert ckpt.resume(stage, optimizer).refreshed_masters == []
    pairs = zip(
        *([*cell.get_parameters(), cell.buffer, *state.values()] for cell, state in (source, (stage, optimizer))),
        strict=True,
    )
    assert [raw_bytes(saved) == raw_bytes(restored) for saved, restored in pairs] == [True] * 5


@pytest.mark.usefixtures("transfer_path")
@pytest.mark.parametrize("options", [{"weights_only": True}, {"exclude": ["main_param.*", "adam_m.*"]}])
def test_loading_weights_alone_refreshes_the_masters(root, options):
    values = unique("w", (5,)) / 7
    with Checkpointer(root) as ckpt:
        ckpt.save(9, *mixed_precision(values))
    stage, optimizer = mixed_precision(np.zeros(5))
    assert load_checkpoint(root, stage, optimizer, **options).refreshed_masters == ["main_param.w"]
    assert raw_bytes(optimizer["main_param.w"]) == values.astype(ml_dtypes.bfloat16).astype(np.float32).tobytes()
    assert not optimizer["adam_m.w"].asnumpy().any()


def test_a_weights_only_step_is_not_resumed_as_if_it_had_optimizer_state(root):
    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(5, {"w": np.ones(1)})
            with pytest.raises(MismatchError, match="holds no optimizer state"):
                ckpt.resume({"w": np.ones(1)}, {"adam_m.w": np.ones(1)})
            return ckpt.resume({"w": np.ones(1)}, {"adam_m.w": np.ones(1)}, weights_only=True).step

    assert run_ranks(2, body) == [0, 0]
