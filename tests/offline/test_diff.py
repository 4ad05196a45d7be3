import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mindformers_ckpt import DamagedCheckpointError, InvalidArgumentError, load_hf_checkpoint, offline
from tests.convert.folders import LLAMA, llama_weights, write_folder
from tests.offline.jobs import DATA, QKV, file_in, flip, model, save_on_four_ranks, save_whole
from tests.support.tensors import parameter


@pytest.mark.usefixtures("any_batch_size")
def test_layouts_do_not_matter_but_one_element_does(saved, tmp_path):
    weights, moments = model()
    assert offline.diff(saved, save_whole(tmp_path / "same", weights, moments)).same
    weights[QKV][13, 5] += 0.5
    found = offline.diff(saved, save_whole(tmp_path / "other", weights, moments))
    assert not found.same and found.extra_keys == ["run"]
    assert [(c.name, c.largest, c.differing, c.elements) for c in found.changed] == [(QKV, 0.5, 1, 192)]
    within = offline.diff(saved, tmp_path / "other", tolerance=0.5)
    assert within.same and within.largest == 0.5


def test_two_layouts_that_mindformers_saved():
    found = offline.diff(DATA / "pp2_dp2_tp2_dedup", DATA / "single_card")
    assert found.same and found.compared == 55


def test_names_shapes_and_dtypes(root, out):
    save_whole(root, {"a": np.ones(2), "old.b": np.ones(2), "c": np.ones(2), "d": np.ones(2)}, {"m": np.ones(1)})
    save_whole(out, {"a": np.ones(2, np.float16), "new.b": np.ones(2), "c": np.ones((1, 2))})
    found = offline.diff(root, out)
    assert (found.only_in_first, found.only_in_second) == (["d", "m", "old.b"], ["new.b"])
    assert (found.shapes, found.dtypes) == ({"c": ((2,), (1, 2))}, {"a": ("float64", "float16")})
    found = offline.diff(root, out, rename={"old": "new"}, exclude=["c", "d"], weights_only=True)
    assert found.same and found.compared == 2


@settings(max_examples=40)
@given(st.sampled_from(["float16", "float32", "int8", "int64", "uint64", "bool"]), st.data())
def test_the_counts_agree_with_plain_python(tmp_path_factory, dtype, data):
    x, y = (data.draw(arrays(dtype, 6)) for _ in range(2))
    folder = tmp_path_factory.mktemp("pair")
    found = offline.diff(save_whole(folder / "x", {"w": x}), save_whole(folder / "y", {"w": y}))
    gaps = [abs(a - b) for a, b in zip(x.tolist(), y.tolist(), strict=True) if a != b and (a == a or b == b)]
    finite = [float(gap) for gap in gaps if gap < float("inf")]
    expected = [(len(gaps), len(gaps) - len(finite), max(finite, default=0))] if gaps else []
    assert [(c.differing, c.not_finite, c.largest) for c in found.changed] == expected


def test_large_integers_that_round_to_one_float_differ(root, out):
    found = offline.diff(save_whole(root, {"n": np.array(2**60)}), save_whole(out, {"n": np.array(2**60 + 1)}))
    assert found.changed[0].largest == 1


def test_copies_that_differ_are_all_compared(tmp_path):
    def job(name, last):
        return save_on_four_ranks(tmp_path / name, own=lambda rank: {"b": np.full(2, last if rank == 3 else 0.0)})

    one, again, other, agreeing = job("one", 1.0), job("again", 1.0), job("other", 3.0), job("agreeing", 0.0)
    assert offline.diff(one, again).same
    assert [offline.diff(one, second).changed[0].largest for second in (other, agreeing)] == [2, 1]


def test_damage_and_empty_selections_are_errors_and_not_verdicts(saved):
    with pytest.raises(InvalidArgumentError, match="no tensor"):
        offline.diff(saved, saved, include="nothing")
    with pytest.raises(InvalidArgumentError, match="tolerance"):
        offline.diff(saved, saved, tolerance=float("nan"))
    flip(file_in(saved, "*model*"))
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        offline.diff(saved, saved)


@pytest.mark.parametrize("rename", [None, {"model": "net", "self_attn": "attn"}])
def test_a_folder_is_compared_under_the_names_of_the_step_that_was_loaded_from_it(tmp_path, root, rename):
    hf = write_folder(tmp_path / "hf", weights := llama_weights(), LLAMA)
    prefix, attention = (rename or {"model": "model", "self_attn": "self_attn"}).values()
    own = {n.replace("model", prefix).replace("self_attn", attention): parameter(w * 0, n) for n, w in weights.items()}
    load_hf_checkpoint(hf, own, rename=rename)
    save_whole(root, own)
    for found in (offline.diff(hf, root), offline.diff(root, hf), offline.diff(hf, root, rename=rename)):
        assert found.same and found.compared == len(weights)
    del own[lost := f"{prefix}.norm.weight"]
    own["lm_head.weight"] = weights["lm_head.weight"] + 1
    found = offline.diff(hf, save_whole(tmp_path / "changed", own))
    assert found.only_in_first == [lost] and [change.name for change in found.changed] == ["lm_head.weight"]
