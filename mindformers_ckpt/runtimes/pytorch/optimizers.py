"""A PyTorch optimizer's state as tensors named after the weights, so that it means the same on every layout.

Each weight has its state, such as `exp_avg.<weight>` and `step.<weight>`, and a record of its group's settings. An
optimizer creates its state at its first step. So a load makes room for whatever the checkpoint holds, and hands that
to the optimizer once it is filled.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import StoredState
from mindformers_ckpt.formats.optimizer_settings import Record, read_record
from mindformers_ckpt.formats.pytorch.job import OptimizerGroups
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.runtimes.conventions import MASTER, OTHER_STATE, SETTINGS
from mindformers_ckpt.runtimes.pytorch import device_formats, idle_state, settings, wrappers
from mindformers_ckpt.runtimes.pytorch.tensors import Locator, are_usual
from mindformers_ckpt.runtimes.pytorch.trained_weights import KEPT, Parameter, TrainedWeights
from mindformers_ckpt.runtimes.pytorch.weight_state import STEP, Room, State, taken_apart
from mindformers_ckpt.runtimes.pytorch.wrappers import Trainer

_ADAM = "Adam"  # Adam and AdamW have the same state, which MindSpore's Adams have too
_MOMENTS = STEP, "exp_avg", "exp_avg_sq"  # with their count
_OUTER = "outer:"  # before the keys of a wrapper's own state, which are then apart from the inner optimizer's
_GROUP_COUNTING_ADAM = {"lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"}  # hyper-parallel's settings


class OptimizerState:
    """Serves one save or one load of an optimizer that updates weights itself."""

    def __init__(self, trainer: Trainer, weights: TrainedWeights, locator: Locator, *, for_load: bool) -> None:
        self.trainer, self._optimizer, self._locator = trainer, trainer.optimizer, locator
        self.parameters = weights.named_parameters_of(trainer)
        self.kept = list(weights.copies_beside(trainer, self.parameters))
        self.shown: Mapping[int, State] | None = None  # by the parameters' ids, if the state is what `state_dict` gives
        self.is_outer = bool(wrappers.inner_optimizers(self._optimizer))
        self.idle: set[str] = set()
        self.records: list[Array] = []  # of each group's settings, for a save
        self.restored: dict[int, State] = {}  # by the parameters' ids, once a load has handed over
        self._configuration = settings.configuration_of(trainer.configured, may_have_trained=not for_load)
        self._prefix = _OUTER if self.is_outer else ""
        self._kind = _ADAM if _is_adam(self._optimizer) or _counts_in_groups(self._optimizer) else self._class_name
        self._tensors: dict[str, Any] = {}  # those of a load, by name
        self._rooms: dict[int, Room] = {}
        self._differs: Any = None
        self._live: dict[int, State] = {id(key): state for key, state in self._optimizer.state.items()}

    @property
    def groups(self) -> OptimizerGroups:
        groups = self.trainer.configured.param_groups
        names: list[list[str]] = [[] for _ in groups]
        for parameter in self.parameters:
            names[parameter.group].append(parameter.trained[0].name)
        return OptimizerGroups(self._kind, names, frozenset(key for group in groups for key in group))

    def to_save(self) -> dict[str, Any]:
        if self.is_outer and not any(self._optimizer.state.values()):
            return {}
        groups, tensors = self.trainer.configured.param_groups, self._masters_and_copies()
        self.records = records = [self._configuration.record(*numbered) for numbered in enumerate(groups)]
        counts = [np.array(group.get(STEP) or 0, np.float32) for group in groups] if self._counts_in_groups else ()
        settings_key, prefix = SETTINGS + self._kind, self._prefix
        idle = idle_state.unchanged_since_load(self._optimizer)
        states = list(map(self._state_of, self.parameters))
        if not _are_simple(states):
            states = [
                taken_apart(state, one, self._locator) for state, one in zip(states, self.parameters, strict=True)
            ]
        for parameter, state in zip(self.parameters, states, strict=True):
            if counts and state:
                state = state | {STEP: counts[parameter.group]}
            for trained in parameter.trained:
                tensors[f"{settings_key}.{trained.name}"] = records[parameter.group]
                for key, value in (trained.share_of(state, parameter) if trained.segment else state).items():
                    tensors[f"{prefix}{key}.{trained.name}"] = value
                if idle and id(parameter.tensor) in idle:
                    self.idle.update(f"{prefix}{key}.{trained.name}" for key in state)
        return tensors

    def to_load(self, stored: StoredState | None) -> dict[str, Any]:
        """Without `stored`, this is the state that the optimizer has now."""
        self._tensors, self._rooms, self._differs = {}, {}, stored.differs if stored else None
        self._live = {id(key): state for key, state in self._optimizer.state.items()}  # a step may have failed since
        if stored is None and not (self._live or self.shown):
            return self._masters_and_copies()
        infos = stored.tensors if stored else {}
        stored_keys: dict[str, list[str]] = defaultdict(list)
        for stored_name, stored_info in infos.items():
            if stored_info.role == OPTIMIZER:
                key, _, name = stored_name.partition(".")
                stored_keys[name].append(key)
        names = [trained.name for parameter in self.parameters for trained in parameter.trained]
        if self._counts_in_groups and any(SETTINGS + self._class_name in stored_keys[name] for name in names):
            self._kind = self._class_name  # as format 2 has it
        settings_key = SETTINGS + self._kind
        saved = {name for name in names if settings_key in stored_keys[name]}
        if self.is_outer and not saved:
            return {}
        is_translated = bool(stored and stored.is_from_other_runtime and self._kind == _ADAM)
        is_translated &= any(stored_keys.values())
        self._tensors = self._masters_and_copies()
        other_key = self._prefix + OTHER_STATE
        records = [f"{other_key}.{name}" for name in names if other_key in stored_keys[name]]
        others = stored.read(records) if stored and stored.read and records else {}
        groups, owned = self.trainer.configured.param_groups, self._owned()
        state_keys = cache(self._state_keys)  # most weights have the same
        for parameter in self.parameters:
            saved_as = None
            for trained in parameter.trained:
                saved_as = saved_as or (trained.name if trained.name in saved else None)
                if not is_translated:
                    info = infos.get(record := f"{settings_key}.{trained.name}")
                    self._tensors[record] = np.zeros(info.shape if info else 0, np.uint8)
            if owned is None or id(parameter.tensor) in owned:
                group = groups[parameter.group]
                room = Room(parameter, group, self._prefix, infos, self._locator)
                keys = state_keys(tuple(stored_keys[saved_as])) if saved_as else None
                room.make(saved_as, keys, self._state_of(parameter), others, reuses_own=self.shown is None)
                if self._needs_moments(parameter, room, is_translated):
                    room.add([*_MOMENTS, "max_exp_avg_sq"] if group.get("amsgrad") else _MOMENTS)
                self._rooms[id(parameter.tensor)] = room
                self._tensors |= room.named()
        return self._tensors

    def hand_over(self, report: LoadReport, loaded: Container[str]) -> None:
        """Give the optimizer the state and the settings that the load has filled in."""
        records: dict[int, dict[str, Record]] = defaultdict(dict)
        counts: dict[int, int] = {}
        decoded = cache(lambda data: read_record(np.frombuffer(data, np.uint8)))  # a group's records are equal
        self.restored, settings_key = {}, SETTINGS + self._kind
        for parameter in self.parameters if self._tensors else ():
            record = None
            for trained in parameter.trained:
                if record is None and (name := f"{settings_key}.{trained.name}") in loaded:
                    record = records[parameter.group][trained.name] = decoded(self._tensors[name].tobytes())
            room = self._rooms.get(id(parameter.tensor))
            if room is None or not (record is not None or room.is_loaded(loaded)):
                continue
            state = room.state(loaded)
            state = self._state_of(parameter) | state if record is None else state | record.numbers
            if self._counts_in_groups and STEP in state:
                counts[parameter.group] = max(counts.get(parameter.group, 0), int(state.pop(STEP)))
            self.restored[id(parameter.tensor)] = state
        if self.shown is None:
            self._install(self.restored)
        for number, group in enumerate(self.trainer.configured.param_groups):
            self._configuration.restore(number, group, records[number], report)
            group.update({STEP: counts[number]} if number in counts else {})
        self._configuration.holds_loaded_rates = any(records.values()) or self._has_excluded_settings(loaded)

    def finish(self) -> None:
        """End a load, after the optimizer's own code has run."""
        live = self._optimizer.state
        for parameter in self.parameters if self.restored and not wrappers.is_plain(self.trainer) else ():
            state = live.get(parameter.tensor, {})
            for key, value in self.restored.get(id(parameter.tensor), {}).items():
                if isinstance(value, torch.Tensor) and getattr(state.get(key), "dtype", value.dtype) != value.dtype:
                    state[key] = value  # `load_state_dict` has rounded it to its weight's dtype
        device_formats.drop_combined_state(self._optimizer)
        if self.restored and not wrappers.is_builtin(self._optimizer):
            idle_state.note_loaded(self._optimizer, self._equal_on_all_ranks())

    @property
    def _class_name(self) -> str:
        return type(self._optimizer).__name__

    @property
    def _counts_in_groups(self) -> bool:
        return self._kind == _ADAM and not _is_adam(self._optimizer)

    def _state_of(self, parameter: Parameter) -> State:
        return (self._live if self.shown is None else self.shown).get(id(parameter.tensor), {})

    def _masters_and_copies(self) -> dict[str, Any]:
        tensors = {f"{one.kind}.{one.name}": one.copy for one in self.kept}
        for parameter in () if self.is_outer else self.parameters:
            if parameter.is_master:
                tensors |= {f"{MASTER}.{one.name}": one.part_of(parameter.tensor) for one in parameter.trained}
        return tensors

    def _owned(self) -> set[int] | None:
        """The parameters whose state this rank keeps, unless that is all of them."""
        if self.trainer.configured is self._optimizer:
            return None
        return {id(one) for group in self._optimizer.param_groups for one in group["params"]}

    def _state_keys(self, stored_keys: Iterable[str]) -> list[str]:
        """Those of a weight's stored keys that belong in this optimizer's `state`."""
        keys = [key.removeprefix(self._prefix) for key in stored_keys if key.startswith(self._prefix)]
        keeps_no_master = self._kind == _ADAM or wrappers.is_builtin(self._optimizer) or self._has_masters
        return [
            key for key in keys if not (key.startswith((SETTINGS, KEPT, _OUTER)) or (key == MASTER and keeps_no_master))
        ]

    @cached_property
    def _has_masters(self) -> bool:
        return any(one.is_master for one in self.parameters) or any(one.kind == MASTER for one in self.kept)

    def _needs_moments(self, parameter: Parameter, room: Room, is_translated: bool) -> bool:
        """Adam has all of its state for a weight or none, so a step that lacks a part is refused."""
        if is_translated:
            return parameter.is_master or parameter.tensor.requires_grad
        return self._kind == _ADAM and not room.is_empty

    def _has_excluded_settings(self, loaded: Container[str]) -> bool:
        """Whether the step has settings for this optimizer, which the caller has chosen to leave out."""
        return any(
            name.startswith(SETTINGS) and tensor.size for name, tensor in self._tensors.items() if name not in loaded
        )

    def _install(self, states: Mapping[int, State]) -> None:
        for parameter in self.parameters:
            if (state := states.get(id(parameter.tensor))) is not None:
                self._optimizer.state.pop(parameter.tensor, None)
                self._optimizer.state.update({parameter.tensor: state} if state else {})

    def _equal_on_all_ranks(self) -> list[Any]:
        """The parameters whose state was loaded from what was one value, and not each rank's own."""
        rooms = (
            (one.tensor, self._rooms[id(one.tensor)]) for one in self.parameters if id(one.tensor) in self.restored
        )
        return [tensor for tensor, room in rooms if not (self._differs and any(map(self._differs, room.named())))]


def _are_simple(states: list[State]) -> bool:
    """Whether all of the state is usual tensors under plain keys, so that none has to be taken apart."""
    has_plain_keys = all(type(key) is str and "." not in key for key in set(chain.from_iterable(states)))
    return has_plain_keys and are_usual([value for state in states for value in state.values()])


def _is_adam(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)


def _counts_in_groups(optimizer: Any) -> bool:
    """Whether this is hyper-parallel's AdamW, which keeps one count of steps for each group."""
    is_named = any(base.__name__ == "AdamW" for base in type(optimizer).__mro__)
    if not is_named or optimizer.defaults.keys() - {"differentiable"} != _GROUP_COUNTING_ADAM:
        return False
    return not any(STEP in state for state in optimizer.state.values())
