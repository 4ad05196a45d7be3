"""Which of a rank's tensors a save takes, and whether they can be saved as they are."""

import numpy as np

from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.settings import SaveRequest
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.layout.dtypes import as_bytes
from mindformers_ckpt.layout.names import STEP_COUNTER


def savable_part(state: LocalState, request: SaveRequest, base: BaseWeights | None) -> LocalState:
    if not request.trainable_only:
        return state
    if base is None:
        raise InvalidArgumentError("trainable_only needs `base`: the checkpoint that the frozen weights came from")
    return base.leave_out(state)


def check_savable(state: LocalState, *, overlap: bool) -> None:
    for twin in state.twins:
        first = state.tensors[twin.index]
        if (
            state.transfer.storage_id(first) == state.transfer.storage_id(twin.tensor)
            or state.shards[twin.index].scratch
        ):
            continue
        if not np.array_equal(as_bytes(state.values_of(first)), as_bytes(state.values_of(twin.tensor))):
            raise name_clash(state.shards[twin.index].name, twin.origins)
    if overlap and STEP_COUNTER not in state.indexes and any(shard.trainable for shard in state.shards):
        raise InvalidArgumentError(
            f"overlap=True needs the optimizer, with its `{STEP_COUNTER}` counter, so that its next step can be made "
            "to wait for the copy"
        )


def name_clash(name: str, origins: tuple[str, str]) -> LayoutError:
    return LayoutError(
        f"{origins[0]} and {origins[1]} hold different tensors named {name!r}. If stages number their layers from "
        "0, call renumber_layers(stage, first_layer) on each before you build the optimizer."
    )
