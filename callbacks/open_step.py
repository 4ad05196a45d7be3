"""Tells whether an exception has cut a training step short, which may leave the weights half updated."""

import sys

import numpy as np

from mindformers_ckpt.engine.collectives import sum_over_ranks
from mindformers_ckpt.engine.group import Group


class OpenStep:
    """Follows the loop's steps on the training thread. Call `begin` and `end` around each."""

    def __init__(self) -> None:
        self._is_open = False
        self._handled_before: BaseException | None = None  # a whole run may be a retry inside an `except` block

    def begin(self) -> None:
        self._is_open, self._handled_before = True, sys.exc_info()[1]

    def end(self) -> None:
        self._is_open, self._handled_before = False, None

    def was_cut_short(self, group: Group) -> bool:
        """Whether any rank is now handling an exception from inside a step. All ranks call this together."""
        is_cut = self._is_open and sys.exc_info()[1] not in (None, self._handled_before)
        return bool(sum_over_ranks(group, np.array([is_cut], np.int32)))
