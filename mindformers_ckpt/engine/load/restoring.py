"""Putting the stored values of `extra` back into the tensors, objects and containers that a resume is given."""

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from mindformers_ckpt.convert.naming.record import RECORD_KEY
from mindformers_ckpt.engine.extra import encode_part, local_part
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import LocalState, Transfer
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, some_of
from mindformers_ckpt.formats.extra_tensors import resolved
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.values import decode_value
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array, is_lossless

_SEQUENCES = (list, tuple, deque)
_ABSENT = object()

# Carries out one part of a restoration, and returns the value that then stands in that place.
Restore = Callable[[], Any]


class Restorer:
    """Plans how stored values go back into given ones. Planning raises for a misfit, and changes nothing.

    Tensors, arrays, objects with a state and mutable containers are changed in place, at any depth, because the
    training loop holds references to them. Anything else is a default, whose place the stored value takes.
    """

    def __init__(self, transfer: Transfer, *, strict: bool, cast: bool, cannot_take: Callable[[Any], bool]) -> None:
        self.left_alone: list[str] = []  # the objects that `cannot_take` what is stored
        self.missing_keys: list[str] = []  # those with tensors or objects that nothing is stored for
        self.missing_parts: list[str] = []  # the same, deeper down; only `strict=False` allows these
        self._transfer, self._strict, self._cast, self._cannot_take = transfer, strict, cast, cannot_take

    def plan(self, given: Mapping[str, Any], stored: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
        """The returned call gives the stored values, with the given ones in their places once those are filled."""
        parts = {}
        for key, value in given.items():
            if key in stored:
                parts[key] = self._plan(value, stored[key], f"extra[{key!r}]")
            elif self._holds_state(value):
                self.missing_keys.append(key)
        return lambda: {**given, **stored, **{key: restore() for key, restore in parts.items()}}

    def _plan(self, given: Any, stored: Any, where: str) -> Restore:
        if stored is _ABSENT:
            if self._strict:
                raise MismatchError(f"nothing is stored for {where} (see `exclude` and strict=False)")
            self.missing_parts.append(where)
            return lambda: given
        if (holder := self._transfer.stateful(given)) is not None:
            if self._cannot_take(given):
                self.left_alone.append(where)
                return lambda: given
            return partial(_load_object, given, holder, stored, where)
        if isinstance(given, MutableMapping) and isinstance(stored, Mapping):
            parts = {key: self._member(given.get(key), value, f"{where}[{key!r}]") for key, value in stored.items()}
            for key, value in given.items():
                if key not in stored and self._holds_state(value):
                    parts[key] = self._plan(value, _ABSENT, f"{where}[{key!r}]")
            return lambda: _refill(given, {key: restore() for key, restore in parts.items()})
        if isinstance(given, _SEQUENCES) and isinstance(stored, _SEQUENCES):
            return self._plan_sequence(given, stored, where)
        if isinstance(given, set | bytearray) and type(stored) is type(given):
            return lambda: _refill(given, stored)
        if (own := self._array(given)) is not None:
            return partial(self._fill, given, self._fitted(own, stored, where))
        if self._holds_state(given):
            raise MismatchError(f"{where} is a {type(given).__name__} here, but a {type(stored).__name__} is stored")
        encode_part(given, where, self._transfer)  # refuses an object that nothing could be loaded into
        return lambda: stored

    def _member(self, given: Any, stored: Any, where: str) -> Restore:
        return (lambda: stored) if given is None else self._plan(given, stored, where)

    def _plan_sequence(self, given: Any, stored: Any, where: str) -> Restore:
        own, values = list(given), list(stored)
        # A list may hold one scheduler for each local stage. Equal states fit any number of stages.
        are_schedulers = own and len(own) != len(values) and all(hasattr(one, "optimizer") for one in own)
        if are_schedulers and len({encode_part(value, where, self._transfer) for value in values}) == 1:
            values = [deepcopy(values[0]) for _ in own]
        if self._holds_state(own[len(values) :]):
            values += [_ABSENT] * (len(own) - len(values))
        own += [None] * (len(values) - len(own))
        parts = [self._member(own[index], value, f"{where}[{index}]") for index, value in enumerate(values)]
        container = stored if isinstance(given, tuple) else given  # a given tuple cannot take new members
        if isinstance(container, tuple):
            return lambda: tuple(restore() for restore in parts)
        return lambda: _refill(container, [restore() for restore in parts])

    def _fitted(self, own: Array, stored: Any, where: str) -> Array:
        """The stored values, in the dtype of the tensor that is to take them."""
        if (values := self._array(stored)) is None:
            raise MismatchError(f"{where} is a tensor here, but a {type(stored).__name__} is stored", tensor=where)
        if values.shape != own.shape:
            raise MismatchError(
                f"{where} has shape {own.shape} here but {values.shape} there; give None in its place to get the "
                "stored one back",
                tensor=where,
            )
        if not own.flags.writeable:
            raise InvalidArgumentError(f"{where} is a read-only array", tensor=where)
        has_mask = isinstance(values, np.ma.MaskedArray)
        if has_mask and not isinstance(own, np.ma.MaskedArray):
            raise MismatchError(f"{where} has no mask here, but one is stored", tensor=where)
        if values.dtype == own.dtype:
            return values
        old, new = values.dtype.name, own.dtype.name
        is_known = old in DTYPES and new in DTYPES and not has_mask
        are_floats = is_known and DTYPES[old].is_float and DTYPES[new].is_float
        if not (is_known and is_lossless(old, new)) and not (are_floats and self._cast):
            advice = " (pass cast=True to convert)" * are_floats
            raise MismatchError(f"{where} is {new} here but {old} there{advice}", tensor=where)
        copy_values(where, converted := np.empty(own.shape, own.dtype), values)
        return converted

    def _fill(self, given: Any, values: Array) -> Any:
        if isinstance(given, np.ndarray):
            given[...] = values
        else:
            self._transfer.copy_in([local_part(given)], [values])
        return given

    def _array(self, value: Any) -> Array | None:
        return value if isinstance(value, np.ndarray) else self._transfer.to_array(local_part(value))

    def _holds_state(self, value: Any) -> bool:
        """Whether training would carry on from fresh values if nothing were loaded into this."""
        if self._transfer.stateful(value) is not None or self._array(value) is not None:
            return True
        members = value.values() if isinstance(value, Mapping) else value if isinstance(value, _SEQUENCES) else ()
        return any(map(self._holds_state, members))


def _load_object(given: Any, holder: Any, state: Any, where: str) -> Any:
    try:
        holder.load_state_dict(state)
    except Exception as error:
        raise MismatchError(f"{where} refused its stored state: {error!r}") from error
    return given


def _refill(container: Any, members: Any) -> Any:
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(members)
    return container


def plan_extra(
    source: Source, extra: Mapping[str, Any], state: LocalState, options: LoadOptions, report: LoadReport, rank: int
) -> Callable[[], dict[str, Any]]:
    """Check the stored `extra` against the given one, and return the call that restores it."""

    def is_selected(key: str) -> bool:
        return options.selects(f"extra.{key}") and key not in state.extra_as_tensors and key != RECORD_KEY

    if not report.same_layout and (keys := sorted(filter(is_selected, source.differing_extra))):
        raise MismatchError(
            f"the saved values of extra {some_of(keys)} differ between ranks, so they load only on the layout that "
            f"saved them (or pass exclude='extra.{keys[0]}')"
        )
    blobs = source.extra_blobs(rank, is_selected)
    cannot_take = state.belongs_to_framework if report.other_runtime else lambda _: False
    restorer = Restorer(state.transfer, strict=options.strict, cast=options.cast, cannot_take=cannot_take)
    to_tensor = state.transfer.to_tensor
    stored = {key: resolved(source, key, decode_value(blob, key, to_tensor), to_tensor) for key, blob in blobs.items()}
    restore = restorer.plan({key: value for key, value in extra.items() if is_selected(key)}, stored)
    if (absent := restorer.missing_keys) and options.strict and source.job is not None:
        raise MismatchError(f"{source.path} has no state for extra {some_of(absent)} (see `exclude` and strict=False)")
    report.missing += [f"extra.{key}" for key in absent] + restorer.missing_parts
    if report.other_runtime:
        report.not_carried_over += [*restorer.left_alone, "the framework's random generators"]
    return restore
