"""Running these callbacks in MindSpore's `Model.train` and `Model.fit`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any

from mindformers_ckpt.arguments import check_flags, checks_keywords
from mindformers_ckpt.callbacks.base import CallbackHandler
from mindformers_ckpt.callbacks.checkpoint import CheckpointCallback
from mindformers_ckpt.callbacks.data_position import DataPosition
from mindformers_ckpt.callbacks.hosts import PlainLoop, samples_of
from mindformers_ckpt.callbacks.stages import stages_of
from mindformers_ckpt.callbacks.state import Progress, TrainerState
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, MismatchError
from mindformers_ckpt.model_types import Optimizers
from mindformers_ckpt.runtimes.runtime import group_of, runtime_of

logger = logging.getLogger("mindformers_ckpt")

_RECORD_KEY = "model_train"
_MONITORS_KEY = "model_train_monitors"


@checks_keywords
def for_model_train(
    *callbacks: object, optimizer: Optimizers | None = None, lr_scheduler: object = None, check_data: bool = True
) -> list[Any]:
    """Return the `callbacks` argument for MindSpore's `Model.train` or `Model.fit`, which then saves and resumes.

    A resume restores the step, the epoch, the loss scale and the place in the dataset, before your MindSpore callbacks
    begin. Each save comes after they have ended the step, and at the end of an epoch after its evaluation, so
    `keep_best` can use any of the Model's metrics. An `amp` loss scaler is found if it is an attribute of one of the
    network's Cells; put any other in the callback's `extra`.

    `EarlyStopping` and `ReduceLROnPlateau` keep their patience, their best value and any best weights, unless their
    `monitor` or `mode` has changed. A run that has stopped early trains no further until you raise `patience`.

    `epoch` counts the whole run. If a restarted job has already finished that many, `Model.train` logs a warning and
    returns, and no callback gets `on_train_end`. The step is not rescaled after a change of batch size. The global
    batch size is the dataset's batch size times its `num_shards`, and `skipped_samples` must be a multiple of it.

    If you have set no dataset seed, the run draws one and stores it. A checkpoint of MindSpore's `ModelCheckpoint` in
    `load_path` resumes within an epoch only with the seed that it had. In sink mode the host sees no batches, so a
    resume compares the dataset's seed, size and shards instead. A checkpoint that was saved outside sink mode resumes
    in it if `sink_size` divides the number of batches so far.

    Args:
        *callbacks: All of the run's callbacks, or a list of them: one `CheckpointCallback`, and any others of this
            library or of MindSpore.
        optimizer: Needed only if it is neither the Model's nor an attribute of the network's Cells.
        lr_scheduler: One scheduler or a list. Needed only for those that are no attribute of the network's Cells.
        check_data: Within an epoch, read the last batch again, and refuse to resume if none of its columns is as it
            was. Another number of shards passes if they make up the same global batches, and so does another batch size
            that divides the samples used so far. With False, the rest of that epoch may repeat or skip samples. You
            need that if a random transform changes every column.

    Raises:
        InvalidArgumentError: One of `callbacks` is not a callback, or there is not exactly one `CheckpointCallback`.

    Example:
        >>> import mindspore as ms
        >>> import numpy as np
        >>> data = ms.dataset.NumpySlicesDataset((np.ones((8, 4), "f4"), np.ones((8, 1), "f4")), ["x", "y"]).batch(2)
        >>> net = ms.nn.Dense(4, 1)
        >>> model = ms.train.Model(net, ms.nn.MSELoss(), ms.nn.AdamWeightDecay(net.trainable_params()))
        >>> model.train(2, data, callbacks=for_model_train(CheckpointCallback("ckpt", auto_resume=True)))
    """
    check_flags(check_data=check_data)
    mindspore_side = import_module("mindformers_ckpt.runtimes.mindspore.model_train")
    given = [one for item in callbacks for one in stages_of(item)]
    theirs = [one for one in given if mindspore_side.is_callback(one)]
    ours = CallbackHandler([one for one in given if not mindspore_side.is_callback(one)]).callbacks
    savers = [one for one in ours if isinstance(one, CheckpointCallback)]
    if len(savers) != 1:
        raise InvalidArgumentError(f"for_model_train takes one CheckpointCallback, but got {len(savers)}")
    others = [one for one in ours if one is not savers[0]]

    start = partial(ModelTrainLoop, saver=savers[0], others=others, lr_scheduler=lr_scheduler, check_data=check_data)
    surrounded: list[Any] = mindspore_side.surrounding(theirs, start, optimizer)
    return surrounded


class ModelTrainLoop(PlainLoop):
    """Turns one run's events into those of our callbacks. `run` is the runtime's view of it."""

    def __init__(
        self, run: Any, saver: CheckpointCallback, others: Sequence[Any], lr_scheduler: Any, *, check_data: bool
    ) -> None:
        self._run, self._saver = run, saver
        self._position = DataPosition(run, group_of(saver.group), check_data=check_data)
        self._state = TrainerState(global_step=run.step, global_batch_size=run.pipeline.global_batch_size)
        self._state.epoch_step = self._position.epoch_length
        schedulers = list({id(one): one for one in [*stages_of(lr_scheduler), *run.schedulers]}.values())
        # A network holds its optimizer, which `no_save_optim` has to leave out.
        model = run.weights() if saver.options.no_save_optim else run.network
        self._shared = {"model": model, "optimizer": run.optimizer, "train_dataset": run.dataset}
        self._shared["lr_scheduler"] = schedulers[0] if len(schedulers) == 1 else schedulers or None
        self._others = CallbackHandler(others, **self._shared | {"model": run.network})
        stateful = runtime_of(run.network).transfer.stateful
        self._scalers = {path: holder for path, one in run.scalers.items() if (holder := stateful(one))}
        self._last_epoch: int | None = None  # known from the first epoch on
        self._planned_steps = 0
        self._owes_step_end = False
        self._stored_monitors: Mapping[str, Any] = {}

    def begin(self) -> None:
        run, shared = self._run, self._shared
        if outside := run.callbacks_outside():
            kind = type(outside[0]).__name__
            raise InvalidArgumentError(f"the {kind} would run out of turn with the saves; pass it to for_model_train")
        if run.optimizer is None and self._saver.options.enable_save and not self._saver.options.no_save_optim:
            raise InvalidArgumentError("the network holds no optimizer to save; pass `optimizer` to for_model_train")
        self._saver.start(self._state, self, shared["model"], run.optimizer, run.dataset, shared["lr_scheduler"])
        self._saver.on_train_begin(None, self._state)
        self._others.on_train_begin(None, self._state)
        run.step = self._state.global_step

    def restore_monitors(self) -> None:
        self._run.monitors.restore(self._stored_monitors)
        self._stored_monitors = {}

    def begin_epoch(self) -> bool:
        """Return whether there is anything left to train."""
        if self._last_epoch is None and not self._plan():
            return False
        self._run.epoch = self._position.epochs_done + 1
        self._others.on_epoch_begin(None, self._state)
        return True

    def begin_step(self) -> None:
        self._run.note_training()
        self._run.pipeline.note_started()
        self._saver.on_step_begin(None, self._state)
        self._others.on_step_begin(None, self._state)

    def end_step(self) -> None:
        run, state, position = self._run, self._state, self._position
        position.advance(steps := run.step - state.global_step)
        state.global_step += steps
        state.consumed_samples += steps * state.global_batch_size
        state.epoch = position.epochs_done + position.steps_into_epoch / position.epoch_length
        state.loss_scale = 1.0 if (scale := run.loss_scale) is None else scale
        self._others.on_step_end(None, state, loss=run.loss)
        # Sink mode can only resume between epochs. The last step of any epoch waits for that one's evaluation.
        self._owes_step_end = bool(run.sink_size) or position.steps_into_epoch >= position.epoch_length
        if not self._owes_step_end:
            self._offer_save()

    def end_epoch(self) -> None:
        self._position.end_epoch()
        self._others.on_epoch_end(None, self._state)
        if self._owes_step_end:
            self._owes_step_end = False
            self._offer_save()
        if self._position.epochs_done >= (self._last_epoch or 0):
            self._run.stop()

    def end(self) -> None:
        self._saver.on_train_end(None, self._state, **self._shared)
        self._others.on_train_end(None, self._state)

    def close(self) -> None:
        """After an exception, this finishes the save under way and starts no other."""
        with ExitStack() as stack, suppress(CheckpointError):  # already logged, and must not hide the first error
            stack.callback(self._run.pipeline.close)
            self._saver.close(after_error=True)

    def _offer_save(self) -> None:
        state = self._state
        self._saver.on_step_end(None, state, loss=self._run.loss, metrics=self._run.metrics, **self._shared)
        if state.was_stopped or state.global_step >= state.max_steps != self._planned_steps:
            self._run.stop()

    def _plan(self) -> bool:
        """Only the first epoch's number shows what `initial_epoch` was, and so which epoch is the last."""
        run, position, state = self._run, self._position, self._state
        initial_epoch = run.epoch - 1
        position.count_epochs_from(initial_epoch)
        self._last_epoch = initial_epoch + run.epoch_count
        left = self._last_epoch - position.epochs_done
        if left > run.epoch_count:
            raise InvalidArgumentError(
                f"initial_epoch is {initial_epoch}, but the run has finished only {position.epochs_done} epochs; "
                "leave initial_epoch out"
            )
        if left <= 0 and run.has_network_trained:
            raise InvalidArgumentError(
                f"this call would train nothing, since `epoch` counts the whole run, which has finished "
                f"{position.epochs_done} epochs. Pass {position.epochs_done + 1} for one more."
            )
        if left <= 0:
            logger.warning(
                "Nothing is left to train: the run has finished %d epochs. To go on, raise `epoch`, which counts all",
                position.epochs_done,
            )
            return False
        if run.monitors.have_stopped:
            logger.warning("Nothing is left to train: EarlyStopping has ended the run. To go on, raise its `patience`")
            return False
        state.max_steps = state.global_step + left * position.epoch_length - position.steps_into_epoch
        self._planned_steps = state.max_steps
        position.seek(left)
        return True

    # What `CheckpointCallback` asks of a loop.

    def batch_size(self, state: Progress) -> None:
        return None  # the run is measured in epochs, so the step only counts the updates

    def continue_from(self, report: LoadReport, state: Progress) -> None:
        super().continue_from(report, state)
        record: Mapping[str, Any] = report.extra.pop(_RECORD_KEY, {})
        self._stored_monitors = report.extra.pop(_MONITORS_KEY, {})
        self._position.restore(record.get("data"), samples_of(report, state) + report.skipped_samples)
        if not record:
            self._run.take_loss_scale(report.extra)
        for path, scaler in self._scalers.items() if record else ():
            if path not in record["scalers"]:
                logger.warning("The checkpoint has no state for the loss scaler %s, which starts anew", path)
                continue
            try:
                scaler.load_state_dict(record["scalers"][path])
            except ValueError as error:
                raise MismatchError(f"the loss scaler {path} is of another kind than was saved: {error}") from None

    def check_can_skip(self, samples: int, state: Progress) -> None:
        self._position.skip(samples)

    def skipped_update(self, state: Progress, given: Mapping[str, Any]) -> bool:
        return self._run.loss_scale is not None  # a scaler drops any step whose loss is not finite

    def records(self) -> dict[str, Any]:
        records = {_RECORD_KEY: {"data": self._position.record(), "scalers": self._scalers}}
        states = self._run.monitors.states()
        return records | ({_MONITORS_KEY: states} if states else {})
