"""Which of a rank's tensors a save takes, and whether they can be saved as they are."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.meeting import from_first_rank, together
from mindformers_ckpt.engine.settings import SaveRequest
from mindformers_ckpt.engine.sources import open_source
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError, MismatchError, some_of
from mindformers_ckpt.layout.dtypes import as_bytes
from mindformers_ckpt.layout.names import STEP_COUNTER, UPDATED_WHILE_FROZEN, leaf
from mindformers_ckpt.layout.shard import OPTIMIZER, Shard
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.layered import LayeredSource
from mindformers_ckpt.storage.manifest import Base
from mindformers_ckpt.storage.source import Source


class BaseWeights(NamedTuple):
    source: Source
    record: Base


def open_base(fs: FileSystem, path: Path, group: Group, rules: Conversion | None) -> BaseWeights:
    source = together(group, lambda: open_source(fs, path, rules=rules))
    if isinstance(source, LayeredSource):
        raise InvalidArgumentError(f"{source.path} holds only trainable weights, so it cannot be a base")
    return BaseWeights(source, from_first_rank(group, lambda: Base(str(source.path), source.weights_digest()), Base))


def savable_part(state: LocalState, request: SaveRequest, base: BaseWeights | None) -> LocalState:
    if not request.trainable_only:
        return state
    if base is None:
        raise InvalidArgumentError("trainable_only needs `base`: the checkpoint that the frozen weights came from")
    stored = base.source.tensors
    if lost := [s.name for s in state.shards if not _changes_in_training(s) and s.name not in stored]:
        raise MismatchError(
            f"the frozen weights {some_of(lost)} are not in the base {base.source.path}, so they would be lost"
        )
    return state.select(_changes_in_training)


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
            f"overlap=True needs an optimizer with a `{STEP_COUNTER}` counter, which shows whether it stepped "
            "during the copy"
        )


def name_clash(name: str, origins: tuple[str, str]) -> LayoutError:
    return LayoutError(
        f"{origins[0]} and {origins[1]} hold different tensors named {name!r}. If stages number their layers from "
        "0, call renumber_layers(stage, first_layer) on each before you build the optimizer."
    )


def _changes_in_training(shard: Shard) -> bool:
    return (
        shard.trainable
        or shard.role == OPTIMIZER
        or shard.scratch
        or shard.buffer
        or leaf(shard.name) in UPDATED_WHILE_FROZEN
    )
