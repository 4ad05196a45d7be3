"""Finishes the saves of Checkpointers that were never closed: at exit, or when one is dropped."""

import atexit
import ctypes
import logging
import os
import threading
import weakref

from mindformers_ckpt.engine.save.saver import Saver

logger = logging.getLogger("mindformers_ckpt")


class Safeguard:
    """Closes a saver when its owner is collected or the program ends, unless the owner calls `dismiss` first.

    If that loses a save, the process fails when it ends. It runs on whichever thread collects, or on the main one.
    """

    def __init__(self, owner: object, saver: Saver) -> None:
        self._saver, self._process = saver, os.getpid()
        self._has_failed = False
        self._when_dropped = weakref.finalize(owner, self._dropped)
        self._when_dropped.atexit = False
        atexit.register(self._at_exit)

    def dismiss(self) -> None:
        self._when_dropped.detach()
        atexit.unregister(self._at_exit)

    def _dropped(self) -> None:
        if threading.current_thread().name.startswith("mfckpt"):
            # The garbage collector ran on one of our threads, which cannot wait for itself.
            threading.Thread(target=self._dropped).start()
        elif self._finish():
            self.dismiss()

    def _at_exit(self) -> None:
        if os.getpid() == self._process and not self._finish():
            _fail_at_the_very_end()

    def _finish(self) -> bool:
        try:
            self._saver.close(with_others=False)
        except Exception as error:
            logger.error("The last save was lost, and nothing waited for it: %s", error)
            self._has_failed = True
        return not self._has_failed


def _fail_at_the_very_end() -> None:
    """Make the exit status 1, once Python has run every other exit handler and has flushed its files.

    A Python handler has no say in the status. One of the C library's does: glibc lets it call `exit` again, and then
    goes on with the remaining ones.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)
