"""A tiny job whose every value says which save it came from."""

import json

import numpy as np
import xxhash

from mindformers_ckpt import Checkpointer


def state(value, rank=0, size=64):
    """Stages and optimizer. Each rank has weights of its own, and one that all share."""
    weights = {f"layers.{rank}.w": np.full(size, value, np.float32), "shared": np.full(8, value, np.float32)}
    return weights, {f"adam_m.{name}": weight.copy() for name, weight in weights.items()}


def save(ckpt, step, value=None, **options):
    value = step if value is None else value
    return ckpt.save(step, *state(value, ckpt.group.rank), extra={"value": value}, **options)


def resume(ckpt, **options):
    """The report, once it is known that everything came from one save."""
    weights, moments = state(-1, ckpt.group.rank)
    report = ckpt.resume(weights, moments, **options)
    if report:
        assert all((array == report.extra["value"]).all() for array in (weights | moments).values())
    return report


def write_steps(root, *steps, **options):
    with Checkpointer(root, **options) as ckpt:
        resume(ckpt)
        for step in steps:
            save(ckpt, step)


def resumed(root, **options):
    with Checkpointer(root) as ckpt:
        return resume(ckpt, **options)


def steps_in(root):
    return sorted(int(path.name.split("_")[1]) for path in root.glob("iteration_*"))


def folder(root, step):
    return root / f"iteration_{step:08d}"


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and path.name != "lock"}


def edit_manifest(step_folder, edit):
    """As a hostile or faulty writer would: with a checksum that matches."""
    path = step_folder / "manifest.json"
    envelope = json.loads(path.read_bytes())
    edit(envelope["body"])
    envelope["digest"] = xxhash.xxh3_64_hexdigest(json.dumps(envelope["body"]).encode())
    path.write_text(json.dumps(envelope))
