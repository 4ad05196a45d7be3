"""Where `Model.train` stands in its dataset, and how a resume finds that place again."""

import logging
import secrets
from typing import Any

import msgspec
from msgspec import Struct

from mindformers_ckpt.engine.collectives import from_first_rank, gather, gather_with, share, together
from mindformers_ckpt.engine.extra import encode_host_generators, restore_host_generators
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError

logger = logging.getLogger("mindformers_ckpt")

_COLUMNS = 8  # of a batch, that are compared
_SEED_STRIDE = 1009  # between ranks, whose data workers count on from their seed
_ADVICE = "To carry on although this epoch may repeat or skip samples, pass check_data=False to for_model_train."


class Record(Struct, kw_only=True):
    """The place in the data, as a step stores it. All ranks have the same, so it loads on any number of them."""

    passes: int  # over the dataset, that are complete
    batch: int  # the number taken from the next one
    epoch_offset: int = 0  # from `initial_epoch`, which counts epochs without passing over the data
    batches: int  # in one pass
    global_batch_size: int
    shards: int
    ranks: int
    seed: int | None = None  # rank 0's
    is_seed_drawn: bool = False
    generators: list[bytes] = []  # each rank's at the start of the run, or one for all, if Python orders the samples
    digests: list[int] = []  # of the last batch's columns, summed over the ranks


class DataPosition:
    """Follows one run through its dataset. `run` is the runtime's view of that run."""

    def __init__(self, run: Any, group: Group, *, check_data: bool) -> None:
        self._run, self._pipeline, self._group, self._check_data = run, run.pipeline, group, check_data
        self._stored: Record | None = None
        self._is_fresh = True
        self._last_batch: Any = ()
        pipeline = self._pipeline
        sizes = {name: getattr(pipeline, name) for name in ("batches", "global_batch_size", "shards")}
        self._now = Record(passes=0, batch=0, ranks=group.size, **sizes)
        self._move_to(pipeline.first_batch)
        self.epoch_length: int = run.sink_size or pipeline.batches  # in steps

    @property
    def epochs_done(self) -> int:
        return self._now.epoch_offset + (self._index // self.epoch_length if self._run.sink_size else self._now.passes)

    @property
    def steps_into_epoch(self) -> int:
        return self._index % self.epoch_length if self._run.sink_size else self._now.batch

    @property
    def _index(self) -> int:
        return self._now.passes * self._now.batches + self._now.batch

    def restore(self, record: dict[str, Any] | None, samples: int) -> None:
        """A checkpoint that another loop has saved has no record, and is placed by its count of `samples`."""
        now, self._is_fresh = self._now, False
        if record is None:
            self._move_to(samples // now.global_batch_size)
            if now.batch and self._pipeline.is_shuffled and self._pipeline.seed is None:
                self._doubt("the checkpoint records no seed for this epoch's shuffle. Set the one that its run had.")
            return
        try:
            old = self._stored = msgspec.convert(record, Record)
        except msgspec.ValidationError as error:
            raise MismatchError(f"the checkpoint's place in the data cannot be read: {error}") from None
        now.batch, remainder = divmod(old.batch * old.global_batch_size, now.global_batch_size)
        now.passes, now.epoch_offset = old.passes, old.epoch_offset
        if remainder:
            self._doubt(
                f"the checkpoint is {old.batch * old.global_batch_size} samples into an epoch, which is no whole "
                f"number of batches of {now.global_batch_size}. Finish it with batches of {old.global_batch_size}."
            )
        if now.batch >= now.batches:
            self._move_to((now.passes + 1) * now.batches)

    def skip(self, samples: int) -> None:
        unit = self._now.global_batch_size * (self._run.sink_size or 1)
        if samples % unit:
            raise InvalidArgumentError(
                f"skipped_samples asks for {samples} more samples to be skipped, but this loop can only skip a "
                f"multiple of {unit}"
            )
        self._move_to(self._index + samples // self._now.global_batch_size)
        if self._stored:
            self._stored.digests = []

    def count_epochs_from(self, initial_epoch: int) -> None:
        if self._is_fresh:
            self._now.epoch_offset = initial_epoch - self._pipeline.first_batch // self.epoch_length

    def seek(self, epochs: int) -> None:
        """Collective. Start the pipeline here, for as many more epochs."""
        now, pipeline, index = self._now, self._pipeline, self._index
        self._settle_randomness()
        if index and pipeline.is_replayed:
            logger.info("Reading the data again up to batch %d, since this pipeline cannot skip to it", index)
        if self._run.sink_size:
            together(self._group, self._seek_sink)
            return
        old = self._stored
        compares = self._check_data and now.batch and old and old.global_batch_size == now.global_batch_size
        if not (compares and old and any(old.digests)):
            together(self._group, lambda: self._seek_unseen(epochs))
            return
        self._last_batch, table = gather_with(self._group, lambda: self._read_again(index - 1, epochs), _COLUMNS)
        # Ranks that read the same shard each add its rows.
        pairs = zip(old.digests, table.sum(axis=0).tolist(), strict=False)
        replicas, old_replicas = max(1, now.ranks // now.shards), max(1, old.ranks // old.shards)
        if not any(stored and (stored * replicas - own * old_replicas) % 2**64 == 0 for stored, own in pairs):
            self._doubt(
                f"batch {now.batch} of this epoch is not the one that the checkpoint was last trained on. The samples, "
                "their seed or their shards have changed, or the pipeline draws from a generator that is not seeded."
            )

    def advance(self, steps: int) -> None:
        self._last_batch = self._run.batch
        self._now.batch += steps
        if self._run.sink_size:
            self._move_to(self._index)

    def end_epoch(self) -> None:
        """A generator need not yield as many batches in each pass as it did when it was counted."""
        if not self._run.sink_size and (self._now.batch >= self._now.batches or not self._run.is_stopping):
            self._move_to((self._now.passes + 1) * self._now.batches)

    def record(self) -> dict[str, Any]:
        """Collective. Return what a save stores of this position."""
        table = gather(self._group, lambda: self._run.digests(self._last_batch, _COLUMNS), _COLUMNS)
        return msgspec.structs.asdict(self._now) | {"digests": table.sum(axis=0).tolist()}

    def _move_to(self, index: int) -> None:
        self._now.passes, self._now.batch = divmod(index, self._now.batches)

    def _read_again(self, index: int, epochs: int) -> tuple[Any, list[int]]:
        batch = next(self._pipeline.start_at(index, self._now.passes + epochs), ())
        return batch, self._run.digests(batch, _COLUMNS)

    def _seek_unseen(self, epochs: int) -> None:
        self._check_unchanged()
        self._pipeline.start_at(self._index, self._now.passes + epochs)

    def _seek_sink(self) -> None:
        if into := self.steps_into_epoch:
            raise MismatchError(
                f"sink mode starts only at a multiple of sink_size, but the data is at batch {self._index}, which is "
                f"{into} past one. Use a sink_size that divides {self._index}, or dataset_sink_mode=False."
            )
        self._check_unchanged()
        self._pipeline.start_sink_at(self._index)

    def _settle_randomness(self) -> None:
        """A shuffle can only be repeated if it has a seed. Ranks that had none each get their own."""
        now, old, pipeline, group = self._now, self._stored, self._pipeline, self._group
        now.seed = from_first_rank(group, lambda: pipeline.seed, int | None)  # type: ignore[arg-type]
        if now.seed is None:
            drawn = from_first_rank(group, lambda: secrets.randbits(32), int)
            now.seed = old.seed if old and old.seed is not None else drawn
            now.is_seed_drawn = old.is_seed_drawn if old else True
            pipeline.set_seed((now.seed + _SEED_STRIDE * group.rank * now.is_seed_drawn) % 2**32)
        elif old and old.seed == now.seed:
            now.is_seed_drawn = old.is_seed_drawn
        if old and old.generators and pipeline.replays_python:
            now.generators = old.generators
            restore_host_generators(old.generators[group.rank % len(old.generators)])
        elif pipeline.replays_python:
            blobs, by_rank = share(group, lambda: [encode_host_generators()])
            now.generators = blobs if len(blobs) == 1 else [blobs[own[0]] for own in by_rank]

    def _check_unchanged(self) -> None:
        """Compare the settings, where there is no batch to compare. Another batch size alone keeps the order."""
        old, now = self._stored, self._now
        if not (old and now.batch):
            return
        sizes = [one.batches * one.global_batch_size for one in (old, now)]
        is_resized = abs(sizes[0] - sizes[1]) >= max(old.global_batch_size, now.global_batch_size)
        changes = {"seed": old.seed != now.seed, "number of shards": old.shards != now.shards, "size": is_resized}
        for what, differs in changes.items():
            if differs:
                self._doubt(f"the dataset's {what} has changed in the middle of an epoch. Change it between epochs.")

    def _doubt(self, reason: str) -> None:
        if self._check_data:
            raise MismatchError(f"the data cannot carry on where it was: {reason} {_ADVICE}")
