"""Loading one step into all of a job's ranks: check everything, then read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import xxhash

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.convert.adapters.live import check_same_scale
from mindformers_ckpt.convert.recorded import LORA_KEY, import_notes
from mindformers_ckpt.convert.wrappers import is_adapter
from mindformers_ckpt.engine.collectives import Together, agree, from_first_rank, share
from mindformers_ckpt.engine.deferred import Deferred
from mindformers_ckpt.engine.extra import restore_random_state
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.half_loaded import note_half_loaded, note_loaded
from mindformers_ckpt.engine.load.broadcasting import BalancedLoad
from mindformers_ckpt.engine.load.filling import fill, fill_duplicates
from mindformers_ckpt.engine.load.matching import Match, match
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.load.rates import Rates, align_counters
from mindformers_ckpt.engine.load.report import LoadReport, log_surprises
from mindformers_ckpt.engine.load.shared_tensors import check_shared_tensors
from mindformers_ckpt.engine.load.sources import native_part, open_for_job
from mindformers_ckpt.engine.load.stored_values import StoredValues
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.visibility import SeenFiles, await_files, seen_files
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, some_of
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.identity import StepIdentity
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.merge import JobLayout, describe, merge
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.store.location import Location


@dataclass
class LoadRequest:
    path: Location
    state: LocalState
    options: LoadOptions
    base: Location | None = None  # where the base of a trainable-only step is now
    resuming: bool = False  # the job is the whole model, and gets its random state back
    may_be_empty: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict)
    global_batch_size: int | None = None  # from now on
    step: int | None = None  # to carry on from, in place of the stored one
    lora_config: Mapping[str, Any] | None = None  # the model's own, if it is known

    @property
    def needs_optimizer(self) -> bool:
        """Whether a step without optimizer state is to be passed over for an older one that has it."""
        options = self.options
        is_wanted = self.state.has_optimizer and not options.weights_only and options.weights is None
        return is_wanted and (self.resuming or options.strict)

    def __post_init__(self) -> None:
        if self.global_batch_size is not None:
            self.global_batch_size = whole_number("global_batch_size", self.global_batch_size, least=1)
        if self.step is not None:
            self.step = whole_number("global_step", self.step)
        if not isinstance(self.extra, Mapping) or not all(isinstance(key, str) for key in self.extra):
            raise InvalidArgumentError("extra must be a mapping whose keys are text")
        if self.resuming and self.options.weights is not None and not self.options.weights_only:
            raise InvalidArgumentError(
                f"weights={self.options.weights!r} loads no training state; pass weights_only=True"
            )
        if self.options.weights_only and (keys := [key for key in self.extra if self.options.selects(f"extra.{key}")]):
            raise InvalidArgumentError(f"weights_only=True loads no extra, so {some_of(keys)} would not be restored")


class Checked(NamedTuple):
    """A step that is known to fit on every rank, and how it is to be loaded. No tensor has been touched yet."""

    source: Source
    matches: dict[str, Match]
    report: LoadReport
    notes: dict[str, Any]
    rates_carrying_on: set[str]
    restore_extra: Callable[[], dict[str, Any]] = dict
    random_state: bytes | None = None
    asks_objects: bool = False  # on some rank


class Loaded(NamedTuple):
    """The result of a load, with what later saves have to know of it."""

    report: LoadReport
    notes: dict[str, Any]  # how the weights were imported, which later saves of them record
    continues_run: bool  # the optimizer was loaded too, so the next save is a child of this step
    summary: Summary | None  # None unless the step is one of ours


class Loader:
    """Loads steps into one job, on the training thread.

    Call `check`, then `fill` with its result. Both are collective, and may be tried on one step after another.

    Attributes:
        needs_optimizer: Whether any rank needs a step that has optimizer state.
        overwritten: The tensors that a `fill` has begun to write to. A later step has to cover them.
    """

    def __init__(self, group: Group, request: LoadRequest, job: JobLayout, *, needs_optimizer: bool) -> None:
        self.group, self.request, self.needs_optimizer = group, request, needs_optimizer
        self.overwritten: set[str] = set()
        self._job, self._options = job, request.options
        self._adapts = job.adapts or request.state.fitted_to is not None  # the same on all ranks
        self._use(request.state)

    def check(self, folder: Location, seen: SeenFiles | None) -> Checked:
        """Find out whether a step fits on every rank. `seen` is what rank 0 saw of it, if that is known."""
        first_rank_saw = seen or from_first_rank(self.group, lambda: seen_files(folder), SeenFiles)

        source, outcome = None, Deferred[tuple[Checked, list[int]]]()
        if self._adapts:
            self._use(self.request.state)  # frees the room that was made for a step that then failed
            with (description := Deferred[list[bytes]]()):
                source = self._open(folder, first_rank_saw)
                description.set(self._fit_to(source))
            self._job = merge(*share(self.group, description.get))
        with outcome:
            checked = self._check(source or self._open(folder, first_rank_saw))
            native = native_part(checked.source)
            identity = native.manifest.summary.attempt if native else checked.source.step
            choices = identity, checked.report.step, self._options.balanced, list(checked.matches)
            digest = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(choices))
            outcome.set((checked, [digest, self._state.asks_objects]))

        complaint = "sees another checkpoint than rank 0, or has other options or another batch size"
        checked, table = agree(self.group, outcome.get, 2, complaint)
        unmatched = self.overwritten.difference(checked.matches)
        if unmatched and (stale := sorted(unmatched.intersection(t.name for t in self._job.tensors))):
            message = f"{folder} lacks {some_of(stale)}, which a damaged newer step has overwritten."
            raise MismatchError(message, file=folder, tensor=stale[0])
        return checked._replace(asks_objects=bool(table[:, 1].any()))

    def fill(self, checked: Checked) -> Loaded:
        group, state, request, options = self.group, self._state, self.request, self._options
        self.overwritten.update(checked.matches)
        balanced = BalancedLoad(self._job, state, checked.matches, group) if options.balanced else None
        try:
            if balanced:  # nothing is passed on until every reader has succeeded
                with Together(group):
                    fill(state, checked.source, balanced.to_read, group.rank, options.memory_budget)
            with Together(group):
                if balanced:
                    balanced.pass_on(options.memory_budget)
                else:
                    shared = self._job.replicated()
                    fill(state, checked.source, checked.matches, group.rank, options.memory_budget, shared)
                fill_duplicates(state, checked.matches)
                if not checked.asks_objects:
                    self._complete(checked)
            if checked.asks_objects:  # their own loading code may be collective, so all ranks run it or none
                with Together(group):
                    self._complete(checked)
        except BaseException:
            note_half_loaded(request.state, checked.matches)
            raise
        note_loaded(request.state, checked.matches)
        log_surprises(checked.report, group.rank, resuming=request.resuming)
        native = native_part(checked.source)
        is_own_state = not options.weights_only and options.weights is None
        continues_run = is_own_state and (request.resuming or state.has_optimizer)
        return Loaded(checked.report, checked.notes, continues_run, native.manifest.summary if native else None)

    def _use(self, state: LocalState) -> None:
        self._rates = Rates(state)
        self._state = self._rates.state_with_stand_ins()

    def _fit_to(self, source: Source) -> list[bytes]:
        """Describe the state again, with room for all that the step holds and under the names that it has there."""
        native = native_part(source)
        verbatim = native.tensors if native and native.manifest.version <= 2 else ()
        self._use(self.request.state.fitted(source, self._options, verbatim))
        return describe(self._state.shards)

    def _open(self, folder: Location, first_rank_saw: SeenFiles) -> Source:
        await_files(folder, first_rank_saw)
        with StepIdentity(folder).unless_pruned():
            request, is_first = self.request, self.group.rank == 0
            extra = request.extra if request.resuming else None
            return open_for_job(
                folder,
                request.base,
                self._options,
                self._job,
                self._state,
                check_base=is_first,
                extra=extra,
                lora_config=request.lora_config,
            )

    def _check(self, source: Source) -> Checked:
        request, options, rank = self.request, self._options, self.group.rank
        wants_optimizer = not options.weights_only and any(t.role == OPTIMIZER for t in self._job.tensors)
        # Damage comes first: a step that is damaged should be passed over even if it would not have fitted.
        source.check_files(optimizer=wants_optimizer, part=rank, parts=self.group.size)
        is_own_run = request.may_be_empty and not options.weights_only  # only the job's own root may be empty
        matches, report = match(
            self._job, source, options, self._state, whole_model=request.resuming, same_model=is_own_run
        )
        if source.format == HuggingFaceFolder.format:
            check_shared_tensors(source, self._state, matches)
        report.divergence = source.divergence
        values = StoredValues(source, self._state, options, report, rank)
        values.plan_own_values()
        notes = import_notes(source, options.rules, options.renamed)
        if LORA_KEY in notes and not any(map(is_adapter, matches)):
            del notes[LORA_KEY]  # new adapters may have another scale
        # Where the ranks recorded different scales, the note is only rank 0's.
        if LORA_KEY not in source.differing_extra and not options.excludes(f"extra.{LORA_KEY}"):
            check_same_scale(source.path, notes.get(LORA_KEY, {}), request.lora_config or {})
        checked = Checked(source, matches, report, notes, self._rates.carrying_on(source, matches, rank))
        if source.format == HuggingFaceFolder.format and LORA_KEY in notes:
            checked = checked._replace(restore_extra=lambda: {LORA_KEY: notes[LORA_KEY]})
        if options.weights_only:
            report.step, report.consumed_samples, report.skipped_samples = 0, 0, 0
        elif request.resuming:
            report.step = _next_step(source, request.global_batch_size)
            restore_extra = values.plan_extra(request.extra)
            random_state = source.random_state_blob(rank) if report.same_layout else None
            return checked._replace(restore_extra=restore_extra, random_state=random_state)
        elif request.step is not None:
            report.step = request.step
        return checked

    def _complete(self, checked: Checked) -> None:
        """Restore all but the tensors, which are filled."""
        state, options, (source, matches, report, *_) = self._state, self._options, checked
        if not options.weights_only:
            align_counters(state, source, matches, report)
        self._rates.apply(checked.rates_carrying_on, report)
        state.after_load(report)  # before `extra`, whose schedulers look at their optimizers
        report.extra = {**self.request.extra, **checked.restore_extra()}
        if checked.random_state:
            report.rng_restored = restore_random_state(checked.random_state, state, source.runtime)
        report.bytes_read = source.bytes_read


def _next_step(source: Source, batch_size: int | None) -> int:
    """Samples are the truth: after a change of batch size, the step follows from them."""
    if source.step is None:
        message = f"{source.path} records no step, so it cannot be resumed; pass weights_only=True"
        raise MismatchError(message, file=source.path)
    if batch_size is None or batch_size == source.global_batch_size or source.consumed_samples is None:
        return source.step
    return source.consumed_samples // batch_size
