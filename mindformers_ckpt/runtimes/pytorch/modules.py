"""Finding the named tensors in a tree of Modules, under the names that the unwrapped model would give them.

This reads each Module's own tables, because `state_dict` makes a new tensor for every entry, and is slow enough to
show in the stall of an overlapped save.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from mindformers_ckpt.errors import InvalidArgumentError

_RENAMINGS = "_mindformers_ckpt_renamings"
_CHECKED = "_mindformers_ckpt_checked"
_WRAPPED = ("_orig_mod", "_wrapped_module")  # how `torch.compile` and activation checkpointing end the inner's key
_BY_HAND = "Pass a mapping of names to its tensors as the stage, and the rest of its state in `extra`."

Tensors = dict[str, Any]


class _Kind(NamedTuple):
    """What a class of Modules does beyond holding parameters and buffers."""

    is_replicator: bool  # it holds the model as `module`
    can_reshard: bool
    has_extra_state: bool
    has_own_state_dict: bool
    refusal: str | None


def module_of(stage: Any) -> Any:
    """The Module of one of PyTorch's or hyper-parallel's pipeline stages. Anything else is returned as it is."""
    return stage if isinstance(stage, nn.Module) else getattr(stage, "submod", getattr(stage, "submodule", stage))


def named_tensors(stage: Any) -> tuple[Tensors, Tensors]:
    """Return the parameters and the persistent buffers. A tied parameter is there under each of its names."""
    weights: Tensors = {}
    buffers: Tensors = {}
    _walk(stage, "", weights, buffers, vars(stage).get(_RENAMINGS, ()))
    return weights, buffers


def rename(stage: Any, choose: Callable[[list[str]], Callable[[str], str]]) -> None:
    renamed = choose([name for tensors in named_tensors(stage) for name in tensors])
    vars(stage)[_RENAMINGS] = (*vars(stage).get(_RENAMINGS, ()), renamed)


def _walk(module: Any, prefix: str, weights: Tensors, buffers: Tensors, renamings: Any) -> None:
    if renamings:
        inner: tuple[Tensors, Tensors] = {}, {}
        _walk(module, "", *inner, ())
        for found, own in zip((weights, buffers), inner, strict=True):
            for name, tensor in own.items():
                for renamed in renamings:
                    name = renamed(name)
                found[prefix + name] = tensor
        return
    kind, tables = _kind(module.__class__), vars(module)
    if kind.refusal or (kind.has_extra_state and not _is_empty(module.get_extra_state())):
        reason = kind.refusal or f"has extra state, which is not a parameter or a buffer. {_BY_HAND}"
        where = prefix.removesuffix(".")
        raise InvalidArgumentError(f"the {type(module).__name__} at {where!r} {reason}", tensor=where or None)
    if (kind.has_own_state_dict or tables["_state_dict_hooks"]) and _CHECKED not in tables:
        _refuse_further_entries(module, prefix)
    if kind.can_reshard:
        module.reshard()  # while it is unsharded, it holds temporary full-size parameters under the same names
    for key, weight in tables["_parameters"].items():
        if weight is not None:
            weights[prefix + key] = weight
    for key, buffer in tables["_buffers"].items():
        if buffer is not None and key not in tables["_non_persistent_buffers_set"]:
            buffers[prefix + key] = buffer
    for key, child in tables["_modules"].items():
        if child is not None:
            is_wrapped = key == "module" if kind.is_replicator else key[0] == "_" and key.endswith(_WRAPPED)
            _walk(child, prefix if is_wrapped else f"{prefix}{key}.", weights, buffers, vars(child).get(_RENAMINGS))


@lru_cache(maxsize=1024)
def _kind(kind: Any) -> _Kind:
    refusal = None
    if any(base.__name__ == "FullyShardedDataParallel" for base in kind.__mro__):
        refusal = "is FSDP1, whose flat parameters cannot be stored by name; shard the model with fully_shard instead"
    elif kind._save_to_state_dict is not nn.Module._save_to_state_dict:
        refusal = f"builds its own state_dict, so it may have state that is not a parameter or a buffer. {_BY_HAND}"
    return _Kind(
        is_replicator=issubclass(kind, nn.parallel.DistributedDataParallel | nn.DataParallel),
        can_reshard=callable(getattr(kind, "reshard", None)),
        has_extra_state=kind.get_extra_state is not nn.Module.get_extra_state,
        has_own_state_dict=kind.state_dict is not nn.Module.state_dict,
        refusal=refusal,
    )


def _refuse_further_entries(module: Any, prefix: str) -> None:
    """Wrappers use an override or a hook only to rename, but a module may also add state there."""
    entries = module.state_dict(keep_vars=True)
    held = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    names, identities = {name for name, _ in held}, {id(tensor) for _, tensor in held}
    for key, value in entries.items():
        if key not in names and id(value) not in identities and not _is_empty(value):
            raise InvalidArgumentError(
                f"the state_dict of the {type(module).__name__} has {key!r}, which is not a parameter or a buffer. "
                + _BY_HAND,
                tensor=prefix + key,
            )
    vars(module)[_CHECKED] = True


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, torch.Tensor) and not state.numel())
