"""What the engine knows of a rank's tensors, and how it moves their bytes."""

from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from mindformers_ckpt.engine.conventions import Conventions
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.formats.pytorch.job import OptimizerGroups
from mindformers_ckpt.formats.source import FIRST_COPY, Source, TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import OPTIMIZER, Shard
from mindformers_ckpt.layout.sharding import Sharding

RANGE_ALIGNMENT = 16  # a multiple of every element's size


class OverlappedCopy(Protocol):
    """A copy out of tensors that goes on beside training, and finds out whether they changed under it.

    The training thread calls `begin`. Then either any one thread calls `finish`, after which any may call `wait_for`
    and `is_intact`, or the training thread calls `cancel`.
    """

    def begin(self, tensors: Sequence[Any], buffers: Sequence[Array]) -> None:
        """Start to copy each tensor into its flat byte buffer. Any that cannot be watched is copied at once."""

    def bytes_left(self) -> int:
        """How much `begin` has left for later."""

    def finish(self) -> None:
        """Return once the tensors are free to change."""

    def wait_for(self, count: int) -> None:
        """Return once the first `count` buffers are full. Bytes set aside on a card may come after `finish`."""

    def cancel(self) -> None:
        """Return once nothing touches the tensors or the buffers, however far `begin` or `finish` came."""

    def is_intact(self, number: int) -> bool:
        """Whether the buffer at this position holds what its tensor held at `begin`."""

    def prepare_for_next(self) -> None:
        """After `finish` and on any thread, do slow work that makes the next copy of these tensors begin sooner."""


class Transfer(Protocol):
    """Moves bytes between a framework's tensors and host memory. Host arrays here are contiguous.

    Once a copying method has returned or raised, nothing touches its tensors or its buffers.
    """

    def allocate(self, nbytes: int) -> Array:
        """Bytes, aligned for direct I/O, that tensors can be copied to and from at full speed."""

    def pin(self, memory: Array) -> None:
        """Make a view of the caller's own mapping as fast as what `allocate` gives, where the device can do that."""

    def copy_out(self, tensors: Sequence[Any], buffers: Iterable[Array]) -> None:
        """Copy each tensor into its flat byte buffer."""

    def addresses_of(self, tensors: Sequence[Any]) -> Array:
        """Where each tensor's row-major bytes lie in host memory, to be read or written, or 0 if they do not."""

    def copy_ranges_out(self, tensors: Sequence[Any], starts: Sequence[int], buffers: Iterable[Array]) -> None:
        """Fill each flat byte buffer with its tensor's row-major bytes from the byte offset `start` on.

        A start is a multiple of the element's size, and a range lies within its tensor. A tensor may be listed more
        than once. The buffers may be any memory, though those from `allocate` spare a device's bytes a second copy.
        """

    def overlapped_copy(self) -> OverlappedCopy:
        """Return a copy that has not begun, so that its owner can cancel it wherever an interrupt falls."""

    def copy_in(self, tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
        """Overwrite each tensor with an array of its shape and dtype. The arrays are free on return."""

    def has_values(self, tensor: Any) -> bool:
        """False if reading the tensor would run its initializer, and so draw random numbers."""

    def takes_ranges(self, tensor: Any) -> bool:
        """Whether a tensor that has no `alias` can be overwritten a part at a time."""

    def copy_ranges_in(self, tensors: Sequence[Any], starts: Sequence[int], buffers: Sequence[Array]) -> None:
        """The reverse of `copy_ranges_out`, for whole elements of tensors that `takes_ranges`."""

    def to_array(self, value: Any) -> Array | None:
        """A tensor's values, which may be its own memory; None if `value` is not a tensor."""

    def to_tensor(self, array: Array) -> Any: ...

    def alias(self, tensor: Any) -> Array | None:
        """The tensor's own memory, if writing to it changes the tensor."""

    def storage_id(self, tensor: Any) -> Hashable:
        """Equal for tensors that are the same memory."""

    def stateful(self, value: Any) -> Any:
        """`value` behind `state_dict` and `load_state_dict`, or None if it is a plain value."""

    def random_state(self) -> Any: ...

    def set_random_state(self, state: Any) -> bool:
        """Return whether `state` covered all of the framework's generators."""


@dataclass(frozen=True)
class Duplicate:
    """A second tensor under a name that the rank already has."""

    index: int
    tensor: Any
    origins: tuple[str, str]  # such as "stage 0" and "stage 1"


@dataclass
class RateOrigin:
    """What a runtime knows about where one of an optimizer's rates comes from."""

    configured: list[Array]  # the value when it was first seen, then any other that the optimizer was built with
    is_scheduled: bool = False
    is_known: bool = True  # not if the rate was first seen after training, and the optimizer recalls nothing


class ExtraTensors(Protocol):
    """What a runtime can say about the tensors within values, such as those of `extra`."""

    def is_tensor(self, value: Any) -> bool:
        """Whether this is one of the framework's tensors, sharded or not."""

    def describe(self, name: str, tensor: Any) -> tuple[Shard, Any]:
        """The shard that a tensor is if it is stored under that name, and its local part."""

    def new(self, name: str, info: TensorInfo, sharding: Sharding | None) -> Any:
        """Room for a stored tensor that has no counterpart here, sharded like a weight if one has its shape."""


@dataclass
class OwnValues:
    """What modules or optimizers have besides tensors, by name. A load plans how each is restored, and then does it."""

    current: dict[str, Any] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)  # those that a step may lack without remark
    restore: Callable[[], dict[str, Any]] = dict  # gives the stored values that take the places of current ones


class StoredState(NamedTuple):
    """The tensors that a step holds, under the names that the job would give them."""

    tensors: Mapping[str, TensorInfo]
    is_from_other_runtime: bool
    selects: Callable[[str], bool] = lambda _: True  # whether `include` and `exclude` let a name through
    has_layout: bool = False  # whether it records the job that saved it, as our own steps do
    sharding_of: Callable[[str], Sharding | None] = lambda _: None
    differs: Callable[[str], bool] = lambda _: False  # whether the ranks' copies of a tensor do
    read: Callable[[Sequence[str]], dict[str, Array]] | None = (
        None  # for small records, from which other tensors' room follows
    )
    verbatim: frozenset[str] = frozenset()  # those that were saved as they are in memory, whatever `state_dict` gave


@dataclass
class LocalState:
    """One rank's tensors, as a runtime has found them."""

    shards: Sequence[Shard]  # the same object for as long as nothing in it changes
    tensors: list[Any]
    transfer: Transfer
    duplicates: list[Duplicate] = field(default_factory=list)
    has_optimizer: bool = False
    notes: dict[str, Any] = field(default_factory=dict)  # saved along with `extra`
    model_notes: Callable[[], Mapping[str, Any]] = dict  # for a load: those that describe the model, which is slow
    extra: dict[str, bytes] = field(default_factory=dict)  # for a save, encoded
    extra_as_tensors: Collection[str] = ()  # the keys of `extra` that are copies of the weights, and among the shards
    extra_tensors: ExtraTensors | None = None
    own_values: dict[str, OwnValues] = field(default_factory=dict)  # by their keys in the stored `extra`
    asks_objects: bool = False  # `after_load` runs the job's own code, which may be collective
    has_hidden_generators: bool = False  # which nothing can save
    runtime: str = "numpy"  # the name that a save records
    conventions: Conventions = field(default_factory=Conventions)
    detached: Container[str] = ()  # tensors such as those of a `state_dict`, which may be trained without saying so
    rate_origins: dict[str, RateOrigin] = field(default_factory=dict)  # for a load: the rates that a job configures
    after_load: Callable[[LoadReport], None] = lambda _: None  # called once the tensors are filled
    # The same state, described to suit what a step holds. It is set if optimizers create their state at their first
    # step, or if a shard `adapts`.
    fitted_to: "Callable[[StoredState], LocalState] | None" = None
    optimizers: list[OptimizerGroups] = field(default_factory=list)  # for a load of state that numbers its weights
    belongs_to_framework: Callable[[Any], bool] = lambda _: False  # then another framework's state does not fit it

    @cached_property
    def indexes(self) -> dict[str, int]:
        return {shard.name: index for index, shard in enumerate(self.shards)}

    def fitted(self, source: Source, options: LoadOptions, verbatim: Iterable[str] = ()) -> "LocalState":
        """This state with room for all that the step holds, and under the names that the step has for it."""
        if self.fitted_to is None:
            return self
        renamed = options.renamed
        tensors = source.tensors
        if options.rename or options.weights_only:
            kept = (pair for pair in tensors.items() if not (options.weights_only and pair[1].role == OPTIMIZER))
            tensors = {renamed(name): info for name, info in kept}
        job = source.job
        is_other = source.runtime != self.runtime
        differing = set(map(options.renamed, source.differing))

        @cache
        def shardings() -> dict[str, Sharding]:
            return {renamed(t.name): job.layouts[t.layouts[0]].sharding for t in job.tensors} if job else {}

        def read(names: Sequence[str]) -> dict[str, Array]:
            stored = {options.renamed(name): name for name in source.tensors}
            arrays = {name: np.empty(tensors[name].shape, DTYPES[tensors[name].dtype].numpy) for name in names}
            source.fill(Request(stored[name], Box.whole(out.shape), out, FIRST_COPY) for name, out in arrays.items())
            return arrays

        stored = StoredState(
            tensors,
            is_from_other_runtime=is_other,
            selects=options.selects,
            has_layout=bool(job),
            sharding_of=lambda name: shardings().get(name),
            differs=differing.__contains__,
            read=read,
            verbatim=frozenset(map(renamed, verbatim)),
        )
        return self.fitted_to(stored)

    def read(self, index: int) -> Array:
        return self.values_of(self.tensors[index])

    def values_of(self, tensor: Any) -> Array:
        array = self.transfer.to_array(tensor)
        assert array is not None
        return array

    def select(self, keep: Callable[[Shard], bool]) -> "LocalState":
        kept = {index: new for new, index in enumerate(i for i, shard in enumerate(self.shards) if keep(shard))}
        duplicates = [replace(one, index=kept[one.index]) for one in self.duplicates if one.index in kept]
        shards, tensors = [self.shards[i] for i in kept], [self.tensors[i] for i in kept]
        return replace(self, shards=shards, tensors=tensors, duplicates=duplicates)
