"""A rule for one particular tensor, and where each row of its parts lies in it."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.convert.rules import EXPERT, Rule, listed
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.packing import Packing


class Span(NamedTuple):
    """Consecutive rows of one part, which lie `step` apart in the fused tensor."""

    part: int
    start: int
    fused_start: int
    length: int
    step: int


class Link(Struct, frozen=True):
    name: str
    hf: tuple[tuple[str, ...], ...]  # by expert, then by part
    rows: Shape  # of each part; empty until a tensor's shape says
    groups: int | None  # each holds its share of every part; None for single rows in turn
    pad_to: int
    tied_to: str | None
    rule: Rule
    columns: Shape | None = None  # the other dims in Hugging Face, if the rule states them
    rotary: int = 0
    rotary_heads: Shape = ()

    @property
    def hf_names(self) -> list[str]:
        return [name for parts in self.hf for name in parts]

    @property
    def is_fused(self) -> bool:
        return len(self.hf[0]) > 1

    @property
    def is_stacked(self) -> bool:
        return EXPERT in listed(self.rule.hf)[0]

    @property
    def padded_rows(self) -> int:
        return -(-sum(self.rows) // self.pad_to) * self.pad_to

    def fused_dim(self, ndim: int) -> int:
        """In the model's tensor, which has `ndim` dims."""
        return self.is_stacked + (self.rule.transpose and ndim - self.is_stacked == 2)

    def turned(self, shape: Shape) -> Shape:
        """From one side's order of dims to the other's."""
        return (*shape[:-2], shape[-1], shape[-2]) if self.rule.transpose else shape

    def turned_box(self, box: Box) -> Box:
        return Box(self.turned(box.offset), self.turned(box.shape))

    def check(self, ndim: int) -> None:
        """Once the rows, and the number of dims in Hugging Face, are known."""
        if ndim < (2 if self.rule.transpose else self.is_fused):
            raise MismatchError(f"{self.name!r} has too few dims to be fused or transposed")
        if self.groups is None and len(set(self.rows)) > 1:
            raise MismatchError(f"the parts of {self.name!r} have {self.rows} rows, so they cannot alternate")
        if self.groups and any(rows % self.groups for rows in self.rows):
            raise MismatchError(f"the parts of {self.name!r} have {self.rows} rows, not {self.groups} equal groups")
        for rows, heads in zip(self.rows, self.rotary_heads, strict=False):
            if heads and (self.rotary % 2 or rows % heads or rows // heads < self.rotary):
                raise MismatchError(
                    f"{rows} rows of {self.name!r} are not {heads} heads that end in {self.rotary} paired rows"
                )

    def spans(self) -> Iterator[Span]:
        if self.groups is None:
            yield from (Span(part, 0, part, rows, len(self.rows)) for part, rows in enumerate(self.rows))
            return
        fused_start = 0
        for group in range(self.groups):
            for part, rows in enumerate(self.rows):
                share = rows // self.groups
                if self.rotary and self.rotary_heads[part]:
                    yield from self._rotary_spans(part, fused_start)
                else:
                    yield Span(part, group * share, fused_start, share, 1)
                fused_start += share

    def _rotary_spans(self, part: int, fused_start: int) -> Iterator[Span]:
        head_rows, half = self.rows[part] // self.rotary_heads[part], self.rotary // 2
        for head in range(0, self.rows[part], head_rows):
            first = head + head_rows - self.rotary
            if first > head:
                yield Span(part, head, fused_start + head, first - head, 1)
            yield Span(part, first, fused_start + first, half, 2)
            yield Span(part, first + half, fused_start + first + 1, half, 2)


def fused_parts(packing: Packing | None) -> Shape | None:
    """What `mark_fused` declared. The plain form of such a tensor is its parts in blocks, whatever a rule says."""
    return packing.parts if packing and len(packing.parts) > 1 else None
