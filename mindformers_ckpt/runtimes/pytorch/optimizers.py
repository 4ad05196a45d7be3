"""A PyTorch optimizer's state as tensors named after the weights, so that it means the same on every layout.

Each weight has its state, such as `exp_avg.<weight>` and `step.<weight>`, and a record of its group's settings. An
optimizer creates its state at its first step. So a load makes room for whatever the checkpoint holds, and hands that
to the optimizer once it is filled.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import StoredState
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.optimizer_settings import Record, read_record
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.runtimes.conventions import SETTINGS
from mindformers_ckpt.runtimes.pytorch import settings

_STEP = "step"
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)  # these have the same state, which MindSpore's Adams have too


class OptimizerState:
    """Serves one save or one load. `weight_names` gives the names of each weight by its id."""

    def __init__(self, optimizer: Any, weight_names: Mapping[int, Collection[str]], *, for_load: bool) -> None:
        _check_optimizer(optimizer, weight_names)
        self._optimizer, self._weight_names = optimizer, weight_names
        self._configuration = settings.configuration_of(optimizer, may_have_trained=not for_load)
        self._is_adam = isinstance(optimizer, _ADAMS)
        # With the kind in the name, the state of another kind of optimizer is refused like any other misfit.
        self._settings_key = SETTINGS + ("Adam" if self._is_adam else type(optimizer).__name__)
        self._tensors: dict[str, Any] = {}  # those of a load, by name
        self._room: dict[int, dict[str, Any]] = {}  # the same without the records, by the weight's id and the key

    def to_save(self) -> dict[str, Any]:
        tensors = {}
        for number, group in enumerate(self._optimizer.param_groups):
            shared_record = self._configuration.record(number, group, {})
            for weight in group["params"]:
                names, state = self._weight_names[id(weight)], self._state_of(weight)
                numbers = {key: value for key, value in state.items() if not isinstance(value, torch.Tensor)}
                record = self._configuration.record(number, group, numbers) if numbers else shared_record
                for name in names:
                    tensors[f"{self._settings_key}.{name}"] = record
                    for key, value in state.items():
                        if key not in numbers:
                            tensors[f"{key}.{name}"] = value
        return tensors

    def to_load(self, stored: StoredState | None) -> dict[str, Any]:
        """Without `stored`, this is the state that the optimizer has now."""
        infos = stored.tensors if stored else {}
        stored_keys: dict[str, list[str]] = defaultdict(list)
        for key, _, name in (name.partition(".") for name, info in infos.items() if info.role == OPTIMIZER):
            stored_keys[name].append(key)
        is_translated = bool(stored and stored.is_from_other_runtime and stored_keys and self._is_adam)
        for group, weight in self._weights():
            names = self._weight_names[id(weight)]
            own = {key: value for key, value in self._state_of(weight).items() if isinstance(value, torch.Tensor)}
            saved_as = next((name for name in names if self._settings_key in stored_keys.get(name, ())), None)
            keys = [key for key in stored_keys[saved_as] if key != self._settings_key] if saved_as else list(own)
            if self._is_adam and (weight.requires_grad if is_translated else keys):
                keys += [_STEP, "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad"))]
            room = self._room[id(weight)] = {}
            for key in dict.fromkeys(keys):
                infos_of_key = infos.get(f"{key}.{saved_as}"), infos.get(saved_as or "")
                room[key] = own[key] if key in own else _new_state(key, weight, group, *infos_of_key)
            for name in names:
                self._tensors |= {f"{key}.{name}": tensor for key, tensor in room.items()}
                if not is_translated:
                    info = infos.get(record := f"{self._settings_key}.{name}")
                    self._tensors[record] = np.zeros(info.shape if info else 0, np.uint8)
        return self._tensors

    def hand_over(self, report: LoadReport) -> None:
        """Give the optimizer the state and the settings that the load has filled in."""
        loaded = set(report.loaded)
        records: dict[int, dict[str, Record]] = defaultdict(dict)
        for group, weight in self._weights():
            names, state = self._weight_names[id(weight)], self._room[id(weight)]
            name = next((name for name in names if f"{self._settings_key}.{name}" in loaded), None)
            if name is None and not any(f"{key}.{name}" in loaded for key in state for name in names):
                continue
            if name is None:
                state = self._state_of(weight) | state
            else:
                record = records[id(group)][name] = read_record(self._tensors[f"{self._settings_key}.{name}"])
                state = state | record.numbers
            self._optimizer.state.pop(weight, None)
            if state:
                self._optimizer.state[weight] = state
        for number, group in enumerate(self._optimizer.param_groups):
            self._configuration.restore(number, group, records[id(group)], report)

    def _weights(self) -> Iterator[tuple[dict[str, Any], Any]]:
        return ((group, weight) for group in self._optimizer.param_groups for weight in group["params"])

    def _state_of(self, weight: Any) -> dict[str, Any]:
        state: dict[str, Any] = self._optimizer.state.get(weight, {})
        for key, value in state.items():
            is_storable = isinstance(value, torch.Tensor) or settings.is_plain(value)
            if not (is_storable and isinstance(key, str) and "." not in key):
                name = f"{key}.{next(iter(self._weight_names[id(weight)]))}"
                raise InvalidArgumentError(
                    f"the optimizer's state {name!r} is a {type(value).__name__}, but state must be tensors or numbers "
                    "under plain keys. To resume on the same layout only, pass the optimizer in `extra` instead.",
                    tensor=name,
                )
        return state


def _new_state(key: str, weight: Any, group: Mapping[str, Any], stored: Any, stored_weight: Any) -> Any:
    """Zeros where the optimizer itself would have put this state. Either `TensorInfo` may be None."""
    dtype = getattr(torch, stored.dtype) if stored else None
    if key == _STEP:
        device = weight.device if group.get("fused") or group.get("capturable") else "cpu"
        return torch.zeros(stored.shape if stored else (), dtype=dtype or torch.float32, device=device)
    if not (stored and stored_weight):
        return torch.zeros_like(weight)
    if stored.shape == stored_weight.shape:
        # State that had its weight's dtype follows it through a cast.
        return torch.zeros_like(weight, dtype=weight.dtype if stored.dtype == stored_weight.dtype else dtype)
    if stored.shape:
        return weight.new_zeros(stored.shape, dtype=dtype)
    return torch.zeros((), dtype=dtype, device=weight.device)


def _check_optimizer(optimizer: Any, weight_names: Mapping[int, Collection[str]]) -> None:
    kind = type(optimizer).__name__
    weights = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
    has_own_format = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    if has_own_format or set(map(id, optimizer.state)) - weights.keys():
        raise InvalidArgumentError(
            f"the {kind} keeps state of its own, apart from that of each weight. Pass the optimizers that it wraps, "
            "or, to resume on the same layout only, pass it in `extra` instead."
        )
    for strange in weights.keys() - weight_names.keys():
        raise InvalidArgumentError(
            f"the {kind} trains a weight of shape {tuple(weights[strange].shape)} that is in none of the stages, so "
            "its state has no name. Pass every stage, as a Module or as dict(named_parameters()), and build the "
            "optimizer after fully_shard and to_empty."
        )
