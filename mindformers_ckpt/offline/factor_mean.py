"""How far the product of two averaged LoRA factors is from the mean of their products, which is what a layer adds."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from mindformers_ckpt.convert.wrappers import is_adapter
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.dtypes import Array

_MOST_ERROR = 0.05  # neighbours in one run stay below this, whereas unrelated adapters have about 0.7
_PROBES = 64  # products are compared by what they make of this many random inputs, so none is ever formed
_FIRST_FACTOR = re.compile(r"(.*lora_(?:embedding_)?)([aA])((?:\..*)?)")


def check_factors(ranked: Sequence[tuple[Source, float]], weights: Collection[str], rank: int | None) -> float:
    """Return the largest relative error among the adapters in `weights`, and raise if it is too large.

    The exact mean has the sum of the adapters' ranks, so no pair of factors in the model's shapes can hold it.
    """
    worst = 0.0
    for a, b in _pairs(weights):
        with np.errstate(all="ignore"):  # the mean reports values that are not finite
            error = _error(ranked, a, b, rank)
        if error > _MOST_ERROR:
            raise MismatchError(
                f"{a!r} and {b!r} both differ so much between the checkpoints that the product of their means is "
                f"{error:.0%} off the mean of their products. Choose checkpoints that are closer together, or export "
                "each with export_hf and merge_lora=True, and give those folders as `steps`",
                tensor=a,
            )
        worst = max(worst, error)
    return worst


def _pairs(weights: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in sorted(weights):
        if is_adapter(name) and (found := _FIRST_FACTOR.fullmatch(name)):
            partner = found[1] + {"a": "b", "A": "B"}[found[2]] + found[3]
            if partner in weights:
                yield name, partner


def _error(ranked: Sequence[tuple[Source, float]], a: str, b: str, rank: int | None) -> float:
    mean_left = mean_right = exact = np.zeros(())
    for source, share in ranked:
        if (factors := _factors(source, a, b, rank)) is None:
            return 0.0
        left, right = factors
        right = right @ np.random.default_rng(0).standard_normal((right.shape[-1], _PROBES), np.float32)
        mean_left, mean_right = mean_left + share * left, mean_right + share * right
        exact = exact + share * (left @ right)
    distance = np.linalg.norm(mean_left @ mean_right - exact)
    return float(distance / np.linalg.norm(exact)) if distance else 0.0


def _factors(source: Source, a: str, b: str, rank: int | None) -> tuple[Array, Array] | None:
    """The factors as matrices or stacks of them, the left one first. None if their shapes give no product."""
    first, second = (source.read(name, rank=rank).astype(np.float32) for name in (a, b))
    if min(first.ndim, second.ndim) < 2 or not (first.size and second.size):
        return None
    if ".lora_" in a:  # a convolution's have further dims, for its kernel
        first, second = first.reshape(len(first), -1), second.reshape(len(second), -1)
    orders = [
        (left, right)
        for left, right in ((second, first), (first, second))  # experts are stored transposed
        if left.shape[-1] == right.shape[-2] and left.shape[:-2] == right.shape[:-2]
    ]
    return min(orders, key=lambda order: order[0].shape[-1], default=None)
