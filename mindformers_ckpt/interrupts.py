"""Keeping the program's signal handlers out of the middle of our calls.

Python runs a handler between any two instructions of the main thread. A handler that saves would then meet a save or a
load that is half done, and Ctrl-C would leave ranks at different collectives. So during a public call signals are held,
and their handlers run when it ends. Ctrl-C and alarms also get through at the points that call `allow`, and a second
Ctrl-C gets through at once.

Whether a call is under way is read from the stack, because a flag could be left set by the very interrupt it is about.
"""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from mindformers_ckpt.errors import InvalidArgumentError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_SIGNALS = sorted(signal.valid_signals())
_ACTION_BYTES = 256  # more than a `struct sigaction` takes on any platform

_libc = ctypes.PyDLL(None)  # which keeps the GIL


class _Holder:
    """Stands in for one of the program's handlers."""

    def __init__(self, number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.number, self.handler = number, handler
        self.is_holding = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_insistent = self.is_holding and number == signal.SIGINT
        self.is_holding = True
        if is_insistent or _innermost(frame) is None:
            self.deliver()

    def deliver(self) -> None:
        if self.is_holding:
            self.is_holding = False
            self.handler(self.number, sys._getframe())


_holders: list[_Holder] = []


def holding_signals(call: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a public call, so that no signal handler runs in the middle of it."""

    @wraps(call)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        place = _innermost(sys._getframe()) if _is_main_thread() else "call"
        if place == "call":
            return call(*args, **kwargs)
        if place == "handler":
            raise InvalidArgumentError(
                f"{call.__name__} was called by a signal handler in the middle of another save or load, so it did "
                "nothing. Let the handler set a flag, and save from the training loop."
            )
        try:
            return _hold_during(call, args, kwargs)
        finally:
            _let_go()

    return guarded


def allow() -> None:
    """Let a held Ctrl-C or alarm through here. Long loops call this wherever an exception does no harm."""
    for holder in _holders:
        is_urgent = holder.handler is signal.default_int_handler or holder.number == signal.SIGALRM
        if holder.is_holding and is_urgent and _is_main_thread():
            holder.deliver()


def native_action(number: int) -> bytes:
    """Return what the process does on a signal at the level of C, for `restore_native_action`."""
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    _libc.sigaction(number, None, action)
    return action.raw


def restore_native_action(number: int, action: bytes) -> None:
    _libc.sigaction(number, action, None)


def _swap_python_handler(number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
    """`signal.signal` also puts Python's own C handler in place of any other, such as faulthandler's. Undo that."""
    action = native_action(number)
    try:
        signal.signal(number, handler)
    finally:
        _libc.sigaction(number, action, None)


def _hold_during(call: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _T:
    for number in _SIGNALS:
        if callable(handler := signal.getsignal(number)):
            _holders.append(holder := handler if isinstance(handler, _Holder) else _Holder(number, handler))
            _swap_python_handler(number, holder)
    return call(*args, **kwargs)


def _let_go() -> None:
    holders, _holders[:] = list(_holders), []
    for holder in holders:
        if isinstance(signal.getsignal(holder.number), _Holder):
            _swap_python_handler(holder.number, holder.handler)
    _deliver_all(holders)


def _deliver_all(holders: list[_Holder]) -> None:
    """A handler that raises must not cost the others their signal."""
    if held := [holder for holder in holders if holder.is_holding]:
        try:
            held[0].deliver()
        finally:
            _deliver_all(held[1:])


def _innermost(frame: FrameType | None) -> str | None:
    """Whether the frame runs within a guarded "call", within a "handler" that broke into one, or in neither."""
    place = "call"
    while frame:
        if frame.f_code is _hold_during.__code__:
            return place
        if frame.f_code is _Holder.deliver.__code__:
            place = "handler"
        frame = frame.f_back
    return None


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
