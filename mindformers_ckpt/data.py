"""Carrying on through the data from a count of samples, whatever the world size and batch size are now."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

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
) -> Iterator[NDArray[np.int64]]:
    """Yield this data-parallel rank's sample indices for each step, without end. No sample is dropped between epochs.

    Args:
        dataset_size: The samples in one epoch.
        global_batch_size: The samples in one step, over all ranks.
        consumed_samples: The samples that the run has trained on. The indices start after these and the skipped ones.
        skipped_samples: The samples that it has passed over.
        dp_rank: This rank's place among the data-parallel ranks.
        dp_size: The number of data-parallel ranks.
        seed: Shuffle each epoch in an order of its own, which follows from this seed.

    Raises:
        InvalidArgumentError: The batch does not divide among the ranks.

    Example:
        >>> next(batch_indices(100, 4, consumed_samples=8, dp_rank=1, dp_size=2)).tolist()
        [9, 11]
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
    """Yield this data-parallel rank's samples from a stream, starting where the run has stopped.

    Args:
        samples: All ranks' samples, from the start of the run.
        consumed_samples: As for `batch_indices`.
        skipped_samples: As for `batch_indices`.
        dp_rank: As for `batch_indices`.
        dp_size: As for `batch_indices`.

    Example:
        >>> list(skip_samples("abcdef", 2, dp_rank=1, dp_size=2))
        ['d', 'f']
    """
    return islice(samples, _position(consumed_samples, skipped_samples, dp_rank, dp_size) + dp_rank, None, dp_size)


def _position(consumed_samples: int, skipped_samples: int, dp_rank: int, dp_size: int) -> int:
    if whole_number("dp_rank", dp_rank) >= whole_number("dp_size", dp_size, least=1):
        raise InvalidArgumentError(f"dp_rank {dp_rank} is not below dp_size {dp_size}")
    return whole_number("consumed_samples", consumed_samples) + whole_number("skipped_samples", skipped_samples)
