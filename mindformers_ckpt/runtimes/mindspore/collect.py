"""From what the user passes (Cells, lists, mappings) to named tensors.

A weight has its Parameter's name, and its optimizer state is named `<kind>.<weight>`. Where that is not the name which
MindSpore has for a tensor, MindSpore's own files and steps of format 1 hold the latter, so a load can take either.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import mindspore as ms
from mindspore.parallel._utils import _get_parallel_mode
from mindspore.parallel.auto_parallel import AutoParallel

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import OwnValues, StoredState
from mindformers_ckpt.errors import LayoutError, some_of
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE
from mindformers_ckpt.layout.names import weight_of
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Role
from mindformers_ckpt.runtimes.conventions import LEARNING_RATE
from mindformers_ckpt.runtimes.masters import live_objects, may_be_master
from mindformers_ckpt.runtimes.mindspore import cell_state, cells, optimizers, rates
from mindformers_ckpt.runtimes.mindspore.state_owners import Owner, copies_in, owners_of, private_tensors
from mindformers_ckpt.runtimes.runtime import Collected, Follows, NamedTensors, WeightCopy, listed

logger = logging.getLogger("mindformers_ckpt")


def collect(stages: Any, optimizer: Any, *, for_load: bool, stored: StoredState | None) -> Collected:
    if _get_parallel_mode() in ("semi_auto_parallel", "auto_parallel"):
        raise _graph_mode_error()
    collector = _Collector(listed(optimizer, "optimizer", (ms.nn.Cell,)), for_load=for_load)
    given = [stages] if isinstance(stages, ms.ParameterTuple) else stages
    for number, stage in enumerate(listed(given, "stages", (ms.nn.Cell, ms.ParameterTuple))):
        collector.add_stage(stage, f"stage {number}")
    collector.add_optimizers(is_list=isinstance(optimizer, list | tuple))
    collector.tell_optimizers_apart(stored)
    collected = collector.fitted_to(stored) if stored else collector.as_named()
    collector.add_own_state(collected)
    return collected


class _Shared(NamedTuple):
    """State that is not one weight's, such as a counter."""

    name: str
    param: Any
    weights: list[Any]  # all of its optimizer's


class _Collector:
    def __init__(self, given_optimizers: list[Any], *, for_load: bool) -> None:
        self._for_load = for_load
        self._parts: list[NamedTensors] = []
        self._optimizers = {id(one): one for one in given_optimizers}
        self._names: dict[int, str] = {}  # by id, where they are known; asking a Parameter for its own is slow
        self._keys: dict[str, str] = {}  # the keys that mappings have given to Parameters, by their own names
        self._own_names: dict[str, str] = {}  # MindSpore's name for each tensor that has another here
        self._owners: dict[int, Owner] = {}
        self._shared: list[_Shared] = []  # kept only where there are several optimizers
        self._asked: list[cell_state.AskedCell] = []
        self._has_hidden_generators = False
        self._once_left_out: set[str] = set()  # state that an earlier format did not store

    def add_stage(self, stage: Any, origin: str) -> None:
        if isinstance(stage, ms.ParameterTuple):
            stage = {param.name: param for param in stage}
        if isinstance(stage, Mapping):
            self._parts.append(NamedTensors(origin, MODEL, list(stage), list(stage.values())))
            for key, tensor in reversed(list(stage.items())):
                if isinstance(tensor, ms.Parameter):
                    self._names[id(tensor)] = self._keys[tensor.name] = key
            return
        if stage.parameter_layout_dict or isinstance(stage, AutoParallel):
            raise _graph_mode_error()
        inside: dict[int, Any] = {}  # an optimizer within a stage, such as a TrainOneStepCell, is not a part of that

        def set_apart(cell: Any) -> bool:
            if is_optimizer := id(cell) in self._optimizers or isinstance(cell, optimizers.OPTIMIZERS):
                inside[id(cell)] = cell
            return is_optimizer

        tree = cells.all_cells(stage, set_apart)
        self._optimizers |= inside
        cells.reshard(tree)
        self._asked += cell_state.asked_cells(tree, for_load=self._for_load)
        self._has_hidden_generators |= self._for_load and cell_state.has_hidden_generators(tree)
        params = cells.parameters(tree)
        names = [param.name for param in params]
        if lasting := cells.lasting_names(tree, params, names, has_optimizer=bool(inside)):
            self._names |= lasting
            names = self._named(params)
        self._names = dict(zip(map(id, params), names, strict=True)) | self._names
        scaling = optimizers.loss_scaling_of(tree)
        weights = NamedTensors(origin, MODEL, names, params)
        self._parts.append(weights.only(lambda _, param: id(param) not in scaling) if scaling else weights)
        if scaling:
            self._parts.append(weights.only(lambda _, param: id(param) in scaling)._replace(role=OPTIMIZER))
        self._parts += _buffers(tree, origin, MODEL)

    def add_optimizers(self, *, is_list: bool) -> None:
        seen = {id(tensor) for part in self._parts for tensor in part.tensors} if self._optimizers else set()
        is_one_of_several = is_list or len(self._optimizers) > 1
        for number, one in enumerate(self._optimizers.values()):
            origin = f"optimizer {number}" if is_one_of_several else "the optimizer"
            if isinstance(one, Mapping):
                part = NamedTensors(origin, OPTIMIZER, list(map(self._after_key, one)), list(one.values()))
                self._parts.append(part.only(lambda _, tensor: id(tensor) not in seen))
                seen.update(map(id, one.values()))
            else:
                rates.note_origins(one, may_have_trained=not self._for_load)
                self._add_optimizer(one, origin, is_one_of_several, seen)

    def tell_optimizers_apart(self, stored: StoredState | None) -> None:
        """Where several differ in a counter or the like, each stores its own under the names of all its weights."""
        values: dict[str, set[tuple[Any, bytes]]] = defaultdict(set)
        for name, param, _ in self._shared if len(self._optimizers) > 1 and not stored else ():
            values[name].add((param.shape, param.asnumpy().tobytes()))
        apart = {
            id(param): {f"{name}.{self._name_of(weight)}": param for weight in weights}
            for name, param, weights in self._shared
            if (f"{name}.{self._name_of(weights[0])}" in stored.tensors if stored else len(values[name]) > 1)
        }
        if apart:
            self._parts = [part.only(lambda _, tensor: id(tensor) not in apart) for part in self._parts]
            named = {name: param for own in apart.values() for name, param in own.items()}
            self._parts.append(NamedTensors("the optimizers", OPTIMIZER, list(named), list(named.values())))

    def as_named(self) -> Collected:
        follows = {key: Follows(id(weight), dim) for key, (weight, _, dim) in self._owners.items() if dim}
        adapts = bool(self._own_names or self._once_left_out or self._shared)
        return Collected(self._parts, follows=follows, adapts=adapts)

    def fitted_to(self, stored: StoredState) -> Collected:
        has_optimizer = any(info.role == OPTIMIZER for info in stored.tensors.values())
        if has_optimizer and (lacking := self._once_left_out - stored.tensors.keys()):
            logger.warning("The checkpoint lacks %s, which start from zero", some_of(sorted(lacking)))
            self._parts = [part.only(lambda name, _: name not in lacking) for part in self._parts]
        if not self._has_own_names(stored):
            return self.as_named()
        parts = [part._replace(names=[self._own_names.get(name, name) for name in part.names]) for part in self._parts]
        # Format 1 stored such state as each rank had it, but MindSpore's own files hold it whole.
        owners = {} if stored.has_layout else self._owners
        return Collected(parts, follows={key: Follows(id(one.weight), one.reduced_dim) for key, one in owners.items()})

    def add_own_state(self, collected: Collected) -> None:
        """Add what the Cells have besides named tensors, and where the optimizers may have copies of the weights."""
        values = OwnValues({name: value for cell in self._asked for name, value in cell.values.items()})
        values.optional.update(values.current)  # format 2 lacks them

        def hand_over(_: LoadReport) -> None:
            restored = values.restore()
            for cell in self._asked:
                cell.hand_over(restored)

        collected.own_values, collected.after_load = {MODULE_STATE: values}, hand_over
        collected.asks_objects, collected.has_hidden_generators = bool(self._asked), self._has_hidden_generators
        collected.weight_copies = self._weight_copies

    def _weight_copies(self) -> Iterator[WeightCopy]:
        """With no optimizer given, weights that usually have masters are reason to look for theirs."""
        named = [pair for part in self._parts if part.role == MODEL for pair in part.pairs()]
        names = {id(weight): name for name, weight in reversed(named)}
        found = [one for one in self._optimizers.values() if not isinstance(one, Mapping)]
        if not self._optimizers and any(_is_narrow_and_trained(weight) for _, weight in named):
            found = live_objects(lambda kind: issubclass(kind, optimizers.OPTIMIZERS))
        for optimizer in (one for one in found if not type(one).__module__.startswith("mindspore.")):  # those have none
            for kind, weight, copy in copies_in(optimizer):
                if id(weight) in names and may_be_master(kind):
                    yield WeightCopy(kind, names[id(weight)], weight, copy)

    def _has_own_names(self, stored: StoredState) -> bool:
        """Whether the step has MindSpore's names. One answer holds for all, since renumbered names can overlap."""
        weights = {name for part in self._parts if part.role == MODEL for name in part.names}
        new_weights = {name for name in weights if name not in stored.tensors and name not in self._own_names}
        pairs = [pair for pair in self._own_names.items() if weight_of(pair[0], new_weights) is None]
        return sum(own in stored.tensors for _, own in pairs) > sum(name in stored.tensors for name, _ in pairs)

    def _add_optimizer(self, optimizer: Any, origin: str, is_one_of_several: bool, seen: set[int]) -> None:
        def unseen(params: Iterable[Any]) -> list[Any]:
            fresh = {id(param): param for param in params if id(param) not in seen}
            seen.update(fresh)
            return list(fresh.values())

        # An optimizer also holds the weights, even those of stages that were not passed.
        weights = unseen(optimizers.weights_of(optimizer))
        self._parts.append(NamedTensors(origin, MODEL, self._named(weights), weights))
        by_weight = list(optimizers.rates_by_weight(optimizer, is_one_of_several=is_one_of_several))
        names = [f"{LEARNING_RATE}.{self._name_of(weight)}" for weight, _ in by_weight]
        self._note(names, (f"{LEARNING_RATE}.{weight.name}" for weight, _ in by_weight))
        self._parts.append(NamedTensors(origin, OPTIMIZER, names, [rate for _, rate in by_weight]))
        seen.update(id(rate) for _, rate in by_weight)

        tree = cells.all_cells(optimizer)
        state = unseen([*cells.parameters(tree), *optimizers.listed_parameters(tree)])
        in_groups = unseen(optimizers.parameters_in_groups(optimizer))
        state += in_groups
        self._owners |= (owners := owners_of(optimizer, state))
        # A wrapper puts its attribute's name before `global_step` and the like, which only tells several apart.
        shared = [param for param in state if id(param) not in owners]
        prefix = "" if len(self._optimizers) > 1 else cells.prefix_from_wrappers(optimizer, shared)
        names = [
            f"{owner.kind}.{self._name_of(owner.weight)}"
            if (owner := owners.get(id(param)))
            else self._name_of(param).removeprefix(prefix)
            for param in state
        ]
        self._note(names, (param.name for param in state))
        if is_one_of_several and (trained := optimizers.weights_of(optimizer)):
            self._shared += [_Shared(self._name_of(param).removeprefix(prefix), param, trained) for param in shared]
        self._once_left_out.update(names[len(names) - len(in_groups) :])
        self._parts += [NamedTensors(origin, OPTIMIZER, names, state), *_buffers(tree, origin, OPTIMIZER)]
        private = {f"{kind}.{self._name_of(weight)}": one for kind, weight, one in private_tensors(optimizer, seen)}
        self._parts += [NamedTensors(origin, OPTIMIZER, list(private), list(private.values()))] if private else []
        self._once_left_out.update(private)

    def _named(self, params: list[Any]) -> list[str]:
        names = list(map(self._name_of, params))
        self._note(names, (param.name for param in params))
        return names

    def _name_of(self, param: Any) -> str:
        return self._names.get(id(param)) or param.name

    def _note(self, names: list[str], own_names: Iterable[str]) -> None:
        for name, own_name in zip(names, own_names, strict=True) if self._for_load else ():
            if name != own_name and name != (own_name := self._after_key(own_name)):
                self._own_names[name] = own_name

    def _after_key(self, state_name: str) -> str:
        """State that is named after its weight follows the key that a mapping has given that weight."""
        weight = weight_of(state_name, self._keys) if self._keys and isinstance(state_name, str) else None
        return state_name if weight is None else state_name.removesuffix(weight) + self._keys[weight]


def _is_narrow_and_trained(weight: Any) -> bool:
    return isinstance(weight, ms.Parameter) and weight.dtype in (ms.float16, ms.bfloat16) and weight.requires_grad


def _buffers(tree: list[Any], origin: str, role: Role) -> list[NamedTensors]:
    pairs = list(cells.persistent_buffers(tree))
    return [NamedTensors(origin, role, [name for name, _ in pairs], [one for _, one in pairs], True)] if pairs else []


def _graph_mode_error() -> LayoutError:
    return LayoutError(
        "graph-mode auto-parallel is not supported, because its parameters do not say how they are sharded. "
        "Use PyNative mode with DTensors or mark_sharded."
    )
