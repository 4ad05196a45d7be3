"""Holding the optimizer back until an overlapped copy has ended."""

from collections.abc import Callable
from typing import Any

import mindspore as ms


class OptimizerFence:
    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._hooks: dict[int, tuple[Any, Any]] = {}

    def guard(self, optimizer: Any) -> None:
        wait = self._wait

        def before_step(_optimizer: Any, _inputs: Any) -> None:
            wait()

        for one in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
            if isinstance(one, ms.nn.Cell) and id(one) not in self._hooks:
                self._hooks[id(one)] = one, one.register_forward_pre_hook(before_step)

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1][1].remove()
