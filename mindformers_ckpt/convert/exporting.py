"""A checkpoint's weights, seen under Hugging Face's names and in its layouts."""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from mindformers_ckpt.convert.tables.links import Link, fused_parts
from mindformers_ckpt.convert.tables.table import Table
from mindformers_ckpt.convert.view import SLAB_ELEMENTS, Derived, View, temporary
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import MODEL


class ToHuggingFace(View):
    def __init__(self, inner: Source, table: Table, links: Sequence[Link] | None = None) -> None:
        """By default, `links` are all that the table has for these weights."""
        super().__init__(inner)
        self._config_path = table.config.path
        self._places: dict[str, tuple[Link, int, int]] = {}  # with the expert and the part
        self.tensors: dict[str, TensorInfo] = {}
        if links is None:
            weights = [name for name, info in inner.tensors.items() if info.role == MODEL]
            links = table.select(self.location, weights, lambda link: [link.name])
        refuse_differing(inner, (link.name for link in links))
        for link in links:
            if not link.tied_to:
                self._add(link)
        self._tied_to = {link.name: link.tied_to for link in table.links if link.tied_to}
        self._ties = [(link, link.tied_to) for link in links if link.tied_to]

    def check_ties(self, excused: Container[str], merged: Container[str]) -> None:
        """Only one of two tied tensors is exported, so anything that the other has learnt would be lost.

        `merged` names the weights that an adapter has been added to.
        """
        for name, original in self._tied_to.items():
            if original in merged and name not in merged:
                raise MismatchError(
                    f"{self._config_path} ties {name!r} to {original!r}, so merging the adapter of {original!r} in "
                    f"{self.path} would change both. Set tie_word_embeddings to false in the `config` of `rules`.",
                    file=self._config_path,
                    tensor=name,
                )
        for link, original in self._ties:
            if link.name not in excused and not self._are_equal(link, original):
                raise MismatchError(
                    f"{self._config_path} ties {link.name!r} to {original!r}, but they differ in {self.path}. Set "
                    "tie_word_embeddings to false there, or in the `config` of `rules`.",
                    file=self._config_path,
                    tensor=link.name,
                )

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        link, expert, part = self._places[request.name]
        if not link.is_fused and not link.rotary:
            yield self._fused_request(link, expert, request.box, request.out)
            return
        for span in link.spans():
            box = span.part == part and request.box.intersect(request.box.along(0, span.start, span.length))
            if not box:
                continue
            for slab in [box] if span.step == 1 else box.slabs(SLAB_ELEMENTS):
                start = span.fused_start + (slab.offset[0] - span.start) * span.step
                fused, out = slab.along(0, start, (slab.shape[0] - 1) * span.step + 1), request.part(slab).out
                if span.step == 1:
                    yield self._fused_request(link, expert, fused, out)
                else:
                    rows = temporary(link.name, fused, out.dtype).out
                    read = self._fused_request(link, expert, fused, rows)
                    yield Derived([read], partial(_copy, out, rows[:: span.step]))

    def _fused_request(self, link: Link, expert: int, box: Box, out: Array) -> Request:
        """For a box of one expert's fused tensor, with dims in Hugging Face's order."""
        if link.rule.transpose:
            box, out = link.turned_box(box), out.swapaxes(-1, -2)
        if not link.is_stacked:
            return Request(link.name, box, out)
        shape = self.inner.tensors[link.name].plain_shape
        if len(shape) == len(box.shape):
            return Request(link.name, box.along(0, expert * shape[0] // len(link.hf) + box.offset[0], len(out)), out)
        return Request(link.name, Box((expert, *box.offset), (1, *box.shape)), out[np.newaxis])

    def _add(self, link: Link) -> None:
        info = self.inner.tensors[link.name]
        shape = self._one_expert(link, info.plain_shape) if link.is_stacked else info.plain_shape
        link.check(len(shape))
        shape, count = link.turned(shape), len(link.hf[0])
        link = replace(link, rows=link.rows or tuple(length // count for length in shape[:1]) * count)
        if link.rows and shape[:1] not in ((sum(link.rows),), (link.padded_rows,)):
            advice = ". If those are padding, declare it with mark_padded or `pad_vocab_to`" * link.rule.vocabulary
            raise MismatchError(
                f"{link.name!r} in {self.path} has shape {info.plain_shape}, but by {self._config_path} its parts have "
                f"{' + '.join(map(str, link.rows))} rows{advice}",
                file=self.path,
                tensor=link.name,
            )
        if link.columns is not None and shape[1:] != link.columns:
            raise MismatchError(
                f"{link.name!r} in {self.path} has shape {info.plain_shape}, but by {self._config_path} "
                f"{link.hf[0][0]!r} must have shape {link.rows[:1] + link.columns}, not {link.rows[:1] + shape[1:]}",
                file=self.path,
                tensor=link.name,
            )
        if link.is_fused and info.packing and (parts := fused_parts(info.packing)):
            if (info.packing.dim, parts) != (link.fused_dim(len(info.shape)), link.rows):
                raise MismatchError(
                    f"{link.name!r} in {self.path} was marked as fused from {parts} on dim {info.packing.dim}, but by "
                    f"{self._config_path} its parts have {link.rows} rows",
                    file=self.path,
                    tensor=link.name,
                )
            link = replace(link, groups=1)
        for expert, names in enumerate(link.hf):
            for part, name in enumerate(names):
                self._places[name] = link, expert, part
                self.tensors[name] = TensorInfo(info.dtype, link.rows[part : part + 1] + shape[1:])

    def _one_expert(self, link: Link, shape: Shape) -> Shape:
        experts = len(link.hf)
        if len(shape) == 2 and link.rule.transpose and shape[0] % experts == 0:  # as graph mode lays them end to end
            return shape[0] // experts, shape[1]
        if shape[:1] != (experts,):
            raise MismatchError(
                f"{link.name!r} in {self.path} has shape {shape}, but {self._config_path} has {experts} experts",
                file=self.path,
                tensor=link.name,
            )
        return shape[1:]

    def _are_equal(self, link: Link, original: str) -> bool:
        def shape_of(name: str) -> Shape:
            shape = self.inner.tensors[name].plain_shape
            return (min(shape[0], *link.rows), *shape[1:]) if link.rule.vocabulary and shape else shape

        if original not in self.inner.tensors or shape_of(link.name) != shape_of(original):
            return False
        for slab in Box.whole(shape_of(original)).slabs(4 * SLAB_ELEMENTS):
            ours, theirs = self.inner.read(link.name, slab), self.inner.read(original, slab)
            if not np.array_equal(as_bytes(ours), as_bytes(theirs.astype(ours.dtype, copy=False))):
                return False
        return True


def refuse_differing(source: Source, names: Iterable[str]) -> None:
    if differing := sorted(source.differing.intersection(names)):
        raise MismatchError(
            f"the copies of {some_of(differing)} in {source.path} differ between ranks, so there is no one model to "
            'export. If they are shards, save them with mark_sharded; otherwise pass differing_copies="first".',
            file=source.path,
        )


def _copy(out: Array, rows: Array, *_: Array) -> None:
    np.copyto(out, rows)
