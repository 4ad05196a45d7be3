"""Describing a rank's tensors as shards. After this, the library never sees a DTensor."""

from collections.abc import Callable, Container, Iterable, Mapping
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from mindformers_ckpt.convert.naming.live import ModelRecorder
from mindformers_ckpt.convert.naming.record import RECORD_KEY
from mindformers_ckpt.engine.extra import encode_extra
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.save.savable import name_clash
from mindformers_ckpt.engine.state import Duplicate, LocalState, StoredState
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE, OPTIMIZER_STATE, PLACEHOLDER
from mindformers_ckpt.formats.native.reader import RESERVED
from mindformers_ckpt.formats.tensor_file.header import METADATA
from mindformers_ckpt.formats.values import are_scalars
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Shard
from mindformers_ckpt.runtimes.conventions import CONVENTIONS
from mindformers_ckpt.runtimes.geometry import Geometry, geometry_of, in_group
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
        self._key: object = None  # all that the shards below were built from
        self._shards: list[Shard] = []
        self._firsts: list[int] = []
        self._duplicates: list[tuple[int, int, tuple[str, str]]] = []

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
        adapts = for_load and (collected.adapts or bool(copies) or any(one[3].is_inherited for one in traits))
        if stored:
            traits = [as_stored(one, stored) for one in traits]
        key = [(part.role, part.are_buffers, len(part.names)) for part in parts], traits, adapts, collected.idle
        if key != self._key:
            self._key = None
            self._describe(runtime, parts, traits, adapts, collected.idle)
            self._key = key
        if for_load and masters is None:
            masters = Masters(runtime, collected.weight_copies())

        def after_load(report: LoadReport) -> None:
            for name in finishes.keys() & report.loaded if finishes else ():
                finishes[name]()
            collected.after_load(report)
            if masters:
                masters.refresh(report, state)

        duplicates = [Duplicate(index, tensors[position], origins) for index, position, origins in self._duplicates]
        state = LocalState(
            self._shards,
            [tensors[position] for position in self._firsts] if duplicates else tensors,
            runtime.transfer_for(tensors),
            duplicates,
            has_optimizer=any(part.role == OPTIMIZER for part in collected.parts),
            notes=self.notes | _notes_of(job, parts) | self._recorder.notes(job.stages, self._shards),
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

    def _describe(
        self, runtime: Runtime, parts: list[NamedTensors], traits: list[Traits], adapts: bool, idle: Container[str]
    ) -> None:
        @cache  # once for all tensors that are alike
        def geometry(local_shape: Shape, dtype: Any, marks: Marks) -> Geometry:
            return geometry_of(tuple(local_shape), runtime.dtype_name(dtype), marks, self._rank)

        shards: list[Shard] = []
        self._firsts, self._duplicates = [], []
        first_seen: dict[str, tuple[int, str]] = {}
        marked_weights: dict[str, tuple[Shape, Marks]] = {}
        weights: set[str] = set()
        everything = zip((part for part in parts for _ in part.names), traits, strict=True)
        for position, (part, (name, local_shape, dtype, marks, trainable)) in enumerate(everything):
            if not (isinstance(name, str) and name and name.isprintable()) or name.startswith((RESERVED, METADATA)):
                message = f"{name!r} in {part.origin} cannot be the name of a tensor"
                raise InvalidArgumentError(message, tensor=str(name))
            if part.role == OPTIMIZER and marked_weights and _may_follow_its_weight(name):
                weight_shape, weight_marks = marked_weights.get(names.weight_of(name, weights) or "", (None, NO_MARKS))
                weight_global_shape = weight_marks.global_shape or weight_shape
                if local_shape == weight_shape or (marks.flat_range and marks.global_shape == weight_global_shape):
                    marks = inherited(marks, weight_marks)
            try:
                dtype_name, shape, box, placement, flat_order = geometry(local_shape, dtype, marks)
            except LayoutError as error:
                raise LayoutError(f"{name!r} in {part.origin}: {error}", tensor=name) from None
            shard = Shard(
                name,
                dtype_name,
                shape,
                box,
                part.role,
                placement,
                marks.packing,
                scratch=names.leaf(name) in self._scratch,
                buffer=part.are_buffers,
                trainable=trainable,
                adapts=adapts,
                flat_order=flat_order,
                idle=name in idle,
            )
            if part.role != OPTIMIZER:
                weights.add(name)
                if marks is not NO_MARKS:
                    marked_weights[name] = box.shape, marks
            index, origin = first_seen.setdefault(name, (len(shards), part.origin))
            if index == len(shards):
                shards.append(shard)
                self._firsts.append(position)
            elif replace(shard, trainable=shards[index].trainable) == shards[index]:
                self._duplicates.append((index, position, (origin, part.origin)))
            else:
                raise name_clash(name, (origin, part.origin))
        self._shards = shards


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


def _may_follow_its_weight(name: str) -> bool:
    """A setting or a counter can have the shape of its weight only by chance."""
    return not (CONVENTIONS.is_setting(name) or CONVENTIONS.is_counter(name))
