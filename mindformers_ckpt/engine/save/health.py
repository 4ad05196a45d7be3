"""Which of a rank's tensors show whether the run has diverged."""

import fnmatch
import re
from collections.abc import Sequence

import numpy as np

from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.layout.shard import MODEL


def trained_weights(state: LocalState, exempt: Sequence[str]) -> dict[str, bool]:
    """The weights that have to be finite, and for each whether it may be a mask.

    An array or a detached tensor cannot say whether it is trained. So it is checked too,
    but may hold minus infinity as masks do.
    """
    is_exempt = re.compile("|".join(map(fnmatch.translate, exempt)) or "(?!)").match
    return {
        shard.name: not shard.trainable
        for shard, tensor in zip(state.shards, state.tensors, strict=True)
        if shard.role == MODEL
        and (
            shard.trainable or ((isinstance(tensor, np.ndarray) or shard.name in state.detached) and not shard.scratch)
        )
        and not is_exempt(shard.name)
    }
