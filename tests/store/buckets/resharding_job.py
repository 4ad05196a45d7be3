"""Under msrun with four ranks: PP2 x TP2 is saved to the URL given, and resumed by stage and by rows."""

import sys

import numpy as np
from mindspore import communication

from mindformers_ckpt import Checkpointer
from tests.support.oracle import oracle_slice, unique
from tests.support.tensors import cell_of, raw_bytes, sharded

LAYERS, SHAPE = 4, (1024, 256)


def build(pp, tp, is_filled):
    """This rank's weights and moments, and what each of them should hold."""
    rank = communication.get_rank()
    stage, params, expected = rank // tp, {}, {}
    layout = (tp,), (0, -1), tuple(range(stage * tp, (stage + 1) * tp)), rank
    for layer in range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp):
        for name in (f"layers.{layer}.weight", f"adam_m.layers.{layer}.weight"):
            whole = np.asarray(unique(name, SHAPE), np.float32)
            params[name], expected[name] = sharded(name, whole * is_filled, *layout), oracle_slice(whole, *layout)
    parts = ([p for name, p in params.items() if name.startswith("adam") == wanted] for wanted in (False, True))
    return *map(cell_of, parts), params, expected


if __name__ == "__main__":
    communication.init("mccl")
    with Checkpointer(sys.argv[1]) as ckpt:
        ckpt.save(1, *build(2, 2, is_filled=True)[:2])
        for pp, tp in ((4, 1), (1, 4)):
            stages, optimizer, params, expected = build(pp, tp, is_filled=False)
            assert ckpt.resume(stages, optimizer).step == 1
            assert all(raw_bytes(params[name]) == values.tobytes() for name, values in expected.items())
            print(f"\nverified pp{pp}-tp{tp} {sum(values.nbytes for values in expected.values())}", flush=True)
