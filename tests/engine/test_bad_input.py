"""Bad input on one rank is a CheckpointError on every rank, with parameters and folder untouched."""

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    InvalidArgumentError,
    KeepEvery,
    LayoutError,
    MismatchError,
    load_checkpoint,
    mark_sharded,
    open_checkpoint,
    save_checkpoint,
)
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.steps import contents, folder, resume, save, state
from tests.support.tensors import dtensor, parameter, placement


def half(tensor_map=(0, -1), ranks=(0, 1), shape=(4, 4), local=(2, 4), mesh=(2,), dtype="f4"):
    return {"w": mark_sharded(parameter(np.zeros(local, dtype), "w"), shape, mesh, tensor_map, ranks)}


def cyclic():
    loop = []
    loop.append(loop)
    return loop


BAD_SAVES = {
    "negative step": (lambda: {"step": -1}, InvalidArgumentError, "step must be a whole number"),
    "float step": (lambda: {"step": 2.0}, InvalidArgumentError, "not 2.0"),
    "text step": (lambda: {"step": "2"}, InvalidArgumentError, "not '2'"),
    "bool step": (lambda: {"step": True}, InvalidArgumentError, "not True"),
    "another step": (lambda: {"step": 3}, InvalidArgumentError, "rank 1 passed a different step"),
    "other samples": (lambda: {"consumed_samples": 3}, InvalidArgumentError, "consumed_samples"),
    "zero batch": (lambda: {"global_batch_size": 0}, InvalidArgumentError, "global_batch_size"),
    "not a stage": (lambda: {"stages": "net"}, InvalidArgumentError, "stages must be a Cell"),
    "not a tensor": (lambda: {"stages": {"w": [1]}}, InvalidArgumentError, "not a tensor"),
    "reserved name": (lambda: {"stages": {"__metadata__": np.ones(1)}}, InvalidArgumentError, "cannot be the name"),
    "odd dtype": (lambda: {"stages": {"c": np.ones(1, "c16")}}, LayoutError, "complex128"),
    "object in extra": (lambda: {"extra": {"a": {"b": object()}}}, InvalidArgumentError, "extra['a']['b']"),
    "cycle in extra": (lambda: {"extra": {"a": cyclic()}}, InvalidArgumentError, "nested more than"),
    "text metric": (lambda: {"metrics": {"loss": "low"}}, InvalidArgumentError, "'loss' must be a number"),
    "no base": (lambda: {"trainable_only": True}, InvalidArgumentError, "needs `base`"),
    "missing shard": (lambda: {"stages": {}}, LayoutError, "missing or overlap"),
    "overlapping shards": (lambda: {"stages": half(ranks=(1, 0))}, LayoutError, "missing or overlap"),
    "another cut": (lambda: {"stages": half((-1, 0), local=(4, 2))}, LayoutError, "missing or overlap"),
    "beyond the world": (lambda: {"stages": half(ranks=(1, 2))}, LayoutError, "missing or overlap"),
    "not on the mesh": (lambda: {"stages": half(ranks=(0, 2))}, LayoutError, "not in its rank_list"),
    "wrong local shape": (lambda: {"stages": half(local=(3, 4))}, LayoutError, "has shape (3, 4)"),
    "another shape": (lambda: {"stages": half(shape=(6, 4), local=(3, 4))}, LayoutError, "disagree on the shape"),
    "another dtype": (lambda: {"stages": half(dtype="f2")}, LayoutError, "disagree on the dtype"),
    "partial": (
        lambda: {"stages": {"w": dtensor("w", np.ones(2), (2,), (2,), (-1,), (0, 1), [placement("partial")])}},
        LayoutError,
        "partial",
    ),
}


@pytest.mark.parametrize("case", BAD_SAVES)
def test_a_bad_save(root, case):
    arguments, kind, fragment = BAD_SAVES[case]

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, half()).wait()
            before = contents(folder(root, 1)), sorted(root.iterdir())
            with pytest.raises(kind) as raised:
                ckpt.save(**{"step": 2, "stages": half(), **(arguments() if group.rank else {})})
            assert fragment in str(raised.value)
            assert (contents(folder(root, 1)), sorted(root.iterdir())) == before
            ckpt.save(2, half())

    run_ranks(2, body)
    assert open_checkpoint(root).step == 2


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        *(({"prefix": prefix}, "path separator") for prefix in ("a/b", "a\\b", "..", "a\0", 3, "x" * 300)),
        *(({"keep_last": count}, "at least 1") for count in (0, -1, "3", 2.5, True)),
        ({"keep": [KeepEvery(2), 5]}, "KeepPolicy"),
        ({"timeout": 0}, "positive"),
        ({"overwrite": "false"}, "True or False"),
    ],
)
def test_a_bad_setting(root, options, fragment):
    def body(group):
        return Checkpointer(root, group=group, **options if group.rank else {})

    raises_everywhere(2, body, InvalidArgumentError, "on rank 1", fragment)
    assert not root.exists()


@pytest.mark.parametrize(("step", "prefix"), [(-1, None), (1, "../up")])
def test_save_checkpoint_checks_before_it_makes_the_folder(root, step, prefix):
    with pytest.raises(InvalidArgumentError):
        save_checkpoint(step, half(mesh=(1,), ranks=(0,), local=(4, 4)), user_prefix=prefix, save_checkpoint_path=root)
    assert not root.exists()


@pytest.mark.parametrize(
    ("change", "fragment"),
    [
        ({"layers.1.w": np.full(65, -1, "f4")}, "'layers.1.w' has shape (65,) here but (64,) there"),
        ({"layers.1.w": np.full(64, -1, "f2")}, "'layers.1.w' is float16 here but float32 there (pass cast=True"),
        ({"new": np.full(1, -1, "f4")}, "it lacks 'new'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_one_rank(root, change, fragment):
    run_ranks(2, lambda group: save_checkpoint(1, *state(1, group.rank), save_checkpoint_path=root, group=group))
    targets = [state(-1, 0)[0], state(-1, 1)[0] | change]
    raises_everywhere(2, lambda group: load_checkpoint(root, targets[group.rank], group=group), MismatchError, fragment)
    assert all((array == -1).all() for target in targets for array in target.values())


def test_a_path_with_no_checkpoint_never_means_a_fresh_start(root, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    for name in ("absent", "empty", "file"):
        path = tmp_path / name
        raises_everywhere(2, lambda g, path=path: load_checkpoint(path, {}, group=g), CheckpointNotFoundError, name)
        with Checkpointer(root) as ckpt, pytest.raises(CheckpointNotFoundError):
            resume(ckpt, path=path)
    with Checkpointer(root) as ckpt:
        assert resume(ckpt) is None
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize(
    ("mesh", "tensor_map", "ranks"),
    [
        ((2,), (1, -1), None),
        ((2,), (0, 0), None),
        ((2,), (0,), None),
        ((2,), (0, -1), (0, 0)),
        ((0,), (0, -1), None),
        ((2,), ("tp", -1), None),
    ],
)
def test_a_bad_mark(mesh, tensor_map, ranks):
    with pytest.raises(LayoutError):
        half(tensor_map, ranks, mesh=mesh)


def test_an_unknown_option_and_a_closed_checkpointer(root):
    with Checkpointer(root) as ckpt, pytest.raises(InvalidArgumentError, match=r"'weight_only'.*'weights_only'"):
        resume(ckpt, weight_only=True)
    with pytest.raises(InvalidArgumentError, match="closed"):
        save(ckpt, 1)
