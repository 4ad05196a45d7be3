"""Starting a `mindspore.dataset` pipeline at any batch, in the order that an uninterrupted run would have had."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, cast

import mindspore as ms
import numpy as np
import xxhash
from mindspore import dataset as ds
from mindspore.dataset.engine import datasets, iterators

from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer

_NO_SEED = 5489  # with this one, MindSpore seeds each operation from the operating system


class Pipeline:
    """A dataset while `Model.train` reads it. `close` undoes the settings that were made here."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._settings, self._start_settings = dataset, ExitStack(), ExitStack()
        self._is_reseeded = False
        sources = list(_sources(dataset))
        self.batches: int = dataset.get_dataset_size()  # in one pass
        self.first_batch: int = dataset.get_init_step()
        self.is_shuffled: bool = dataset.is_shuffled()
        self.shards: int = max(map(_shard_count, sources))
        self.global_batch_size: int = max(1, dataset.get_batch_size()) * self.shards
        # Python code may draw from the global generators. Without fast recovery, transforms are to be repeated too.
        self.replays_python = any(map(_is_ordered_by_python, sources)) or not ds.config.get_fast_recovery()
        # MindSpore's fast way of skipping gives the later passes over a stream of files another order.
        is_indexed = all(isinstance(source, datasets.MappableDataset) for source in sources)
        self.is_replayed = self.replays_python or not is_indexed

    @property
    def seed(self) -> int | None:
        seed: int = ds.config.get_seed()
        return None if seed == _NO_SEED else seed

    def set_seed(self, seed: int) -> None:
        self._settings.callback(_set_seed, ds.config.get_seed())
        _set_seed(seed + (seed == _NO_SEED))
        self._is_reseeded = True

    def start_sink_at(self, batch: int) -> None:
        """Sink mode starts the pipeline only after the first `on_train_epoch_begin`."""
        self._start_settings.callback(self._dataset.set_init_step, self.first_batch)
        self._start_settings.callback(ds.config.set_fast_recovery, ds.config.get_fast_recovery())
        self._dataset.set_init_step(batch)
        ds.config.set_fast_recovery(not self.is_replayed)

    def start_at(self, batch: int, passes: int) -> Iterator[Sequence[Any]]:
        """Outside sink mode, the loop has made its iterator before any callback runs. So that one is built again."""
        alive = (reference() for reference in reversed(iterators.ITERATORS_LIST))
        iterator = next((one for one in alive if getattr(one, "_Iterator__ori_dataset", None) is self._dataset), None)
        if iterator is None:
            raise InvalidArgumentError("Model.train is not reading a mindspore.dataset pipeline that can be moved")
        if batch != self.first_batch or self._is_reseeded:
            self.start_sink_at(batch)
            iterator.stop()
            type(iterator).__init__(iterator, self._dataset, num_epochs=passes, do_copy=iterator._do_copy)
        return cast(Iterator[Sequence[Any]], iterator)

    def note_started(self) -> None:
        """Another iterator over this dataset, as for an evaluation, must not skip too."""
        self._start_settings.close()

    def close(self) -> None:
        self.note_started()
        self._settings.close()


def column_digests(batch: Sequence[Any], count: int) -> list[int]:
    """Digest a batch's first `count` columns. Each digest is a sum over rows, so it adds up over any shards."""
    tensors = [one for one in batch if isinstance(one, ms.Tensor) and one.dtype != ms.string]
    columns = list(map(MindSporeTransfer().to_array, tensors))
    rows = (np.atleast_1d(column) for column in columns[:count] if column is not None)
    digests = [sum(xxhash.xxh3_64_intdigest(row.tobytes()) for row in column) % 2**64 for column in rows]
    return digests + [0] * (count - len(digests))


def _set_seed(seed: int) -> None:
    """MindSpore's call also seeds Python and NumPy, whose generators are the program's."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    ds.config.set_seed(seed)
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def _sources(dataset: Any) -> Iterator[Any]:
    if not dataset.children:
        yield dataset
    for child in dataset.children:
        yield from _sources(child)


def _samplers(source: Any) -> Iterator[Any]:
    sampler = getattr(source, "sampler", None)
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "child_sampler", None)


def _shard_count(source: Any) -> int:
    return max(int(getattr(one, "num_shards", None) or 1) for one in (source, *_samplers(source)))


def _is_ordered_by_python(source: Any) -> bool:
    is_stream = isinstance(source, ds.GeneratorDataset) and not hasattr(source.source, "__getitem__")
    return is_stream or any(isinstance(sampler, ds.Sampler) for sampler in _samplers(source))
