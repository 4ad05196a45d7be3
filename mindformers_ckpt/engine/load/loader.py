"""Loading one step into all of a job's ranks: check everything, then read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.convert.recorded import import_notes
from mindformers_ckpt.engine.collectives import agree, from_first_rank, share, together
from mindformers_ckpt.engine.extra import restore_random_state
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.half_loaded import note_half_loaded, note_loaded
from mindformers_ckpt.engine.load.broadcasting import Relay
from mindformers_ckpt.engine.load.candidates import Candidates, latest_only, with_fallbacks
from mindformers_ckpt.engine.load.filling import fill, fill_twins
from mindformers_ckpt.engine.load.matching import Match, match
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.load.rates import RateOrigin, Rates
from mindformers_ckpt.engine.load.report import LoadReport, log_surprises
from mindformers_ckpt.engine.load.restoring import Restorer
from mindformers_ckpt.engine.load.sources import native_part, open_source
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.visibility import Sighting, await_files, sight
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, MismatchError, some_of
from mindformers_ckpt.formats.identity import StepIdentity
from mindformers_ckpt.formats.native.manifest import Base, Summary
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.values import decode_value
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.layout.merge import describe, merge
from mindformers_ckpt.layout.names import STEP_COUNTER, is_learning_rate
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.store.filesystem import FileSystem


@dataclass
class LoadRequest:
    path: Path
    state: LocalState
    options: LoadOptions
    base: Path | None = None  # where the base of a trainable-only step is now
    resuming: bool = False  # the job is the whole model, and gets its random state back
    may_be_empty: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict)
    global_batch_size: int | None = None  # from now on
    step: int | None = None  # to carry on from, in place of the stored one
    rates: Mapping[str, RateOrigin] = field(default_factory=dict)  # those that the job may have configured anew

    def __post_init__(self) -> None:
        if self.global_batch_size is not None:
            self.global_batch_size = whole_number("global_batch_size", self.global_batch_size, least=1)
        if self.step is not None:
            self.step = whole_number("global_step", self.step)
        if not isinstance(self.extra, Mapping) or not all(isinstance(key, str) for key in self.extra):
            raise InvalidArgumentError("extra must be a mapping whose keys are text")
        if self.options.weights_only and (keys := [key for key in self.extra if self.options.selects(f"extra.{key}")]):
            raise InvalidArgumentError(f"weights_only=True loads no extra, so {some_of(keys)} would not be restored")


@dataclass
class _Checked:
    source: Source
    matches: dict[str, Match]
    report: LoadReport
    notes: dict[str, Any]
    random_state: bytes | None = None
    restore_extra: Callable[[], dict[str, Any]] = dict
    rates_carrying_on: set[str] = field(default_factory=set)


class Loader:
    """Construction and `load` are collective. `load` may be tried on one step after another."""

    def __init__(self, fs: FileSystem, group: Group, collect: Callable[[], LoadRequest]) -> None:
        self.fs = fs
        self.group = group
        blobs, by_rank = share(group, lambda: self._introduce(collect()))
        self.candidates = msgspec.msgpack.decode(blobs[by_rank[0].pop()], type=Candidates)
        self._rates = Rates(self.request.state, self.request.rates)
        self._state, self._options = self._rates.state_with_stand_ins(), self.request.options
        self._job = merge(blobs, by_rank)
        self._configured_rates = self._learning_rates()
        self.base: Base | None = None  # of the step loaded, if it is trainable-only
        self.notes: dict[str, Any] = {}  # what later saves of these weights have to record
        self.touched: set[str] = set()  # names that a failed load may have overwritten
        self.continued: tuple[Path, Summary | None] | None = None  # the step loaded, unless only weights were

    def find_candidates(self) -> Candidates:
        """The steps to try, as this rank sees them."""
        request = self.request
        if not request.resuming:
            return latest_only(self.fs, request.path)
        ignored = [request.base] if request.base else []
        return with_fallbacks(self.fs, request.path, may_be_empty=request.may_be_empty, ignored=ignored)

    def load(self, candidate: str) -> LoadReport:
        checked = self._check_everywhere(candidate)
        matches, report = checked.matches, checked.report
        if stale := sorted(self.touched.difference(matches)):
            raise MismatchError(f"{report.path} lacks {some_of(stale)}, which a damaged newer step has overwritten.")
        self.touched.update(matches)
        group, state, budget = self.group, self._state, self._options.memory_budget
        relay = Relay(self._job, state, matches, group) if self._options.balanced else None
        try:
            if relay:  # nothing is passed on until every reader has succeeded
                together(group, lambda: fill(state, checked.source, relay.to_read, group.rank, budget))
            together(group, lambda: self._complete(checked, relay))
        except BaseException:
            note_half_loaded(self.request.state, matches)
            raise
        note_loaded(self.request.state, matches)
        self.touched.clear()
        self.notes = checked.notes
        if not self._options.weights_only and (self.request.resuming or state.has_optimizer):
            native = native_part(checked.source)
            self.base = native.manifest.summary.progress.base if native else None
            self.continued = report.path, native.manifest.summary if native else None
        log_surprises(report, group.rank, resuming=self.request.resuming)
        return report

    def explain(self, error: CheckpointError) -> CheckpointError:
        """Say so if the failure came after parameters had been written to."""
        if not self.touched:
            return error
        explained = type(error)(f"{str(error).rstrip('.')}. The parameters are now undefined.")
        explained.__cause__ = error.__cause__
        return explained

    def _introduce(self, request: LoadRequest) -> list[bytes]:
        """The rank's description. Rank 0 adds the steps to try, which saves a meeting."""
        self.request = request
        if self.group.rank:
            return describe(request.state.shards)
        return [*describe(request.state.shards), msgspec.msgpack.encode(self.find_candidates())]

    def _check_everywhere(self, candidate: str) -> _Checked:
        folder, seen = self.request.path / candidate, self.candidates.first
        if candidate != self.candidates.folders[0]:
            seen = from_first_rank(self.group, lambda: sight(self.fs, folder), Sighting)

        def check() -> tuple[_Checked, list[int]]:
            await_files(self.fs, folder, seen)
            packings = {tensor.name: tensor.packing for tensor in self._job.tensors if tensor.packing}
            with StepIdentity(self.fs, folder).unless_pruned():
                source = open_source(
                    self.fs,
                    folder,
                    self.request.base,
                    check_base=self.group.rank == 0,
                    rules=self._options.rules,
                    packing_of=lambda stored: packings.get(self._options.renamed(stored)),
                )
            checked = self._check(source)
            native = native_part(checked.source)
            identity = native.manifest.summary.attempt if native else checked.source.step
            choices = identity, checked.report.step, self._options.balanced, list(checked.matches)
            return checked, [xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(choices))]

        complaint = "sees another checkpoint than rank 0, or has other options or another batch size"
        return agree(self.group, check, 1, complaint)[0]

    def _check(self, source: Source) -> _Checked:
        request, options, group = self.request, self._options, self.group
        wants_optimizer = not options.weights_only and any(t.role == OPTIMIZER for t in self._job.tensors)
        # Damage comes first: a step that is damaged should be passed over even if it would not have fitted.
        source.check_files(optimizer=wants_optimizer, part=group.rank, parts=group.size)
        notes = import_notes(source, options.rules, options.renamed)
        is_own_run = request.may_be_empty and not options.weights_only  # only the job's own root may be empty
        matches, report = match(self._job, source, options, whole_model=request.resuming, same_model=is_own_run)
        report.divergence = source.divergence
        checked = _Checked(source, matches, report, notes)
        checked.rates_carrying_on = self._rates.carrying_on(source, matches, group.rank)
        if options.weights_only:
            report.step, report.consumed_samples, report.skipped_samples = 0, 0, 0
        elif request.resuming:
            report.step = self._next_step(source)
            checked.restore_extra = self._plan_extra(source, report)
            checked.random_state = source.random_state_blob(group.rank) if report.same_layout else None
        elif request.step is not None:
            report.step = request.step
        return checked

    def _next_step(self, source: Source) -> int:
        """Samples are the truth: after a change of batch size, the step follows from them."""
        if source.step is None:
            raise MismatchError(f"{source.path} records no step, so it cannot be resumed; pass weights_only=True")
        batch_size = self.request.global_batch_size
        if batch_size is None or batch_size == source.global_batch_size or source.consumed_samples is None:
            return source.step
        return source.consumed_samples // batch_size

    def _plan_extra(self, source: Source, report: LoadReport) -> Callable[[], dict[str, Any]]:
        def is_selected(key: str) -> bool:
            return self._options.selects(f"extra.{key}")

        if not report.same_layout and (keys := sorted(filter(is_selected, source.differing_extra))):
            raise MismatchError(
                f"the saved values of extra {some_of(keys)} differ between ranks, so they load only on the layout that "
                f"saved them (or pass exclude='extra.{keys[0]}')"
            )
        blobs = source.extra_blobs(self.group.rank, is_selected)
        options, transfer = self._options, self._state.transfer
        given = {key: value for key, value in self.request.extra.items() if is_selected(key)}
        restorer = Restorer(transfer, strict=options.strict, cast=options.cast)
        restore = restorer.plan(
            given, {key: decode_value(blob, key, transfer.to_tensor) for key, blob in blobs.items()}
        )
        if (absent := restorer.missing_keys) and options.strict and source.job is not None:
            raise MismatchError(
                f"{source.path} has no state for extra {some_of(absent)} (see `exclude` and strict=False)"
            )
        report.missing += [f"extra.{key}" for key in absent] + restorer.missing_parts
        return restore

    def _complete(self, checked: _Checked, relay: Relay | None) -> None:
        report = checked.report
        if relay:
            relay.pass_on(self._options.memory_budget)
        else:
            fill(
                self._state,
                checked.source,
                checked.matches,
                self.group.rank,
                self._options.memory_budget,
                self._job.replicated(),
            )
        fill_twins(self._state, checked.matches)
        if not self._options.weights_only:
            self._align_counter(report, is_loaded=STEP_COUNTER in checked.matches)
        rates = self._learning_rates()
        report.learning_rates = {n: (old, rates[n]) for n, old in self._configured_rates.items() if old != rates[n]}
        self._rates.apply(checked.rates_carrying_on, report)
        report.extra = {**self.request.extra, **checked.restore_extra()}
        if checked.random_state:
            restore_random_state(checked.random_state, self._state.transfer)
            report.rng_restored = True
        report.bytes_read = checked.source.bytes_read

    def _align_counter(self, report: LoadReport, *, is_loaded: bool) -> None:
        """Keep the optimizer's counter, which drives the schedule, as far from the step as it was when saved."""
        state = self._state
        index = state.indexes.get(STEP_COUNTER)
        if index is None or report.step is None or state.shards[index].role != OPTIMIZER:
            return
        if is_loaded and report.saved_step not in (None, report.step):
            counter = state.read(index) + (report.step - (report.saved_step or 0))
        elif not is_loaded and STEP_COUNTER in report.missing:
            counter = np.full(state.shards[index].box.shape, report.step)
            report.missing.remove(STEP_COUNTER)
        else:
            return
        tensors = [state.tensors[index], *(twin.tensor for twin in state.twins if twin.index == index)]
        state.transfer.copy_in(tensors, [np.array(counter, DTYPES[state.shards[index].dtype].numpy)] * len(tensors))

    def _learning_rates(self) -> dict[str, Any]:
        """Those passed as bare tensors, with no optimizer around them. They are loaded like any other tensor."""
        shards = [(index, s) for index, s in enumerate(self._state.shards) if s.name not in self.request.rates]
        rates = [(index, shard) for index, shard in shards if shard.role == OPTIMIZER and is_learning_rate(shard.name)]
        return {shard.name: self._state.read(index).squeeze().tolist() for index, shard in rates}
