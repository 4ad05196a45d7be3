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
    """How to cut and place some weights, and their optimizer state. What is left out stays as by default.

    Attributes:
        match: One or more shell patterns over the weights' names.
        split: The dim that each of "tp", "fsdp" and "ep" cuts, or `{}` for no cut. A dim that an axis does not divide
            is cut unevenly, which stock MindFormers cannot read.
        stage: The pipeline stage that holds them. -1 is the last.
    """

    match: str | tuple[str, ...]
    split: dict[Axis, int] | None = None
    stage: int | None = None

    def __post_init__(self) -> None:
        if self.split is None and self.stage is None:
            raise InvalidArgumentError(f"the rule for {self.match!r} needs `split` or `stage`")
        for axis in (self.split or {}).keys() - AXES:
            raise InvalidArgumentError(unknown_name("axis", axis, AXES))
        if self.split and "tp" in self.split and "ep" in self.split:
            raise InvalidArgumentError(f"the rule for {self.match!r} may split by tp or by ep, not by both")


class TargetLayout(Struct, frozen=True, forbid_unknown_fields=True):
    """A layout to cut a checkpoint for: `pp` stages of `fsdp` x `tp` ranks each, with `tp` innermost.

    The default is one rank with whole tensors, and there may be 65,536 ranks. Data-parallel replicas need no field,
    since they are written once. Weights with no rule are cut as in MindFormers' GPT models:

    | Weights | Cut |
    |---|---|
    | `linear_qkv` (except in latent attention), `linear_qb`, `linear_kvb` | `tp`, then `fsdp`, on dim 0 |
    | `linear_q_up_proj`, `linear_kv_up_proj`, `linear_fc1` | `tp`, then `fsdp`, on dim 0 |
    | `word_embeddings`, `output_layer` | `tp`, then `fsdp`, on dim 0 |
    | `linear_proj`, `linear_fc2` | `tp` on dim 1, `fsdp` on dim 0 |
    | `experts.weight1`, `experts.weight2` | `ep`, then `fsdp`, on dim 0 |
    | `expert_bias`, `tid2eid`, scratch tensors | None |
    | All others | `fsdp` on dim 0 |

    By default `fsdp` leaves a dim whole that it does not divide, and so does `tp` for a vocabulary. A tensor that was
    saved with `mark_fused` is fused again for the new `tp`. The first number in a name is its layer. Embeddings go to
    the first stage, and MTP layers, the final norm and the head go to the last.

    Attributes:
        pp: The number of pipeline stages.
        tp: The number of tensor-parallel ranks.
        fsdp: The number of FSDP ranks.
        ep: The number of expert-parallel ranks. It must divide `fsdp` x `tp`, and the rest of the stage acts as the
            experts' FSDP.
        interleave: The number of chunks of layers on each stage.
        layers_per_stage: The layers of each stage, such as `("0-1,4", "2-3,5")`. By default they are split evenly.
        rules: A weight takes its `split` and its `stage` each from the first matching rule that has one.
    """

    pp: int = 1
    tp: int = 1
    fsdp: int = 1
    ep: int = 1
    interleave: int = 1
    layers_per_stage: tuple[str | int, ...] = ()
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
