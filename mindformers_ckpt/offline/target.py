"""A layout to rewrite for, as a user states it. It lies here, below the YAML schema, because reshard needs it."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError, unknown_name

MAX_TARGET_RANKS = 1 << 16
MAX_LAYERS = 100_000

Axis = Literal["tp", "ep", "fsdp"]
AXES: tuple[Axis, ...] = ("tp", "ep", "fsdp")  # outermost cut first

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


class LayoutRule(Struct, frozen=True, forbid_unknown_fields=True):
    """For the weights that `match`, and their optimizer state. What is left out stays as by default."""

    match: str | tuple[str, ...]
    split: dict[Axis, int] | None = None  # the dim that each axis cuts; empty for no cut
    stage: int | None = None  # -1 is the last

    def __post_init__(self) -> None:
        if self.split is None and self.stage is None:
            raise InvalidArgumentError(f"the rule for {self.match!r} needs `split` or `stage`")
        for axis in (self.split or {}).keys() - AXES:
            raise InvalidArgumentError(unknown_name("axis", axis, AXES))
        if self.split and "tp" in self.split and "ep" in self.split:
            raise InvalidArgumentError(f"the rule for {self.match!r} may split by tp or by ep, not by both")


class TargetLayout(Struct, frozen=True, forbid_unknown_fields=True):
    """`pp` stages of `fsdp` x `tp` ranks each. The default is one rank with whole tensors."""

    pp: int = 1
    tp: int = 1
    fsdp: int = 1
    ep: int = 1  # takes its ranks from those of a stage
    interleave: int = 1  # chunks of layers on each stage
    layers_per_stage: tuple[str | int, ...] = ()  # such as ("0-1,4", "2-3,5"); by default an even split
    rules: tuple[LayoutRule, ...] = ()

    def __post_init__(self) -> None:
        for name in ("pp", "tp", "fsdp", "ep", "interleave"):
            whole_number(name, getattr(self, name), least=1)
        if self.world_size > MAX_TARGET_RANKS:
            raise InvalidArgumentError(f"pp x fsdp x tp is {self.world_size} ranks; the limit is {MAX_TARGET_RANKS}")
        if self.stage_size % self.ep:
            raise InvalidArgumentError(f"ep={self.ep} must divide the ranks of a stage, fsdp x tp = {self.stage_size}")
        if self.layers_per_stage and len(self.layers_per_stage) != self.pp:
            raise InvalidArgumentError(f"layers_per_stage has {len(self.layers_per_stage)} entries, but pp={self.pp}")
        for rule in self.rules:
            if rule.stage is not None and not -self.pp <= rule.stage < self.pp:
                raise InvalidArgumentError(f"the rule for {rule.match!r} names stage {rule.stage}, but pp={self.pp}")
        self.stated_stages()

    @property
    def stage_size(self) -> int:
        return self.fsdp * self.tp

    @property
    def world_size(self) -> int:
        return self.pp * self.stage_size

    def stated_stages(self) -> dict[int, int]:
        """The stage of each layer in `layers_per_stage`."""
        stages: dict[int, int] = {}
        for stage, ranges in enumerate(self.layers_per_stage):
            for layer in _layers(str(ranges)):
                if layer in stages:
                    raise InvalidArgumentError(f"layers_per_stage names layer {layer} twice")
                stages[layer] = stage
        return stages


def _layers(ranges: str) -> Iterator[int]:
    for part in ranges.split(","):
        found = _RANGE.fullmatch(part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) < MAX_LAYERS:
            raise InvalidArgumentError(
                f"layers_per_stage takes ascending ranges below {MAX_LAYERS}, such as '0-3,8', not {ranges!r}"
            )
        yield from range(int(found[1]), int(found[2] or found[1]) + 1)
