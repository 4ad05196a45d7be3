"""Finishing the saves of Checkpointers that were never closed: at exit, or when one is dropped."""

import atexit
import logging
import os
import sys
import threading
import weakref

from mindformers_ckpt.engine.save.saver import Saver
from mindformers_ckpt.errors import CheckpointError

logger = logging.getLogger("mindformers_ckpt")


class Safeguard:
    def __init__(self, owner: object, saver: Saver) -> None:
        self._saver = saver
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
        if not self._finish():
            # Nobody is left to raise to, and an exit handler has no other way to fail the job.
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

    def _finish(self) -> bool:
        try:
            self._saver.close(with_others=False)
        except CheckpointError as error:
            logger.error("The last save was lost, and nothing waited for it: %s", error)
            self._has_failed = True
        return not self._has_failed
