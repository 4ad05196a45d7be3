"""Finding the named tensors in a tree of Modules, under the names that the unwrapped model would give them.

This reads each Module's own tables, because `state_dict` makes a new tensor for every entry, and is slow enough to
show in the stall of an overlapped save. Where that could give another result, it notes the Module, which is then asked.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from mindformers_ckpt.runtimes.pytorch import marked_modules
from mindformers_ckpt.runtimes.pytorch.flat_parameters import FlatWeight, fsdp1_weights
from mindformers_ckpt.runtimes.pytorch.module_kinds import (
    has_own_loading,
    has_own_saving,
    is_wrapped,
    kind_of,
    users_hooks,
)
from mindformers_ckpt.runtimes.runtime import Located

EXTRA_STATE = "_extra_state"
RENAMINGS = "_mindformers_ckpt_renamings"

Tensors = dict[str, Any]
Renaming = Callable[[str], str]


class Place(NamedTuple):
    """Where a Module is in its stage."""

    prefix: str = ""  # within the nearest Module above it that is renumbered
    outward: Renaming | None = None  # from that one's names to the stage's

    def name(self, key: str) -> str:
        return self.outward(self.prefix + key) if self.outward else self.prefix + key


class Asked(NamedTuple):
    """A Module whose own code has a say in its state, with what a walk finds in it."""

    module: torch.nn.Module
    place: Place
    inside: "Stage"


@dataclass
class Stage:
    """What a walk has found. A tied parameter is there under each of its names."""

    weights: Tensors = field(default_factory=dict)
    buffers: Tensors = field(default_factory=dict)
    asked: list[Asked] = field(default_factory=list)  # their tensors are not among the above
    extra_states: dict[str, Any] = field(default_factory=dict)  # the Modules that have one, by its name
    after_load: list[tuple[Any, Any]] = field(default_factory=list)  # Modules with their hooks, the innermost first
    own_loaders: list[str] = field(default_factory=list)  # the prefixes of Modules that may reshape their buffers
    flat: dict[str, FlatWeight] = field(default_factory=dict)  # those of the weights that FSDP1 has flattened


def module_of(stage: torch.nn.Module) -> Any:
    """The Module of one of PyTorch's or hyper-parallel's pipeline stages. Anything else is returned as it is."""
    return stage if isinstance(stage, nn.Module) else getattr(stage, "submod", getattr(stage, "submodule", stage))


def walk(module: torch.nn.Module, *, for_load: bool) -> Stage:
    _Walk(stage := Stage(), for_load=for_load, may_ask=True).visit(module, "", None)
    return stage


def rename(module: torch.nn.Module, choose: Callable[[list[str]], Renaming]) -> None:
    _Walk(stage := Stage(), for_load=False, may_ask=False).visit(module, "", None)
    vars(module)[RENAMINGS] = (*vars(module).get(RENAMINGS, ()), choose([*stage.weights, *stage.buffers]))


def is_renamed(module: torch.nn.Module) -> bool:
    return any(RENAMINGS in vars(one) for one in module.modules())


def plain_name(module: Any, key: str) -> str:
    """The name that a walk from a Module would give an entry of its `state_dict`."""
    kind, children = kind_of(module.__class__), module._modules
    head, _, rest = key.partition(".")
    if rest and children.get(head) is not None:
        key = ("" if is_wrapped(kind, head) else f"{head}.") + plain_name(children[head], rest)
    elif wrapped := [child for name, child in children.items() if is_wrapped(kind, name)]:
        key = plain_name(wrapped[0], key)  # some wrappers leave themselves out
    for renamed in vars(module).get(RENAMINGS, ()):
        key = renamed(key)
    return key


class _Walk:
    def __init__(self, stage: Stage, *, for_load: bool, may_ask: bool) -> None:
        self._stage, self._for_load, self._may_ask = stage, for_load, may_ask
        self.flat: dict[int, list[FlatWeight]] = defaultdict(list)  # by the ids of Modules still to come

    def visit(self, module: Any, prefix: str, outward: Renaming | None) -> None:
        stage, kind, tables = self._stage, kind_of(module.__class__), vars(module)
        loads_itself = self._for_load and has_own_loading(kind, tables)
        if (loads_itself or has_own_saving(kind, tables)) and self._may_ask:
            inner = _Walk(inside := Stage(), for_load=self._for_load, may_ask=False)
            inner.flat = self.flat
            inner.visit(module, prefix, outward)
            stage.asked.append(Asked(module, Place(prefix, outward), inside))
            return
        if RENAMINGS in tables:
            prefix, outward = "", _through(tables[RENAMINGS], Place(prefix, outward))
        if kind.can_reshard:
            module.reshard()  # while it is unsharded, it holds temporary full-size parameters under the same names
        if kind.is_fsdp1:
            for weight in fsdp1_weights(module):
                self.flat[id(weight.module)].append(weight)
        if marked_modules.KEPT in tables:
            marked_modules.restore_marks(module, prefix)
        parameters = tables["_parameters"]
        if self.flat:
            parameters = self._with_flat_weights(module, Place(prefix, outward))
        for key, weight in parameters.items():
            if weight is not None:
                stage.weights[outward(prefix + key) if outward else prefix + key] = weight
        for key, buffer in tables["_buffers"].items():
            if buffer is not None and key not in tables["_non_persistent_buffers_set"]:
                stage.buffers[outward(prefix + key) if outward else prefix + key] = buffer
        if kind.has_extra_state:
            stage.extra_states[Place(prefix, outward).name(EXTRA_STATE)] = module
        for key, child in tables["_modules"].items():
            if child is not None:
                self.visit(child, prefix if is_wrapped(kind, key) else f"{prefix}{key}.", outward)
        if loads_itself:
            stage.own_loaders.append(Place(prefix, outward).name(""))
        if self._for_load and tables["_load_state_dict_post_hooks"]:
            for hook in users_hooks(tables["_load_state_dict_post_hooks"]):
                stage.after_load.append((module, hook))

    def _with_flat_weights(self, module: torch.nn.Module, place: Place) -> Tensors:
        parameters: Tensors = {key: weight for key, weight in module._parameters.items() if key != "_flat_param"}
        for weight in self.flat.get(id(module), ()):
            name, marks = place.name(weight.key), weight.segment.marks
            own = marked_modules.kept_marks(module, weight.key, name, marks.global_shape or ())
            marks = own._replace(global_shape=own.global_shape or marks.global_shape, flat_range=marks.flat_range)
            self._stage.flat[name] = weight._replace(segment=weight.segment._replace(marks=marks))
            parameters[weight.key] = Located(weight.segment.of(weight.buffer), marks, weight.parameter.requires_grad)
        return parameters


def _through(renamings: tuple[Renaming, ...], place: Place) -> Renaming:
    def outward(name: str) -> str:
        for renamed in renamings:
            name = renamed(name)
        return place.name(name)

    return outward
