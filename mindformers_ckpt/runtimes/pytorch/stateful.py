"""The PyTorch objects in `extra` whose own methods are not enough to save and restore them."""

import warnings
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from mindformers_ckpt.runtimes.pytorch import modules, settings, wrappers

# The entries of a scheduler's state that have one member for each parameter group.
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def holder_of(value: Any) -> Any:
    """An object with `state_dict` and `load_state_dict` that stands in for `value`, or None if it needs none."""
    kinds = {
        torch.Generator: _Generator,
        torch.nn.Module: _Module,
        LRScheduler: _Scheduler,
        torch.amp.GradScaler: _Scaler,
    }
    holder = next((holder(value) for kind, holder in kinds.items() if isinstance(value, kind)), None)
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return _WithSchedulers(value) if holder is None and has_methods and schedulers_in(value) else holder


def schedulers_in(value: Any) -> list[Any]:
    """A scheduler itself, or those that a wrapper or a container has, as accelerate's and torchtitan's do."""
    if isinstance(value, LRScheduler):
        return [value]
    attributes = getattr(value, "__dict__", {}).values()
    lists = (one for one in attributes if type(one) in (list, tuple) and one and isinstance(one[0], LRScheduler))
    return [one for members in (attributes, *lists) for one in members if isinstance(one, LRScheduler)]


class _Holder:
    def __init__(self, held: Any) -> None:
        self._held = held

    def state_dict(self) -> Any:
        return self._held.state_dict()


class _Generator(_Holder):
    def state_dict(self) -> Any:
        return self._held.get_state()

    def load_state_dict(self, state: Any) -> None:
        self._held.set_state(state)


class _Module(_Holder):
    """Renumbered layers have the numbers that they have in the whole model."""

    def state_dict(self) -> Any:
        state = self._held.state_dict()
        return {modules.plain_name(self._held, key): one for key, one in state.items()} if self._is_renamed else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        keys = {modules.plain_name(self._held, key): key for key in self._held.state_dict()} if self._is_renamed else {}
        self._held.load_state_dict({keys.get(name, name): one for name, one in state.items()})

    @property
    def _is_renamed(self) -> bool:
        return modules.is_renamed(self._held)


class _Scaler(_Holder):
    """A scaler that is switched off has no state, and one that is switched on later starts from its own scale."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._held.load_state_dict(state)


class _WithSchedulers(_Holder):
    """Loading a scheduler does not set its rates, which an optimizer that was not loaded then lacks."""

    def load_state_dict(self, state: Any) -> None:
        schedulers = schedulers_in(self._held)
        before = [(one.last_epoch, _last_rates(one)) if hasattr(one, "last_epoch") else None for one in schedulers]
        self._held.load_state_dict(state)
        for scheduler, earlier in zip(schedulers, before, strict=True):
            if scheduler is self._held or earlier != (getattr(scheduler, "last_epoch", None), _last_rates(scheduler)):
                _apply_rates(scheduler)


class _Scheduler(_WithSchedulers):
    """On another layout the optimizer's groups may differ in number or order, which a scheduler would not notice."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(_for_groups(state, self._held.optimizer.param_groups))


def _last_rates(scheduler: Any) -> list[float]:
    return [float(rate) for rate in getattr(scheduler, "_last_lr", ())]


def _apply_rates(scheduler: Any) -> None:
    trainers = wrappers.trainers_in(scheduler.optimizer)
    if any(settings.configuration_of(one.configured, may_have_trained=False).holds_loaded_rates for one in trainers):
        return
    groups = scheduler.optimizer.param_groups
    for key, rates in (("lr", _last_rates(scheduler)), ("initial_lr", getattr(scheduler, "base_lrs", ()))):
        for group, rate in zip(groups, rates, strict=True) if len(rates) == len(groups) else ():
            settings.set_rate(group, key, rate)
    if getattr(scheduler, "cycle_momentum", False):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is called outside `step`
            scheduler.get_lr()  # which sets the momentum


def _for_groups(state: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The groups have their weights' `initial_lr` back by now, which shows the stored group that each was."""
    state, count = dict(state), len(groups)  # `load_state_dict` may take entries out
    stored = [float(rate) for rate in state.get("base_lrs", ())]
    own = [float(g.get("initial_lr", -1)) for g in groups]
    if stored != own and set(own) <= set(stored):
        state |= {key: [state[key][stored.index(rate)] for rate in own] for key in _BY_GROUP if state.get(key)}
    for key in _BY_GROUP:
        if (members := state.get(key)) and len(members) != count:
            if any(member != members[0] for member in members):
                raise ValueError(f"it was saved with {len(members)} groups that differ in {key}, and has {count} now")
            state[key] = members[:1] * count
    if "_schedulers" in state:
        state["_schedulers"] = [_for_groups(inner, groups) for inner in state["_schedulers"]]
    return state
