"""A step seen with a copy of its weights from `extra`, such as a moving average, in place of the weights."""

import logging
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from mindformers_ckpt.convert.naming.record import stored_record
from mindformers_ckpt.convert.view import SLAB_ELEMENTS, are_equal
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.extra_tensors import keys_by_tensor, prefix_of
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.formats.values import decode_value
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.names import suffixes
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER

logger = logging.getLogger("mindformers_ckpt")

_SAVE_IT = "Save the copy as a Cell, a Module or a mapping of Parameters."


def with_weights_from(step: Source, key: str) -> Source:
    """Show only weights, each from `extra[key]` if that has a copy of it.

    The optimizer's state is hidden: it belongs to the weights that were trained, and its masters would bring them back.
    """
    weights = [name for name, info in step.tensors.items() if info.role == MODEL]
    held = [name for name, own in keys_by_tensor(step).items() if own == key]
    if arrays := _arrays_in(step, key):
        held += arrays
        step = _WithArrays(step, arrays)
    copies = _copies(step, key, held)
    copies |= _tied_copies(step, copies, [name for name in weights if name not in copies and name not in step.spare])
    if others := [name for name in weights if name not in copies and name not in step.spare]:
        logger.info("extra[%r] has no copy of %s, so those are the step's own", key, some_of(others))
    view = Aliased(step, {name: copies.get(name, name) for name in weights})
    view.tensors = {name: replace(info, role=MODEL) for name, info in view.tensors.items()}
    return view


class _WithArrays(Aliased):
    """A step whose tensors include some arrays of its `extra`."""

    def __init__(self, inner: Source, arrays: Mapping[str, Array]) -> None:
        super().__init__(inner, {name: name for name in inner.tensors})
        self._arrays = arrays
        further = {name: TensorInfo(one.dtype.name, one.shape, OPTIMIZER) for name, one in arrays.items()}
        self.tensors = {**self.tensors, **further}

    def fragments(self, name: str) -> Shape:
        return (1,) * self._arrays[name].ndim if name in self._arrays else self.inner.fragments(name)

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        requests = list(requests)
        self.inner.fill((one for one in requests if one.name not in self._arrays), shared=shared)
        for one in (one for one in requests if one.name in self._arrays):
            copy_values(one.name, one.out, self._arrays[one.name][one.box.slices])


def _arrays_in(step: Source, key: str) -> dict[str, Array]:
    """The arrays that are stored within the value itself, as in an object's `state_dict`, named by their paths."""

    def arrays_of(value: object, prefix: str) -> Iterator[tuple[str, Array]]:
        for part, member in value.items() if isinstance(value, Mapping) else ():
            if isinstance(member, np.ndarray) and member.dtype.name in DTYPES:
                yield f"{prefix}{part}", member
            yield from arrays_of(member, f"{prefix}{part}.")

    blob = step.extra_blobs(wanted=lambda stored: stored == key).get(key)
    arrays = dict(arrays_of(decode_value(blob, key), prefix_of(key))) if blob else {}
    if arrays and key in step.differing_extra:
        raise MismatchError(
            f"extra[{key!r}] of {step.path} differs between ranks, and does not say where its tensors lie. {_SAVE_IT}",
            file=step.path,
        )
    return arrays


def _copies(step: Source, key: str, held: list[str]) -> dict[str, str]:
    """For each weight that has one, the stored name of its copy, which ends with the weight's."""
    copies: dict[str, str] = {}
    for stored in held:
        name = stored.removeprefix(prefix_of(key))
        namesakes = (one for one in (name, *suffixes(name)) if one in step.tensors and step.tensors[one].role == MODEL)
        weight = next(namesakes, None)
        if weight is None and step.tensors[stored].plain_shape not in ((), (1,)):
            raise MismatchError(f"{stored!r} in {step.path} is not named after any weight", file=step.path)
        if weight is not None and copies.setdefault(weight, stored) != stored:
            raise MismatchError(
                f"extra[{key!r}] of {step.path} has two copies of {weight!r}; save each under a key of its own",
                file=step.path,
                tensor=weight,
            )
    if not copies:
        others = sorted(set(keys_by_tensor(step).values()) - {key})
        advice = f"It has {some_of(others)}." if others else _SAVE_IT
        raise MismatchError(f"{step.path} has no copy of its weights in extra[{key!r}]. {advice}", file=step.path)
    return copies


def _tied_copies(step: Source, copies: Mapping[str, str], others: list[str]) -> dict[str, str]:
    """An average made from `named_parameters()` has a tied weight under only one of its names.

    Where no record says which names are one tensor, equal values do.
    """
    if not others:
        return {}
    if record := stored_record(step):
        twins = {name: [one for one in record.twins.get(name, ()) if one in copies] for name in others}
        return {name: copies[own[0]] for name, own in twins.items() if own}
    found = {}
    for name in others:
        info = step.tensors[name]
        alike = [one for one in copies if step.tensors[one] == info and one not in step.differing]
        if not alike or name in step.differing or _is_constant(step, name):
            continue
        if twin := next((one for one in alike if are_equal(step, {name: info, one: info})), None):
            found[name] = copies[twin]
    return found


def _is_constant(step: Source, name: str) -> bool:
    """Whether a tensor starts with one value throughout, as biases and gains do, and so may equal another by chance."""
    slab = next(iter(Box.whole(step.tensors[name].plain_shape).slabs(SLAB_ELEMENTS)), None)
    values = step.read(name, slab).reshape(-1)
    return bool((values == values[:1]).all())
