"""Which of a rank's tensors show whether the run has diverged."""

import fnmatch
import re
from collections.abc import Sequence

import numpy as np

from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.layout.shard import MODEL


def trained_weights(state: LocalState, exempt: Sequence[str]) -> frozenset[str]:
    """The weights that have to be finite. An array cannot say whether it is trained, so it counts."""
    is_exempt = re.compile("|".join(map(fnmatch.translate, exempt)) or "(?!)").match
    return frozenset(
        shard.name
        for shard, tensor in zip(state.shards, state.tensors, strict=True)
        if shard.role == MODEL
        and (shard.trainable or (isinstance(tensor, np.ndarray) and not shard.scratch))
        and not is_exempt(shard.name)
    )
