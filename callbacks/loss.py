"""The log line of a step, and the upkeep that a mixture of experts needs after each step."""

import inspect
import logging
import time
from collections.abc import Sequence
from copy import deepcopy
from importlib import import_module
from typing import Any

import numpy as np

from mindformers_ckpt.arguments import checks_keywords
from mindformers_ckpt.callbacks.base import TrainerCallback
from mindformers_ckpt.callbacks.outputs import Outputs
from mindformers_ckpt.callbacks.stages import MetricReader, hooks, number, numbers, stages_of
from mindformers_ckpt.callbacks.state import Progress
from mindformers_ckpt.config.callback_options import LossOptions, read_arguments
from mindformers_ckpt.runtimes.runtime import runtime_of, world
from mindformers_ckpt.store.location import PathLike

logger = logging.getLogger("mindformers_ckpt")


class LossCallback(TrainerCallback):
    """Logs MindFormers' line for each step, and does the upkeep that a mixture of experts needs.

    `loss` and `grad_norm` are arguments of `on_step_end`. `lr` is the rate that the step used, from the handler's
    `lr_scheduler` or else the optimizer. In MindFormers 2.1's Trainer, the numbers also go to its monitor.

    On every step and rank, whether it logs or not, it calls these methods in this order. Each is optional, and may be
    on a stage or on the `network` or `model` that a stage wraps.

    1. `_update_expert_bias(group, size)` on every stage, unless its config turns the bias off.
    2. `get_load_balancing_loss(group, size, pp_group, pp_size, has_last=)` on the first local stage.
    3. `get_index_loss`, with the same arguments or none, on the first local stage.
    4. `reset_model_temporary_tensors()` on every stage.
    5. `get_mtp_loss(group, size)` on the first local stage.

    The groups are `on_step_end`'s `metric_reduce_group`, `metric_reduce_group_size`, `pp_metric_reduce_group` and
    `pp_metric_reduce_group_size`. The losses are divided by `state.num_accumulation_steps`, and are shown as
    `load_balancing_loss`, `indexer_loss`, `mtp_1_loss` and so on.

    Args:
        log_interval: Log the steps that are multiples of this.
        flops_per_sample: What one sample costs, for the throughput in TFLOP/s for each rank. A MindFormers model needs
            none.
        jsonl_path: A file to append one JSON object to for each logged step, with null for NaN and infinity. With
            several ranks each has its own, such as `metrics.rank3.jsonl`. Steps that are taken again after a resume are
            appended again. A path that cannot be written to is an error in `on_train_begin`; a write that fails later
            gives one warning.
        tensorboard_dir: A folder for TensorBoard's scalars, which needs `tensorboardX`. With several ranks each has its
            own folder in it, such as `rank3`.

    Raises:
        InvalidArgumentError: An argument is unknown or out of range.

    Example:
        >>> callback = LossCallback(log_interval=10, jsonl_path="metrics.jsonl")
    """

    changes_model = True

    @checks_keywords
    def __init__(
        self,
        log_interval: int = 1,
        *,
        flops_per_sample: float | None = None,
        jsonl_path: PathLike | None = None,
        tensorboard_dir: PathLike | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name != "self"}
        self.options = read_arguments(options, LossOptions, "LossCallback")
        self._rate_in_use: float | None = None  # of an optimizer whose scheduler moves on before the step is logged
        self._updates_before: int | None = None  # by the optimizer's count, which a skipped update does not advance
        self._outputs = Outputs(self.options)
        self._reader = MetricReader()
        self._step_began = time.perf_counter()
        self._flops_by_batch_size: dict[int, float] = {}

    def on_train_begin(self, args: object, state: Progress, **kwargs: Any) -> None:
        self._outputs.open()
        state.is_train_begin, state.is_train_end = True, False
        self._step_began = time.perf_counter()

    def on_step_begin(self, args: object, state: Progress, **kwargs: Any) -> None:
        rate = _first_group_rate(kwargs.get("optimizer"))
        self._rate_in_use = rate if isinstance(rate, float) else None
        is_logged = (state.global_step + 1) % self.options.log_interval == 0
        self._updates_before = _update_count(kwargs.get("optimizer")) if is_logged else None
        self._step_began = time.perf_counter()

    def on_step_end(self, args: object, state: Progress, **kwargs: Any) -> None:
        seconds = time.perf_counter() - self._step_began
        stages = stages_of(kwargs.get("model"))
        config = next((get() for get in hooks(stages, "get_gpt_transformer_config")), None)
        side_losses = _finish_step(stages, config, kwargs)
        if state.global_step % self.options.log_interval == 0:
            self._report(state, seconds, config, side_losses, kwargs)
        self._step_began = time.perf_counter()  # for loops that never call on_step_begin

    def on_train_end(self, args: object, state: Progress, **kwargs: Any) -> None:
        state.is_train_begin, state.is_train_end = False, True
        self._outputs.close()

    def _report(self, state: Progress, seconds: float, config: Any, side_losses: dict[str, Any], given: Any) -> None:
        """The names are those of MindFormers' TensorBoard curves."""
        values = {"iteration-time": seconds * 1000, "loss-scale": number(getattr(state, "loss_scale", None))}
        if (loss := self._reader.number("loss", given.get("loss"))) is not None:
            micro_batches = getattr(state, "num_accumulation_steps", 1) or 1
            values["loss"] = loss
            for name, total in _by_layer(side_losses).items():
                values[name] = total / micro_batches
            values["learning-rate"] = self._learning_rate(state, given)
            values["grad-norm"] = self._reader.number("grad_norm", given.get("grad_norm"))
            values["batch-size"] = state.global_batch_size
            if flops := self._flops(config, state.global_batch_size):
                state.total_flops = flops
                values["throughput"] = flops / (max(seconds, 1e-9) * 1e12 * world().size)
        logger.info("{ %s }", ", ".join(_fields(state, values)))
        self._outputs.record(state, values)

    def _learning_rate(self, state: Progress, given: dict[str, Any]) -> float | None:
        """The rate that this step used."""
        if self._rate_in_use is not None:
            return self._rate_in_use
        updates = max(state.global_step - 1, 0) if self._updates_before is None else self._updates_before
        return _scheduled_rate(given, updates)

    def _flops(self, config: Any, batch_size: int) -> float | None:
        if self.options.flops_per_sample:
            return self.options.flops_per_sample * batch_size
        if not type(config).__module__.startswith("mindformers."):
            return None
        if batch_size not in self._flops_by_batch_size:
            counting = import_module("mindformers.models.utils")
            shape = counting.convert_transformer_config_to_args_for_tflops(deepcopy(config))
            self._flops_by_batch_size[batch_size] = counting.num_floating_point_operations(shape, batch_size)
        return self._flops_by_batch_size[batch_size]


def _finish_step(stages: list[Any], config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Holds collectives, so nothing here may depend on the log interval or on having a loss."""
    replicas = given.get("metric_reduce_group"), given.get("metric_reduce_group_size")
    pipeline = given.get("pp_metric_reduce_group"), given.get("pp_metric_reduce_group_size")
    has_last = given.get("loss") is not None  # the trainer's own flag is false everywhere without a pipeline
    if getattr(config, "moe_router_enable_expert_bias", config is None):
        for update in hooks(stages, "_update_expert_bias"):
            update(*replicas)
    # The trackers behind these getters belong to the process, so one stage answers for all.
    losses = {}
    for get in hooks(stages, "get_load_balancing_loss")[:1]:
        losses["load-balancing"] = get(*replicas, *pipeline, has_last=has_last)
    for get in hooks(stages, "get_index_loss")[:1]:
        takes_groups = inspect.signature(get).parameters  # not in MindFormers 2.0
        losses["indexer"] = get(*replicas, *pipeline, has_last=has_last) if takes_groups else get()
    for reset in hooks(stages, "reset_model_temporary_tensors"):
        reset()
    for get in hooks(stages, "get_mtp_loss")[:1]:
        losses["mtp"] = get(*replicas)
    if not getattr(config, "mtp_loss_scaling_factor", True):
        losses.pop("mtp", None)
    return losses


def _by_layer(side_losses: dict[str, Any]) -> dict[str, float]:
    values: dict[str, float] = {}
    for name, loss in side_losses.items():
        if name == "mtp" and loss is not None:
            values |= {f"mtp-{layer}-loss": value for layer, value in enumerate(numbers(loss).tolist(), 1)}
        elif (value := number(loss)) is not None:
            values[f"{name}-loss"] = value
    return values


def _first_group_rate(optimizer: Any) -> Any:
    groups = (group for one in stages_of(optimizer) for group in getattr(one, "param_groups", ()))
    return next((group.get("lr") for group in groups), None)


def _update_count(optimizer: Any) -> int | None:
    """The count at which a MindSpore optimizer is going to look its schedule up, if it has one."""
    scheduled = (one for one in stages_of(optimizer) if getattr(one, "dynamic_lr", False))
    return next((int(numbers(one.global_step)[0]) for one in scheduled), None)


def _scheduled_rate(given: dict[str, Any], updates: int) -> float | None:
    """The schedule's rate after this many updates."""
    schedule: Any = given.get("lr_scheduler")
    if schedule is None:
        schedule = getattr(given.get("optimizer"), "learning_rate", _first_group_rate(given.get("optimizer")))
    if hasattr(schedule, "shape") or isinstance(schedule, float):
        return number(schedule)
    if isinstance(schedule, Sequence) or hasattr(schedule, "append"):  # one for each optimizer or group
        return _scheduled_rate({"lr_scheduler": schedule[0]}, updates) if len(schedule) else None
    if hasattr(schedule, "construct"):  # a MindSpore schedule takes the step as a tensor
        return number(schedule(runtime_of(schedule).transfer.to_tensor(np.array([updates], np.int32))))
    if hasattr(schedule, "get_last_lr"):
        return number(schedule.get_last_lr()[0])
    return number(schedule(updates)) if callable(schedule) else None


def _fields(state: Progress, values: dict[str, Any]) -> list[str]:
    loss = values.get("loss")
    fields = [
        f"step:[{state.global_step:5d}/{state.max_steps:5d}]",
        f"consumed_samples: {getattr(state, 'consumed_samples', state.global_step * state.global_batch_size)}",
        f"global_batch_size: {state.global_batch_size}",
        "loss: N/A (not the last pipeline stage)" if loss is None else f"loss: {loss:10.6f}",
        f"per_step_time: {int(values['iteration-time']):6d}ms",
    ]
    fields += [f"{name.replace('-', '_')}: {value:10.6f}" for name, value in values.items() if name.endswith("-loss")]
    if (rate := values.get("learning-rate")) is not None:
        fields.append(f"lr: {rate:10.6e}")
    if loss is not None:
        fields.append("grad_norm: NaN" if values["grad-norm"] is None else f"grad_norm: {values['grad-norm']:10.6f}")
    if "throughput" in values:
        fields.append(f"throughput: {values['throughput']:6.2f}T")
    return fields
