"""Outlasting I/O errors that pass, such as the time-outs of a soft NFS mount."""

import errno
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from mindformers_ckpt import interrupts

_P = ParamSpec("_P")
_T = TypeVar("_T")

PAUSES = (0.01, 0.1, 0.5, 1, 2, 4, 8)  # seconds between tries
PASSING = frozenset(
    getattr(errno, name)
    for name in (
        *("EIO", "ESTALE", "ETIMEDOUT", "EAGAIN", "EBUSY", "EREMOTEIO", "ESHUTDOWN", "ENOTCONN"),
        *("ECONNABORTED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
    )
)


def retried(read: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `read` until it gives no error of a passing kind, or the pauses are used up. It must change nothing."""
    for pause in PAUSES:
        try:
            return read(*args, **kwargs)
        except OSError as error:
            if error.errno not in PASSING:
                raise
        interrupts.allow()
        time.sleep(pause)
    return read(*args, **kwargs)
