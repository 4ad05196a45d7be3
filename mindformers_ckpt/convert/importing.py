"""A Hugging Face folder, seen under the model's names and in its layouts."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from mindformers_ckpt.convert.adapters.links import factor, factor_links, unchanged
from mindformers_ckpt.convert.adapters.lora import refuse_lost_adapters
from mindformers_ckpt.convert.adapters.on_base import on_top_of
from mindformers_ckpt.convert.adapters.peft_folder import PeftAdapter
from mindformers_ckpt.convert.families.common import HF_HEAD
from mindformers_ckpt.convert.folders.leftovers import is_leftover, other_heads, unused_sections
from mindformers_ckpt.convert.folders.unwrapping import unwrapped
from mindformers_ckpt.convert.naming.fitting import Fitting
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.tables.forms import standard_form
from mindformers_ckpt.convert.tables.links import Link, fused_parts
from mindformers_ckpt.convert.tables.table import NOT_WEIGHTS, Table, respellings
from mindformers_ckpt.convert.view import View, are_equal
from mindformers_ckpt.convert.wrappers import ModelNames, adapted_weight
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.huggingface import CONFIG, HuggingFaceFolder, read_config
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import Array, is_lossless
from mindformers_ckpt.layout.names import leaf
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.reads import Request

PackingOf = Callable[[str], Packing | None]

# Saved without its head, or within a module that calls it `model`, as Lightning's do.
USUAL_ALIASES = {"": "model.", "model.": ""}
_MERGE_INSTEAD = "Load it into a model with no adapters, which merges it into the weights."


class FromHuggingFace(View):
    """`packing_of` says how the model has marked a tensor. An `adapter` comes on top of the folder.

    Attributes:
        conversion: The rules to record.
        rules: Those that it converts by, besides a family's.
        ties: For each tensor that only repeats another, that one.
        unused: The parts of the folder that the model lacks altogether.
    """

    def __init__(
        self,
        folder: HuggingFaceFolder,
        conversion: Conversion,
        packing_of: PackingOf | None = None,
        model: ModelNames | None = None,
        adapter: PeftAdapter | None = None,
    ) -> None:
        config = read_config(folder.location)
        weights = unwrapped(folder, config, conversion, model)
        self.adapter = adapter
        if adapter and model and model.record and model.record.architecture:
            # The adapter has the names in memory, so the base is given those first.
            weights = FromHuggingFace(folder, conversion, None, model)
            model = dataclasses.replace(model, record=model.record.as_loaded())
        if adapter:
            weights = on_top_of(adapter, weights, config, model)
        fitting = Fitting(conversion, folder.location, config, weights, model)
        table = Table(fitting.rules, folder.location / CONFIG, config)
        aliases = {} if fitting.is_own else {**USUAL_ALIASES, **conversion.hf_aliases}
        super().__init__(standard_form(weights, table, aliases))
        self.conversion, self._config_path = fitting.recorded, table.config.path
        self.rules = fitting.rules.rules
        self._stored_as = self._stored_names(table, aliases)
        self._links: dict[str, Link] = {}
        self.tensors: dict[str, TensorInfo] = {}
        leftovers = {name for name, info in self.inner.tensors.items() if is_leftover(name, info.shape, config)}
        links = self._select(table, leftovers)
        for link in links:
            if not link.rule.copy:
                self.tensors[link.name] = self._add(link, packing_of(link.name) if packing_of else None)
        self.ties = {link.name: link.tied_to for link in links if link.tied_to}
        optional = leftovers | (self.inner.spare - weights.spare)
        self.spare = frozenset(self.ties).union(link.name for link in links if link.hf[0][0] in optional)
        self.pairs_rotary_rows = any(link.rotary for link in links)
        self._duplicates = [link for link in links if link.rule.copy or link.tied_to]
        self.unused: list[str] = []
        if model:
            self._compare_with(model)

    def _select(self, table: Table, leftovers: set[str]) -> list[Link]:
        """A family's model may lack its head, have another, or have adapters."""
        stored, further = self._stored_as, []
        if table.has_family:
            known = {name for link in table.links for name in link.hf_names}
            heads = [name for name in other_heads(stored, known) if not table.mentions(name) and name not in leftovers]
            further = [unchanged(name, name) for name in heads]
            further += factor_links(table.links, lambda link: any(factor(n, "a") in stored for n in link.hf[0]))
            aside = {name for link in further for name in link.hf_names}
            if lacking := sorted(aside.difference(stored)):
                raise MismatchError(
                    f"{self.path} lacks {some_of(lacking, 3)}, and the model has one adapter for all parts of a fused "
                    f"layer. {_MERGE_INSTEAD}",
                    file=self.path,
                )
            aside |= {n for n in leftovers - known if leaf(n) not in NOT_WEIGHTS and not table.mentions(n)}
            stored = {name: spelling for name, spelling in stored.items() if name not in aside}

        def needs(link: Link) -> list[str]:
            return [] if table.has_family and link.hf_names == [HF_HEAD] and HF_HEAD not in stored else link.hf_names

        return table.select(self.location, stored, needs, _copies(table)) + further

    def _compare_with(self, model: ModelNames) -> None:
        used = {name for name in self.tensors if model.has(name)}
        self.spare |= {first for name, first in self.ties.items() if name in used}
        unused = self.tensors.keys() - used - self.spare
        refuse_lost_adapters(self, model, can_merge=self.adapter is not None)
        if model.is_at_hand:
            sides = ([hf for name in side for hf in self._links[name].hf_names] for side in (unused, used))
            self.unused = unused_sections(*sides)

    def check_duplicates(self) -> None:
        """Raise if a tensor that the model may do without differs from the one that it is said to repeat."""
        for link in self._duplicates:
            if (original := self._links.get(link.tied_to or link.name)) is None:
                continue
            stored, first = (self._stored_as[one.hf[0][0]] for one in (link, original))
            if stored == first:
                continue
            # Under names that no model has, and unmarked, so that both have their rows in the rules' order.
            pair = {f"\0{n}": self._add(replace(one, name=f"\0{n}"), None) for n, one in enumerate((link, original))}
            if not are_equal(self, pair):
                if adapted_weight(stored):
                    raise MismatchError(
                        f"{stored!r} and {first!r} in {self.path} differ, but the model has one adapter for all parts "
                        f"of a fused layer. {_MERGE_INSTEAD}",
                        file=self.path,
                    )
                untie = "Conversion(config={'tie_word_embeddings': False})"
                keep = f"To keep both, pass {untie} as `rules`, and give the model a head. " * bool(link.tied_to)
                raise MismatchError(
                    f"by {self._config_path}, {stored!r} repeats {first!r}, but they differ, so one would be lost. "
                    f"{keep}To drop {stored!r}, name it in the `skip` of `rules`.",
                    file=self._config_path,
                )

    def restate(self, request: Request) -> Iterator[Request]:
        link, box = self._links[request.name], request.box
        if not link.is_stacked:
            yield from self._unfuse(link, link.hf[0], box, request.out)
            return
        for index in range(box.shape[0]):
            one = Box(box.offset[1:], box.shape[1:])
            yield from self._unfuse(link, link.hf[box.offset[0] + index], one, request.out[index, ...])

    def _unfuse(self, link: Link, parts: tuple[str, ...], box: Box, out: Array) -> Iterator[Request]:
        if link.rule.transpose:
            box, out = link.turned_box(box), out.swapaxes(-1, -2)
        if not box.shape:
            yield Request(self._stored_as[parts[0]], box, out)
            return
        low, high = box.offset[0], box.offset[0] + box.shape[0]
        out[max(0, sum(link.rows) - low) :] = 0
        for part, start, fused_start, length, step in link.spans():
            first, last = max(0, -((fused_start - low) // step)), min(length, -((fused_start - high) // step))
            if first < last:
                rows = out[fused_start + first * step - low :: step][: last - first]
                yield Request(self._stored_as[parts[part]], box.along(0, start + first, last - first), rows)

    def _stored_names(self, table: Table, aliases: Mapping[str, str]) -> dict[str, str]:
        """Map each name in the rules to the name in the files."""
        known = {name for link in table.links for name in link.hf_names}
        known |= {factor(name, which) for name in known for which in "ab"} if self.adapter else set()
        stored_as: dict[str, str] = {}
        for stored in self.inner.tensors:
            spellings = [] if table.is_skipped(stored) else [stored, *respellings(stored, aliases)]
            name = next((spelling for spelling in spellings if spelling in known), stored)
            if stored_as.setdefault(name, stored) != stored:
                raise MismatchError(
                    f"{stored_as[name]!r} and {stored!r} in {self.path} both stand for {name!r}",
                    file=self.path,
                    tensor=name,
                )
        first_part = {link.name: link.hf[0][0] for link in table.links if not link.rule.copy}
        for link in table.links:
            if link.tied_to in first_part:  # either of the two may be the one that is stored
                pair = first_part[link.name], first_part[link.tied_to]
                for absent, present in (pair, pair[::-1]):
                    if present in stored_as:
                        stored_as.setdefault(absent, stored_as[present])
        return stored_as

    def _add(self, link: Link, marked: Packing | None) -> TensorInfo:
        infos = {name: self.inner.tensors[self._stored_as[name]] for name in link.hf_names}
        first = infos[link.hf[0][0]]
        # Rows that no rule states must be equal, or the way back would be unknown.
        rows = link.rows or first.shape[:1] * len(link.hf[0])
        columns = first.shape[1:] if link.columns is None else link.columns
        dtype = _common_dtype({info.dtype for info in infos.values()}) or first.dtype
        for parts in link.hf:
            for part, name in enumerate(parts):
                info, shape = infos[name], rows[part : part + 1] + columns
                if info.shape != shape or not is_lossless(info.dtype, dtype):
                    raise MismatchError(
                        f"{self._stored_as[name]!r} in {self.path} is {info.dtype} {info.shape}, but by "
                        f"{self._config_path} and the rule for {link.name!r} it should be {dtype} {shape}",
                        file=self.path,
                        tensor=link.name,
                    )
        is_marked = link.is_fused and fused_parts(marked) is not None
        self._links[link.name] = link = replace(link, rows=rows, groups=1 if is_marked else link.groups)
        link.check(len(first.shape))
        shape = link.turned((link.padded_rows, *first.shape[1:]) if rows else ())
        shape = (len(link.hf), *shape) if link.is_stacked else shape
        is_packed = is_marked or link.padded_rows > sum(rows)
        packing = Packing(link.fused_dim(len(shape)), rows, (1,) * len(rows), 1) if is_packed else None
        return TensorInfo(dtype, shape, packing=packing)


def _common_dtype(dtypes: set[str]) -> str | None:
    """Return the narrowest dtype that holds the values of all of a tensor's parts."""
    choices = [*sorted(dtypes), "float32"]
    return next((wide for wide in choices if all(is_lossless(dtype, wide) for dtype in dtypes)), None)


def _copies(table: Table) -> set[str]:
    return {name for link in table.links if link.rule.copy for name in link.hf_names}
