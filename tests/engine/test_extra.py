"""Whatever is given in `extra` is restored or refused."""

import copy
import enum
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import mindspore as ms
import ml_dtypes
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import Checkpointer, InvalidArgumentError, MismatchError, open_checkpoint
from mindformers_ckpt.callbacks import CheckpointCallback
from mindformers_ckpt.formats.values import decode_value, encode_value
from tests.callbacks.toys import Job
from tests.support.tensors import parameter


def round_trip(root, saved, given=None, **options):
    with Checkpointer(root, overwrite=True) as ckpt:
        ckpt.save(1, {"w": np.ones(1)}, extra=saved, blocking=True)
        return ckpt.resume({"w": np.zeros(1)}, extra=given, **options)


class Cursor:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


LEAVES = {
    "parameter": (lambda value: parameter(np.full(2, value, "f4"), "p"), lambda leaf: leaf.asnumpy()[0]),
    "tensor": (lambda value: ms.Tensor(value, ms.float32), float),
    "array": (lambda value: np.full(2, value), lambda leaf: leaf[0]),
    "object": (Cursor, lambda leaf: leaf.position),
}
SHAPES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.tuples(st.sampled_from([list, tuple, deque, dict, OrderedDict]), st.lists(inner, max_size=3)),
    max_leaves=6,
)


def grown(shape, offset, leaves):
    if isinstance(shape, str):
        leaves.append((LEAVES[shape][0](offset + len(leaves)), LEAVES[shape][1]))
        return leaves[-1][0]
    kind, members = shape[0], [grown(member, offset, leaves) for member in shape[1]]
    return kind(enumerate(members) if issubclass(kind, dict) else members)


@settings(max_examples=25)
@given(SHAPES)
def test_tensors_and_objects_are_filled_in_place_at_any_depth(tmp_path_factory, shape):
    fresh = []
    round_trip(tmp_path_factory.mktemp("root"), {"x": grown(shape, 100, [])}, {"x": grown(shape, 0, fresh)})
    assert [read(leaf) for leaf, read in fresh] == list(range(100, 100 + len(fresh)))


@pytest.mark.usefixtures("transfer_path")
def test_a_tensor_is_filled_on_either_path_and_may_be_wider(root):
    ema = {"same": parameter(np.zeros(2, ml_dtypes.bfloat16), "a"), "wider": parameter(np.zeros(2, "f4"), "b")}
    saved = dict.fromkeys(ema, parameter(np.full(2, 3, ml_dtypes.bfloat16), "a"))
    assert round_trip(root, {"ema": saved}, {"ema": ema}).extra["ema"] is ema
    assert [weight.asnumpy().astype("f4").tolist() for weight in ema.values()] == [[3, 3], [3, 3]]


def test_mutable_containers_are_refilled(root):
    saved = {"list": [1, 2], "set": {1}, "deque": deque([1], 4), "count": Counter(a=2), "dict": {"a": {"b": 1}}}
    saved |= {"bytes": bytearray(b"x"), "masked": np.ma.array([1.0, 2.0], mask=[False, True])}
    fresh = {"list": [7, 8, 9], "set": {2}, "deque": deque(maxlen=4), "count": Counter(a=1, z=1), "dict": {"old": 1}}
    fresh |= {"bytes": bytearray(), "masked": np.ma.zeros(2)}
    round_trip(root, saved, fresh)
    assert fresh.pop("masked").tolist() == saved.pop("masked").tolist() == [1.0, None]
    assert fresh == saved


@pytest.mark.parametrize(
    ("saved", "fresh", "message"),
    [
        ({}, np.zeros(2), "no state for extra 'x'"),
        ({"x": {}}, {"ema": np.zeros(2)}, r"nothing is stored for extra\['x'\]\['ema'\]"),
        ({"x": [np.ones(2)]}, [np.zeros(2), np.zeros(2)], r"nothing is stored for extra\['x'\]\[1\]"),
        ({"x": np.ones(3)}, np.zeros(2), r"shape \(2,\) here but \(3,\)"),
        ({"x": np.ones(2)}, np.zeros(2, "f4"), "cast=True"),
        ({"x": 1}, np.zeros(2), "a tensor here, but a int"),
        ({"x": 1}, {"ema": np.zeros(2)}, "a dict here, but a int"),
    ],
)
def test_a_misfit_is_refused_before_anything_is_loaded(root, saved, fresh, message):
    weights, other = {"w": np.zeros(1)}, np.zeros(1)
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": np.ones(1)}, extra={"other": np.ones(1), **saved})
        with pytest.raises(MismatchError, match=message):
            ckpt.resume(weights, extra={"other": other, "x": fresh})
        assert (weights["w"][0], other[0]) == (0, 0)
        assert ckpt.resume(weights, extra={"other": other, "x": fresh}, exclude="extra.x").extra["x"] is fresh
    assert (weights["w"][0], other[0]) == (1, 1)


def test_the_load_options_apply(root):
    fresh = {"old": np.zeros(1, "f2"), "new": np.zeros(1)}
    report = round_trip(root, {"x": {"old": np.ones(1)}}, {"x": fresh}, strict=False, cast=True)
    assert (fresh["old"][0], fresh["new"][0], report.missing) == (1, 0, ["extra['x']['new']"])


@pytest.mark.parametrize(("fresh", "options"), [(object(), {}), ([object()], {}), (Cursor(0), {"weights_only": True})])
def test_what_a_resume_could_not_use_is_refused(root, fresh, options):
    with pytest.raises(InvalidArgumentError, match="'x'"):
        round_trip(root, {"x": [1]}, {"x": fresh}, **options)


@pytest.mark.parametrize(
    "value",
    [
        OrderedDict(b=1, a=OrderedDict(c=2)),
        Counter(a=2, b=0),
        deque([1, (2,)], maxlen=3),
        deque(),
        defaultdict(list, a=[1]),
        defaultdict(None),
        defaultdict(Counter, a=Counter("xx")),
        np.ma.array([[1, 2]], "i2", mask=[[True, False]], fill_value=7),
    ],
    ids=lambda value: type(value).__name__,
)
def test_containers_come_back_as_they_were(root, value):
    assert repr(round_trip(root, {"x": value}).extra["x"]) == repr(open_checkpoint(root).extra["x"]) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        namedtuple("Point", "x y")(1, 2),
        *(type("Own", (kind,), {})() for kind in (dict, list, tuple, set, frozenset, deque, OrderedDict, str, int)),
        enum.IntEnum("Phase", "warm")(1),
        defaultdict(lambda: 1),
        np.ones(2).view(type("Own", (np.ndarray,), {})),
    ],
    ids=lambda value: type(value).__mro__[1].__name__,
)
def test_what_would_come_back_as_another_type_is_refused_at_the_save(root, value):
    with pytest.raises(InvalidArgumentError, match=r"extra\['x'\]\[...\] is a"):
        round_trip(root, {"x": [value]})


def test_the_bytes_of_plain_values_are_those_of_earlier_releases():
    blob = msgspec.msgpack.encode(["dict", ["a", ["tuple", 1, ["set", 2]]], [3, ["list"]]])
    value = {"a": (1, {2}), 3: []}
    assert (decode_value(blob, "x"), encode_value(value, "x")) == (value, blob)


def test_the_callback_gives_the_loop_its_own_numbers_back(root):
    fresh = {"best": 0, "history": [], "ema": np.zeros(1)}
    for steps in (2, 4):
        extra = copy.deepcopy(fresh)

        def note(step, extra=extra):
            extra["best"] += step
            extra["history"].append(step)
            extra["ema"] += 1

        Job([CheckpointCallback(root, auto_resume=True, extra=extra)], steps).run(note)
    assert (extra["best"], extra["history"], extra["ema"][0]) == (10, [1, 2, 3, 4], 4)


def test_a_lone_copy_of_a_weight_comes_back_as_a_tensor(root):
    model = ms.nn.Dense(2, 2)
    with Checkpointer(root) as ckpt:
        ckpt.save(1, model, extra={"best": model.weight.clone()})
        restored = ckpt.resume(model).extra["best"]
    assert isinstance(restored, ms.Tensor) and (restored == model.weight).all()
