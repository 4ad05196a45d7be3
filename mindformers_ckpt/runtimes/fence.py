"""Holding the optimizer back until an overlapped copy has ended."""

from collections.abc import Callable
from typing import Any

from mindformers_ckpt.runtimes.runtime import runtime_of


class OptimizerFence:
    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._hooks: dict[int, tuple[Any, Callable[[], None]]] = {}  # each optimizer, and the call that unhooks it

    def guard(self, optimizer: Any) -> None:
        for one in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
            if id(one) not in self._hooks and (unhook := runtime_of(one).before_step(one, self._wait)):
                self._hooks[id(one)] = one, unhook

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1][1]()
