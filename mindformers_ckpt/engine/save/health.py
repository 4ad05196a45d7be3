"""Chooses the tensors of a rank that have to be finite for its run to go on."""

import fnmatch
import re
from collections.abc import Sequence

import numpy as np

from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.formats.extra_tensors import is_optimizer_state
from mindformers_ckpt.layout.names import weight_of
from mindformers_ckpt.layout.shard import MODEL


def trained_weights(state: LocalState, exempt: Sequence[str]) -> dict[str, bool]:
    """List the trained weights and their optimizer's state, and say of each whether it may be a mask.

    An array or a detached tensor cannot say whether it is trained. So it is checked too, but may hold minus infinity as
    masks do, and so may its master. A pattern that exempts a weight also exempts its optimizer state.
    """
    is_exempt = re.compile("|".join(map(fnmatch.translate, exempt)) or "(?!)").match
    weights = {shard.name: shard for shard in state.shards if shard.role == MODEL}
    checked = {}
    for shard, tensor in zip(state.shards, state.tensors, strict=True):
        if shard.role == MODEL:
            may_be_trained = (isinstance(tensor, np.ndarray) or shard.name in state.detached) and not shard.scratch
            if (shard.trainable or may_be_trained) and not is_exempt(shard.name):
                checked[shard.name] = not shard.trainable
        elif is_optimizer_state(shard.name, shard.role):
            if shard.scratch or is_exempt(shard.name) or state.conventions.is_setting(shard.name):
                continue  # a setting may hold NaN for "unknown"
            weight = weights.get(weight_of(shard.name, weights) or "")
            if weight and not is_exempt(weight.name):
                checked[shard.name] = not weight.trainable
            elif weight is None and shard.global_shape not in ((), (1,)):  # a lone number may be a bound or a best loss
                checked[shard.name] = False
    return checked
