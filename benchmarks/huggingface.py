"""Hugging Face import and export, side by side with a durable file copy and with safetensors.

    python -m benchmarks.huggingface --gigabytes 3 --folder DIR --json OUT

Needs about 4.5 times the model's size on disk. Contenders take turns, after one round to warm them up, and read
from a warm page cache. A write is timed until it is durable.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from mindformers_ckpt import Box, export_hf
from mindformers_ckpt.engine.load.options import DEFAULT_MEMORY_BUDGET
from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.offline.resharding import import_hf
from mindformers_ckpt.store.location import locate

HIDDEN, WIDTH, HEADS, GROUPS, HEAD_SIZE, VOCABULARY, EXPERTS, EXPERT_WIDTH = 2048, 5632, 16, 4, 128, 8192, 8, 768
WAYS = 4  # the shard is one of this many, by TP and by EP
FAMILIES = {"dense": "qwen3", "moe": "qwen3_moe"}
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
NORMS = {
    "input_layernorm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
}


def layer_shapes(kind):
    shapes = {name: (HEAD_SIZE if "attn." in name else HIDDEN,) for name in NORMS.values()}
    for part, heads in {"q": HEADS, "k": GROUPS, "v": GROUPS, "o": HEADS}.items():
        shapes[f"self_attn.{part}_proj"] = heads * HEAD_SIZE, HIDDEN
    mlps = {"mlp": WIDTH} if kind == "dense" else {f"mlp.experts.{e}": EXPERT_WIDTH for e in range(EXPERTS)}
    for mlp, width in mlps.items():
        shapes |= {f"{mlp}.{part}_proj": (width, HIDDEN) for part in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = HIDDEN, width
    return shapes if kind == "dense" else {**shapes, "mlp.gate": (EXPERTS, HIDDEN)}


def write_model(folder, kind, gigabytes):
    """Random bfloat16 weights, eight layers to a file."""
    shapes = layer_shapes(kind)
    layers = max(1, round((gigabytes * 1e9 / 2 - 2 * VOCABULARY * HIDDEN) / sum(map(np.prod, shapes.values()))))
    files = [{"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}]
    for first in range(0, layers, 8):
        numbers = range(first, min(layers, first + 8))
        files.append({f"model.layers.{n}.{name}": shape for n in numbers for name, shape in shapes.items()})
    random = np.random.default_rng(0)
    pool = random.standard_normal(VOCABULARY * HIDDEN + 4096, np.float32).astype(ml_dtypes.bfloat16)
    folder.mkdir()
    weight_map = {}
    for number, held in enumerate(files, 1):
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        tensors = {f"{n}.weight": pool[random.integers(4096) :][: np.prod(s)].reshape(s) for n, s in held.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        sync(folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    config = {
        "model_type": FAMILIES[kind],
        "num_hidden_layers": layers,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": GROUPS,
        "vocab_size": VOCABULARY,
        "num_experts": EXPERTS,
        "moe_intermediate_size": EXPERT_WIDTH,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return sum(file.stat().st_size for file in folder.iterdir())


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def copy_durably(folder, out):
    shutil.copytree(folder, out)
    for path in [*out.iterdir(), out, out.parent]:
        sync(path)


def empty_shard(model):
    """The second rank's boxes, and memory for them."""
    shard = {}
    for name, info in open_source(locate(model)).tensors.items():
        box, dim = Box.whole(info.shape), int("linear_proj" in name or "linear_fc2" in name)
        if len(info.shape) > 1 and "router" not in name:
            box = box.along(dim, info.shape[dim] // WAYS, info.shape[dim] // WAYS)
        shard[name] = box, np.ones(box.shape, ml_dtypes.bfloat16)
    return shard


def shard_with_ours(model, shard):
    """What a rank does in `load_hf_checkpoint`, without meeting the other ranks."""
    open_source(locate(model)).fill(Request(name, box, out) for name, (box, out) in shard.items())


def shard_with_safetensors(model, shard):
    weight_map = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    files = {file: safe_open(model / file, "np") for file in set(weight_map.values())}

    def read(name):
        return files[weight_map[f"{name}.weight"]].get_tensor(f"{name}.weight")

    def whole(name):
        outer = {EMBEDDING: "model.embed_tokens", HEAD: "lm_head", "decoder.final_layernorm.weight": "model.norm"}
        if name in outer:
            return read(outer[name])
        _, _, number, rest = name.removesuffix(".weight").split(".", 3)
        at = f"model.layers.{number}."
        if rest == "self_attention.linear_qkv":
            parts = [read(f"{at}self_attn.{part}_proj").reshape(GROUPS, -1, HIDDEN) for part in "qkv"]
            return np.concatenate(parts, 1).reshape(-1, HIDDEN)
        if rest == "mlp.linear_fc1":
            return np.stack([read(f"{at}mlp.gate_proj"), read(f"{at}mlp.up_proj")], 1).reshape(-1, HIDDEN)
        if rest.startswith("mlp.experts"):
            parts = ("gate", "up") if rest.endswith("1") else ("down",)
            experts = [np.concatenate([read(f"{at}mlp.experts.{e}.{p}_proj") for p in parts]) for e in range(EXPERTS)]
            return np.stack(experts).swapaxes(1, 2)
        plain = {"self_attention.linear_proj": "self_attn.o_proj", "mlp.linear_fc2": "mlp.down_proj"}
        return read(at + {**NORMS, **plain, "mlp.router": "mlp.gate"}[rest])

    for name, (box, out) in shard.items():
        out.view(np.uint16)[...] = whole(name).view(np.uint16)[box.slices]


def median_times(contenders, rounds, out):
    times = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
            shutil.rmtree(out, ignore_errors=True)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def extra_memory(operation, model, checkpoint, out):
    """In a fresh process: the peak above the imports and the destination."""

    def resident(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    shard = empty_shard(model) if operation == "shard" else None
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    if operation == "import":
        import_hf(model, checkpoint)
    elif operation == "export":
        export_hf(checkpoint, out, config_from=model)
    else:
        shard_with_ours(model, shard)
    return resident("VmHWM") - before


def measure_memory(model, checkpoint, out):
    peaks = {}
    for operation in ("import", "export", "shard"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks[operation] = process.submit(extra_memory, operation, model, checkpoint, out).result()
    return peaks


def assert_equal_weights(model, exported):
    original, copy = open_source(locate(model)).inner, open_source(locate(exported)).inner
    assert original.names() == copy.names()
    for name in original.names():
        assert np.array_equal(original.read(name).view(np.uint16), copy.read(name).view(np.uint16)), name


def measure(folder, kind, gigabytes, rounds):
    model, checkpoint, out = folder / "model", folder / "checkpoint", folder / "out"
    result = {}
    for size, share in (("small", 0.25), ("full", 1)):
        shutil.rmtree(model, ignore_errors=True)
        shutil.rmtree(checkpoint, ignore_errors=True)
        result[size] = {"bytes": write_model(model, kind, gigabytes * share)}
        result[size]["extra_memory"] = measure_memory(model, checkpoint, out)
        assert_equal_weights(model, out)
        shutil.rmtree(out)
    ours, theirs = empty_shard(model), empty_shard(model)
    contenders = {
        "copy": lambda: copy_durably(model, out),
        "import": lambda: import_hf(model, out),
        "export": lambda: export_hf(checkpoint, out, config_from=model),
        "shard": lambda: shard_with_ours(model, ours),
        "shard_with_safetensors": lambda: shard_with_safetensors(model, theirs),
    }
    result["seconds"] = median_times(contenders, rounds, out)
    assert all(np.array_equal(ours[name][1].view(np.uint16), theirs[name][1].view(np.uint16)) for name in ours)
    return result


def verdicts(result):
    """Rows of what was measured, the figure, the target, and whether it is met."""
    seconds, small, full = result["seconds"], result["small"], result["full"]
    for name in ("import", "export"):
        ratio = seconds[name] / seconds["copy"]
        figure = f"{seconds[name]:.2f} s / {seconds['copy']:.2f} s = {ratio:.2f}x"
        yield f"{name} / durable copy", figure, "at most 1.5x", ratio <= 1.5
    ratio = seconds["shard_with_safetensors"] / seconds["shard"]
    figure = f"{seconds['shard_with_safetensors']:.2f} s / {seconds['shard']:.2f} s = {ratio:.2f}x"
    yield f"safetensors + fuse + slice / ours, 1 of {WAYS} shards", figure, "at least 2x", ratio >= 2
    for name, peak in full["extra_memory"].items():
        earlier = small["extra_memory"][name]
        figure = (
            f"{earlier >> 20} MiB at {small['bytes'] / 1e9:.1f} GB, {peak >> 20} MiB at {full['bytes'] / 1e9:.1f} GB"
        )
        is_met = peak <= DEFAULT_MEMORY_BUDGET and peak - earlier <= 32 << 20
        yield f"extra memory, {name}", figure, f"at most {DEFAULT_MEMORY_BUDGET >> 20} MiB, within 32 MiB", is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default the system's temporary one")
    parser.add_argument("--json", type=Path, help="where to write the figures")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    arguments = parser.parse_args()
    if arguments.folder:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    results = {}
    print("| Model | Measure | Result | Target | Met |\n|---|---|---|---|---|")
    for kind in arguments.models:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            results[kind] = measure(Path(folder).absolute(), kind, arguments.gigabytes, arguments.rounds)
        for name, figure, target, is_met in verdicts(results[kind]):
            print(f"| {kind} | {name} | {figure} | {target} | {'yes' if is_met else 'NO'} |", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
