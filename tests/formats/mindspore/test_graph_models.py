"""MindFormers' own models, from graph mode to PyNative."""

import numpy as np
import pytest

from mindformers_ckpt import Box, offline, open_checkpoint
from tests.compat.wheels import run_inside
from tests.formats.mindspore.writing import save_ranks, write_strategy
from tests.support.oracle import unique


@pytest.mark.slow
def test_the_pynative_trainer_carries_on_from_graph_mode(tmp_path):
    results = run_inside("2.1.0", "graph_mode", tmp_path)("carry_on")
    assert results.keys() == {"qwen3", "deepseek", "deepseek_unjoined"}
    for step, tensors, wrong in results.values():
        assert (step, wrong) == (2, []) and tensors > 50


def test_experts_that_ranks_have_cut_anywhere(tmp_path):
    """Eight ranks hold half an expert each, and count their own tokens."""
    mlp, experts = "decoder.layers.0.mlp", unique("experts", (4, 6, 5))
    name, dummy = f"{mlp}.experts.weight1", np.zeros(1, "float32")
    ranks = [
        {name: rows, f"muon_m.{name}": -rows, f"adam_m.{name}": dummy, f"{mlp}.router.expert_load": rows[0]}
        | {f"{mlp}.router.weight": unique("router", (4, 6))}
        for rows in np.split(experts.reshape(24, 5), 8)
    ]
    save_ranks(tmp_path, ranks)
    write_strategy(tmp_path / "strategy.ckpt", dict.fromkeys([name, f"muon_m.{name}"], ([8], [0, -1], {})))
    reader, box = open_checkpoint(tmp_path), Box((1, 2, 1), (3, 3, 2))
    assert reader.names() == [name, f"{mlp}.router.weight", f"muon_m.{name}"]
    np.testing.assert_array_equal(reader.read(name), experts)
    np.testing.assert_array_equal(reader.read(f"muon_m.{name}", box), -experts[box.slices])
    assert offline.inspect(tmp_path).tensors[0].fragments == (8, 1, 1)
