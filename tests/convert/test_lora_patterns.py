"""Which adapter gets which key of `alpha_pattern`, against the rule that PEFT documents."""

import re

from hypothesis import given
from hypothesis import strategies as st

from mindformers_ckpt.convert.adapters.options import LoraOptions, without_idle_patterns

LAYERS = st.lists(st.sampled_from(["a", "b", "1", "11", "a_b"]), min_size=1, max_size=4).map(".".join)
KEYS = LAYERS | st.sampled_from(["a..", ".", "a|1", r"1\.b", "^a.*", "weight"])


@given(st.lists(LAYERS, min_size=1, unique=True), st.lists(KEYS, unique=True))
def test_the_first_key_that_matches_the_end_of_a_name_sets_its_alpha(layers, keys):
    ranks, pattern = {f"{layer}.weight": 2 for layer in layers}, {key: 2.0 + n for n, key in enumerate(keys)}

    def expected(layer):
        ends = ((key, name) for key in keys for name in (layer, f"{layer}.weight"))
        return next((pattern[key] for key, name in ends if re.fullmatch(rf"(.*\.)?({key})", name)), 1.0)

    used = without_idle_patterns({"alpha_pattern": pattern}, ranks)["alpha_pattern"]
    assert LoraOptions(1.0, used).alphas(ranks) == {f"{layer}.weight": expected(layer) for layer in layers}
