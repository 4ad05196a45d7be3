"""Resuming at the start of training, and saving during it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

from mindformers_ckpt.arguments import as_list, checks_keywords
from mindformers_ckpt.callbacks.arguments import remembers_arguments
from mindformers_ckpt.callbacks.attempts import SaveAttempts
from mindformers_ckpt.callbacks.base import TrainerCallback
from mindformers_ckpt.callbacks.hosts import PlainLoop, host_of
from mindformers_ckpt.callbacks.loop_state import SCHEDULERS_KEY, STATE_KEY, LoopState
from mindformers_ckpt.callbacks.open_step import OpenStep
from mindformers_ckpt.callbacks.outputs import show_log_lines
from mindformers_ckpt.callbacks.stages import stages_of
from mindformers_ckpt.callbacks.starting import check_start, start_options
from mindformers_ckpt.callbacks.state import Progress
from mindformers_ckpt.callbacks.triggers import Triggers
from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.config.callback_options import CheckpointOptions, read_arguments
from mindformers_ckpt.config.wording import CALLBACK_NAMES, reworded
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.engine.events import Hook, checked_hooks
from mindformers_ckpt.engine.group import Group, GroupLike, job_ranks_of
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.settings import DEFAULT_TIMEOUT
from mindformers_ckpt.engine.startup import Started, Startup
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, RootInUseError, SaveFailedError
from mindformers_ckpt.formats.source import DifferingCopies
from mindformers_ckpt.loading import LoadTarget
from mindformers_ckpt.root.retention import KeepPolicy
from mindformers_ckpt.runtimes.runtime import group_of, runtime_of
from mindformers_ckpt.runtimes.state_builder import StateBuilder
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import PathLike
from mindformers_ckpt.store.urls import StorageOptions

logger = logging.getLogger("mindformers_ckpt")


class CheckpointCallback(TrainerCallback):
    """Loads at the start of training, and saves during it and at its end. The positional arguments are MindFormers'.

    It loads the first that applies of the latest checkpoint in `save_path` (with `auto_resume`), `load_path` and
    `base_load_path`. Each path must hold a checkpoint, except for `save_path` in a job that saves. A resume restores
    the step, the consumed and skipped samples, `loss_scale` and `skipped_steps` in the loop's state.

    Each checkpoint records the `loss` and the `metrics` that were passed to `on_step_end`. One that cannot be read as a
    number is left out, with a warning. A loss that is not finite marks the checkpoint as diverged, unless the loop
    skipped that update, and said so by adding one to `state.skipped_steps` before `on_step_end`.

    The handler's `lr_scheduler` is saved too. One that has a `step` method and no way to read its state is refused. If
    a checkpoint has no scheduler state, the scheduler is stepped up to the saved step if that arrives at the stored
    rate, and otherwise starts anew with a warning. A change of batch size does not move a scheduler's own count.

    After Ctrl-C in `on_step_end` or `on_train_end`, the callback stays open, and `on_train_end` still saves. After
    Ctrl-C during the load, it saves nothing. If an exception skips `on_train_end`, the save under way ends at exit.

    Args:
        save_path: The checkpoint directory: a folder that all ranks share, or the URL of a bucket.
        save_max: Keep this many of the run's latest checkpoints. None keeps all, unless a `keep` option is set. In YAML
            the default is 5, as in MindFormers.
        save_interleaved_steps: Save when the step is a multiple of this, or never with None.
        no_save_optim: Save only the weights. This is refused in a job that resumes from `save_path`.
        async_save: Copy the state to host memory, and write it in the background. Otherwise each save blocks.
        save_trainable_only: Leave out the frozen weights, which are in `base_load_path`.
        base_load_path: The frozen weights under an adapter. The base must hold every weight but the trainable `lora_a`
            and `lora_b`, and nothing that the model lacks; `load_exclude` and `load_strict` make exceptions. The base
            of an adapter that stock MindFormers saved is not checked.
        lora_config: The adapter's settings, which each checkpoint records for the exports. A resume carries them on.
        extra: Your own state, as for `Checkpointer.save`. A resume fills its tensors, objects and containers in place,
            and puts stored numbers and text back into the mapping. So keep settings that you may change out of it.
        rules: How to convert a Hugging Face folder. Each checkpoint records them, for `export_hf`.
        enable_save: With False the callback only loads, and needs no `save_path`.
        auto_resume: Resume from `save_path` if it holds a checkpoint.
        local_path: A folder on each host's tmpfs or disk, for the local tier.
        local_interval_steps: Save to the local tier alone every so many steps.
        save_interval_seconds: Also save this long after the last save.
        save_retry_seconds: After a failed save, save the current step this much later, unless a regular save comes
            first. The third failure in a row is raised, as is a `CommunicationError` or a failure of the last save.
        save_on_sigterm: On SIGTERM to any rank, save and stop. The signal is heard only if the loop runs on the main
            thread, and its handler is put back when training ends.
        check_interval: Every so many steps, one small all-reduce tells the ranks whether any has received SIGTERM, is
            due to save by time, or knows of a failed save. Other steps that do not save use no collective.
        overlap: Also make the copy during the next forward and backward pass. This implies `async_save`.
        overwrite: Allow saving among checkpoints that this run did not resume from, or a `load_path` that names a
            checkpoint in `save_path` which the run has gone past. Every restart would go back to that one, so prefer
            `mfckpt rollback`.
        keep_every: Also keep the checkpoints whose step is a multiple of this.
        keep_steps: Also keep the checkpoints of these steps.
        keep_best: Also keep this many checkpoints with the best `best_metric`.
        best_metric: The metric that `keep_best` compares.
        best_mode: Whether the lowest or the highest value is the best.
        load_path: A checkpoint directory or one checkpoint to start from. With `no_load_optim`, it may be a Hugging
            Face folder. The model may have gained whole LoRA, multi-token prediction or indexer parts, which start
            fresh, and may leave multi-token prediction off.
        no_load_optim: Take only the weights from `load_path`, and start the step and the data at 0.
        load_balanced: `balanced` of `Checkpointer.resume`.
        load_strict: `strict` of `Checkpointer.resume`, for `load_path` and the base. This and the next three do not
            apply when the run resumes from its own checkpoint, so a new head keeps its training. With no base, they are
            refused if `load_path` is inside `save_path`: save to another directory, with `auto_resume`.
        load_cast: `cast`, likewise. Frozen weights from the base are cast at a resume too.
        load_exclude: `exclude`, likewise.
        load_rename: `rename`, likewise.
        differing_copies: As for `Checkpointer.resume`, for every load. It changes nothing on the layout that saved the
            checkpoint, so it can stay set.
        skipped_samples: Skip data at the start, until the run has skipped this many samples in all. Since it is a
            total, a restart does not skip again. The step and the schedule follow only the consumed samples.
        save_global_layout_cache: Accepted for MindFormers, with no effect.
        load_worker_number: Accepted for MindFormers, with no effect.
        reshard_worker_num: Accepted for MindFormers, with no effect.
        prefix: As for `Checkpointer`.
        remove_redundancy: As for `Checkpointer`.
        keep: As for `Checkpointer`.
        group: As for `Checkpointer`.
        store: As for `Checkpointer`.
        on_commit: As for `Checkpointer`.
        on_event: As for `Checkpointer`.
        scratch: As for `Checkpointer`.
        allow_non_finite: As for `Checkpointer`.
        timeout: As for `Checkpointer`.
        storage_options: As for `Checkpointer`.
        threads: As for `Checkpointer`.
        jsonl_path: As for `Checkpointer`.
        tensorboard_dir: As for `Checkpointer`.

    Attributes:
        loaded: The report of the load at the start, or None if nothing was loaded.
        was_stopped: Whether the run ended early, on SIGTERM or `request_stop`.
        checkpointer: The `Checkpointer`, while training runs.

    Raises:
        InvalidArgumentError: An argument is unknown, or does not go with another.

    Example:
        >>> callback = CheckpointCallback("ckpt", save_interleaved_steps=500, async_save=True, auto_resume=True)
    """

    saves_model = True
    arguments: dict[str, Any]  # those that the caller gave

    @checks_keywords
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
        lora_config: Mapping[str, object] | None = None,
        *,
        keep: KeepPolicy | Sequence[KeepPolicy] = (),
        extra: Mapping[str, object] | None = None,
        rules: Conversion | None = None,
        group: GroupLike | None = None,
        store: Store | None = None,
        on_commit: Hook | Sequence[Hook] = (),
        on_event: Hook | Sequence[Hook] = (),
        enable_save: bool = True,
        auto_resume: bool = False,
        local_path: PathLike | None = None,
        local_interval_steps: int | None = None,
        save_interval_seconds: float | None = None,
        save_retry_seconds: float = 300.0,
        save_on_sigterm: bool = True,
        check_interval: int = 5,
        overlap: bool = False,
        overwrite: bool = False,
        keep_every: int | None = None,
        keep_steps: Sequence[int] = (),
        keep_best: int | None = None,
        best_metric: str = "loss",
        best_mode: Literal["min", "max"] = "min",
        load_path: PathLike | None = None,
        no_load_optim: bool = False,
        load_balanced: bool = False,
        load_strict: bool = True,
        load_cast: bool = False,
        load_exclude: str | Sequence[str] = (),
        load_rename: Mapping[str, str] = MappingProxyType({}),
        differing_copies: DifferingCopies = "refuse",
        skipped_samples: int = 0,
        scratch: Sequence[str] = (),
        allow_non_finite: Sequence[str] = (),
        timeout: float = DEFAULT_TIMEOUT,
        storage_options: StorageOptions | None = None,
        threads: int | None = None,
        jsonl_path: PathLike | None = None,
        tensorboard_dir: PathLike | None = None,
        load_worker_number: int = 1,
        reshard_worker_num: int = 1,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in CheckpointOptions.__struct_fields__}
        self.options = read_arguments(options, CheckpointOptions, "CheckpointCallback")
        _check_fit(self.options, extra)
        self.checkpointer: Checkpointer | None = None  # while training runs
        self.loaded: LoadReport | None = None
        self.was_stopped = False
        self._keep = as_list("keep", keep, KeepPolicy)
        self._extra = {} if extra is None else extra
        self._lora_config = dict(getattr(lora_config, "to_dict", lambda: lora_config or {})())
        self._rules = checked_conversion(rules)
        self.group, self._store = group, store
        self._on_commit, self._on_event = checked_hooks("on_commit", on_commit), checked_hooks("on_event", on_event)
        if (self._on_commit or self._on_event) and not self.options.enable_save:
            raise InvalidArgumentError("on_commit and on_event are called by a job that saves, and need enable_save")
        self._loop: LoopState | None = None  # while training runs, as are the next two
        self._triggers: Triggers | None = None
        self._attempts: SaveAttempts | None = None
        self._awaits_begin = False
        self._step = OpenStep()
        show_log_lines()

    def start(
        self, state: Progress, host: PlainLoop, model: Any, optimizer: Any, dataset: Any, lr_scheduler: Any = None
    ) -> None:
        """Does the work of the coming `on_train_begin`, for a trainer that loads earlier. Repeating it does nothing."""
        if not self._awaits_begin:
            self._begin(state, host, model, optimizer, dataset, lr_scheduler)
            self._awaits_begin = True

    def on_train_begin(self, args: object, state: Progress, **kwargs: Any) -> None:
        if not self._awaits_begin:
            given = map(kwargs.get, ("model", "optimizer", "train_dataset", "lr_scheduler"))
            self._begin(state, host_of(state), *given)
        self._awaits_begin = False

    def on_step_begin(self, args: object, state: Progress, **kwargs: Any) -> None:
        self._step.begin()
        if self._loop and state.global_step == self._loop.first_step:
            self._loop.host.on_first_step()
            if self._triggers:
                self._triggers.listen()

    def on_step_end(self, args: object, state: Progress, **kwargs: Any) -> None:
        self._step.end()
        if self._loop is None:
            raise InvalidArgumentError("CheckpointCallback got on_step_end outside training; call on_train_begin first")
        if not (self.checkpointer and self._triggers and self._attempts):
            return
        self._loop.note_step(state, kwargs)
        self._triggers.listen()
        verdict = self._triggers.decide(state.global_step, has_failed=self._attempts.has_failed())
        is_due_locally = self._triggers.is_due_locally(state.global_step)
        if not any(verdict) and not is_due_locally:
            return
        save = partial(self._save, state, kwargs)
        with self._closing_on(Exception):
            if verdict.must_stop:
                if self.options.local_path:  # the job may be killed long before the root has the step
                    self._attempts.save_locally(partial(save, local_only=True), wait=True)
                self._attempts.save_last(state.global_step, save)
                self.checkpointer.wait_for_local()  # for its copy, which the restart may need
                logger.warning("Stopping on request: step %d is saved", state.global_step)
                self.was_stopped = state.was_stopped = True
                state.max_steps = state.global_step
            elif verdict.is_due:
                self._attempts.save(state.global_step, save)
            else:
                if verdict.has_failed:
                    self._attempts.settle()
                if is_due_locally:
                    self._attempts.save_locally(partial(save, local_only=True))

    def on_train_end(self, args: object, state: Progress, **kwargs: Any) -> None:
        will_restart = self.was_stopped and bool(self.options.local_path)
        with self._closing_on(Exception):
            if self._attempts and self._step.was_cut_short(group_of(self.group)):
                logger.warning("Training ended in the middle of a step, so its half-updated state is not saved")
                will_restart = True
            elif self._attempts:
                self._attempts.save_last(state.global_step, partial(self._save, state, kwargs))
        self.close(after_error=will_restart)

    def request_save(self) -> None:
        """Make the coming `on_step_end` save, for a trainer that decides when to. Every rank has to call it."""
        if self._triggers:
            self._triggers.save_requested = True

    def request_stop(self) -> None:
        """Make all ranks save within `check_interval` steps and stop, as SIGTERM does. One rank may call this alone."""
        if self._triggers:
            self._triggers.stop_requested = True

    def close(self, *, after_error: bool = False) -> None:
        """Finish the save under way, unlock the directory and put SIGTERM's handler back. `on_train_end` calls this.

        Args:
            after_error: Use no collective, since the other ranks may not be closing.
        """
        self._attempts = self._loop = None
        self._awaits_begin = False
        # Each is forgotten only once it has been released, so that another call finishes an interrupted one.
        try:
            if self.checkpointer:
                self.checkpointer.close(after_error=after_error)
                self.checkpointer = None
        finally:
            if self._triggers:
                self._triggers.stop_listening()
                self._triggers = None

    @contextmanager
    def _closing_on(self, kind: type[BaseException]) -> Iterator[None]:
        """During training this leaves out Ctrl-C, after which the loop may still want its last save."""
        try:
            yield
        except kind as error:
            if isinstance(error, CheckpointError):
                error.args = (reworded(str(error), CALLBACK_NAMES),)
            with suppress(CheckpointError):  # already logged, and must not hide the first error
                self.close(after_error=True)
            raise

    def _begin(
        self, state: Progress, host: PlainLoop, model: Any, optimizer: Any, dataset: Any, lr_scheduler: Any
    ) -> None:
        """Load, then raise whatever the first save would."""
        with suppress(SaveFailedError):  # an earlier training may have ended in an exception; its failure is logged
            self.close(after_error=True)
        options, group, stages = self.options, group_of(self.group), stages_of(model)
        if model is None:
            raise InvalidArgumentError("CheckpointCallback needs the model; pass `model=` to the CallbackHandler")
        if options.auto_resume or (options.load_path and not options.no_load_optim):
            host.check_can_resume(state)
        self.was_stopped = state.was_stopped = False
        self._step.end()
        with self._closing_on(BaseException):
            self.checkpointer = self._open(group) if options.enable_save else None
            for one in stages_of(optimizer):
                runtime_of(one).note_configuration(one)
            loop = together(group, lambda: LoopState(host, self._extra, self._lora_config, lr_scheduler))
            self.loaded, carries_on = self._load(group, stages, optimizer, host.batch_size(state))
            together(group, lambda: self._find_place(loop, self.loaded if carries_on else None, state, dataset))
            loop.begin(state, self.loaded)
            if self.checkpointer:
                self._prepare(self.checkpointer, stages, optimizer, loop.extra())
                self._triggers = Triggers(options, group, state.global_step)
                self._triggers.listen()
            self._loop = loop
            if self.checkpointer and self._triggers:  # last, so that a start that was cut short never leads to a save
                in_root = None if self.loaded and carries_on and self.loaded.tier != "root" else state.global_step
                self._attempts = SaveAttempts(self.checkpointer, in_root, self._triggers.note_failure)

    def _load(self, group: Group, stages: list[Any], optimizer: Any, batch_size: int | None) -> Started:
        options = start_options(self.options, self._store, self._rules)
        if self.checkpointer:
            return self.checkpointer.start(options, stages, optimizer, self._extra, batch_size, self._lora_config)
        builder = StateBuilder(group.rank, self.options.scratch, job_ranks_of(group))
        builder.lora_config = self._lora_config
        target = LoadTarget(builder, stages, optimizer, self._extra, batch_size, options.base_path)
        return Startup(options, group, target, None).load()

    def _find_place(self, loop: LoopState, resumed: LoadReport | None, state: Progress, dataset: Any) -> None:
        state.skipped_samples = getattr(state, "skipped_samples", 0)  # MindFormers' own state lacks it
        if resumed:
            loop.restore(resumed, state)
        if (more := self.options.skipped_samples - state.skipped_samples) > 0:
            loop.host.check_can_skip(more, state)
            state.skipped_samples = self.options.skipped_samples
            logger.info("Skipping %d samples, which makes %d in this run", more, state.skipped_samples)
        if resumed or more > 0:
            loop.host.seek(state, dataset)

    def _open(self, group: Group) -> Checkpointer:
        options = self.options
        return Checkpointer(
            options.save_path or "",
            local=options.local_path,
            keep_last=options.save_max,
            keep=[*self._keep, *options.keep_policies()],
            prefix=options.prefix,
            remove_redundancy=options.remove_redundancy,
            overlap=options.overlap,
            overwrite=options.overwrite,
            base=options.base_load_path or None,
            rules=self._rules,
            scratch=options.scratch,
            allow_non_finite=options.allow_non_finite,
            timeout=options.timeout,
            threads=options.threads,
            group=group,
            storage_options=options.storage_options,
            on_commit=self._on_commit,
            on_event=self._on_event,
            jsonl_path=options.jsonl_path or None,
            tensorboard_dir=options.tensorboard_dir or None,
            store=self._store,
        )

    def _prepare(self, checkpointer: Checkpointer, stages: list[Any], optimizer: Any, extra: dict[str, Any]) -> None:
        optimizer = None if self.options.no_save_optim else optimizer
        try:
            checkpointer.prepare(stages, optimizer, extra=extra, **self._how_to_save())
        except RootInUseError as error:
            if start_options(self.options).loads_own_root and self.options.no_load_optim:
                advice = "With no_load_optim, a load_path equal to save_path starts again from step 0."
                raise RootInUseError(f"{error} {advice}") from None
            raise

    def _save(self, state: Progress, given: dict[str, Any], *, local_only: bool = False) -> SaveHandle:
        assert self.checkpointer and self._triggers and self._loop
        stages = stages_of(given.get("model"))
        optimizer = None if self.options.no_save_optim else given.get("optimizer")
        try:
            arguments = self._loop.save_arguments(state) | self._how_to_save()
            if local_only:
                arguments |= {"local_only": True, "blocking": False}
            return self.checkpointer.save(state.global_step, stages, optimizer, **arguments)
        finally:
            if not local_only:
                self._triggers.note_save()

    def _how_to_save(self) -> dict[str, Any]:
        return {"trainable_only": self.options.save_trainable_only, "blocking": not self.options.is_asynchronous}


def _check_fit(options: CheckpointOptions, extra: Any) -> None:
    if (options.enable_save or options.auto_resume) and not options.save_path:
        raise InvalidArgumentError("CheckpointCallback needs a save_path, unless enable_save and auto_resume are false")
    if options.no_save_optim and (options.auto_resume or options.overlap):
        raise InvalidArgumentError("auto_resume and overlap need the optimizer's state, which no_save_optim leaves out")
    check_start(options)
    if extra is not None and (not isinstance(extra, Mapping) or STATE_KEY in extra or SCHEDULERS_KEY in extra):
        raise InvalidArgumentError(f"extra must be a mapping, with no key {STATE_KEY!r} or {SCHEDULERS_KEY!r}")
