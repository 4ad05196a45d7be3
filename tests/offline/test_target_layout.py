import pytest

from mindformers_ckpt import InvalidArgumentError
from mindformers_ckpt.config.target_layout import LayoutRule, TargetLayout, load_target_layout

BARE = 'pp: 2\ntp: 4\nlayers_per_stage: ["0-2", 3]\nrules:\n  - match: "*.w"\n    split: {tp: 1}\n'
SECTION = "model: {name: x}\ntarget_layout:\n" + "".join(f"  {line}\n" for line in BARE.splitlines())


def load(tmp_path, text):
    (tmp_path / "layout.yaml").write_bytes(text.encode())
    return load_target_layout(tmp_path / "layout.yaml")


@pytest.mark.parametrize(
    "text", [BARE, SECTION, "\ufeff" + BARE.replace("\n", "\r\n"), BARE.replace("4", '"4"').replace("1", "'1'")]
)
def test_a_layout_as_users_save_it(tmp_path, text):
    expected = TargetLayout(pp=2, tp=4, layers_per_stage=("0-2", 3), rules=(LayoutRule("*.w", {"tp": 1}),))
    assert load(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "states no layout"),
        ("target_layout:\n  pp: 2\ntp: 2", "`tp` belongs under"),
        ("TP: 2", "nearest valid one is 'tp'"),
        ("pp: 0", "pp must be a whole number"),
        ("pp: 1000\nfsdp: 1000", "the limit is"),
        ("tp: 4\nep: 3", "must divide"),
        ("pp: 2\nlayers_per_stage: ['0-3']", "has 1 entries"),
        ("pp: 2\nlayers_per_stage: ['0-3', '3']", "layer 3 twice"),
        ("layers_per_stage: ['0-999999999']", "ascending ranges below"),
        ("rules: [{match: a}]", "needs `split` or `stage`"),
        ("rules: [{match: a, stage: 1}]", "names stage 1"),
        ("rules: [{match: a, split: {dp: 0}}]", "'dp'"),
        ("rules: [{match: a, split: {tp: 0, ep: 0}}]", "not by both"),
    ],
)
def test_a_wrong_layout_is_refused_with_its_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(InvalidArgumentError, match=message) as raised:
        load(tmp_path, text)
    assert "layout.yaml" in str(raised.value)
