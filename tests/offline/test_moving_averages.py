"""A copy of the weights in `extra` is stored as tensors, which retention and the offline commands have to know."""

import copy

import mindspore as ms
import pytest
from mindspore import nn

from mindformers_ckpt import Checkpointer, SaveFailedError, offline, open_checkpoint

WEIGHTS = ["body.bias", "body.weight", "head.bias", "head.weight"]


def job():
    model = nn.Cell()
    model.body, model.head = nn.Dense(2, 2), nn.Dense(2, 2)
    holder = nn.Cell()
    holder.module = copy.deepcopy(model)
    return model, nn.AdamWeightDecay(model.trainable_params()), holder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two steps that differ only in their average."""
    model, optimizer, ema = job()
    with Checkpointer(root := tmp_path_factory.mktemp("run")) as ckpt:
        for step in (1, 2):
            ema.module.head.bias.set_data(ms.ops.ones(2) * step)
            ckpt.save(step, model, optimizer, extra={"ema": ema, "ema.module": "a value"}, blocking=True)
    return root


def averaged_names(path):
    """Those in `extra`, which have to be the stored ones too. None means that the key is absent."""
    reader = open_checkpoint(path)
    stored = [name.removeprefix("extra:ema.module.") for name in reader.names() if "extra:" in name]
    assert sorted(reader.extra.get("ema", ())) == [f"module.{name}" for name in stored]
    return stored if "ema" in reader.extra else None


def test_a_step_with_an_average_and_no_optimizer_never_displaces_the_last_that_has_one(tmp_path):
    model, optimizer, ema = job()
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(1, model, optimizer, extra={"ema": ema})
        ckpt.save(2, model, extra={"ema": ema}, blocking=True)
        with pytest.raises(SaveFailedError, match="newest optimizer state"):
            ckpt.save(1, model, extra={"ema": ema}, blocking=True)
    assert [(step.step, step.has_optimizer) for step in offline.list_steps(tmp_path).steps] == [(1, True), (2, False)]
    assert not open_checkpoint(tmp_path).has_optimizer


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, WEIGHTS),
        ({"weights_only": True}, None),
        ({"exclude": "extra.ema"}, None),
        ({"exclude": "extra:ema.*"}, None),
        ({"exclude": "head.*"}, WEIGHTS[:2]),
        ({"include": "head.*"}, None),
        ({"include": ["head.*", "extra.ema"]}, WEIGHTS),
        (
            {"rename": lambda name: name.replace("head", "top").replace("extra", "other")},
            [*WEIGHTS[:2], "top.bias", "top.weight"],
        ),
    ],
)
def test_reshard_keeps_or_drops_the_key_together_with_its_tensors(run, tmp_path, options, expected):
    done = offline.reshard(run, tmp_path / "out", **options)
    assert averaged_names(done.out) == expected
    assert any("extra.ema" in note for note in done.notes) == ("weights_only" in options)


def test_a_mean_has_the_newest_average_only_along_with_the_optimizer(run, tmp_path):
    plain = offline.average(run, tmp_path / "plain", last=2)
    assert averaged_names(plain.out) is None and "extra.ema" in plain.notes[0]
    whole = offline.average(run, tmp_path / "whole", last=2, with_optimizer=True)
    model, optimizer, ema = job()
    with Checkpointer(whole.out) as ckpt:
        ckpt.resume(model, optimizer, extra={"ema": ema})
    assert ema.module.head.bias.asnumpy().tolist() == [2, 2]


def test_diff_compares_the_average_unless_it_is_left_out(run):
    first = run / "iteration_00000001"
    assert [change.name for change in offline.diff(first, run).changed] == ["extra:ema.module.head.bias"]
    assert offline.diff(first, run, exclude="extra.ema").same and offline.diff(first, run, weights_only=True).same


def test_a_key_that_starts_with_another_has_its_own_tensors(tmp_path):
    model, _, ema = job()
    with Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, model, extra={"ema": ema, "ema.slow": copy.deepcopy(model)})
    extra = open_checkpoint(tmp_path / "run").extra
    assert (len(extra["ema"]), sorted(extra["ema.slow"])) == (len(WEIGHTS), WEIGHTS)
    assert averaged_names(offline.reshard(tmp_path / "run", tmp_path / "out", exclude="extra.ema.slow").out) == WEIGHTS
