"""Users' own rules, in Python and in YAML."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import (
    Box,
    Conversion,
    InvalidArgumentError,
    MismatchError,
    Rule,
    export_hf,
    load_hf_checkpoint,
    load_rules,
)
from mindformers_ckpt.convert.exporting import ToHuggingFace
from mindformers_ckpt.convert.tables.table import Table
from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.store.location import locate
from tests.convert.folders import (
    FC1,
    GATE,
    LLAMA,
    QKV,
    UP,
    K,
    Q,
    V,
    assert_same,
    imported,
    llama_weights,
    save,
    stored,
    write_folder,
)
from tests.support.oracle import unique

HF = llama_weights()


def any_box(draw, shape):
    ranges = [sorted(draw(st.tuples(*[st.integers(0, length)] * 2))) for length in shape]
    return Box(tuple(low for low, _ in ranges), tuple(high - low for low, high in ranges))


@settings(max_examples=150)
@given(data=st.data(), fuse=st.sampled_from(["blocks", "alternate", "kv_groups"]), experts=st.integers(0, 3))
def test_any_box_of_any_rule_reads_right_in_both_directions(tmp_path_factory, data, fuse, experts):
    draw = data.draw
    groups, shares = draw(st.integers(1, 4)), draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    shares = [1] * len(shares) if fuse == "alternate" else shares
    rest = tuple(draw(st.lists(st.integers(1, 4), max_size=2)))
    transpose = bool(rest) and draw(st.booleans())
    names = [f"p{part}" + ".{expert}" * bool(experts) for part in range(len(shares))]
    rows = tuple(groups * share for share in shares)
    rules = Conversion(rules=[Rule("w", names, rows, fuse, groups, transpose, experts or 1)])

    weights, fused = {}, []
    for expert in range(experts or 1):
        keys = [name.format(expert=expert) for name in names]
        weights |= {key: unique(key, (length, *rest)) for key, length in zip(keys, rows, strict=True)}
        pieces = [np.split(weights[key], 1 if fuse == "blocks" else groups) for key in keys]
        whole = np.concatenate([piece for group in zip(*pieces, strict=True) for piece in group])
        fused.append(whole.swapaxes(-1, -2) if transpose else whole)
    expected = np.stack(fused) if experts else fused[0]

    folder = write_folder(tmp_path_factory.mktemp("rule") / "hf", weights, None)
    source = open_source(locate(folder), rules=rules)
    back = ToHuggingFace(source, Table(rules, folder, {}))
    for view, wanted in [(source, {"w": expected}), (back, weights)]:
        assert_same({name: view.read(name) for name in view.names()}, wanted)
        for name, whole in wanted.items():
            box = any_box(draw, whole.shape)
            np.testing.assert_array_equal(view.read(name, box), whole[box.slices])


@pytest.mark.parametrize(
    ("options", "name", "expected"),
    [
        ({}, QKV, [HF[Q][:8], HF[K][:2], HF[V][:2], HF[Q][8:], HF[K][2:], HF[V][2:]]),
        ({"qkv": "blocks"}, QKV, [HF[Q], HF[K], HF[V]]),
        ({}, FC1, np.stack([HF[GATE], HF[UP]], 1)),
        ({"up_first": True}, FC1, np.stack([HF[UP], HF[GATE]], 1)),
        ({"gate_up": "halves"}, FC1, [HF[GATE], HF[UP]]),
        ({"gate_up": "halves", "up_first": True}, FC1, [HF[UP], HF[GATE]]),
        ({"prefixes": {"decoder.layers.": "net.h.", "": "net."}}, "net.h.0.mlp.linear_fc1.weight", None),
        ({"rules": [Rule("gate", GATE, transpose=True), Rule("up", UP)]}, "gate", [HF[GATE].T]),
    ],
)
def test_changes_to_a_family_are_reversible(hf, root, out, options, name, expected):
    weights = imported(hf, Conversion(**options))
    np.testing.assert_array_equal(weights[name], imported(hf)[FC1] if expected is None else np.concatenate(expected))
    assert stored(export_hf(save(root, weights), out, config_from=hf, rules=Conversion(**options))) == stored(hf)


def test_a_family_of_ones_own_in_yaml(tmp_path, root, out):
    weights = {f"h.{n}.{name}": unique(f"{n}{name}", (4, 6)) for n in (0, 1) for name in ("a", "b", "proj")}
    kept = {"steps": np.array(7), "mask": np.array([True, False])}
    folder = write_folder(tmp_path / "hf", {**weights, **kept, "h.0.junk": np.zeros(2)}, {"n_layer": "2", "width": 2})
    text = """\ufeff
rules:
  - {name: "blocks.{layer}.ab", hf: ["h.{layer}.a", "h.{layer}.b"], layers: n_layer, rows: [2 * width, "4"]}
  - {name: "blocks.{layer}.out", hf: "h.{layer}.proj", layers: [0, 1], transpose: "true"}
  - {name: absent, hf: absent, optional: true}
keep: [steps, mask]
skip: "*.junk"
"""
    (tmp_path / "rules.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    rules = load_rules(tmp_path / "rules.yaml")
    expected = {f"blocks.{n}.ab": np.concatenate([weights[f"h.{n}.a"], weights[f"h.{n}.b"]]) for n in (0, 1)}
    expected |= {f"blocks.{n}.out": weights[f"h.{n}.proj"].T for n in (0, 1)} | kept
    state = {name: np.zeros(value.shape, value.dtype) for name, value in expected.items()}
    load_hf_checkpoint(folder, state, rules=rules)
    assert_same(state, expected)

    exported = stored(export_hf(save(root, state), out, config_from=folder, rules=rules, dtype="fp16"))
    assert {name: entry["dtype"] for name, entry in exported.items()} == {
        **dict.fromkeys(weights, "F16"),
        "steps": "I64",
        "mask": "BOOL",
    }


def test_another_model_type_can_borrow_a_table(hf, tmp_path):
    folder = write_folder(tmp_path / "other", HF, {**LLAMA, "model_type": "mistral"})
    assert_same(imported(folder, Conversion(family="Llama")), imported(hf))
    assert_same(imported(hf, Conversion(family="none", keep="*")), HF)


def test_prefix_aliases(hf, tmp_path):
    bare = write_folder(tmp_path / "bare", {name.removeprefix("model."): value for name, value in HF.items()})
    assert_same(imported(bare), imported(hf))
    compiled = write_folder(tmp_path / "compiled", {f"_orig_mod.{name}": value for name, value in HF.items()})
    assert_same(imported(compiled, Conversion(hf_aliases={"_orig_mod.": ""})), imported(hf))
    with pytest.raises(MismatchError, match=r"both stand for 'model\.norm\.weight'"):
        imported(write_folder(tmp_path / "both", {**HF, "norm.weight": HF["model.norm.weight"]}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "rules.yaml", "load_rules"),
        (lambda: Conversion(family="lama"), "nearest valid one is 'llama'"),
        (lambda: Conversion(qkv="groups"), "qkv"),
        (lambda: Conversion(pad_vocab_to=0), "pad_vocab_to"),
        (lambda: Conversion(rules=[Rule("w", ())]), "at least one"),
        (lambda: Conversion(rules=[Rule("w", ("a", "b"), rows=3)]), "one entry in `rows`"),
        (lambda: Conversion(rules=[Rule("w", ("a", "b"), fuse="kv_groups")]), "needs `rows`"),
        (lambda: Conversion(rules=[Rule("w", "a.{layer}")]), "in all of its names"),
        (lambda: Conversion(rules=[Rule("w.{expert}", "a.{expert}")]), "only in its `hf` names"),
        (lambda: Conversion(rules=[Rule("w", "a"), Rule("w", "b")]), "two rules name 'w'"),
        (lambda: Conversion(rules=[Rule("v", "a"), Rule("w", "a")]), "two rules name 'a'"),
    ],
)
def test_bad_rules_are_refused(hf, make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        load_hf_checkpoint(hf, {QKV: np.zeros((24, 16), "f4")}, rules=make())


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Rule(QKV, (Q, K, V)), r"k_proj\.weight' .* should be float32 \(16, 16\)"),
        (Rule(QKV, (Q, K, V), (16, 4, 4), "alternate"), "cannot alternate"),
        (Rule(QKV, (Q, K, V), (16, 4, 4), "kv_groups", 3), "not 3 equal groups"),
        (Rule(QKV, (Q, K, V), ("q_rows", 4, 4)), "need 'q_rows'"),
        (Rule("norm", "model.norm.weight", transpose=True), "too few dims"),
    ],
)
def test_a_rule_must_fit_its_tensors(hf, rule, message):
    with pytest.raises(MismatchError, match=message):
        imported(hf, Conversion(rules=[rule]))


def test_mistakes_in_yaml_name_the_key(tmp_path):
    for text, message in [("rules: [{name: w, hf: a, transpos: true}]", "'transpose'"), ("rules: [{name: w}]", "hf")]:
        (tmp_path / "rules.yaml").write_text(text)
        with pytest.raises(InvalidArgumentError, match=message):
            load_rules(tmp_path / "rules.yaml")
