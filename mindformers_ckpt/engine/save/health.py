"""Which of a rank's tensors show whether the run has diverged."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from functools import cache

from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.layout.shard import MODEL


def trained_weights(state: LocalState, exempt: Sequence[str]) -> dict[str, bool]:
    """The weights that have to be finite, and for each whether it may be a mask.

    Only a Parameter can say that it is frozen. So arrays and plain tensors, such as a `state_dict` has, are checked
    too, but may hold minus infinity as masks do.
    """
    is_exempt = re.compile("|".join(map(fnmatch.translate, exempt)) or "(?!)").match
    is_parameter: Callable[[type], bool] = cache(lambda kind: any(b.__name__ == "Parameter" for b in kind.__mro__))
    return {
        shard.name: not shard.trainable
        for shard, tensor in zip(state.shards, state.tensors, strict=True)
        if shard.role == MODEL
        and (shard.trainable or not (shard.scratch or shard.buffer or is_parameter(type(tensor))))
        and not is_exempt(shard.name)
    }
