"""A step seen with a copy of its weights from `extra`, such as a moving average, in place of the weights."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from mindformers_ckpt.convert.view import are_equal
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.extra_tensors import keys_by_tensor, prefix_of
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.names import suffixes
from mindformers_ckpt.layout.shard import MODEL

logger = logging.getLogger("mindformers_ckpt")


def with_weights_from(step: Source, key: str) -> Source:
    """Show only weights, each from `extra[key]` if that has a copy of it.

    The optimizer's state is hidden: it belongs to the weights that were trained, and its masters would bring them back.
    """
    weights = [name for name, info in step.tensors.items() if info.role == MODEL]
    copies = _copies(step, key)
    copies |= _tied_copies(step, copies, [name for name in weights if name not in copies and name not in step.spare])
    if others := [name for name in weights if name not in copies and name not in step.spare]:
        logger.info("extra[%r] has no copy of %s, so those are the step's own", key, some_of(others))
    view = Aliased(step, {name: copies.get(name, name) for name in weights})
    view.tensors = {name: replace(info, role=MODEL) for name, info in view.tensors.items()}
    return view


def _copies(step: Source, key: str) -> dict[str, str]:
    """For each weight that has one, the stored name of its copy, which ends with the weight's."""
    keys = keys_by_tensor(step)
    copies: dict[str, str] = {}
    for stored in (name for name, own in keys.items() if own == key):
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
        others = sorted(set(keys.values()) - {key})
        advice = f"It has {some_of(others)}" if others else "Save one as a Cell, a Module or a mapping of Parameters"
        raise MismatchError(f"{step.path} has no copy of its weights in extra[{key!r}]. {advice}.", file=step.path)
    return copies


def _tied_copies(step: Source, copies: Mapping[str, str], others: list[str]) -> dict[str, str]:
    """An average made from `named_parameters()` has a tied weight under only one of its names."""
    found = {}
    for name in others:
        info = step.tensors[name]
        if len(info.shape) < 2 or name in step.differing:  # vectors are often equal by chance
            continue
        alike = (one for one in copies if step.tensors[one] == info and one not in step.differing)
        if twin := next((one for one in alike if are_equal(step, {name: info, one: info})), None):
            found[name] = copies[twin]
    return found
