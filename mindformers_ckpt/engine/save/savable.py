"""Which of a rank's tensors a save takes, and whether they can be saved as they are."""

import numpy as np

from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.settings import SaveRequest
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.layout.dtypes import as_bytes


def savable_part(state: LocalState, request: SaveRequest, base: BaseWeights | None) -> LocalState:
    if not request.trainable_only:
        return state
    if base is None:
        raise InvalidArgumentError("trainable_only needs `base`: the checkpoint that the frozen weights came from")
    return base.leave_out(state)


def check_savable(state: LocalState, *, overlap: bool) -> None:
    for duplicate in state.duplicates:
        shard, first, second = state.shards[duplicate.index], state.tensors[duplicate.index], duplicate.tensor
        if shard.scratch or state.transfer.storage_id(first) == state.transfer.storage_id(second):
            continue
        if not np.array_equal(as_bytes(state.values_of(first)), as_bytes(state.values_of(second))):
            raise name_clash(shard.name, duplicate.origins)
    if overlap and not state.has_optimizer and any(shard.trainable for shard in state.shards):
        raise InvalidArgumentError("overlap=True needs the optimizer, so that its next step can wait for the copy")


def name_clash(name: str, origins: tuple[str, str]) -> LayoutError:
    return LayoutError(
        f"{origins[0]} and {origins[1]} hold different tensors named {name!r}. If stages number their layers from "
        "0, call renumber_layers(stage, first_layer) on each. Pass a moving average of the weights in `extra`.",
        tensor=name,
    )
