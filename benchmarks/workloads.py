"""What gets saved. Used in the peers' environment too, so it imports only NumPy and ml_dtypes."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

BITS = {"float32": np.uint32, "bfloat16": np.uint16}


class Spec(NamedTuple):
    name: str
    shape: tuple
    dtype: str
    layer: int
    is_state: bool = False
    tp_dim: int | None = None

    @property
    def nbytes(self):
        return int(np.prod(self.shape)) * np.dtype(BITS[self.dtype]).itemsize


def transformer(gigabytes, mixed=False, layers=8):
    """Weights and Adam state; with `mixed`, bfloat16 weights and their float32 masters."""
    hidden = max(1, round((gigabytes * 1e9 / (14 if mixed else 12) / (12 * layers + 16)) ** 0.5 / 8)) * 8
    weights = [("embedding.weight", (8 * hidden, hidden), 0, 0), ("output.weight", (8 * hidden, hidden), layers - 1, 0)]
    for layer in range(layers):
        shapes = {"qkv": ((3, 1), 0), "proj": ((1, 1), 1), "fc1": ((4, 1), 0), "fc2": ((1, 4), 1), "norm": ((1,), None)}
        for kind, (shape, tp_dim) in shapes.items():
            weights.append((f"layers.{layer}.{kind}.weight", tuple(n * hidden for n in shape), layer, tp_dim))
    return [
        Spec(prefix + name, shape, "bfloat16" if mixed and not prefix else "float32", layer, bool(prefix), tp_dim)
        for prefix in ["", "adam_m.", "adam_v."] + ["main_param."] * mixed
        for name, shape, layer, tp_dim in weights
    ]


def experts(count):
    """Tensors of 16 KB."""
    return [Spec(f"layers.{n // 250}.experts.{n % 250}.weight", (64, 64), "float32", n // 250) for n in range(count)]


def parse(text):
    """`large:GB`, `mixed:GB` or `small:COUNT`; `large` and `mixed` may end in `:LAYERS`."""
    kind, size, *layers = text.split(":")
    return experts(int(size)) if kind == "small" else transformer(float(size), kind == "mixed", *map(int, layers))


_NOISE = np.random.default_rng(0).standard_normal(4_000_037, np.float32)


def values(spec, number):
    """Incompressible, and different for each tensor."""
    size = int(np.prod(spec.shape))
    start = number * 7919 % (len(_NOISE) // 2)
    flat = np.resize(_NOISE[start : start + size], size)
    return flat.reshape(spec.shape).astype(ml_dtypes.bfloat16 if spec.dtype == "bfloat16" else np.float32, copy=False)


def local_part(spec, layers, pp, tp, rank):
    """The slices that a rank of a PP x TP layout holds, or None."""
    stage, column = divmod(rank, tp)
    if spec.layer * pp // layers != stage:
        return None
    return tuple(
        slice(column * length // tp, (column + 1) * length // tp) if dim == spec.tp_dim else slice(0, length)
        for dim, length in enumerate(spec.shape)
    )
