"""A Hugging Face folder, seen under the model's names and in its layouts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.fp8 import dequantised
from mindformers_ckpt.convert.links import Link, fused_parts
from mindformers_ckpt.convert.own_names import fitted_rules
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.table import Table, respellings
from mindformers_ckpt.convert.view import View, are_equal
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError
from mindformers_ckpt.formats.huggingface import CONFIG, INDEX, WEIGHTS, WEIGHTS_FILE, HuggingFaceFolder, read_config
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.reads import Request

PackingOf = Callable[[str], Packing | None]

BARE_MODEL = {"": "model."}  # saved without its head
_PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


class FromHuggingFace(View):
    """`packing_of` says how the model has marked a tensor, and `model_has` whether it has one of some name."""

    def __init__(
        self,
        folder: HuggingFaceFolder,
        conversion: Conversion,
        packing_of: PackingOf | None = None,
        model_has: Callable[[str], bool] = lambda _: False,
    ) -> None:
        config = read_config(folder.location)
        _refuse_other_weights(folder, config)
        conversion = fitted_rules(conversion, folder.location / CONFIG, config, folder.tensors, model_has)
        table = Table(conversion, folder.location / CONFIG, config)
        super().__init__(dequantised(folder, config))
        self.conversion = conversion
        self._config_path = table.config.path
        self._stored_as = self._stored_names(table)
        self._links: dict[str, Link] = {}
        self.tensors: dict[str, TensorInfo] = {}
        links = table.select(self.location, self._stored_as, lambda link: link.hf_names, _copies(table))
        for link in links:
            if not link.rule.copy:
                self.tensors[link.name] = self._add(link, packing_of(link.name) if packing_of else None)
        self.ties = {link.name: link.tied_to for link in links if link.tied_to}
        self.spare = frozenset(self.ties)
        self.pairs_rotary_rows = any(link.rotary for link in links)
        self._duplicates = [link for link in links if link.rule.copy or link.tied_to]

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

    def _stored_names(self, table: Table) -> dict[str, str]:
        """From the name in the rules to the name in the files."""
        known = {name for link in table.links for name in link.hf_names}
        aliases = {**BARE_MODEL, **table.conversion.hf_aliases}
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
        for parts in link.hf:
            for part, name in enumerate(parts):
                info, shape = infos[name], rows[part : part + 1] + columns
                if (info.dtype, info.shape) != (first.dtype, shape):
                    raise MismatchError(
                        f"{self._stored_as[name]!r} in {self.path} is {info.dtype} {info.shape}, but by "
                        f"{self._config_path} and the rule for {link.name!r} it should be {first.dtype} {shape}",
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
        return TensorInfo(first.dtype, shape, packing=packing)


def _refuse_other_weights(folder: HuggingFaceFolder, config: Mapping[str, Any]) -> None:
    """In these cases transformers would load other values than those in the usual files."""
    if (named := config.get(WEIGHTS_FILE)) not in (None, WEIGHTS, INDEX):
        raise UnsupportedFormatError(
            f"{folder.path / CONFIG} says that the weights are in {named!r}, but only {WEIGHTS} and {INDEX} are read. "
            f"Rename that file, and remove {WEIGHTS_FILE!r} from the config.",
            file=folder.path / CONFIG,
        )
    config_file, *weights = ((folder.location / name).exists() for name in _PEFT_FILES)
    if config_file and any(weights):
        raise UnsupportedFormatError(
            f"{folder.path} also holds a PEFT adapter, which transformers would apply. Merge it with PEFT, or move "
            f"{_PEFT_FILES[0]} away to load the weights without it.",
            file=folder.path,
        )


def _copies(table: Table) -> set[str]:
    return {name for link in table.links if link.rule.copy for name in link.hf_names}
