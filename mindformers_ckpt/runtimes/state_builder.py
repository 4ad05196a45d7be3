"""Describing a rank's tensors as shards. After this, the library never sees a DTensor."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from mindformers_ckpt.convert.naming.live import ModelRecorder
from mindformers_ckpt.convert.naming.record import RECORD_KEY
from mindformers_ckpt.engine.extra import encode_extra
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import Duplicate, LocalState, StoredState
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE, OPTIMIZER_STATE, PLACEHOLDER
from mindformers_ckpt.formats.values import are_scalars
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER
from mindformers_ckpt.runtimes.conventions import CONVENTIONS
from mindformers_ckpt.runtimes.geometry import in_group
from mindformers_ckpt.runtimes.like_weights import Described, FactoredMoment, as_stored, inherited
from mindformers_ckpt.runtimes.marks import NO_MARKS, Marks
from mindformers_ckpt.runtimes.masters import Masters
from mindformers_ckpt.runtimes.moving_averages import copies_of_weights, without_copies
from mindformers_ckpt.runtimes.runtime import (
    Collected,
    Follows,
    Inspected,
    NamedTensors,
    Runtime,
    Shortcut,
    Traits,
    framework_of,
    runtime_of,
)
from mindformers_ckpt.runtimes.shard_table import ShardTable
from mindformers_ckpt.runtimes.value_shards import ValueShards

_NOTES = "_mindformers_ckpt_notes"


class _Job(NamedTuple):
    """The arguments of one save or load."""

    runtime: Runtime
    stages: Any
    optimizer: Any
    extra: Mapping[str, Any]
    for_load: bool


class StateBuilder:
    """Looks at every tensor each time, but builds the shard records only when something has changed."""

    def __init__(self, rank: int, scratch: Iterable[str] = (), job_ranks: tuple[int, ...] | None = None) -> None:
        """`rank` counts within the group that saves. If that is a subgroup, `job_ranks` are its ranks in the job."""
        self.notes: dict[str, Any] = {}  # for every save, besides those that the tensors carry
        self.lora_config: Mapping[str, Any] = {}  # the caller's word for a model that PEFT has not wrapped
        self._rank, self._job_ranks = rank, job_ranks
        self._recorder = ModelRecorder()
        self._scratch = names.SCRATCH.union(scratch)
        self._shortcut: Shortcut | None = None
        self._key: object = None  # all that the table was built from
        self._table = ShardTable(rank, self._scratch)

    def state(self, stages: Any, optimizer: Any = None, *, for_load: bool = False, extra: Any = None) -> LocalState:
        """Describe what a save or a load has been given. An `extra` that is no mapping is the caller's to refuse."""
        runtime = runtime_of(stages, optimizer)
        is_usable = isinstance(extra, Mapping) and all(isinstance(key, str) for key in extra)
        job = _Job(runtime, stages, optimizer, extra if is_usable else {}, for_load)
        for value in job.extra.values() if for_load else ():
            holders = value if isinstance(value, list | tuple) else [value]
            for holder in () if are_scalars(holders) else holders:
                runtime.note_configuration(holder)
        return self._state(job, None, None)

    def _state(self, job: _Job, stored: StoredState | None, masters: Masters | None) -> LocalState:
        runtime, for_load = job.runtime, job.for_load
        collected, (traits, tensors) = self._to_load(job, stored) if for_load else self._to_save(job)
        parts = list(collected.parts)

        def add(more: list[NamedTensors]) -> None:
            inspected = self._in_group(_inspected(job, more))
            parts.extend(more)
            traits.extend(inspected.traits)
            tensors.extend(inspected.tensors)

        copies = copies_of_weights(runtime, job.extra, collected.parts, stored)
        add(list(copies.values()))
        in_values = ValueShards(runtime, collected, traits, self._rank, self._job_ranks)
        encoded = {} if for_load else _encoded_values(job, collected, copies, in_values)
        if in_values.named.names:
            add([in_values.named])
        finishes = self._follow_weights(runtime, parts, collected.follows, traits, tensors, for_load, stored)
        has_inherited = for_load and any(one[3].is_inherited for one in traits)
        adapts = for_load and (collected.adapts or bool(copies) or has_inherited)
        if stored and has_inherited:
            traits = [as_stored(one, stored) for one in traits]
        key = [(part.role, part.are_buffers, len(part.names)) for part in parts], traits, adapts, collected.idle
        if key != self._key:
            self._key = None
            self._table = ShardTable(self._rank, self._scratch, adapts=adapts, idle=collected.idle)
            self._table.fill(runtime, parts, traits)
            self._key = key
        if for_load and masters is None:
            masters = Masters(runtime, collected.weight_copies())

        table = self._table
        shards, model_notes = table.shards, partial(self._recorder.notes, job.stages, table.shards)

        def after_load(report: LoadReport) -> None:
            for name in finishes.keys() & report.loaded if finishes else ():
                finishes[name]()
            collected.after_load(report)
            if masters:
                masters.refresh(report, shards)

        duplicates = [Duplicate(index, tensors[position], origins) for index, position, origins in table.duplicates]
        state = LocalState(
            shards,
            [tensors[position] for position in table.firsts] if duplicates else tensors,
            runtime.transfer_for(tensors),
            duplicates,
            has_optimizer=any(part.role == OPTIMIZER for part in collected.parts),
            notes=self.notes | _notes_of(job, parts) | ({} if for_load else model_notes()),
            model_notes=model_notes,
            extra=encoded,
            extra_as_tensors=copies.keys(),
            extra_tensors=in_values,
            own_values=collected.own_values,
            asks_objects=collected.asks_objects,
            has_hidden_generators=collected.has_hidden_generators,
            runtime=runtime.name,
            conventions=CONVENTIONS,
            detached=collected.detached,
            rate_origins=collected.rate_origins,
            after_load=after_load,
            optimizers=collected.optimizers,
            belongs_to_framework=lambda value: framework_of(value.__class__) is not None,
        )
        if adapts or (for_load and runtime.creates_state_lazily):
            state.fitted_to = lambda stored: self._state(job, stored, masters)
        return state

    def _to_load(self, job: _Job, stored: StoredState | None) -> tuple[Collected, Inspected]:
        collected = job.runtime.collect(
            job.stages, job.optimizer, for_load=True, stored=stored and without_copies(stored)
        )
        return collected, self._in_group(_inspected(job, collected.parts))

    def _to_save(self, job: _Job) -> tuple[Collected, Inspected]:
        if self._shortcut and (found := self._shortcut.follow(job.stages, job.optimizer)):
            return found
        self._shortcut = None
        collected = job.runtime.collect(job.stages, job.optimizer, for_load=False)
        inspected = self._in_group(_inspected(job, collected.parts))
        self._shortcut = job.runtime.shortcut(job.stages, job.optimizer, collected, inspected)
        return collected, inspected

    def _in_group(self, inspected: Inspected) -> Inspected:
        if not self._job_ranks:
            return inspected
        traits, moved = inspected.traits, dict[Marks, Marks]()
        for name, _, _, marks, _ in traits:
            if marks not in moved:
                moved[marks] = in_group(name, marks, self._job_ranks)
        return inspected._replace(traits=[(*one[:3], moved[one[3]], one[4]) for one in traits])

    def _follow_weights(
        self,
        runtime: Runtime,
        parts: list[NamedTensors],
        follows: dict[int, Follows],
        traits: list[Traits],
        tensors: list[Any],
        for_load: bool,
        stored: StoredState | None,
    ) -> dict[str, Callable[[], None]]:
        """Change the `traits` and `tensors` of those that follow a weight. Return what a load has to do for each."""
        if not (follows or (runtime.records_clones and any(one[3] is not NO_MARKS for one in traits))):
            return {}
        given = [tensor for part in parts for tensor in part.tensors]
        marked = {id(tensor): tensor for tensor, own in zip(given, traits, strict=True) if own[3] is not NO_MARKS}
        # An optimizer's own clones follow by their names.
        others = [part.tensors for part in parts if marked and (part.role == MODEL or part.are_buffers)]
        if unmarked := {id(tensor) for own in others for tensor in own} - marked.keys():
            clones = runtime.clones_among(list(marked.values()))
            follows = {key: Follows(id(clones[key])) for key in unmarked & clones.keys()} | follows
        positions = {id(tensor): position for position, tensor in enumerate(given)} if follows else {}
        finishes = {}
        for position, tensor in enumerate(given if follows else ()):
            if (link := follows.get(id(tensor))) is None:
                continue
            (name, shape, dtype, marks, trainable), weight = traits[position], traits[positions[link.weight]]
            if link.reduced_dim is None:
                if shape == weight[1]:
                    traits[position] = name, shape, dtype, inherited(marks, weight[3]), trainable
                continue
            own = Described(traits[position], tensors[position])
            moment = FactoredMoment(own, weight, link.reduced_dim, self._rank, runtime.transfer)
            own = moment.to_load(stored) if stored else moment.as_one_mean() if for_load else moment.to_save()
            traits[position], tensors[position] = own.traits, own.tensor
            if own.finish:
                finishes[name] = own.finish
        return finishes


def _inspected(job: _Job, parts: list[NamedTensors]) -> Inspected:
    names = list(chain.from_iterable(part.names for part in parts))
    tensors = list(chain.from_iterable(part.tensors for part in parts))
    return job.runtime.inspect_all(names, tensors, job.for_load)


def attach_notes(stages: Any, notes: dict[str, Any]) -> None:
    """The rules of an import stay with the weights, so that whichever call saves them records those too.

    Earlier notes remain, since a later load may fill only some of the weights, such as the adapters.
    """
    for weights in runtime_of(stages).weights_of(stages) if notes else ():
        for tensor in weights:
            if hasattr(tensor, "__dict__"):
                vars(tensor)[_NOTES] = vars(tensor).get(_NOTES, {}) | notes


def _notes_of(job: _Job, parts: list[NamedTensors]) -> dict[str, Any]:
    """What `attach_notes` has left with the weights."""
    groups = job.runtime.weights_of(job.stages) if job.runtime.has_stand_ins else (part.tensors for part in parts)
    firsts = (first for weights in groups for first in islice(weights, 1))
    return {key: note for first in firsts for key, note in getattr(first, _NOTES, {}).items()}


def _encoded_values(job: _Job, collected: Collected, copies: Iterable[str], shards: ValueShards) -> dict[str, bytes]:
    """The user's `extra` and the job's own values. Those of an earlier step, handed on in `extra`, are left out."""
    values = {key: value for key, value in job.extra.items() if key not in (RECORD_KEY, MODULE_STATE, OPTIMIZER_STATE)}
    values |= dict.fromkeys(copies, PLACEHOLDER)
    values |= {key: own.current for key, own in collected.own_values.items() if own.current}
    return encode_extra(values, job.runtime.transfer, shards.name_of)
