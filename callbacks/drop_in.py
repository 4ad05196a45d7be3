"""Moving a MindFormers job onto this library.

Only `Trainer.train` is wrapped. It is the one hook that is still ahead when a YAML entry is built,
and by the time it runs the list of callbacks is complete.
"""

import inspect
import os
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any

from mindformers_ckpt.callbacks.arguments import takes_arguments_of
from mindformers_ckpt.callbacks.base import TrainerCallback, in_safe_order
from mindformers_ckpt.callbacks.checkpoint import CheckpointCallback
from mindformers_ckpt.callbacks.hosts import MindFormersLoop
from mindformers_ckpt.callbacks.loss import LossCallback
from mindformers_ckpt.callbacks.max_logits import MaxLogitsMonitor
from mindformers_ckpt.callbacks.outputs import forward_log_lines
from mindformers_ckpt.config.callback_options import CheckpointOptions, read_arguments
from mindformers_ckpt.config.loading import convert
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError
from mindformers_ckpt.store.location import locate
from mindformers_ckpt.store.urls import scheme_of

RELEASES = ("1.9", "2.0", "2.1")

_HOOKS = {
    "train": ["self", "checkpoint_path", "mode"],
    "_load_checkpoint": ["self", "checkpoint_path", "model", "optimizer", "global_step"],
    "_create_built_in_callbacks": ["self"],
}
_POSITION_FIELDS = ("_consumed_samples", "_resumed", "_base_units", "_balance_source")  # from 2.1 on
_PYTHON_OBJECTS = ("keep", "extra", "rules", "lora_config", "group", "store", "on_commit", "on_event")
_LOADING = ("load_path", "no_load_optim", "load_balanced", "base_load_path", "rules", "lora_config")
_ONLY_FOR_SAVING = ("save_max", "save_interleaved_steps", "prefix")
_OPTIONS = "_mindformers_ckpt_options"


@takes_arguments_of(CheckpointCallback)
def install(**options: Any) -> None:
    """Make MindFormers' Trainer save, resume and log through this library. Call it before the Trainer is built.

    This library's `LossCallback`, `CheckpointCallback` and `MaxLogitsMonitor` replace MindFormers' own. If you pass one
    of them to the Trainer or list it in `callbacks:`, that one is used, so none runs twice. A `CheckpointCallback` of
    yours that saves to the section's `save_path` takes the options that you did not give it from this call, or else
    from the `checkpoint:`, `conversion:` and `lora_config` sections. Giving an option two values is an error.

    `train(checkpoint_path=...)` replaces `load_path`, though with `auto_resume` a checkpoint in `save_path` comes
    first. `remove_redundancy` keeps the section's value, which is false if it is left out. `skipped_samples` must add
    whole batches (micro-batches on 2.1), and cannot be used with `balance_enabled`. Log lines go to MindFormers'
    logger. `Trainer.inference()` always uses MindFormers' own loader.

    A Trainer whose hooks differ from the known ones is refused, as is a subclass with its own `_load_checkpoint`.
    Without this call, the callbacks still run in a stock Trainer that has `enable_save: false`. On 2.1 they can then
    save but not resume, because only the Trainer can reach the data position.

    Args:
        **options: Arguments of `CheckpointCallback`, which override each job's `checkpoint:` section.

    Raises:
        InvalidArgumentError: MindFormers is absent or of another release, or an option is unknown.

    Example:
        >>> install(overlap=True, keep_every=10_000)  # doctest: +SKIP
    """
    _check_options(options)
    setattr(_hook_up(), _OPTIONS, options)


class DropIn(TrainerCallback):
    """`install` as an entry of MindFormers' `callbacks:`, with the same errors.

    Args:
        **options: As for `install`.

    Example:
        >>> trainer = Trainer(config, callbacks=[DropIn(overlap=True)])  # doctest: +SKIP
    """

    def __init__(self, **options: Any) -> None:
        _check_options(options)
        _hook_up()
        self.options = options


def _check_options(options: dict[str, Any]) -> None:
    plain = {name: value for name, value in options.items() if name not in _PYTHON_OBJECTS}
    # The section, which is not known yet, may supply the base.
    read_arguments({"base_load_path": ".", **plain}, CheckpointOptions, "CheckpointCallback")


def _hook_up() -> Any:
    try:
        version = import_module("mindformers").__version__
        trainer_class = import_module("mindformers.pynative.trainer.trainer").Trainer
    except ImportError as error:
        raise InvalidArgumentError(f"the drop-in needs MindFormers' PyNative Trainer, but: {error}") from error
    if hasattr(trainer_class, _OPTIONS):
        return trainer_class
    if ".".join(version.split(".")[:2]) not in RELEASES:
        raise _refusal(f"it is release {version}")
    for name, expected in _HOOKS.items():
        method = getattr(trainer_class, name, None)
        if method is None or list(inspect.signature(method).parameters) != expected:
            raise _refusal(f"it has no {name}({', '.join(expected[1:])})")
    original = trainer_class.train
    if "_load_checkpoint" not in inspect.unwrap(original).__code__.co_names:
        raise _refusal("its train() does not call _load_checkpoint")

    @wraps(original)
    def train(self: Any, checkpoint_path: str | None = None, mode: str = "pretrain") -> Any:
        _check_trainer(self, trainer_class)
        return _train(self, original, checkpoint_path, mode)

    trainer_class.train = train
    setattr(trainer_class, _OPTIONS, {})
    forward_log_lines(import_module("mindformers.tools.logger").get_logger)  # which changes with the output folder
    registry = import_module("mindformers.tools.register.register")
    entries = {"CheckpointCallback": DropIn} | {k.__name__: k for k in (DropIn, LossCallback, MaxLogitsMonitor)}
    for name, kind in entries.items():
        registry.MindFormerRegister.register_cls(kind, registry.MindFormerModuleType.CALLBACK, alias=name)
    return trainer_class


def _check_trainer(trainer: Any, stock_class: Any) -> None:
    if "_load_checkpoint" in vars(trainer) or type(trainer)._load_checkpoint is not stock_class._load_checkpoint:
        raise _refusal(f"{type(trainer).__name__} has its own _load_checkpoint, which would never run")
    if hasattr(trainer._init_train_state(), "consumed_samples"):
        for name in _POSITION_FIELDS:
            if not hasattr(trainer, name):
                raise _refusal(f"it has no {name}")


def _refusal(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the drop-in cannot take over this MindFormers Trainer: {reason}. It knows the stock Trainers of "
        f"{', '.join(RELEASES)}. Pass the callbacks to the Trainer yourself, or use one of those."
    )


def _train(trainer: Any, original: Any, checkpoint_path: str | None, mode: str) -> Any:
    handler, host = trainer.callback_handler, MindFormersLoop(trainer)
    stock_list = handler.callbacks
    ours = _checkpoint_callback(trainer, checkpoint_path)

    def load(*_args: Any, **_kwargs: Any) -> None:
        # All stages in one pass, though 2.0 calls this once for each.
        ours.start(trainer.state, host, trainer.model, trainer.optimizer, trainer.train_dataset, trainer.lr_scheduler)

    handler.callbacks, trainer._load_checkpoint = _replace_built_ins(stock_list, ours), load
    try:
        # Any path makes the Trainer call `load`, which knows the real one.
        return original(trainer, checkpoint_path or "mindformers_ckpt", mode)
    finally:
        for callback in handler.callbacks:
            if isinstance(callback, CheckpointCallback):
                with suppress(CheckpointError):  # only open if training raised, and that error comes first
                    callback.close(after_error=True)
        handler.callbacks = stock_list
        del trainer._load_checkpoint


def _checkpoint_callback(trainer: Any, checkpoint_path: str | None) -> CheckpointCallback:
    """The section's, or the user's own if that saves in its place. It is also the one that loads."""
    section, listed = trainer.config.checkpoint, trainer.callback_handler.callbacks
    options = {name: getattr(section, name) for name in CheckpointOptions.__struct_fields__ if hasattr(section, name)}
    stock = [callback for callback in listed if _is_stock(callback, "CheckpointCallback")]
    if len(stock) > 1:
        raise _refusal("it has two of MindFormers' CheckpointCallbacks; make the second one mindformers_ckpt's")
    # The script may have removed that callback, or put in one with other arguments.
    options["enable_save"] = bool(stock)
    for callback in stock:
        options |= {name: value for name, value in vars(callback).items() if name in options}
    options["lora_config"] = getattr(trainer.config, "lora_config", None)
    if (rules := getattr(trainer.config, "conversion", None)) is not None:
        options["rules"] = convert(rules.to_dict() if hasattr(rules, "to_dict") else rules, Conversion, "conversion")
    installed = dict(getattr(trainer, _OPTIONS))
    for entry in listed:
        if isinstance(entry, DropIn):
            installed |= entry.options
    explicit = {"load_path": checkpoint_path} if checkpoint_path else {}
    merged: dict[str, Any] = options | installed | explicit
    for own in listed:
        if isinstance(own, CheckpointCallback):
            is_same_root = _root(own.options.save_path) == _root(merged.get("save_path"))
            if is_same_root or not merged["enable_save"]:
                inherited = options if merged["enable_save"] else {n: options[n] for n in _LOADING if n in options}
                return _complete(own, inherited, installed, explicit)
    if not merged["enable_save"]:  # the stock Trainer never reads these then, so they may hold anything
        merged = {name: value for name, value in merged.items() if name not in _ONLY_FOR_SAVING}
    return CheckpointCallback(**merged)


def _complete(
    own: CheckpointCallback, section: dict[str, Any], installed: dict[str, Any], explicit: dict[str, Any]
) -> CheckpointCallback:
    """What the user's callback leaves unsaid comes from `install`, or else from the section."""
    given = own.arguments
    if given.get("load_path"):  # the section's flag is about the section's path
        section = {name: value for name, value in section.items() if name != "no_load_optim"}
    installed = {name: value for name, value in installed.items() if name not in ("save_path", "enable_save")}
    for name in sorted(installed.keys() & given.keys()):
        ours, theirs = (os.fspath(v) if isinstance(v, os.PathLike) else v for v in (given[name], installed[name]))
        if ours is not theirs and (name == "extra" or ours != theirs):
            if name == "storage_options":  # they may hold keys
                ours, theirs = "one thing", "another"
            raise InvalidArgumentError(
                f"{name} is {ours!r:.80} in your CheckpointCallback, but {theirs!r:.80} in install() or the DropIn "
                "entry; give it in one place"
            )
    CheckpointCallback.__init__(own, **section | installed | given | explicit)
    own.arguments = given
    return own


def _replace_built_ins(listed: list[Any], checkpoint: CheckpointCallback) -> list[Any]:
    """Ours take the places of MindFormers' own, and none is there twice."""
    loss = next((one for one in listed if isinstance(one, LossCallback)), None)
    stock_monitors = [one for one in listed if _is_stock(one, "MaxLogitsMonitor", "MaxLogitsReset")]
    monitor = next((one for one in listed if isinstance(one, MaxLogitsMonitor)), None)
    if monitor is None and stock_monitors:
        stock = max(stock_monitors, key=_logs)
        monitor = MaxLogitsMonitor(getattr(stock, "step_interval", 1), _logs(stock))
    replaced = []
    callback: Any
    for callback in [*listed, checkpoint]:
        if _is_stock(callback, "LossCallback"):
            callback = loss = loss or LossCallback(callback.log_interval)
        elif callback in stock_monitors:
            callback = monitor
        elif _is_stock(callback, "CheckpointCallback"):
            callback = checkpoint
        if not isinstance(callback, DropIn) and callback not in replaced:
            replaced.append(callback)
    return in_safe_order(replaced)


def _is_stock(callback: Any, *names: str) -> bool:
    return type(callback).__module__.startswith("mindformers.") and type(callback).__name__ in names


def _logs(monitor: Any) -> bool:
    return bool(getattr(monitor, "enable_logging", type(monitor).__name__ == "MaxLogitsMonitor"))


def _root(save_path: str | None) -> Any:
    if save_path and scheme_of(str(save_path)):
        return str(save_path).rstrip("/")
    return locate(save_path).resolve() if save_path else None
