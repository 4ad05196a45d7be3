"""Asking an optimizer or a wrapper for its state, where its own code or a hook has a say in that.

What the answer has for each weight is stored by the weight's name, as any optimizer's state is. The rest of it is a
value, which a load puts back into a fresh answer before it calls `load_state_dict`.
"""

from collections.abc import Container, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from mindformers_ckpt.errors import InvalidArgumentError, MismatchError
from mindformers_ckpt.runtimes.pytorch import settings, wrappers
from mindformers_ckpt.runtimes.pytorch.tensors import memory_of
from mindformers_ckpt.runtimes.pytorch.weight_state import State

_STORED = object()  # stands for a part of an answer that is stored by the weights' names
_USUAL_KEYS = ("state", "param_groups")


class AskedOptimizer:
    def __init__(self, holder: Any) -> None:
        self.holder = holder
        try:
            self._answer = holder.state_dict()
        except Exception as error:
            raise InvalidArgumentError(f"the state_dict of the {type(holder).__name__} failed: {error!r}") from error
        self.memories = set(map(memory_of, _tensors_in(self._answer)))
        self._named: Container[Hashable] = ()

    def state_by_parameter(self) -> dict[int, State] | None:
        """By the parameters' ids. None unless the answer has PyTorch's usual form."""
        numbers = self._numbers(self._answer)
        return None if numbers is None else {key: self._answer["state"].get(n, {}) for key, n in numbers.items()}

    def remainder(self, named: Container[Hashable]) -> Any:
        """The answer without the state of the weights, the settings, and the tensors whose memory is `named`."""
        self._named = named
        rest = self._beyond_named(self._marked(self._answer))
        return {} if rest is _STORED else rest

    def load(self, remainder: Any, states: Mapping[int, State]) -> None:
        """`states`, by the parameters' ids, take the place of what the optimizer has. `remainder` may be None."""
        answer = self.holder.state_dict()
        numbers = self._numbers(answer)
        if remainder is not None:
            answer = self._joined(answer, self._marked(answer), remainder)
        if numbers is not None and states:
            own = dict(answer["state"]) | {numbers[key]: state for key, state in states.items() if key in numbers}
            answer = {
                **answer,
                "state": {key: one for key, one in own.items() if not (isinstance(one, dict) and not one)},
            }
        try:
            with _same_containers(self.holder):
                self.holder.load_state_dict(answer)
        except Exception as error:
            kind = type(self.holder).__name__
            raise MismatchError(f"the {kind} refused its stored state, so it is partly loaded: {error!r}") from error

    def _numbers(self, answer: Any) -> dict[int, int] | None:
        """The number that an answer of the usual form has for each parameter, by its id."""
        if not (isinstance(answer, Mapping) and all(key in answer for key in _USUAL_KEYS)):
            return None
        ours, theirs = getattr(self.holder, "param_groups", ()), answer["param_groups"]
        numbers = [number for group in theirs for number in group.get("params", ())]
        parameters = [id(one) for group in ours for one in group["params"]]
        is_usual = len(ours) == len(theirs) and len(numbers) == len(parameters)
        return dict(zip(parameters, numbers, strict=True)) if is_usual and set(map(type, numbers)) <= {int} else None

    def _marked(self, answer: Any) -> Any:
        """An answer of the usual form, with a mark in place of each weight's state and of each setting."""
        if (numbers := self._numbers(answer)) is None:
            return answer
        groups = [
            {key: _STORED if key in own and not settings.is_bulky(key, one) else one for key, one in group.items()}
            for group, own in zip(answer["param_groups"], self.holder.param_groups, strict=True)
        ]
        state = {**answer["state"], **dict.fromkeys(numbers.values(), _STORED)}
        return _Marked({**answer, "state": state, "param_groups": groups})

    def _beyond_named(self, value: Any) -> Any:
        """A list of which some members are stored by name becomes a mapping of the others by their positions."""
        if isinstance(value, torch.Tensor):
            return _STORED if memory_of(value) in self._named else value
        if not isinstance(value, Mapping | list | tuple):
            return value
        members = {
            key: _STORED if _is_inner_state(value, key) else self._beyond_named(one) for key, one in _pairs(value)
        }
        if all(members[key] is one for key, one in _pairs(value) if one is not _STORED) and not _has_mark(value):
            return value
        return {key: one for key, one in members.items() if one is not _STORED} or _STORED

    def _joined(self, fresh: Any, marked: Any, remainder: Any) -> Any:
        """The reverse of `_beyond_named`, with the named parts from a `fresh` answer."""
        if self._beyond_named(marked) is marked or not isinstance(remainder, Mapping):
            return remainder
        members = dict(remainder)
        for key, one in _pairs(fresh):
            if _is_inner_state(marked, key) or marked[key] is _STORED:
                members[key] = one
            elif self._beyond_named(marked[key]) is not marked[key]:
                is_tensor = isinstance(one, torch.Tensor)
                members[key] = one if is_tensor else self._joined(one, marked[key], remainder.get(key, {}))
        return members if isinstance(fresh, Mapping) else type(fresh)(members[key] for key in sorted(members))


class _Marked(dict[Any, Any]):
    """An answer whose usual entries have been gone through one by one."""


@contextmanager
def _same_containers(holder: Any) -> Iterator[None]:
    """`load_state_dict` gives an optimizer new groups, while its wrappers and the loop may hold the old ones."""
    groups, state = vars(holder).get("param_groups"), vars(holder).get("state")
    yield
    if wrappers.inner_optimizers(holder) or groups is None or state is None:
        return
    for old, new in [*zip(groups, holder.param_groups, strict=True), (state, holder.state)]:
        members = dict(new)
        old.clear()
        old.update(members)
    holder.param_groups, holder.state = groups, state


def _is_inner_state(container: Any, key: Any) -> bool:
    """Whether this is an inner optimizer's state, nested or under flattened keys. That optimizer is saved by itself."""
    if not isinstance(container, Mapping) or isinstance(container, _Marked) or not isinstance(key, str):
        return False
    is_nested = key in _USUAL_KEYS and all(one in container for one in _USUAL_KEYS)
    return is_nested or key.startswith(("state.", "param_groups."))


def _has_mark(container: Any) -> bool:
    return any(one is _STORED for _, one in _pairs(container))


def _pairs(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, Mapping) else enumerate(container)


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for _, member in _pairs(value):
            yield from _tensors_in(member)
