"""What the library asks of a framework, and the answers for plain NumPy.

Each framework's runtime extends this one, and so also takes NumPy arrays. For every save or load, `StateBuilder` makes
a new runtime, calls `collect` and `inspect_all`, and hands `transfer` to the engine.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import groupby, repeat
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from mindformers_ckpt.engine.group import FrameworkGroup, Group, GroupLike, SingleProcess, framework_group
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import OwnValues, RateOrigin, StoredState, Transfer
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.pytorch.job import OptimizerGroups
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Role
from mindformers_ckpt.layout.sharding import Sharding
from mindformers_ckpt.runtimes.class_cache import cache_by_class
from mindformers_ckpt.runtimes.columns import ByClass, column
from mindformers_ckpt.runtimes.host.transfer import HostTransfer
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, Marks


class Framework(NamedTuple):
    """What is known of a framework before it is imported."""

    name: str  # of its runtime, and of that one's folder
    runtime_class: str
    launcher: str
    launcher_sign: str  # an environment variable that only the launcher sets
    workers: str  # the variable that gives the number of workers
    set_up: str  # the call that connects them


FRAMEWORKS = {  # by package
    "mindspore": Framework(
        "mindspore", "MindSporeRuntime", "msrun", "MS_WORKER_NUM", "MS_WORKER_NUM", "mindspore.communication.init()"
    ),
    "torch": Framework(
        "pytorch", "PyTorchRuntime", "torchrun", "TORCHELASTIC_RUN_ID", "WORLD_SIZE", "init_process_group()"
    ),
}

# All that decides a tensor's shard record: its name, local shape, dtype and marks, and whether it is trained.
Traits = tuple[str, Shape, Any, Marks, bool]


class Inspected(NamedTuple):
    """The traits of some tensors, and this rank's part of each."""

    traits: list[Traits]
    tensors: list[Any]


class NamedTensors(NamedTuple):
    """Tensors of one kind from one place."""

    origin: str  # for messages, such as "stage 0"
    role: Role
    names: list[str]
    tensors: list[Any]
    are_buffers: bool = False

    def pairs(self) -> Iterator[tuple[str, Any]]:
        return zip(self.names, self.tensors, strict=True)

    def only(self, keep: Callable[[str, Any], bool]) -> "NamedTensors":
        kept = [pair for pair in self.pairs() if keep(*pair)]
        return self._replace(names=[name for name, _ in kept], tensors=[tensor for _, tensor in kept])


@dataclass(frozen=True, eq=False)
class Located:
    """Stands for a tensor that cannot say where it lies, such as a weight's part of a flat buffer."""

    tensor: Any
    marks: Marks
    requires_grad: bool = False

    @property
    def shape(self) -> Any:
        return self.tensor.shape


class WeightCopy(NamedTuple):
    """A tensor that an optimizer keeps for a weight, and that may be its master copy."""

    kind: str  # as in `<kind>.<weight>`, the name that it has if it is stored
    name: str  # the weight's
    weight: Any
    copy: Any


class Follows(NamedTuple):
    """Says that a tensor is sharded like a weight. State that is named `<kind>.<weight>` needs no such record."""

    weight: int  # its id
    reduced_dim: int | None = None  # counted from the end, if the tensor is a mean over that dim of the weight


@dataclass
class Collected:
    """A rank's tensors, and what a load has to know besides. `LocalState` explains the other fields."""

    parts: list[NamedTensors]
    detached: set[str] = field(default_factory=set)
    rate_origins: dict[str, RateOrigin] = field(default_factory=dict)
    after_load: Callable[[LoadReport], None] = lambda _: None
    follows: dict[int, Follows] = field(default_factory=dict)  # by the ids of tensors
    adapts: bool = False  # then a load calls `collect` again, with what the step holds
    own_values: dict[str, OwnValues] = field(default_factory=dict)
    asks_objects: bool = False
    has_hidden_generators: bool = False
    optimizers: list[OptimizerGroups] = field(default_factory=list)
    hidden_weights: dict[str, Any] = field(default_factory=dict)  # those in whose place their modules store others
    idle: frozenset[str] = frozenset()  # see `Shard.idle`
    weight_copies: Callable[[], Iterable[WeightCopy]] = tuple  # for a load, of any optimizer that trains the stages


class Shortcut(Protocol):
    """A quicker way to what an earlier save has found. It keeps no tensor alive."""

    def follow(self, stages: Any, optimizer: Any) -> tuple[Collected, Inspected] | None:
        """Give just what `collect` and `inspect_all` would give for a save now, or None."""


class Runtime:
    """Finds a job's tensors and describes them. This base class knows only NumPy arrays."""

    name = "numpy"  # recorded with each step
    creates_state_lazily = False  # then a load calls `collect` again, with what the step holds
    records_clones = False  # whether `clones_among` can find any
    has_stand_ins = False  # whether `collect` has given other objects than the stages' own

    @property
    def transfer(self) -> Transfer:
        return HostTransfer()

    def transfer_for(self, tensors: Sequence[Any]) -> Transfer:
        """The transfer of a rank that holds these tensors, which show what card it works on."""
        return self.transfer

    def subgroup(self, given: FrameworkGroup) -> Group:
        """Some of the job's ranks."""
        raise NotImplementedError

    def world(self) -> Group | None:
        """All the ranks of the job, or None unless the framework's communication is set up."""
        return None

    def collect(self, stages: Any, optimizer: Any, *, for_load: bool, stored: StoredState | None = None) -> Collected:
        """Find the tensors in what the user has passed, under names that are the same on every layout."""
        given = [(MODEL, listed(stages, "stages")), (OPTIMIZER, listed(optimizer, "optimizer"))]
        return Collected(
            [
                NamedTensors(f"{'stage' if role == MODEL else role} {number}", role, list(one), list(one.values()))
                for role, mappings in given
                for number, one in enumerate(mappings)
            ]
        )

    def shortcut(self, stages: Any, optimizer: Any, found: Collected, inspected: Inspected) -> Shortcut | None:
        """A shortcut for later saves, to what `collect` and `inspect_all` have just given."""
        return None

    def weights_of(self, stages: Any) -> Iterable[Iterable[Any]]:
        """The stages' own tensor objects, which outlast a save or a load, in groups."""
        return [part.tensors for part in self.collect(stages, None, for_load=True).parts]

    def is_tensor(self, value: Any) -> bool:
        """Whether this is one of the framework's tensors, or a DTensor of those."""
        return False

    def zeros_like(self, weight: Any, dtype: str) -> Any:
        """A new tensor that is sharded and marked as a weight is."""
        raise NotImplementedError

    def zeros_on_mesh(self, weights: Sequence[Any], info: TensorInfo, sharding: Sharding) -> Any:
        """A new DTensor on the mesh of one of the weights, cut like a stored one. None if there is no such mesh."""
        return None

    def keep_marks(self, weight: Any) -> None:
        """Let the marks that a weight has just got outlive the object, if the framework replaces such objects."""

    def clones_among(self, weights: list[Any]) -> dict[int, Any]:
        """The weight that each clone of one of these was made from, by the clone's id, if the framework records it."""
        return {}

    def as_stages(self, value: Any) -> Any:
        """A value of `extra` as `collect` takes it. It is refused if its tensors are not all of its state."""
        return value

    def inspect(self, name: str, tensor: Any, for_load: bool) -> tuple[Traits, Any]:
        """Return a tensor's traits and this rank's part of it, or refuse it."""
        if not isinstance(tensor, np.ndarray):
            kind = f"{type(tensor).__module__}.{type(tensor).__name__}".removeprefix("builtins.")
            message = f"{name!r} is a {kind}, not a tensor of the {self.name} runtime; pass other values in `extra`"
            raise InvalidArgumentError(message, tensor=name)
        if for_load and not tensor.flags.writeable:
            raise InvalidArgumentError(f"{name!r} is a read-only array", tensor=name)
        if for_load and tensor.size and 0 in np.asarray(tensor).squeeze().strides:
            raise InvalidArgumentError(f"{name!r} is a broadcast array; load into a copy of it", tensor=name)
        if isinstance(tensor, np.ma.MaskedArray) and np.any(tensor.mask):
            raise InvalidArgumentError(f"{name!r} has a mask, which only `extra` can store", tensor=name)
        return (name, tensor.shape, tensor.dtype, getattr(tensor, ATTRIBUTE, NO_MARKS), False), tensor

    def inspect_all(self, names: Sequence[str], tensors: Sequence[Any], for_load: bool) -> Inspected:
        """Give what `inspect` gives for each tensor."""
        by_class, groups = ByClass(tensors), []
        for own_names, own in zip(by_class.split(names), by_class.split(tensors), strict=True):
            if (group := self.inspect_usual(own_names, own, for_load)) is None:
                pairs = list(map(self.inspect, own_names, own, repeat(for_load)))
                group = Inspected([traits for traits, _ in pairs], [local for _, local in pairs])
            groups.append(group)
        return Inspected(by_class.join(column(groups, "traits")), by_class.join(column(groups, "tensors")))

    def inspect_usual(self, names: list[str], tensors: list[Any], for_load: bool) -> Inspected | None:
        """Inspect tensors of one class all at once. Return None if any of them needs a closer look."""
        if type(tensors[0]) is not np.ndarray or (for_load and not all(column(tensors, "flags.carray"))):
            return None
        shapes, dtypes = column(tensors, "shape"), column(tensors, "dtype")
        return Inspected(list(zip(names, shapes, dtypes, repeat(NO_MARKS), repeat(False))), tensors)

    def dtype_name(self, dtype: Any) -> str:
        """NumPy's name for a dtype that `inspect` has returned."""
        return str(dtype.name)

    def note_configuration(self, holder: Any) -> None:
        """Before training moves them, remember the rates of an optimizer, or that a scheduler will move them."""

    def before_step(self, optimizer: Any, hook: Callable[[], None]) -> Callable[[], None] | None:
        """Have the optimizer call `hook` before each update. Return the call that undoes this, if it can be done."""
        return None

    def rename_weights(self, stage: Any, choose: Callable[[list[str]], Callable[[str], str]]) -> None:
        """Give a stage's tensors other names from now on. `choose` gets their names, and returns the renaming."""
        raise InvalidArgumentError(f"renumber_layers takes one stage Cell or Module, not a {type(stage).__name__}")


def listed(given: Any, argument: str, kinds: tuple[type, ...] = ()) -> list[Any]:
    """The stages or the optimizers as a list, each of which is a mapping or one of the framework's `kinds`."""
    is_absent = given is None and argument == "optimizer"
    items = [] if is_absent else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, (Mapping, *kinds)):
            wanted = "an optimizer" if argument == "optimizer" else "a Cell, a Module, a PipelineStage"
            raise InvalidArgumentError(
                f"{argument} must be {wanted} or a mapping of names to tensors, or a list of those from one framework, "
                f"not a {type(item).__name__}"
            )
    return items


def runtime_of(*given: Any) -> Runtime:
    """The runtime of some stages, optimizers, schedulers or tensors.

    Arrays alone go with a framework that the program has imported, whose generators and `extra` they then keep.
    """
    kinds = (kind for kind, _ in groupby(_members(given), type))
    if package := next(filter(None, map(framework_of, kinds)), None):
        return _runtime(package)
    imported = _imported_runtimes()
    return next((one for one in imported if len(imported) == 1 or one.world()), [*imported, Runtime()][0])


@cache_by_class
def framework_of(kind: type) -> str | None:
    """The package of the framework that a class comes or derives from."""
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return next((package for package in packages if package in FRAMEWORKS), None)


def world() -> Group:
    """All the ranks of the job, by whichever framework has connected them."""
    if group := next(filter(None, (runtime.world() for runtime in _imported_runtimes())), None):
        return group if group.size > 1 else SingleProcess()
    for kind in FRAMEWORKS.values():
        if kind.launcher_sign in os.environ and os.environ.get(kind.workers, "1") != "1":
            raise InvalidArgumentError(
                f"this process is one of several that {kind.launcher} started, but communication is not set up; call "
                f"{kind.set_up} first"
            )
    return SingleProcess()


def group_of(given: GroupLike | None) -> Group:
    """The ranks that a `group=` argument names."""
    if given is None:
        return world()
    found = framework_group(given)
    return cast(Group, given) if found is None else _runtime(found.package).subgroup(found)


def _members(given: Sequence[Any]) -> Iterator[Any]:
    for item in given:
        yield item
        if isinstance(item, list | tuple):
            yield from _members(item)
        elif isinstance(item, Mapping):
            yield from item.values()
        elif not framework_of(item.__class__):  # a wrapper of optimizers need not derive from one
            yield from (one for one in getattr(item, "__dict__", {}).values() if hasattr(one, "param_groups"))


def _imported_runtimes() -> list[Runtime]:
    return [_runtime(package) for package in FRAMEWORKS if sys.modules.get(package)]


def _runtime(package: str) -> Runtime:
    kind = FRAMEWORKS[package]
    runtime: Runtime = getattr(import_module(f"{__package__}.{kind.name}.runtime"), kind.runtime_class)()
    return runtime
