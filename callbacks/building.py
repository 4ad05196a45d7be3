"""From a `checkpoint:` section and a `callbacks:` list to callbacks."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import asdict

from mindformers_ckpt.callbacks.base import in_safe_order
from mindformers_ckpt.callbacks.checkpoint import CheckpointCallback
from mindformers_ckpt.callbacks.loss import LossCallback
from mindformers_ckpt.callbacks.max_logits import MaxLogitsMonitor
from mindformers_ckpt.config.schema import CHECKPOINT_TYPES, CallbackEntry, load_config
from mindformers_ckpt.errors import InvalidArgumentError, unknown_name
from mindformers_ckpt.store.location import PathLike


def build_callbacks(config: PathLike | Mapping[str, Any], *, custom: Iterable[type] = (), **objects: Any) -> list[Any]:
    """Build a LossCallback, a CheckpointCallback if the config has a section for it, and then the listed callbacks.

    An entry of type `CheckpointCallback` or `DropIn` adds its keys to the `checkpoint:` section, and one of type
    `LossCallback` replaces the default one. `MaxLogitsReset` is a `MaxLogitsMonitor` with `enable_logging: false`.

    Args:
        config: A YAML file, or a mapping with its contents.
        custom: Further classes that entries of `callbacks:` may name.
        **objects: Arguments of the CheckpointCallback that YAML cannot hold, such as `extra`.

    Raises:
        InvalidArgumentError: A key, a value or a callback's type is not valid.

    Example:
        >>> len(build_callbacks({"checkpoint": {"save_path": "ckpt"}}))
        2
    """
    checked = load_config(config)
    classes = {kind.__name__: kind for kind in (LossCallback, MaxLogitsMonitor, *custom)}
    listed = [_build(entry, classes) for entry in checked.callbacks]
    loss = [] if any(isinstance(callback, LossCallback) for callback in listed) else [LossCallback()]
    objects = {"rules": checked.conversion, **objects}
    checkpoint = [CheckpointCallback(**asdict(checked.checkpoint) | objects)] if checked.checkpoint else []
    return in_safe_order([*loss, *checkpoint, *listed])


def _build(entry: CallbackEntry, classes: Mapping[str, Callable[..., Any]]) -> Any:
    if entry.type not in classes:
        problem = unknown_name("callback type", entry.type, [*classes, *CHECKPOINT_TYPES])
        raise InvalidArgumentError(f"{problem}. Pass classes of your own in `custom`.")
    parameters = inspect.signature(classes[entry.type]).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in entry.arguments.keys() - parameters.keys():
            raise InvalidArgumentError(f"{entry.type}: {unknown_name('key', name, parameters)}")
    return classes[entry.type](**entry.arguments)
