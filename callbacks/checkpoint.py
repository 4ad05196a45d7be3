"""Resuming at the start of training, and saving during it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mindformers_ckpt.arguments import as_list
from mindformers_ckpt.callbacks.arguments import remembers_arguments
from mindformers_ckpt.callbacks.base import TrainerCallback
from mindformers_ckpt.callbacks.hosts import PlainLoop, host_of
from mindformers_ckpt.callbacks.outputs import show_log_lines
from mindformers_ckpt.callbacks.stages import MetricReader, stages_of
from mindformers_ckpt.callbacks.starting import Start, check_start, loads_own_root
from mindformers_ckpt.callbacks.triggers import Triggers
from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.config.callback_options import CheckpointOptions, read_arguments
from mindformers_ckpt.config.wording import CALLBACK_NAMES, reworded
from mindformers_ckpt.convert.recorded import LORA_KEY
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, RootInUseError
from mindformers_ckpt.runtime.group import world
from mindformers_ckpt.storage.filesystem import LOCAL, FileSystem
from mindformers_ckpt.storage.paths import PathLike
from mindformers_ckpt.storage.retention import KeepPolicy

logger = logging.getLogger("mindformers_ckpt")

_STATE_KEY = "trainer_state"
_KEPT_FIELDS = {"loss_scale": float, "skipped_steps": int}


class CheckpointCallback(TrainerCallback):
    """The positional arguments are MindFormers'. `docs/callbacks.md` describes them, and the `options`."""

    saves_model = True
    arguments: dict[str, Any]  # those that the caller gave

    @remembers_arguments
    def __init__(
        self,
        save_path: PathLike | None = None,
        save_max: int | None = 3,
        save_interleaved_steps: int | None = 1000,
        no_save_optim: bool = False,
        async_save: bool = False,
        prefix: str | None = "checkpoint",
        remove_redundancy: bool = True,
        save_global_layout_cache: bool = True,
        save_trainable_only: bool = False,
        base_load_path: PathLike | None = None,
        lora_config: Any = None,
        *,
        keep: KeepPolicy | Sequence[KeepPolicy] = (),
        extra: Mapping[str, Any] | None = None,
        rules: Conversion | None = None,
        group: Group | None = None,
        filesystem: FileSystem = LOCAL,
        **options: Any,
    ) -> None:
        options |= {
            "save_path": save_path,
            "save_max": save_max,
            "save_interleaved_steps": save_interleaved_steps,
            "no_save_optim": no_save_optim,
            "async_save": async_save,
            "prefix": prefix,
            "remove_redundancy": remove_redundancy,
            "save_global_layout_cache": save_global_layout_cache,
            "save_trainable_only": save_trainable_only,
            "base_load_path": base_load_path,
        }
        self.options = read_arguments(options, CheckpointOptions, "CheckpointCallback")
        _check_fit(self.options, extra)
        self.checkpointer: Checkpointer | None = None  # while training runs
        self.loaded: LoadReport | None = None
        self.was_stopped = False
        self._keep = as_list("keep", keep, KeepPolicy)
        self._extra = {} if extra is None else extra
        # Saved with each step, because merging an adapter into its base needs its scale.
        lora_config = lora_config.to_dict() if hasattr(lora_config, "to_dict") else lora_config
        self._lora_config = dict(lora_config or {})
        self._notes: dict[str, Any] = {}
        self._rules = checked_conversion(rules)
        self._group, self._fs = group, filesystem
        self._host: PlainLoop | None = None  # while training runs
        self._triggers: Triggers | None = None
        self._awaits_begin = False
        self._saved_step = self._first_step = self._first_samples = 0
        self._metrics: dict[str, Any] = {}
        self._reader = MetricReader()
        show_log_lines()

    def start(self, state: Any, host: PlainLoop, model: Any, optimizer: Any, dataset: Any) -> None:
        """Load, then raise whatever the first save would. Does nothing if a trainer has just called it."""
        if self._awaits_begin:
            return
        self.close(after_error=True)  # an earlier training may have ended in an exception
        options, group, stages = self.options, self._group or world(), stages_of(model)
        if model is None:
            raise InvalidArgumentError("CheckpointCallback needs the model; pass `model=` to the CallbackHandler")
        if options.auto_resume or (options.load_path and not options.no_load_optim):
            host.check_can_resume(state)
        self._host = host
        self.was_stopped = state.was_stopped = False
        with self._closing_on_error():
            if options.enable_save:
                self.checkpointer, self._triggers = self._open(group), Triggers(options, group)
            start = Start(
                *(options, self.checkpointer, group, self._fs, stages, optimizer, self._extra, self._rules),
                *(host.batch_size(state), host.configured_names),
            )
            self.loaded, carries_on = start.load()
            lora_config = self._lora_config or (self.loaded and self.loaded.extra.get(LORA_KEY))
            self._notes = {LORA_KEY: lora_config} if lora_config else {}
            if self.loaded and carries_on:
                for name, value in self.loaded.extra.pop(_STATE_KEY, {}).items():
                    setattr(state, name, value)
                host.continue_from(self.loaded, state, dataset)
            self._saved_step = self._first_step = state.global_step
            self._first_samples = getattr(state, "consumed_samples", 0) or state.global_step * state.global_batch_size
            if self.checkpointer and self._triggers:
                self._prepare(self.checkpointer, stages, optimizer)
                self._triggers.note_save()
                self._triggers.listen()
        self._awaits_begin = True

    def on_train_begin(self, args: Any, state: Any, **kwargs: Any) -> None:
        self.start(state, host_of(state), kwargs.get("model"), kwargs.get("optimizer"), kwargs.get("train_dataset"))
        self._awaits_begin = False

    def on_step_begin(self, args: Any, state: Any, **kwargs: Any) -> None:
        if self._host and state.global_step == self._first_step:
            self._host.on_first_step()
            if self._triggers:
                self._triggers.listen()

    def on_step_end(self, args: Any, state: Any, **kwargs: Any) -> None:
        if self._host is None:
            raise InvalidArgumentError("CheckpointCallback got on_step_end outside training; call on_train_begin first")
        if not self.checkpointer or not self._triggers:
            return
        metrics = kwargs.get("metrics")
        self._metrics = {
            "loss": kwargs.get("loss"),
            **(metrics if isinstance(metrics, Mapping) else {"metrics": metrics}),
        }
        self._triggers.listen()
        verdict = self._triggers.decide(state.global_step, has_failed=self.checkpointer.failed())
        if not any(verdict):
            return
        with self._closing_on_error():
            if verdict.has_failed:
                self.checkpointer.wait()
            self._save(self.checkpointer, state, kwargs)
            self._triggers.note_save()
            if verdict.must_stop:
                self.checkpointer.wait()
                logger.warning("Stopping on request: step %d is saved", state.global_step)
                self.was_stopped = state.was_stopped = True
                state.max_steps = state.global_step

    def on_train_end(self, args: Any, state: Any, **kwargs: Any) -> None:
        with self._closing_on_error():
            if self.checkpointer:
                self._save(self.checkpointer, state, kwargs)
        self.close()

    def request_stop(self) -> None:
        """What SIGTERM does: all ranks save within `check_interval` steps, and stop. One rank may call it alone."""
        if self._triggers:
            self._triggers.stop_requested = True

    def close(self, *, after_error: bool = False) -> None:
        """Finish the save under way, unlock the root and give SIGTERM back. `on_train_end` does this."""
        checkpointer, triggers = self.checkpointer, self._triggers
        self.checkpointer = self._triggers = self._host = None
        self._metrics, self._awaits_begin = {}, False
        try:
            if checkpointer:
                checkpointer.close(after_error=after_error)
        finally:
            if triggers:
                triggers.stop_listening()

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, CheckpointError):
                error.args = (reworded(str(error), CALLBACK_NAMES),)
            with suppress(CheckpointError):  # already logged, and must not hide the first error
                self.close(after_error=True)
            raise

    def _open(self, group: Group) -> Checkpointer:
        options = self.options
        return Checkpointer(
            options.save_path or "",
            keep_last=options.save_max,
            keep=[*self._keep, *options.keep_policies()],
            prefix=options.prefix,
            remove_redundancy=options.remove_redundancy,
            overlap=options.overlap,
            overwrite=options.overwrite,
            base=options.base_load_path or None,
            rules=self._rules,
            scratch=options.scratch,
            timeout=options.timeout,
            group=group,
            filesystem=self._fs,
        )

    def _prepare(self, checkpointer: Checkpointer, stages: list[Any], optimizer: Any) -> None:
        optimizer = None if self.options.no_save_optim else optimizer
        try:
            checkpointer.prepare(stages, optimizer, extra={**self._notes, **self._extra}, **self._manner())
        except RootInUseError as error:
            if loads_own_root(self.options) and self.options.no_load_optim:
                advice = "With no_load_optim, a load_path equal to save_path starts again from step 0."
                raise RootInUseError(f"{error} {advice}") from None
            raise

    def _save(self, checkpointer: Checkpointer, state: Any, given: dict[str, Any]) -> None:
        if state.global_step == self._saved_step:
            return
        kept = {name: kind(getattr(state, name)) for name, kind in _KEPT_FIELDS.items() if hasattr(state, name)}
        checkpointer.save(
            state.global_step,
            stages_of(given.get("model")),
            None if self.options.no_save_optim else given.get("optimizer"),
            consumed_samples=self._samples(state),
            global_batch_size=state.global_batch_size or None,
            extra={**self._notes, **self._extra, _STATE_KEY: kept},
            metrics={str(name): self._reader.number(name, value) for name, value in self._metrics.items()},
            common={
                "epoch_num": int(getattr(state, "epoch", 0)) or 1,
                "step_num": state.max_steps,
                "loss_scale": kept.get("loss_scale", 1.0),
            },
            **self._manner(),
        )
        self._saved_step = state.global_step

    def _manner(self) -> dict[str, Any]:
        return {"trainable_only": self.options.save_trainable_only, "blocking": not self.options.is_asynchronous}

    def _samples(self, state: Any) -> int | None:
        """Worked out from the steps for a loop that does not count samples."""
        if (counted := getattr(state, "consumed_samples", 0)) > self._first_samples:
            return int(counted)
        return int(self._first_samples + (state.global_step - self._first_step) * state.global_batch_size) or None


def _check_fit(options: CheckpointOptions, extra: Any) -> None:
    if (options.enable_save or options.auto_resume) and not options.save_path:
        raise InvalidArgumentError("CheckpointCallback needs a save_path, unless enable_save and auto_resume are false")
    if options.no_save_optim and (options.auto_resume or options.overlap):
        raise InvalidArgumentError("auto_resume and overlap need the optimizer's state, which no_save_optim leaves out")
    check_start(options)
    if extra is not None and (not isinstance(extra, Mapping) or _STATE_KEY in extra):
        raise InvalidArgumentError(f"extra must be a mapping, with no key {_STATE_KEY!r}")
