"""Checkpoints that real jobs save, with ranks as threads, and ways to harm them."""

import json
import shutil

import numpy as np

from mindformers_ckpt import Checkpointer, open_checkpoint
from tests.support import paths
from tests.support.oracle import unique
from tests.support.ranks import run_ranks
from tests.support.tensors import sharded

DATA = paths.DATA / "mindformers"
FOREIGN = sorted(path.name for path in DATA.iterdir() if path.is_dir())
TRACKER = "latest_checkpointed_iteration.txt"
LAYER = {
    "self_attention.linear_qkv.weight": (24, 8),
    "self_attention.linear_proj.weight": (8, 8),
    "mlp.experts.weight1": (4, 8, 6),
    "input_layernorm.weight": (8,),
}
QKV = "decoder.layers.0.self_attention.linear_qkv.weight"


def model(layers=4):
    """Whole weights and optimizer state."""
    shapes = {f"decoder.layers.{n}.{kind}": shape for n in range(layers) for kind, shape in LAYER.items()}
    shapes |= {"embedding.word_embeddings.weight": (16, 8), "output_layer.weight": (16, 8)}
    weights = {name: unique(name, shape) for name, shape in shapes.items()}
    moments = {f"adam_m.{name}": unique(f"adam_m.{name}", shape) for name, shape in shapes.items()}
    return weights, moments | {"global_step": np.array([7], np.int64)}


def save_whole(root, weights, moments=None, step=7, **options):
    with Checkpointer(root) as ckpt:
        ckpt.save(step, weights, moments, blocking=True, **options)
    return root


def save_on_four_ranks(root, *, extra=lambda rank: {"run": "x"}, own=lambda rank: {}, **options):
    """Two stages, each of two ranks that cut matrices along their first dim and both hold the vectors."""

    def body(group):
        stage = group.rank // 2

        def local(wholes):
            return {
                name: sharded(
                    name,
                    whole,
                    (2,),
                    (0 if whole.ndim > 1 else -1,) + (-1,) * (whole.ndim - 1),
                    (2 * stage, 2 * stage + 1),
                    group.rank,
                )
                for name, whole in wholes.items()
                if stage == any(part in name for part in ("layers.2", "layers.3", "output_layer"))
            }

        weights, moments = map(local, model())
        with Checkpointer(root, group=group, **options) as ckpt:
            ckpt.save(
                7, weights | own(group.rank), moments, consumed_samples=60, global_batch_size=8, extra=extra(group.rank)
            )

    run_ranks(4, body)
    return root


def everything(path):
    reader = open_checkpoint(path)
    return {name: reader.read(name) for name in reader.names()}


def assert_holds(path, wholes):
    stored = everything(path)
    assert sorted(stored) == sorted(wholes)
    for name, whole in wholes.items():
        np.testing.assert_array_equal(stored[name], whole, err_msg=name, strict=True)


def foreign_root(root, *steps, tracked=None):
    for step in steps:
        folder = shutil.copytree(DATA / "pp2_tp2" / "iteration_00000100", root / f"iteration_{step:08d}")
        common = json.loads((folder / "common.json").read_text())
        (folder / "common.json").write_text(json.dumps(common | {"global_step": step}))
    (root / TRACKER).write_text(str(tracked or steps[-1]))
    return root


def flip(path, offset=-1):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def file_in(root, pattern, step=7):
    return min((root / f"iteration_{step:08d}").glob(pattern))
