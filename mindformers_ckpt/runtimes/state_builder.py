"""Describing a rank's tensors as shards. After this, the library never sees a DTensor."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import repeat
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.naming.live import ModelRecorder
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.save.savable import name_clash
from mindformers_ckpt.engine.state import Duplicate, LocalState, StoredState
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.formats.native.reader import RESERVED
from mindformers_ckpt.formats.tensor_file.header import METADATA
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Shard
from mindformers_ckpt.runtimes.conventions import CONVENTIONS
from mindformers_ckpt.runtimes.geometry import Geometry, geometry_of, in_group
from mindformers_ckpt.runtimes.like_weights import Described, FactoredMoment, as_stored, inherited
from mindformers_ckpt.runtimes.marks import NO_MARKS, Marks
from mindformers_ckpt.runtimes.moving_averages import copies_of_weights, without_copies
from mindformers_ckpt.runtimes.runtime import Follows, NamedTensors, Runtime, Traits, framework_of, runtime_of

_NOTES = "_mindformers_ckpt_notes"


class StateBuilder:
    """Looks at every tensor each time, but builds the shard records only when something has changed."""

    def __init__(self, rank: int, scratch: Iterable[str] = (), job_ranks: tuple[int, ...] | None = None) -> None:
        """`rank` counts within the group that saves. If that is a subgroup, `job_ranks` are its ranks in the job."""
        self.notes: dict[str, Any] = {}  # for every save, besides those that the tensors carry
        self.lora_config: Mapping[str, Any] = {}  # the caller's word for a model that PEFT has not wrapped
        self._rank, self._job_ranks = rank, job_ranks
        self._recorder = ModelRecorder()
        self._scratch = names.SCRATCH.union(scratch)
        self._key: object = None  # all that the shards below were built from
        self._shards: list[Shard] = []
        self._firsts: list[int] = []
        self._duplicates: list[tuple[int, int, tuple[str, str]]] = []

    def state(
        self,
        stages: Any,
        optimizer: Any = None,
        *,
        for_load: bool = False,
        extra: Any = None,
        stored: StoredState | None = None,
    ) -> LocalState:
        runtime = runtime_of(stages, optimizer)
        for value in extra.values() if for_load and isinstance(extra, Mapping) else ():
            for holder in value if isinstance(value, list | tuple) else [value]:
                runtime.note_configuration(holder)
        collected = runtime.collect(stages, optimizer, for_load=for_load, stored=stored and without_copies(stored))
        has_optimizer = any(part.role == OPTIMIZER for part in collected.parts)
        copies = copies_of_weights(runtime, extra, collected.parts, stored) if isinstance(extra, Mapping) else {}
        parts = [*collected.parts, *copies.values()]
        pairs = [pair for part in parts for pair in map(runtime.inspect, part.names, part.tensors, repeat(for_load))]
        traits, tensors = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if self._job_ranks:
            traits = [(*one[:3], in_group(one[0], one[3], self._job_ranks), one[4]) for one in traits]
        finishes = self._follow_weights(runtime, parts, collected.follows, traits, tensors, for_load, stored)
        adapts = for_load and (collected.adapts or bool(copies) or any(one[3].is_inherited for one in traits))
        if stored:
            traits = [as_stored(one, stored) for one in traits]
        if (key := ([(part.role, part.are_buffers, len(part.names)) for part in parts], traits, adapts)) != self._key:
            self._key = None
            self._describe(runtime, parts, traits, adapts)
            self._key = key

        def after_load(report: LoadReport) -> None:
            for name in finishes.keys() & report.loaded if finishes else ():
                finishes[name]()
            collected.after_load(report)

        duplicates = [Duplicate(index, tensors[position], origins) for index, position, origins in self._duplicates]
        notes = {k: v for part in parts for first in part.tensors[:1] for k, v in getattr(first, _NOTES, {}).items()}
        state = LocalState(
            self._shards,
            [tensors[position] for position in self._firsts] if duplicates else tensors,
            runtime.transfer_for(tensors),
            duplicates,
            has_optimizer=has_optimizer,
            notes=self.notes | notes | self._recorder.notes(stages, self._shards),
            extra_as_tensors=copies.keys(),
            runtime=runtime.name,
            conventions=CONVENTIONS,
            detached=collected.detached,
            rate_origins=collected.rate_origins,
            after_load=after_load,
            belongs_to_framework=lambda value: framework_of(value.__class__) is not None,
        )
        if adapts or (for_load and runtime.creates_state_lazily):
            state.fitted_to = lambda stored: self.state(stages, optimizer, for_load=True, extra=extra, stored=stored)
        return state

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

    def _describe(self, runtime: Runtime, parts: list[NamedTensors], traits: list[Traits], adapts: bool) -> None:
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


def attach_notes(stages: Any, notes: dict[str, Any]) -> None:
    """The rules of an import stay with the weights, so that whichever call saves them records those too.

    Earlier notes remain, since a later load may fill only some of the weights, such as the adapters.
    """
    for part in runtime_of(stages).collect(stages, None, for_load=True).parts if notes else ():
        for tensor in part.tensors:
            if hasattr(tensor, "__dict__"):
                vars(tensor)[_NOTES] = vars(tensor).get(_NOTES, {}) | notes


def _may_follow_its_weight(name: str) -> bool:
    """A setting or a counter can have the shape of its weight only by chance."""
    return not (CONVENTIONS.is_setting(name) or CONVENTIONS.is_counter(name))
