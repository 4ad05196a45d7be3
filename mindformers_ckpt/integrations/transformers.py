"""Moving a job of Transformers' Trainer onto this library.

Trainer has no hook for its checkpoints, so a few of its methods are wrapped, in the class itself so that subclasses
follow. It still decides when to save, and finds its own place in the data.
"""

import dataclasses
import inspect
import json
import math
import re
import shutil
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import wraps
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mindformers_ckpt import InvalidArgumentError, KeepPolicy, LoadReport, Summary, load_checkpoint
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from mindformers_ckpt.integrations.adapters import Adapters
from mindformers_ckpt.integrations.starting import (
    Extra,
    carrying_on,
    check_options,
    finds_optimizer,
    step_folder,
    stock_metric,
)

_STATES = ("trainer", "scheduler", "scaler")
_BEST = "best_step"  # a metric of each step: the best one at the time
_STEP_FOLDER = re.compile(r"^(?:checkpoint-|iteration_)(\d+)$")
_OPTIONS, _RUN = "_mindformers_ckpt_options", "_mindformers_ckpt_run"
# Trainer's methods that `_Run` has too, each with the parameters that it relies on.
_WRAPPED = {
    "_inner_training_loop": "batch_size args resume_from_checkpoint trial",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_maybe_log_save_evaluate": "tr_loss",
    "_save_checkpoint": "model trial",
    "_finalize_training": "trial",
    "_load_best_model": "",
}


def install(**options: Any) -> None:
    """Make Transformers' Trainer and its subclasses save and resume through this library.

    During and after `train`, the trainer has its `CheckpointCallback` as `checkpoint_callback`. The `TrainingArguments`
    keep their meaning, with these differences:

    - `save_total_limit` always keeps the latest checkpoint, even where a limit of 1 would leave only the best.
    - `save_only_model` does not go with `overlap`.
    - `load_best_model_at_end` does nothing in a job that SIGTERM has stopped, and `best_model_checkpoint` is a
      checkpoint of this library.
    - With `auto_find_batch_size`, a checkpoint is loaded twice if its batch size is not the configured one.
    - `resume_from_checkpoint` may be True, a checkpoint of this library, a `checkpoint-N`, or what
      `get_last_checkpoint` returns, which now sees both kinds. That is the folder with the highest number, and it is
      taken to mean the latest intact checkpoint, which may be a later local one. If a rollback has abandoned that
      folder, the path is refused: pass True instead.

    A checkpoint records the `loss` and the `eval_` metrics if they were logged at its step.

    Args:
        **options: Arguments of `CheckpointCallback`, which override each job's `TrainingArguments`.

    Raises:
        InvalidArgumentError: Transformers is absent or has another training loop, or an option is unknown.

    Example:
        >>> install(overlap=True, auto_resume=True)  # doctest: +SKIP
    """
    check_options(options, _STATES)
    try:
        from transformers import Trainer, __version__, trainer_utils
    except ImportError as error:
        raise InvalidArgumentError(f"this integration needs Transformers' Trainer, but: {error}") from error
    if not hasattr(Trainer, _OPTIONS):
        for name, expected in _WRAPPED.items():
            parameters = list(inspect.signature(getattr(Trainer, name)).parameters) if hasattr(Trainer, name) else []
            if parameters[: 1 + len(expected.split())] != ["self", *expected.split()]:
                raise InvalidArgumentError(
                    f"this integration does not support Transformers {__version__}, whose Trainer has no "
                    f"{name}({', '.join(expected.split())}). It is tested with 5.27."
                )
        for name in _WRAPPED:
            setattr(Trainer, name, _during_a_run(getattr(Trainer, name)))
        Trainer.train = _as_a_run(Trainer.train)
        # Scripts ask `get_last_checkpoint` where to resume, and may have imported it by now.
        trainer_utils._re_checkpoint = _STEP_FOLDER
    setattr(Trainer, _OPTIONS, options)


def _as_a_run(train: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(train)
    def run(trainer: Any, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        with TemporaryDirectory() as scratch:
            own = vars(trainer)[_RUN] = _Run(trainer, resume_from_checkpoint, Path(scratch))
            try:
                return train(trainer, None, *arguments, **keywords)
            finally:
                del vars(trainer)[_RUN]
                own.close()

    return run


def _during_a_run(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if (run := vars(trainer).get(_RUN)) is None:
            return method(trainer, *arguments, **keywords)
        return getattr(run, method.__name__.removeprefix("_"))(method.__get__(trainer), *arguments, **keywords)

    return call


class _OtherBatchSizeError(Exception):
    """The step that has just been loaded was trained with another batch size than the loop has been set up for."""


class _Run:
    """One call of `Trainer.train`. Each public method stands in for Trainer's of that name, which it gets as `stock`.

    Trainer reads its state and its random generators from files. A resume writes those to `scratch` for it.
    """

    def __init__(self, trainer: Any, resume_from: Any, scratch: Path) -> None:
        _refuse_unsupported(trainer)
        self._trainer, self._resume_from, self._scratch = trainer, resume_from, scratch
        self._options: dict[str, Any] = dict(getattr(trainer, _OPTIONS))
        self._callback: CheckpointCallback | None = None
        self._state, self._progress = TrainerState(), _Progress(trainer)
        self._job: dict[str, Any] = {}
        self._wrapped_model: Any = None
        self._saved_step: int | None = None
        self._stock_step = -1
        self._takes_stored_batch_size = trainer.args.auto_find_batch_size

    def inner_training_loop(self, stock: Any, *arguments: Any, **keywords: Any) -> Any:
        """`auto_find_batch_size` searches from the stored size. Only a load tells that, so the loop may start again."""
        from transformers.trainer_utils import find_executable_batch_size

        keywords["resume_from_checkpoint"] = str(self._scratch)
        with suppress(_OtherBatchSizeError):
            return stock(*arguments, **keywords)
        keywords.pop("batch_size", None)
        return find_executable_batch_size(stock, self._trainer._train_batch_size, True)(*arguments[1:], **keywords)

    def init_training_state(self, stock: Any, max_steps: int, *arguments: Any) -> Any:
        """Only a load tells which step is intact, so the model and the optimizer are prepared ahead of their turn."""
        trainer = self._trainer
        self._wrapped_model = None
        self._wrapped_model, _ = trainer._prepare_for_training(max_steps, None, None)
        resumed = self._begin(trainer._get_output_dir(arguments[-1]))
        takes_stored_size, self._takes_stored_batch_size = self._takes_stored_batch_size, False
        if resumed is None:
            return stock(max_steps, *arguments[:-2], None, arguments[-1])
        if takes_stored_size and resumed.get("train_batch_size") not in (None, trainer._train_batch_size):
            trainer._train_batch_size = resumed["train_batch_size"]
            raise _OtherBatchSizeError
        (self._scratch / "trainer_state.json").write_text(json.dumps(resumed | {"best_model_checkpoint": None}))
        position = stock(max_steps, *arguments)
        trainer.state.best_model_checkpoint = resumed["best_model_checkpoint"]  # Trainer would drop a URL
        return position

    def prepare_for_training(self, stock: Any, max_steps: int, train_dataloader: Any, _: Any) -> Any:
        if self._wrapped_model is None:
            return stock(max_steps, train_dataloader, None)
        self._trainer.callback_handler.train_dataloader = train_dataloader
        return self._wrapped_model, train_dataloader

    def maybe_log_save_evaluate(self, stock: Any, *arguments: Any, **keywords: Any) -> None:
        stock(*arguments, **keywords)
        if self._state.global_step != self._trainer.state.global_step:
            self._end_step()

    def save_checkpoint(self, _stock: Any, model: Any, trial: Any) -> None:
        assert self._callback
        trainer, state = self._trainer, self._trainer.state
        if trainer.hp_search_backend is None and trial is None:
            trainer.store_flos()
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = step_folder(self._options["save_path"], state.global_step)
        self._saved_step = state.global_step
        self._callback.request_save()
        self._end_step()

    def finalize_training(self, stock: Any, *arguments: Any) -> Any:
        assert self._callback
        if self._callback.was_stopped or self._saved_step == self._state.global_step:
            self._callback.on_train_end(None, self._state, **self._job)  # which tries again if that save has failed
        self._callback.close()
        # With a limit of 1, Trainer would now delete the checkpoints that it wrote before, and fail on a URL.
        args = self._trainer.args
        limit, args.save_total_limit = args.save_total_limit, None
        try:
            return stock(*arguments)
        finally:
            args.save_total_limit = limit

    def load_best_model(self, _stock: Any) -> None:
        """A job that was stopped keeps its weights, since it has not come to its end."""
        assert self._callback
        if not self._callback.was_stopped:
            reach = {key: self._options[key] for key in ("storage_options", "store", "group") if key in self._options}
            best, base = self._trainer.state.best_model_checkpoint, self._options.get("base_load_path")
            load_checkpoint(best, self._job["model"], base=base, **reach)

    def close(self) -> None:
        if self._callback:
            self._callback.close(after_error=True)  # without an error, it has been closed by now

    def _begin(self, output_dir: str) -> dict[str, Any] | None:
        """Start the callback, and return the TrainerState that it has resumed, if any."""
        self.close()  # `auto_find_batch_size` starts the loop again
        self._state = TrainerState()
        trainer, given = self._trainer, getattr(self._trainer, _OPTIONS)
        has_adapters = getattr(trainer.model, "peft_config", None) and not given.get("base_load_path")
        model = Adapters(trainer.model) if has_adapters else trainer.model
        options = self._options = _options_of(trainer.args, output_dir, given) | given
        if "save_max" not in given and (limit := trainer.args.save_total_limit) and limit > 0:
            others = given.get("keep", [])
            options["keep"] = [_TotalLimit(limit), *(others if isinstance(others, Sequence) else [others])]
        names_last = _is_last_folder(self._resume_from, output_dir)
        options = options | self._start(output_dir, names_last)
        options |= model.load_options(options) if has_adapters else {}
        # With `no_save_optim` the callback would not resume at all, so it is given no optimizer instead.
        saves_optimizer = not options.pop("no_save_optim")
        if options.get("overlap") and not saves_optimizer:
            raise InvalidArgumentError("overlap needs the optimizer's state, which save_only_model leaves out")
        loads_optimizer = saves_optimizer or finds_optimizer(options)
        states = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        states = {key: state for key, state in states.items() if state is not None}
        extra = Extra({"trainer": self._progress, **(states if loads_optimizer else {})}, given.get("extra") or {})
        self._job = {"model": model, "optimizer": trainer.optimizer if saves_optimizer else None}
        self._callback = trainer.checkpoint_callback = CheckpointCallback(**(options | {"extra": extra}))
        optimizer = trainer.optimizer if loads_optimizer else None
        self._callback.on_train_begin(None, self._state, model=model, optimizer=optimizer)
        loaded = self._callback.loaded if self._progress.loaded is not None else None
        if names_last:
            _refuse_left_behind(Path(self._resume_from), loaded)
        if loaded is None:
            if self._resume_from is True:
                raise InvalidArgumentError(
                    f"{options['save_path']} holds no checkpoint to resume from. With install(auto_resume=True) and no "
                    "resume_from_checkpoint, a job resumes if it can, and else starts."
                )
            return None
        if loaded.rng_restored:  # Trainer draws from the generators while it skips batches, and then loads them
            trainer._save_rng_state(str(self._scratch))
        for file in loaded.path.glob("rng_state*.pth") if isinstance(loaded.path, Path) else ():
            shutil.copy(file, self._scratch)
        return self._progress.of_first_rank()

    def _start(self, output_dir: str, names_last: bool) -> dict[str, Any]:
        """Return the options that say what to load."""
        options, given = self._options, self._resume_from
        folders = Path(output_dir).glob("checkpoint-*/trainer_state.json")
        steps = {_step_of(file.parent): str(file.parent) for file in folders}
        stock_step = self._stock_step = max(steps, default=-1)
        if given and given is not True and not names_last:
            return {"load_path": given, "auto_resume": False, "overwrite": True}
        if given or options.get("auto_resume"):
            return carrying_on(options, steps[stock_step] if stock_step >= 0 else None, stock_step)
        # Trainer starts again in a folder that has steps. In another root, the script may not have seen them.
        return {"overwrite": options.get("overwrite", options["save_path"] == output_dir)}

    def _end_step(self) -> None:
        assert self._callback
        state = self._trainer.state
        self._state.global_step, self._state.max_steps = state.global_step, state.max_steps
        metrics = stock_metric(self._stock_step)
        if state.best_model_checkpoint:
            metrics[_BEST] = _step_of(state.best_model_checkpoint)
        logs = takewhile(lambda log: log.get("step") == state.global_step, reversed(state.log_history))
        logged = ChainMap(*logs)
        metrics |= {name: value for name, value in logged.items() if name.startswith("eval_")}
        # It is a mean since the last log, so a NaN may be from an update that was skipped, and shows no divergence.
        if isinstance(loss := logged.get("loss"), float) and math.isfinite(loss):
            metrics["loss"] = loss
        self._callback.on_step_end(None, self._state, metrics=metrics, **self._job)
        if self._callback.was_stopped:
            self._trainer.control.should_training_stop = True


class _Progress:
    """The TrainerState in `extra`. Its log has each rank's own timings, so only the first rank's is saved."""

    def __init__(self, trainer: Any) -> None:
        self.loaded: dict[str, Any] | None = None
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        from transformers.trainer_callback import ExportableState

        trainer = self._trainer
        if not trainer.is_world_process_zero():
            return {}
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        state = dataclasses.replace(trainer.state, stateful_callbacks=stateful)
        return dict(json.loads(json.dumps(vars(state))))  # as Trainer would read it back

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state

    def of_first_rank(self) -> dict[str, Any]:
        from accelerate.utils import broadcast_object_list

        return dict(broadcast_object_list([self.loaded])[0])


@dataclasses.dataclass(frozen=True)
class _TotalLimit(KeepPolicy):
    """`save_total_limit`: the latest step and the best one, and then the next latest, up to `count` in all."""

    count: int

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        best = history[0].progress.metrics.get(_BEST) if history else None
        kept = [*history[:1], *(summary for summary in history[1:] if summary.progress.step == best)]
        return kept + [summary for summary in history if summary not in kept][: max(0, self.count - len(kept))]


def _step_of(folder: Any) -> int:
    found = _STEP_FOLDER.match(Path(folder).name)
    return int(found[1]) if found else -1


def _is_last_folder(resume_from: Any, output_dir: str) -> bool:
    """Whether a path may come from `get_last_checkpoint`, and so stand for the latest intact step."""
    folders = [path for path in Path(output_dir).glob("*") if _step_of(path) >= 0 and path.is_dir()]
    if not resume_from or resume_from is True or not folders:
        return False
    last = max(folders, key=lambda path: (_step_of(path), path.name))  # of two with one number, ours is the later
    return Path(resume_from).resolve() == last.resolve()


def _refuse_left_behind(named: Path, loaded: LoadReport | None) -> None:
    """After a rollback, the highest number is not the latest step, and nothing tells which of the two is meant."""
    step = _step_of(named)
    if loaded and ((loaded.saved_step or 0) >= step or named.name in loaded.skipped):
        return
    latest = f"the run's latest step is {loaded.saved_step}" if loaded else "the run has no step of its own yet"
    advice = " To carry on from that, pass resume_from_checkpoint=True." if loaded else ""
    if named.name.startswith("iteration_"):
        advice += f" To resume from step {step}, first run `mfckpt rollback {named.parent} {step}`."
    raise InvalidArgumentError(f"resume_from_checkpoint names {named}, the highest number there, but {latest}.{advice}")


def _options_of(args: Any, output_dir: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return what the TrainingArguments say, as CheckpointCallback's options."""
    has_own_triggers = any(map(given.get, ("save_interleaved_steps", "save_interval_seconds", "local_path")))
    return {
        "save_path": output_dir,
        "enable_save": args.save_strategy != "no" or has_own_triggers,
        "save_interleaved_steps": None,
        "save_max": None,
        "async_save": True,
        "no_save_optim": args.save_only_model,
    }


def _refuse_unsupported(trainer: Any) -> None:
    args = trainer.args
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if trainer.is_deepspeed_enabled or is_fsdp1 or trainer.is_fsdp_xla_enabled:
        raise InvalidArgumentError("install() supports Trainer on one process, DDP and FSDP2, not DeepSpeed or FSDP1")
    if args.push_to_hub and args.hub_strategy != "end":
        raise InvalidArgumentError(
            'after install(), a checkpoint is no Hugging Face folder that could be pushed; set hub_strategy="end"'
        )
