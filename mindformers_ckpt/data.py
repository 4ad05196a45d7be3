"""Carrying on through the data from a count of samples, whatever the world size and batch size are now."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import TypeVar

import numpy as np

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.layout.dtypes import Array

_T = TypeVar("_T")


def batch_indices(
    dataset_size: int,
    global_batch_size: int,
    consumed_samples: int = 0,
    *,
    skipped_samples: int = 0,
    dp_rank: int = 0,
    dp_size: int = 1,
    seed: int | None = None,
) -> Iterator[Array]:
    """This data-parallel rank's sample indices for each step, without end.

    They start after the samples that were consumed and those that were skipped. Epochs follow each other with no
    sample dropped. With a `seed`, each has its own shuffle.
    """
    whole_number("dataset_size", dataset_size, least=1)
    position = _position(consumed_samples, skipped_samples, dp_rank, dp_size)
    if whole_number("global_batch_size", global_batch_size, least=1) % dp_size:
        raise InvalidArgumentError(f"global_batch_size {global_batch_size} does not divide among {dp_size} ranks")

    def batches() -> Iterator[Array]:
        first_epoch, start = divmod(position, dataset_size)
        waiting = np.empty(0, np.int64)
        for epoch in count(first_epoch):
            # RandomState, because NumPy promises that its streams never change.
            order = (
                np.arange(dataset_size)
                if seed is None
                else np.random.RandomState([seed, epoch]).permutation(dataset_size)
            )
            waiting = np.concatenate([waiting, order[start if epoch == first_epoch else 0 :]])
            while len(waiting) >= global_batch_size:
                yield waiting[dp_rank:global_batch_size:dp_size].copy()
                waiting = waiting[global_batch_size:]

    return batches()


def skip_samples(
    samples: Iterable[_T], consumed_samples: int, *, skipped_samples: int = 0, dp_rank: int = 0, dp_size: int = 1
) -> Iterator[_T]:
    """This data-parallel rank's share of a stream of all ranks' samples, after those consumed or skipped."""
    return islice(samples, _position(consumed_samples, skipped_samples, dp_rank, dp_size) + dp_rank, None, dp_size)


def _position(consumed_samples: int, skipped_samples: int, dp_rank: int, dp_size: int) -> int:
    if whole_number("dp_rank", dp_rank) >= whole_number("dp_size", dp_size, least=1):
        raise InvalidArgumentError(f"dp_rank {dp_rank} is not below dp_size {dp_size}")
    return whole_number("consumed_samples", consumed_samples) + whole_number("skipped_samples", skipped_samples)
