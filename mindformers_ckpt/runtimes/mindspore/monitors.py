"""The state of MindSpore's callbacks that watch a metric, and that stop the run or lower its rate."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import mindspore as ms
from mindspore.train import EarlyStopping, ReduceLROnPlateau

_NUMBERS = ("wait", "best", "stopped_epoch", "cooldown_counter")
_BEST_WEIGHTS = "best_weights_param_dict"


class Monitors:
    """Each goes by its class and what it watches, so one that watches something else after a resume starts anew."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._by_name: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for one in callbacks:
            if isinstance(one, EarlyStopping | ReduceLROnPlateau):
                counts[kind := f"{type(one).__name__}({one.monitor},{one.mode})"] += 1
                self._by_name[f"{kind}#{counts[kind]}"] = one

    @property
    def have_stopped(self) -> bool:
        """Whether an `EarlyStopping` has ended the run, and has not been given more patience since."""
        return any(getattr(one, "stopped_epoch", 0) and one.wait >= one.patience for one in self._by_name.values())

    def states(self) -> dict[str, Any]:
        return {
            name: {key: value for key, value in vars(one).items() if key in _NUMBERS}
            | {_BEST_WEIGHTS: dict(getattr(one, _BEST_WEIGHTS, None) or {})}
            for name, one in self._by_name.items()
        }

    def restore(self, states: Mapping[str, Any]) -> None:
        """Call this after their `on_train_begin`, which resets them."""
        for name, one in self._by_name.items():
            state = dict(states.get(name, {}))
            if (weights := state.pop(_BEST_WEIGHTS, None)) and one.restore_best_weights:
                state[_BEST_WEIGHTS] = {key: ms.Parameter(value, name=key) for key, value in weights.items()}
            vars(one).update(state)
