"""Moving a torchtitan job onto this library.

Its `checkpoint` section then builds a manager that saves and resumes through `CheckpointCallback`. What that section
calls exports and imports, in `export_dtype` or in Hugging Face's format, is still done by torchtitan's own code.
"""

import dataclasses
from typing import Any

from mindformers_ckpt import InvalidArgumentError, MismatchError
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from mindformers_ckpt.integrations.starting import (
    Extra,
    carrying_on,
    check_options,
    exists,
    step_folder,
    stock_metric,
)

RELEASE = "0.3"

_STATES = ("train_state", "dataloader", "lr_scheduler")


def install(**options: Any) -> None:
    """Make torchtitan's Trainer save and resume through this library. Call it before the Trainer is built.

    `enable`, `folder`, `interval`, `keep_latest_k`, `enable_first_step_checkpoint`, `load_only`, `exclude_from_loading`
    and `initial_load_model_only` keep their meaning. `load_step` loads that step, whether this library or DCP saved it,
    and keeps the later ones. `initial_load_path` may be any checkpoint that this library reads. For
    `last_save_model_only`, `export_dtype`, `last_save_in_hf`, `initial_load_in_hf` and `create_seed_checkpoint`,
    torchtitan's own code writes the exports and reads the imports. A job with another manager than `CheckpointManager`,
    such as torchft's, is refused. A checkpoint records the loss if that was logged at its step.

    Args:
        **options: Arguments of `CheckpointCallback`, which override each job's `checkpoint` section.

    Raises:
        InvalidArgumentError: torchtitan is absent or of another release, or an option is unknown.

    Example:
        >>> install(overlap=True, local_path="/dev/shm/job")  # doctest: +SKIP
    """
    check_options(options, _STATES)
    try:
        from torchtitan import __version__ as version
    except ImportError as error:
        raise InvalidArgumentError(f"this integration needs torchtitan {RELEASE}, but: {error}") from error
    if not version.startswith(f"{RELEASE}."):
        raise InvalidArgumentError(f"this integration supports torchtitan {RELEASE}, and {version} is installed")
    from torchtitan.components.checkpointer import BaseCheckpointManager, CheckpointManager

    def build(config: Any, **parts: Any) -> Any:
        if not config.enable:
            return config._owner(config=config, **parts)
        if config._owner is not CheckpointManager:
            raise InvalidArgumentError(
                f"install() takes the place of torchtitan's CheckpointManager, but this job has a "
                f"{config._owner.__name__}"
            )
        stock = CheckpointManager(dataclasses.replace(config, async_mode="disabled", keep_latest_k=0), **parts)
        return Manager(config, stock, options)

    BaseCheckpointManager.Config.build = build


class Manager:
    """What torchtitan's Trainer has as its `checkpointer`.

    Attributes:
        callback: The `CheckpointCallback`, once `load` has been called.
    """

    def __init__(self, config: Any, stock: Any, options: dict[str, Any]) -> None:
        self.callback: CheckpointCallback | None = None
        self.states = stock.states
        self._config, self._stock, self._state = config, stock, TrainerState()
        self._options = {
            "save_path": stock.folder,
            "enable_save": not config.load_only,
            "save_interleaved_steps": config.interval,
            "save_max": config.keep_latest_k or None,
            "async_save": config.async_mode != "disabled",
            "overlap": config.async_mode == "async_with_pinned_mem",
            **options,
        }
        self._job = {"model": self.states["model"].model, "optimizer": self.states["optimizer"]}
        self._logged_loss: dict[int, float] = {}
        self._stock_step = -1

    def load(self, step: int = -1) -> bool:
        """Resume from `step`, or from the latest. With none, load what the section's `initial_` settings name."""
        self._stock_step = self._stock._find_load_step()
        config, start = self._config, self._start(step)
        states = {key: value for key, value in self.states.items() if key not in self._job and value is not None}
        for key in sorted(set(config.exclude_from_loading) - self.states.keys()):
            raise InvalidArgumentError(f"exclude_from_loading names {key!r}, which the job does not save")
        to_load = {key: value for key, value in states.items() if key not in config.exclude_from_loading}
        extra = Extra(to_load, self._options.get("extra") or {})
        self.close()
        options: dict[str, Any] = self._options | start | {"extra": extra}
        self.callback = CheckpointCallback(**options)
        left_out = {"optimizer": None} if "optimizer" in config.exclude_from_loading else {}
        try:
            self.callback.on_train_begin(None, self._state, **(self._job | left_out))
        except MismatchError as error:
            if "extra['dataloader']" not in str(error):
                raise
            raise MismatchError(
                f"{error} If the data-parallel degree has changed, name dataloader in exclude_from_loading, which "
                "starts the data again."
            ) from error.__cause__
        extra.update(states)  # all are saved
        self._watch_loss(self.states["train_state"])
        if self.callback.loaded is None and config.initial_load_in_hf:
            return bool(self._stock.load())
        return self.callback.loaded is not None

    def save(self, curr_step: int, last_step: bool = False) -> bool:
        """Called after every step. Return whether the section asks for a checkpoint at this one."""
        config, is_export = self._config, last_step and self._config.last_save_model_only
        if self.callback is None:  # a seed checkpoint, which has no training around it
            return bool(self._stock.save(curr_step, last_step))
        self._state.global_step = curr_step
        if is_export:
            self.close()
            return bool(self._stock.save(curr_step, last_step))
        is_extra = last_step or (curr_step == 1 and config.enable_first_step_checkpoint)
        if is_extra:
            self.callback.request_save()
        loss, metrics = self._logged_loss.get(curr_step), stock_metric(self._stock_step)
        self.callback.on_step_end(None, self._state, loss=loss, metrics=metrics, **self._job)
        if self.callback.was_stopped:
            self.states["train_state"].config.training.steps = curr_step
        if last_step or self.callback.was_stopped:
            self.callback.on_train_end(None, self._state, **self._job)
        return not config.load_only and (is_extra or curr_step % config.interval == 0)

    def maybe_wait_for_staging(self) -> None:
        if self.callback and self.callback.checkpointer:
            self.callback.checkpointer.fence()

    def maybe_wait_for_saving(self) -> None:
        if self.callback and self.callback.checkpointer:
            self.callback.checkpointer.wait()

    def close(self) -> None:
        """torchtitan also calls this when one rank has raised, so it uses no collective unless training has ended."""
        if self.callback:
            self.callback.close(after_error=self._state.global_step < self.states["train_state"].config.training.steps)

    def _watch_loss(self, trainer: Any) -> None:
        """Only the metrics' logger is told the loss. The stages before the last are given a placeholder."""
        log = trainer.metrics_processor.log

        def note_and_log(step: int, loss: float, *arguments: Any, **keywords: Any) -> None:
            self._logged_loss = {step: loss}
            log(step, loss, *arguments, **keywords)

        if not trainer.parallel_dims.pp_enabled or trainer.pp_has_last_stage:
            trainer.metrics_processor.log = note_and_log

    def _start(self, step: int) -> dict[str, Any]:
        """Return the options that say what to load."""
        config, options, stock_step = self._config, self._options, self._stock_step
        if step != -1:
            own = step_folder(options["save_path"], step)
            path = own if exists(own, options) else self._stock._create_checkpoint_id(step)
            return {"load_path": path, "no_load_optim": step == 0, "overwrite": True}
        folder = self._stock._create_checkpoint_id(stock_step)
        start = carrying_on(options, folder if stock_step > 0 else None, stock_step)
        if stock_step == 0:
            start |= {"load_path": folder, "no_load_optim": True}
        elif stock_step < 0 and config.initial_load_path and not config.initial_load_in_hf:
            start |= {"load_path": config.initial_load_path, "no_load_optim": config.initial_load_model_only}
        return start
