"""MindSpore's side of `callbacks.for_model_train`: the Callbacks that `Model.train` takes, and what they are shown."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.train import Callback

from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.runtimes.mindspore import cells, optimizers
from mindformers_ckpt.runtimes.mindspore.collect import collect
from mindformers_ckpt.runtimes.mindspore.datasets import Pipeline, column_digests
from mindformers_ckpt.runtimes.mindspore.monitors import Monitors

_SCALERS = (ms.amp.LossScaler, ms.amp.LossScaleManager)
_SCALE_NAMES = ("scale_sense", "scale_value", "loss_scale")
_HAS_TRAINED = "_mindformers_ckpt_has_trained"
_ADDED_BY_MODEL = ("_StepSync", "_FrameworkProfilerCallback", "ClusterMonitor")


class Run:
    """One call of `Model.train` or `Model.fit`."""

    def __init__(self, context: Any, optimizer: Any) -> None:
        self._context, self._facts = context, context.original_args()
        self.network, self.dataset = self._facts.train_network, self._facts.train_dataset
        if hasattr(self.dataset, "_dataset_helper"):
            raise InvalidArgumentError(
                "Model.build has started to send this dataset, so a resume could not move it; leave that call out"
            )
        self.pipeline = Pipeline(self.dataset)
        self.monitors = Monitors(self._facts.list_callback)
        self.sink_size: int | None = self._facts.batch_num if self._facts.dataset_sink_mode else None
        self.epoch_count: int = self._facts.epoch_num  # those that the loop is going to start
        inside = [cell for cell in cells.all_cells(self.network) if isinstance(cell, optimizers.OPTIMIZERS)]
        wrapped = {id(cell) for one in inside for cell in cells.all_cells(one)[1:]}
        found = [one for one in inside if id(one) not in wrapped]
        self.optimizer = (found[0] if len(found) == 1 else found or None) if optimizer is None else optimizer
        held = dict(_attributes(self.network, "network", set()))
        held["loss_scale_manager"] = self._facts.get("loss_scale_mananger")  # MindSpore's spelling
        self.scalers = {path: one for path, one in held.items() if isinstance(one, _SCALERS)}
        is_stateful = {path for path, one in held.items() if isinstance(one, optimizers.PARAMETER_HOLDERS)}
        self.schedulers = [one for path, one in held.items() if path in is_stateful and path not in self.scalers]
        self._scale_holders = [self.network] * ("scale_sense" in self.network._params) + [*self.scalers.values()]

    @property
    def step(self) -> int:
        return int(self._facts.cur_step_num)

    @step.setter
    def step(self, step: int) -> None:
        self._facts.cur_step_num = step

    @property
    def epoch(self) -> int:
        """The epoch that is under way, counted from 1."""
        return int(self._facts.cur_epoch_num)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._facts.cur_epoch_num = epoch

    @property
    def batch(self) -> Sequence[Any]:
        """The current batch. It is empty in sink mode, where the host never sees it."""
        batch: Sequence[Any] = self._facts.train_dataset_element or ()
        return batch

    @property
    def loss(self) -> Any:
        outputs = self._facts.get("net_outputs")
        return outputs[0] if isinstance(outputs, list | tuple) and outputs else outputs

    @property
    def metrics(self) -> dict[str, Any]:
        """The results of the evaluation at the end of this epoch."""
        return dict(self._facts.get("metrics") or self._facts.get("eval_results") or {})

    @property
    def loss_scale(self) -> Any:
        """A Parameter or a number, or None if the scale cannot move."""
        scales = (getattr(one, name) for one in self._scale_holders for name in _SCALE_NAMES if hasattr(one, name))
        return next(scales, None)

    @property
    def is_stopping(self) -> bool:
        return bool(self._context.get_stop_requested())

    @property
    def has_network_trained(self) -> bool:
        """Whether it has taken a step in this process, so that this call is not a restart of the job."""
        return _HAS_TRAINED in vars(self.network)

    def note_training(self) -> None:
        vars(self.network)[_HAS_TRAINED] = True

    def stop(self) -> None:
        self._context.request_stop()

    def weights(self) -> dict[str, Any]:
        """The network without its optimizer."""
        parts = collect(self.network, None, for_load=True, stored=None).parts
        return {name: tensor for part in parts if part.role == MODEL for name, tensor in part.pairs()}

    def take_loss_scale(self, records: Mapping[str, Any]) -> None:
        """Set the loss scale from the numbers that MindSpore's own files hold."""
        scale = next((records[name] for name in _SCALE_NAMES if name in records), None)
        values = {**records, **dict.fromkeys(_SCALE_NAMES, scale)}
        scaling = optimizers.loss_scaling_of([self.network])
        params = [param for param in cells.parameters(cells.all_cells(self.network)) if id(param) in scaling]
        for scaler in self.scalers.values() if scale is not None else ():
            if isinstance(scaler, ms.amp.DynamicLossScaler):
                params.append(scaler.scale_value)
            elif isinstance(scaler, ms.amp.DynamicLossScaleManager):
                scaler.loss_scale = scale
        for param in params:
            if values.get(param.name) is not None:
                param.set_data(ms.Tensor(np.full(param.shape, values[param.name]), param.dtype))

    def callbacks_outside(self) -> list[Any]:
        """Return the callbacks that `Model.train` was given besides the result of `for_model_train`."""
        listed = self._facts.list_callback
        places = [number for number, one in enumerate(listed) if isinstance(one, _Before | _After)]
        outside = listed[: places[0]] + listed[places[-1] + 1 :]
        return [one for one in outside if type(one).__name__ not in _ADDED_BY_MODEL]

    digests = staticmethod(column_digests)


class Finished(BaseException):
    """Leaves `Model.train` before its first step, which `request_stop` cannot do."""


def is_callback(value: Any) -> bool:
    return isinstance(value, Callback)


def surrounding(callbacks: list[Any], start: Callable[[Run], Any], optimizer: Any) -> list[Any]:
    """The user's `callbacks` between two of ours. `start` makes the object that those report to in one run."""
    before = _Before(start, optimizer)
    return [before, *callbacks, _After(before)]


class _Before(Callback):  # type: ignore[misc]
    """Runs first, so that the other callbacks see the restored weights, step and epoch."""

    def __init__(self, start: Callable[[Run], Any], optimizer: Any) -> None:
        super().__init__()
        self._start, self._optimizer = start, optimizer
        self.training: Any = None

    def __exit__(self, kind: Any, *_: Any) -> bool:
        if kind:  # `Model.fit` also calls this after its first evaluation, and then never again
            self.close()
        return kind is Finished

    def close(self) -> None:
        training, self.training = self.training, None
        if training:
            training.close()

    def on_train_begin(self, run_context: Any) -> None:
        self.close()
        self.training = self._start(Run(run_context, self._optimizer))
        self.training.begin()

    def on_train_epoch_begin(self, run_context: Any) -> None:
        if not self.training.begin_epoch():
            self.training.end()
            raise Finished

    def on_train_step_begin(self, run_context: Any) -> None:
        self.training.begin_step()


class _After(Callback):  # type: ignore[misc]
    """Runs last, so that a checkpoint holds what the other callbacks have done to the rate or the weights."""

    def __init__(self, before: _Before) -> None:
        super().__init__()
        self._before = before

    def on_train_begin(self, run_context: Any) -> None:
        self._before.training.restore_monitors()

    def on_train_step_end(self, run_context: Any) -> None:
        self._before.training.end_step()

    def on_train_epoch_end(self, run_context: Any) -> None:
        self._before.training.end_epoch()

    def on_train_end(self, run_context: Any) -> None:
        try:
            self._before.training.end()
        finally:
            self._before.close()


def _attributes(cell: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Scalers and schedulers are plain attributes, which no table of a Cell lists."""
    seen.add(id(cell))
    yield from ((f"{path}.{name}", value) for name, value in vars(cell).items())
    for name, child in cell._cells.items():
        if child is not None and id(child) not in seen:
            yield from _attributes(child, f"{path}.{name}", seen)
