"""Telling whether a Module's state is just its parameters and buffers, or whether its own code has a say."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from mindformers_ckpt.runtimes.class_cache import cache_by_class

# Their hooks and overrides only reshard, hide a wrapper's name, or read the files of old versions.
_TRANSPARENT = ("torch.nn.", "torch.distributed.", "torch._dynamo.", "hyper_parallel.", "deepspeed.runtime.engine")
_WRAPPED = ("_orig_mod", "_wrapped_module")  # how `torch.compile` and activation checkpointing end the inner's key
_REPLICATORS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}


class Kind(NamedTuple):
    """What a class of Modules does beyond holding parameters and buffers."""

    is_replicator: bool  # it holds the model as `module`
    is_fsdp1: bool
    can_reshard: bool
    has_extra_state: bool
    overrides_saving: bool
    overrides_loading: bool


@cache_by_class
def kind_of(kind: Any) -> Kind:
    def overrides(*methods: str) -> bool:
        return any(is_users(vars(base)[name]) for base in kind.__mro__ for name in methods if name in vars(base))

    names = {base.__name__ for base in kind.__mro__}
    return Kind(
        is_replicator=not names.isdisjoint(_REPLICATORS),
        is_fsdp1="FullyShardedDataParallel" in names,
        can_reshard=callable(getattr(kind, "reshard", None)),
        has_extra_state=kind.get_extra_state is not nn.Module.get_extra_state,
        overrides_saving=overrides("state_dict", "_save_to_state_dict"),
        overrides_loading=overrides("load_state_dict", "_load_from_state_dict"),
    )


def has_own_saving(kind: Kind, tables: dict[str, Any]) -> bool:
    """`tables` are the Module's attributes."""
    if kind.overrides_saving or "state_dict" in tables:
        return True
    before, after = tables["_state_dict_pre_hooks"], tables["_state_dict_hooks"]
    return bool((before and users_hooks(before)) or (after and users_hooks(after)))


def has_own_loading(kind: Kind, tables: dict[str, Any]) -> bool:
    is_overridden = kind.overrides_loading or "load_state_dict" in tables
    hooks = tables["_load_state_dict_pre_hooks"]
    return is_overridden or bool(hooks and users_hooks(hooks))


def is_wrapped(kind: Kind, key: str) -> bool:
    """Whether a Module's child under this key is the one that it wraps, and so has its name."""
    return key == "module" if kind.is_replicator else key[0] == "_" and key.endswith(_WRAPPED)


def users_hooks(hooks: dict[int, Any]) -> Iterable[Any]:
    return list(filter(is_users, hooks.values()))


def is_users(code: Any) -> bool:
    """Whether a hook or a method may change what a Module's state is."""
    code = getattr(code, "hook", code)  # as PyTorch wraps some
    code = code.func if isinstance(code, partial) else code
    module = getattr(code, "__module__", None) or ""
    return not module.startswith(_TRANSPARENT) or module == "torch.nn.modules.lazy"
