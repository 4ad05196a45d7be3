"""Hugging Face folders for tests, written and read by the safetensors library."""

import json
import subprocess
from pathlib import Path

import numpy as np
import safetensors
from safetensors.numpy import save_file

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.store.location import locate
from tests.support.environments import PEERS_PYTHON
from tests.support.oracle import unique

HERE = Path(__file__).parent
LLAMA = {
    "model_type": "llama",
    "vocab_size": 101,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "dtype": "float32",
}
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
QKV, FC1 = "decoder.layers.0.self_attention.linear_qkv.weight", "decoder.layers.0.mlp.linear_fc1.weight"
Q, K, V = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv")
GATE, UP = (f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up"))


def llama_weights():
    """No element is 0, and no two are equal, even across tensors."""
    shapes = {
        "model.embed_tokens.weight": (101, 16),
        "lm_head.weight": (101, 16),
        "model.norm.weight": (16,),
        "model.layers.0.input_layernorm.weight": (16,),
        "model.layers.0.post_attention_layernorm.weight": (16,),
        "model.layers.0.self_attn.o_proj.weight": (16, 16),
        "model.layers.0.mlp.down_proj.weight": (16, 24),
        Q: (16, 16),
        K: (4, 16),
        V: (4, 16),
        GATE: (24, 16),
        UP: (24, 16),
    }
    return {name: unique("", shape) + 2000 * number for number, (name, shape) in enumerate(shapes.items(), 1)}


def write_folder(folder, weights, config=LLAMA, shards=1):
    folder.mkdir(parents=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{n + 1:05d}-of-{shards:05d}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[number % shards] for number, name in enumerate(weights)}
    for file in files:
        save_file({n: np.array(w, order="C") for n, w in weights.items() if weight_map[n] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def stored(folder):
    """Each tensor's dtype, shape and bytes."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: dict(entry) for file in files for name, entry in safetensors.deserialize(file.read_bytes())}


def arrays(folder):
    dtypes = {"F32": "float32", "F16": "float16", "I64": "int64", "BOOL": "bool"}
    return {
        name: np.frombuffer(entry["data"], dtypes[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in stored(folder).items()
    }


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def imported(folder, rules=None):
    source = open_source(locate(folder), rules=rules)
    return {name: source.read(name) for name in source.names()}


def save(root, weights, **options):
    with Checkpointer(root) as ckpt:
        ckpt.save(1, weights, blocking=True, **options)
    return root


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, err_msg=name, strict=True)


def run(command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr[-3000:]


def run_transformers(*arguments):
    run([PEERS_PYTHON, HERE / "peer_families.py", *arguments])


def transformers_logits(scratch, folders):
    run_transformers("logits", scratch / "logits.npz", *folders)
    return list(np.load(scratch / "logits.npz").values())
