"""A folder seen under the Hugging Face names that a table uses, and the way back for an export.

One model comes in several forms. Its experts are stored one by one or in two 3-D tensors, its names are the
publisher's or those that transformers has in memory, and the language model may lie under a prefix, beside an image
encoder. A table describes one standard form. Each standard tensor is a `Cut` of one stored tensor, so the same cuts
serve both directions.

A table can ask for a cut itself, with an ending on a Hugging Face name:

- `NAME|1/3` is the second of three equal parts of the rows.
- `NAME|transposed` has its two dims swapped.
- `NAME|int32` is stored as int64.
- `NAME|ones` is all ones. It is never stored, and exists wherever NAME does.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from mindformers_ckpt.convert.families.common import DERIVED, HF_HEAD
from mindformers_ckpt.convert.tables.table import Table, respellings
from mindformers_ckpt.convert.view import Derived, View, temporary
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.reads import Request

_LANGUAGE_MODEL = {"language_model.": "", "model.language_model.": "model."}
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight")
_IN_STACKS = {"gate": ("gate_up_proj", 0, 2), "up": ("gate_up_proj", 1, 2), "down": ("down_proj", 0, 1)}
_PART = re.compile(r"(\d{1,6})/([1-9]\d{0,5})")


class Cut(NamedTuple):
    """Where one standard tensor lies in a stored one."""

    stored: str
    ending: str = ""
    part: int = 0  # of the rows, which fall into equal parts
    parts: int = 1
    expert: int | None = None  # its index along a first dim of experts

    def turned(self, values: Shape) -> Shape:
        return values[::-1] if self.ending == "transposed" else values

    def shape_within(self, stored: Shape) -> Shape:
        shape = stored if self.expert is None else stored[1:]
        return self.turned(tuple(length // self.parts for length in shape[:1]) + shape[1:])

    def place(self, shape: Shape, box: Box) -> Box:
        """The box of the stored tensor that holds `box` of the standard one, which has this `shape`."""
        box = Box(self.turned(box.offset), self.turned(box.shape))
        if self.part:
            box = box.along(0, self.part * shape[0] + box.offset[0], box.shape[0])
        return box if self.expert is None else Box((self.expert, *box.offset), (1, *box.shape))


def standard_form(folder: Source, table: Table, aliases: Mapping[str, str]) -> Source:
    """Show `folder` under the table's names. `aliases` maps prefixes in the files to those in the table."""
    cuts = _find_cuts(table, folder.tensors, aliases)
    return _Standard(folder, table, cuts) if cuts or table.has_towers else folder


def stored_form(standard: Source, table: Table, original: Source | None) -> Source:
    """Show an export in the form of the folder `original`, or else in the table's own."""
    stored_names = original.tensors if original else {}
    found = _find_cuts(table, stored_names, {})
    cuts = {name: found.get(name) or _own_cut(name) for name in standard.tensors}
    if table.has_towers:
        known = {*stored_names, HF_HEAD}
        if homeless := [n for n, cut in cuts.items() if cut.stored not in known and not table.is_in_tower(n)]:
            raise MismatchError(
                f"{table.config.path} has a text_config, so only the weights beside it can say under which names "
                f"{some_of(homeless, 3)} are stored. Give the whole folder of the model that was trained.",
                file=table.config.path,
            )
    return _Stored(standard, cuts)


def _own_cut(name: str, stored: str | None = None) -> Cut:
    base, _, ending = name.partition(DERIVED)
    if found := _PART.fullmatch(ending):
        return Cut(stored or base, part=int(found[1]), parts=int(found[2]))
    return Cut(stored or base, ending) if ending in ("transposed", "int32", "ones") else Cut(stored or name)


def _find_cuts(table: Table, stored_names: Collection[str], aliases: Mapping[str, str]) -> dict[str, Cut]:
    """For the table's names that the folder has in another form."""
    known = dict.fromkeys(name for link in table.links for name in link.hf_names)
    prefixes = {**aliases, **_LANGUAGE_MODEL} if table.has_towers else aliases
    # Every spelling of a tensor has the same name in transformers' memory, so that is what they are compared by.
    in_memory = table.family.name_in_memory
    others: dict[str, str] = {}
    for stored in stored_names:
        if stored not in known and not table.is_skipped(stored):
            for spelling in (stored, *respellings(stored, prefixes)):
                others.setdefault(in_memory(spelling), stored)
    cuts = {}
    for name in known:
        if name in stored_names:
            continue
        base = _own_cut(name).stored
        held = in_memory(base)
        if stored := base if base in stored_names else others.get(held, ""):
            if name not in respellings(stored, aliases):  # the callers follow a plain alias themselves
                cuts[name] = _own_cut(name, stored)
        elif expert := _EXPERT.fullmatch(held):
            stack, part, parts = _IN_STACKS[expert[3]]
            if stored := others.get(expert[1] + stack, ""):
                cuts[name] = Cut(stored, part=part, parts=parts, expert=int(expert[2]))
    return cuts


def _by_stored_name(cuts: Mapping[str, Cut]) -> dict[str, dict[str, Cut]]:
    groups: dict[str, dict[str, Cut]] = defaultdict(dict)
    for name, cut in cuts.items():
        if cut.ending != "ones":
            groups[cut.stored][name] = cut
    return groups


def _stored_shape(shape: Shape, cuts: Collection[Cut]) -> Shape:
    """The shape of the tensor that these cuts, each of this `shape`, make up."""
    first = next(iter(cuts))
    shape = first.turned(shape)
    shape = tuple(length * first.parts for length in shape[:1]) + shape[1:]
    return shape if first.expert is None else (len(cuts) // first.parts, *shape)


class _Standard(View):
    def __init__(self, inner: Source, table: Table, cuts: Mapping[str, Cut]) -> None:
        super().__init__(inner)
        self._cuts = cuts
        self.tensors: dict[str, TensorInfo] = dict(inner.tensors)
        links = {name: link for link in table.links for name in link.hf_names}
        for stored, group in _by_stored_name(cuts).items():
            name, first = next(iter(group.items()))
            info = inner.tensors[stored]
            shape = first.shape_within(info.shape)
            is_flat = len(info.shape) < (3 if first.expert is not None else first.parts > 1)
            if is_flat or _stored_shape(shape, group.values()) != info.shape:
                raise MismatchError(
                    f"{stored!r} in {self.path} has shape {info.shape}, but by {table.config.path} it should hold "
                    f"{len(group)} tensors such as {name!r}",
                    file=self.path,
                    tensor=stored,
                )
            if stored not in links:
                del self.tensors[stored]
            dtype = "int32" if (first.ending, info.dtype) == ("int32", "int64") else info.dtype
            self.tensors |= dict.fromkeys(group, TensorInfo(dtype, shape))
        ones = [name for name, cut in cuts.items() if cut.ending == "ones"]
        self.tensors |= {name: TensorInfo("float32", links[name].rows) for name in ones}
        self.spare = frozenset([*inner.spare, *ones, *filter(table.is_in_tower, self.tensors)])

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        if (cut := self._cuts.get(request.name)) is None:
            yield request
        elif cut.ending == "ones":
            request.out[...] = 1
        elif self.tensors[request.name].dtype != self.inner.tensors[cut.stored].dtype:
            yield Derived([temporary(cut.stored, request.box, np.int64)], partial(self._narrow, request))
        else:
            out = request.out.T if cut.ending == "transposed" else request.out
            box = cut.place(self.tensors[request.name].shape, request.box)
            yield Request(cut.stored, box, out if cut.expert is None else out[np.newaxis])

    def _narrow(self, request: Request, values: Array) -> None:
        if (values != values.astype(np.int32)).any():
            stored = self._cuts[request.name].stored
            raise MismatchError(f"{stored!r} in {self.path} has values that are too large for int32", tensor=stored)
        request.out[...] = values


class _Stored(View):
    def __init__(self, inner: Source, cuts: Mapping[str, Cut]) -> None:
        super().__init__(inner)
        self._groups = _by_stored_name(cuts)
        self.tensors: dict[str, TensorInfo] = {}
        for name in (name for name, cut in cuts.items() if cut.ending == "ones"):
            if (inner.read(name) != 1).any():
                raise MismatchError(
                    f"the frozen gain beside {cuts[name].stored!r} in {self.path} is not all ones, and a Hugging Face "
                    "folder has no place for it",
                    file=self.path,
                )
        for stored, group in self._groups.items():
            name, first = next(iter(group.items()))
            info = inner.tensors[name]
            if len(group) % first.parts or any(inner.tensors[other] != info for other in group):
                raise MismatchError(f"the parts of {stored!r} in {self.path} are incomplete or unlike", tensor=stored)
            dtype = "int64" if first.ending == "int32" else info.dtype
            self.tensors[stored] = TensorInfo(dtype, _stored_shape(info.shape, group.values()))

    def restate(self, request: Request) -> Iterator[Request]:
        for name, cut in self._groups[request.name].items():
            shape = self.inner.tensors[name].shape
            place = cut.place(shape, Box.whole(shape))
            if overlap := request.box.intersect(place):
                box, out = overlap.relative_to(place), request.part(overlap).out
                if cut.expert is not None:
                    box, out = Box(box.offset[1:], box.shape[1:]), out[0]
                box = Box(cut.turned(box.offset), cut.turned(box.shape))
                yield Request(name, box, out.T if cut.ending == "transposed" else out)
