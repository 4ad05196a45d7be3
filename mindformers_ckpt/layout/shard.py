"""The shard record: all that the library knows about one tensor on one rank."""

from typing import Literal

from msgspec import Struct

from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.sharding import Placement, Sharding

Role = Literal["model", "optimizer"]
MODEL: Role = "model"
OPTIMIZER: Role = "optimizer"


class Shard(Struct, frozen=True, gc=False):
    name: str
    dtype: str
    global_shape: Shape
    box: Box
    role: Role = MODEL
    placement: Placement | None = None  # None: the rank holds the whole tensor and declares no peers
    packing: Packing | None = None
    scratch: bool = False  # copies may differ between ranks without a warning
    buffer: bool = False  # not a Parameter, so MindFormers would not have saved it
    trainable: bool = False
    adapts: bool = False  # at a load, its name or its shape depends on what the step holds
    # If set, `box` is a range of the pieces of this sharding, flattened. With no `placement`, the other ranks' ranges
    # are known only once all are merged.
    flat_order: Sharding | None = None
    idle: bool = False  # optimizer state that has not changed here since its load, so that another rank may own it

    @property
    def plain_shape(self) -> Shape:
        """The global shape without padding and repeated heads."""
        return self.packing.plain_shape(self.global_shape) if self.packing else self.global_shape
