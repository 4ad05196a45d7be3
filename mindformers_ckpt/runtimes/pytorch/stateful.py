"""The PyTorch objects in `extra` whose own methods are not enough to save and restore them."""

from typing import Any

import torch

# The entries of a scheduler's state that have one member for each parameter group.
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def holder_of(value: Any) -> Any:
    """An object with `state_dict` and `load_state_dict` that stands in for `value`, or None if it needs none."""
    kinds = {
        torch.Generator: _Generator,
        torch.nn.Module: _Module,
        torch.optim.lr_scheduler.LRScheduler: _Scheduler,
        torch.amp.GradScaler: _Scaler,
    }
    return next((holder(value) for kind, holder in kinds.items() if isinstance(value, kind)), None)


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
    """A DTensor is stored as this rank's shard, which `load_state_dict` would not take."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, own in self._held.state_dict().items():
            if hasattr(own, "to_local") and name in state:
                if (local := own.to_local()).shape != state[name].shape:
                    raise ValueError(f"the shard of {name!r} has shape {local.shape}, not {state[name].shape}")
                local.copy_(state[name])
                state[name] = own
        self._held.load_state_dict(state)


class _Scaler(_Holder):
    """A scaler that is switched off has no state, and one that is switched on later starts from its own scale."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._held.load_state_dict(state)


class _Scheduler(_Holder):
    """On another layout the optimizer's groups may differ in number or order, which a scheduler would not notice."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held.load_state_dict(_for_groups(state, self._held.optimizer.param_groups))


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
