"""Small values of Python's library, NumPy and the frameworks, as a tag and builtins: paths, dtypes and generators.

No framework is imported. In a program that does not use it, one of its values comes back as those builtins.
"""

import random
import sys
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from mindformers_ckpt.layout.dtypes import DTYPES, FROM_MINDSPORE

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

_PATHS = {kind.__name__: kind for kind in (PosixPath, PurePosixPath, PureWindowsPath)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def taken_apart(value: Any) -> tuple[str, Any] | None:
    """The tag and the builtins of a value, or None if it is of no kind that is known here."""
    kind, torch, mindspore = type(value), sys.modules.get("torch"), sys.modules.get("mindspore")
    if kind in _PATHS.values():
        return kind.__name__, str(value)
    if isinstance(value, np.dtype) and value.name in DTYPES and value.isnative:
        return "dtype", value.name
    if isinstance(value, np.dtype) and value.kind != "V":
        return "dtype", value.str
    if kind is type and issubclass(value, np.generic) and value.__name__ in DTYPES:
        return "scalar_type", value.__name__
    if kind is random.Random:
        return "Random", value.getstate()
    if kind in GENERATORS and (state := generator_state(value))["bit_generator"] in _BIT_GENERATORS:
        return kind.__name__, state
    if torch and kind in (torch.dtype, torch.device):
        return f"torch.{kind.__name__}", str(value).removeprefix("torch.")
    if torch and kind is torch.Size:
        return "torch.Size", tuple(value)
    if mindspore and isinstance(value, mindspore.Type) and str(value) in FROM_MINDSPORE:
        return "mindspore.dtype", FROM_MINDSPORE[str(value)]
    return None


def put_together(tag: str, parts: Any) -> Any:
    """The reverse of `taken_apart`."""
    torch, mindspore = sys.modules.get("torch"), sys.modules.get("mindspore")
    if tag in _PATHS:
        return _PATHS[tag](parts)
    if tag == "dtype":
        return DTYPES[parts].numpy if parts in DTYPES else np.dtype(str(parts))
    if tag == "scalar_type":
        return DTYPES[parts].numpy.type
    if tag == "Random":
        return set_generator_state(random.Random(0), parts)
    if tag in ("RandomState", "Generator") and parts["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, parts["bit_generator"])(0)
        return set_generator_state(getattr(np.random, tag)(bits), parts)
    if tag == "torch.dtype":
        return _dtype_of(torch, "dtype", parts)
    if tag == "mindspore.dtype":
        return _dtype_of(mindspore, "Type", parts.replace("bool", "bool_")) if parts in DTYPES else parts
    if tag == "torch.Size":
        return torch.Size(parts) if torch else parts
    if tag == "torch.device":
        return torch.device(parts) if torch and hasattr(torch, str(parts).partition(":")[0]) else parts
    raise ValueError("unknown kind of value")


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator_state(generator: Any, state: Any) -> Any:
    """Return the generator."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
    return generator


def _dtype_of(framework: Any, class_name: str, name: str) -> Any:
    found = vars(framework).get(name) if framework else None
    return found if framework and isinstance(found, getattr(framework, class_name)) else name
