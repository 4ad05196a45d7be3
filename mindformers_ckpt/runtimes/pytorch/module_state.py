"""A stage's state as its `state_dict` would give it, and as its `load_state_dict` would take it back."""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Container, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from mindformers_ckpt.engine.state import OwnValues, StoredState
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError, MismatchError, some_of
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS
from mindformers_ckpt.runtimes.pytorch import modules
from mindformers_ckpt.runtimes.pytorch.module_kinds import kind_of
from mindformers_ckpt.runtimes.pytorch.modules import EXTRA_STATE, Asked, Tensors
from mindformers_ckpt.runtimes.pytorch.tensors import Locator, is_plain, memory_of
from mindformers_ckpt.runtimes.runtime import Located


class StageState:
    """Serves one save or one load of a Module. Each Module in it is asked once, since its answer may be collective."""

    def __init__(self, module: Any, locator: Locator, *, for_load: bool) -> None:
        self._walked = walked = modules.walk(module, for_load=for_load)
        self._asked = [_AskedModule(one, locator) for one in walked.asked]
        self.flat = walked.flat
        self.parameters = dict(walked.weights)  # what an optimizer may train, by name
        self.derived: set[str] = set()  # entries that are not a parameter's or a buffer's own memory
        self.hidden: Tensors = {}  # parameters that are not among the entries
        self._values = {name: one.get_extra_state() for name, one in walked.extra_states.items()}
        for one in self._asked:
            self.parameters |= one.parameters
            self._values |= one.values
            self.derived.update(one.derived)
            self.hidden |= one.hidden()
        self.runs_own_code = bool(self._asked or self._values or walked.after_load)

    def add_values_to(self, own: OwnValues) -> None:
        own.current |= self._values
        own.optional.update(name for name, value in self._values.items() if _is_empty(value))

    def tensors(self, stored: StoredState | None) -> tuple[Tensors, Tensors]:
        """The weights and the buffers. With `stored`, they are what that step is to be loaded into."""
        weights, buffers = self._walked.weights, self._walked.buffers
        if self._asked:
            weights, buffers = dict(weights), dict(buffers)
        stored_names = _by_module(stored) if stored and self._asked else {}
        for one in self._asked:
            for name, tensor in one.tensors(stored, stored_names).items():
                (buffers if one.is_buffer(name) else weights)[name] = tensor
        return weights, buffers

    def hand_over(self, loaded: Container[str], values: Mapping[str, Any]) -> None:
        """Run the Modules' own loading code, once the tensors are filled."""
        for one in self._asked:
            one.hand_over(loaded, values)
        for name, module in self._walked.extra_states.items():
            if name in values:
                module.set_extra_state(values[name])
        for module, hook in self._walked.after_load:
            hook(module, nn.modules.module._IncompatibleKeys([], []))


class _AskedModule:
    """The entries of one Module's `state_dict`, under the stage's names."""

    def __init__(self, asked: Asked, locator: Locator) -> None:
        self._module, self._place, self._inside = asked
        self._locator, self.parameters = locator, asked.inside.weights
        self._what = f"the {type(self._module).__name__} at {self._place.name('').removesuffix('.')!r}"
        if self._inside.flat or any("ds_id" in vars(weight) for weight in self.parameters.values()):
            raise InvalidArgumentError(
                f"{self._what} has its own code for its state_dict, which cannot run on weights that FSDP1 or ZeRO-3 "
                "has flattened; shard the model with fully_shard instead"
            )
        self._own = self._inside.weights | self._inside.buffers
        self._entries = self._module.state_dict()
        self._keys = {self._name_of(key): key for key in self._entries}
        self._own_names: dict[str, str] = {}  # for an entry that is a parameter or a buffer, that one's name
        self._tensors: Tensors = {}  # as the last call of `tensors` gave them
        self._is_loaded_directly = self._skips_own_code = False
        self.values: dict[str, Any] = {}
        self.derived: Tensors = {}
        self._sort_entries()

    def tensors(self, stored: StoredState | None, stored_names: Mapping[str, list[str]]) -> Tensors:
        tensors = {name: self._own[own] for name, own in self._own_names.items()} | self.derived
        self._tensors = self._fitted(tensors, stored, stored_names) if stored else tensors
        if self._inside.own_loaders:  # a lazy layer has nothing to load into but the room that a step gives it
            self._tensors = {name: one for name, one in self._tensors.items() if not nn.parameter.is_lazy(one)}
        return self._tensors

    def hidden(self) -> Tensors:
        shown = set(self._own_names.values())
        return {
            name: one for name, one in self.parameters.items() if name not in shown and not nn.parameter.is_lazy(one)
        }

    def is_buffer(self, name: str) -> bool:
        """A derived entry counts as a weight, so that a folder which lacks it is refused."""
        return self._own_names.get(name, name) in self._inside.buffers

    def hand_over(self, loaded: Container[str], values: Mapping[str, Any]) -> None:
        has_news = any(name in loaded for name in self._tensors) or not values.keys().isdisjoint(self.values)
        if self._skips_own_code or not has_news:
            return
        current = self._module.state_dict() if self._is_loaded_directly else self._entries
        entries = OrderedDict(current)
        entries._metadata = getattr(current, "_metadata", None)  # type: ignore[attr-defined]
        for name, tensor in self._tensors.items():
            if name in loaded and tensor is not self._own.get(self._own_names.get(name, name)):
                key = self._keys.get(name) or name.removeprefix(self._place.name(""))
                entries[key] = tensor.tensor if isinstance(tensor, Located) else tensor
        entries.update({self._keys[name]: values[name] for name in self.values if name in values})
        try:
            self._load(entries)
        except Exception as error:
            raise MismatchError(f"{self._what} refused its stored state, so it is partly loaded: {error!r}") from error

    def _load(self, entries: Any) -> None:
        """As PyTorch does, pass over the `load_state_dict` of a Module within another, unless it has a counterpart."""
        load = self._module.load_state_dict
        kind: type = self._module.__class__
        if self._place.name("") and not kind_of(kind).overrides_saving:
            load = nn.Module.load_state_dict.__get__(self._module)
        parameters = inspect.signature(load).parameters.values()
        takes_strict = any(one.name == "strict" or one.kind is one.VAR_KEYWORD for one in parameters)
        result = load(entries, strict=False) if takes_strict else load(entries)
        unused = [key for key in getattr(result, "unexpected_keys", ()) if key in entries and key not in self._entries]
        if unused and self._place.name(""):  # at the top of a stage, such a name may be another stage's
            raise KeyError(f"it has no place for {some_of(unused)}")

    def _name_of(self, key: str) -> str:
        return self._place.name(modules.plain_name(self._module, key))

    def _sort_entries(self) -> None:
        memories = {name: memory_of(tensor) for name, tensor in self._own.items()}
        by_memory: dict[Hashable, str] = {memory: name for name, memory in reversed(memories.items())}
        for name, key in self._keys.items():
            value = self._entries[key]
            if not isinstance(value, torch.Tensor) or name.endswith(EXTRA_STATE):
                self.values[name] = value
            elif (memory := memory_of(value)) in by_memory:
                self._own_names[name] = name if memories.get(name) == memory else by_memory[memory]
            else:
                self.derived[name] = self._with_marks(name, value)
        self._refuse_lost_marks()

    def _with_marks(self, name: str, value: Any) -> Any:
        """An entry that has a weight's name and shape lies where that one does."""
        weight = self._own.get(name)
        if weight is None or nn.parameter.is_lazy(weight):
            return value
        (local, marks), (own, own_marks) = (self._locator.locate(name, one) for one in (weight, value))
        is_alike = local.shape == own.shape and own_marks.global_shape in (None, marks.global_shape)
        return Located(value, marks, weight.requires_grad) if is_alike and marks is not NO_MARKS else value

    def _refuse_lost_marks(self) -> None:
        bare = [name for name, one in self.derived.items() if not _is_marked(one)]
        shown = {*self._own_names.values(), *(name for name, one in self.derived.items() if _is_marked(one))}
        if bare and (lost := [name for name, one in self._own.items() if name not in shown and _is_marked(one)]):
            raise LayoutError(
                f"the state_dict of {self._what} has {bare[0]!r} in place of {lost[0]!r}, whose mark does not say "
                "where that lies. Mark the entries too, in the code that makes them.",
                tensor=bare[0],
            )

    def _fitted(self, tensors: Tensors, stored: StoredState, stored_names: Mapping[str, list[str]]) -> Tensors:
        """Steps of format 2 have the parameters and buffers themselves, and so may another program's files."""
        # Its own code would take a parameter for the entry of the same name, and transpose or round it, say.
        derived = stored.verbatim.intersection(self.derived)
        self._skips_own_code = bool(derived) and derived <= self._own.keys()
        if self._skips_own_code:
            return {name: one for name, one in self._own.items() if name in stored.tensors or name in tensors}
        direct = {name: one for name, one in self._own.items() if name in stored.tensors and name not in tensors}
        self._is_loaded_directly = bool(direct)
        if direct:
            tensors = direct | {
                name: tensor
                for name, tensor in tensors.items()
                if name in stored.tensors or (name in self._own_names and self._own_names[name] not in direct)
            }
        for prefix in self._inside.own_loaders:
            for name in stored_names.get(prefix, ()):
                info = stored.tensors[name]
                if _may_take_any_shape(tensors.get(name), info.shape):
                    tensors[name] = torch.zeros(info.shape, dtype=getattr(torch, info.dtype))
        return tensors


def _by_module(stored: StoredState) -> dict[str, list[str]]:
    """The names of the model's stored tensors, by their part up to and with the last dot."""
    names = defaultdict(list)
    for name, info in stored.tensors.items():
        if info.role == MODEL:
            names[name[: name.rfind(".") + 1]].append(name)
    return names


def _may_take_any_shape(tensor: torch.Tensor | None, shape: tuple[int, ...]) -> bool:
    """A Module with its own loading code may create or resize a tensor to suit, as observers and lazy layers do."""
    if tensor is None or nn.parameter.is_lazy(tensor):
        return True
    is_whole = is_plain(tensor.__class__) and not isinstance(tensor, nn.Parameter) and not _is_marked(tensor)
    return is_whole and tensor.shape != shape


def _is_marked(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Located) or ATTRIBUTE in vars(tensor)


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, torch.Tensor) and not state.numel())
