"""The model that an export must fit. transformers would fill in at random whatever the export lacks."""

import glob
import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from mindformers_ckpt.convert.adapters.links import unchanged
from mindformers_ckpt.convert.families.common import HF_HEAD
from mindformers_ckpt.convert.folders.leftovers import is_leftover, other_heads, section_of
from mindformers_ckpt.convert.folders.unwrapping import unwrapped
from mindformers_ckpt.convert.importing import USUAL_ALIASES, FromHuggingFace
from mindformers_ckpt.convert.naming.fitting import Fitting
from mindformers_ckpt.convert.naming.ties import HEADS, predicts_tokens
from mindformers_ckpt.convert.rules import Conversion, listed
from mindformers_ckpt.convert.tables.config_check import misfits
from mindformers_ckpt.convert.tables.forms import standard_form
from mindformers_ckpt.convert.tables.links import Link
from mindformers_ckpt.convert.tables.model_config import text_values
from mindformers_ckpt.convert.tables.table import Table, matches, respellings
from mindformers_ckpt.convert.wrappers import ModelNames
from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    MismatchError,
    UnsupportedFormatError,
    some_of,
)
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import CONFIG, HuggingFaceFolder, read_config
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.root.opening import open_folder
from mindformers_ckpt.store.location import Location

logger = logging.getLogger("mindformers_ckpt")

_KEYS_WITHOUT_SHAPES = ("model_type", "tie_word_embeddings", "rope_interleave")
_UNCHECKED = "rules=Conversion(family='none', keep='*')"


class TargetModel:
    """A family's table describes its tensors from the config alone. For all others, the folder's own weights do.

    Attributes:
        weights: Those in the folder. None if it has none, or if the rules make its config that of another model.
        is_own: The checkpoint has the folder's own names.
    """

    def __init__(self, folder: Location, conversion: Conversion, model: ModelNames) -> None:
        self.folder, self.config = folder, read_config(folder)
        self._stored, self.weights = self._open(conversion, model)
        fitting = Fitting(conversion, folder, self.config, self.weights, model, exporting=True)
        self.is_own, self._conversion = fitting.is_own, fitting.recorded
        self._family_table = fitting.family_table
        self._are_names_vouched_for = bool(conversion.family or conversion.keep or conversion.rules)
        self.table = Table(fitting.rules, folder / CONFIG, self.config)
        self._links = {name: link for link in self.table.links for name in link.hf_names}
        self._ruled = {link.name for link in self.table.links}
        aliases = {} if self.is_own else {**USUAL_ALIASES, **self._conversion.hf_aliases}
        self._shapes = _shapes_by_table(self.weights, self.table, aliases) if self.weights else {}

    def as_model_sees(self, model: ModelNames, marked: Source) -> FromHuggingFace | None:
        """The folder's weights under the names of `model`, and fused as those in `marked` are."""
        packings = {name: info.packing for name, info in marked.tensors.items()}
        return FromHuggingFace(self._stored, self._conversion, packings.get, model) if self._stored else None

    def links_for(self, weights: Source, table: Table) -> list[Link]:
        """A family's model may have another head than `lm_head`, or none, if the folder says so."""
        names = [name for name, info in weights.tensors.items() if info.role == MODEL]
        has_lm_head = not table.has_family or (
            HF_HEAD in self._shapes if self._shapes else predicts_tokens(self.config)
        )
        heads = other_heads(names, [*self._links, *self._ruled]) if table.has_family else []
        heads = [name for name in heads if not table.mentions(name)]
        is_replaced = not any(link.name in names for link in table.links if link.hf_names == [HF_HEAD])
        if heads and self._shapes and is_replaced:
            has_lm_head = False  # `check` compares the heads with the folder's
        elif self._shapes or has_lm_head:
            heads = [name for name in heads if name in self._shapes]

        def needs(link: Link) -> list[str]:
            return [] if link.hf_names == [HF_HEAD] and not has_lm_head and link.name not in names else [link.name]

        chosen = table.select(weights.location, [name for name in names if name not in heads], needs)
        return chosen + [unchanged(name, name) for name in heads]

    def knows(self, name: str) -> bool:
        """Whether a weight of the checkpoint has a place in the model under this name."""
        return name in self._ruled or (name in self._shapes and name not in self._links)

    def with_own_prefix(self, export: Source) -> Source:
        """In a model that brings its own code, TRL's name for the wrapped model may be that of a real part."""
        if not (self.is_own and self._stored and self.config.get("auto_map")):
            return export
        prefixed = {name: f"pretrained_model.{name}" for name in export.tensors}
        return Aliased(export, {new if new in self._stored.tensors else name: name for name, new in prefixed.items()})

    def table_that_skips_only_surplus(self, names: Iterable[str]) -> Table:
        """A `skip` that was meant for the import must not drop a weight that has been trained since."""
        conversion = self.table.conversion
        if not conversion.skip:
            return self.table
        surplus = tuple(glob.escape(name) for name in names if self.table.is_skipped(name) and not self.knows(name))
        return Table(replace(conversion, skip=surplus), self.folder / CONFIG, self.config)

    def check(self, source: Source, unused: Collection[str]) -> list[str]:
        """Raise unless the names and shapes to export are the model's.

        Returns the tensors to take from the folder: those in the parts that the trained model never had, `unused`.
        """
        checkpoint, exported = source.location, source.tensors
        if not self._shapes:
            if not self.table.has_family:
                self._check_without_weights(source)
            return []
        problems = [
            f"{name!r} has shape {info.shape}, not {self._shapes[name]}"
            for name, info in exported.items()
            if self._shapes.get(name, info.shape) != info.shape and not self._is_sized_by_config(name)
        ]
        if unknown := [name for name in exported if self._is_unknown(name, exported[name].shape)]:
            problems.append(f"the model has no {some_of(unknown)}")
        absent, sections = self._lacking(exported), set(unused).difference(map(section_of, exported))
        if lacking := [
            name for name in absent if section_of(name) not in sections and not self.table.is_in_tower(name)
        ]:
            problems.append(f"the export would lack {some_of(lacking)}")
        if problems:
            raise MismatchError(
                f"{checkpoint} does not fit the model in {self.folder}: {'; '.join(problems[-4:])}. If the model has "
                "another head or other sizes now, pass a folder that holds only its own config.json and tokenizer as "
                "`config_from`. Otherwise pass `rules` that give each weight its Hugging Face name, or that `skip` it.",
                file=checkpoint,
            )
        return absent

    def _check_without_weights(self, source: Source) -> None:
        """A family's table can stand in for them. With no table, an import or the caller has to vouch for the names."""
        if self.is_own and (family := self._family_table):
            shapes = _shapes_by_table(source, family, USUAL_ALIASES)
            if problems := list(misfits(family, self.config, shapes, self._conversion.keep)):
                raise MismatchError(
                    f"{source.path} does not fit the model in {self.folder / CONFIG}: {'; '.join(problems[-4:])}. Pass "
                    f"the folder of the model that was trained, or {_UNCHECKED} to export the weights as they are.",
                    file=source.path,
                )
        elif self._are_names_vouched_for:
            logger.warning("%s has no weights to check the export's names and shapes against", self.folder)
        else:
            raise MismatchError(
                f"{self.folder} has no weights, and no table describes its model, so nothing shows that transformers "
                f"knows the names in {source.path}, such as {some_of(source.names(), 3)}. Pass the model's whole "
                "folder as `config_from`, or rules=Conversion(family='none') if these are its own names.",
                file=self.folder,
            )

    def _is_sized_by_config(self, name: str) -> bool:
        link = self._links.get(name)
        return link is not None and bool(link.rows) and link.columns is not None

    def _is_unknown(self, name: str, shape: Shape) -> bool:
        """A rule or a pattern adds a tensor on purpose, but keeping "*" only says that the names are the same."""
        patterns = tuple(pattern for pattern in listed(self.table.conversion.keep) if pattern != "*")
        is_meant = name in self._links or matches(name, patterns) or is_leftover(name, shape, self.config)
        return not is_meant and name not in self._shapes and name not in HEADS

    def _lacking(self, exported: Mapping[str, TensorInfo]) -> list[str]:
        """The folder's tensors that no rule covers. Those that one covers have been asked for already."""
        if self.table.has_family and any(name not in self._shapes for name in self._needed_by_rules(exported)):
            return []  # the folder stores them in another form that transformers reads, such as stacked experts
        is_tied = not self.is_own and self.table.config.holds("tie_word_embeddings")
        return [
            name
            for name, shape in self._shapes.items()
            if name not in exported
            and (name not in self._links or ((self.is_own or name == HF_HEAD) and not self._links[name].tied_to))
            and not self.table.is_skipped(name)
            and not (is_leftover(name, shape, self.config) or (is_tied and name == HF_HEAD))
        ]

    def _needed_by_rules(self, exported: Iterable[str]) -> list[str]:
        links = ((name, self._links[name]) for name in exported if name in self._links and name != HF_HEAD)
        return [name for name, link in links if link.columns is not None and not link.rule.all_or_none]

    def _open(self, conversion: Conversion, model: ModelNames) -> tuple[HuggingFaceFolder | None, Source | None]:
        values = text_values(self.config)
        changed = {key for key, value in conversion.config.items() if values.get(key) != value}
        stored = folder_weights(self.folder) if changed.issubset(_KEYS_WITHOUT_SHAPES) else None
        with suppress(UnsupportedFormatError, MismatchError):
            if stored and (weights := unwrapped(stored, self.config, conversion, model)).tensors:
                return stored, weights
        return None, None


def folder_weights(folder: Location) -> HuggingFaceFolder | None:
    """The model's weights in a folder, or None if it has none that can be read, as a download without them."""
    with suppress(CheckpointNotFoundError, DamagedCheckpointError, UnsupportedFormatError, MismatchError):
        stored = open_folder(folder)
        return stored if isinstance(stored, HuggingFaceFolder) and not stored.is_adapter else None
    return None


def _shapes_by_table(weights: Source, table: Table, aliases: Mapping[str, str]) -> dict[str, Shape]:
    """The shapes of a folder's tensors, under the table's name for each that has one."""
    known, shapes = {name for link in table.links for name in link.hf_names}, {}
    for name, info in standard_form(weights, table, aliases).tensors.items():
        spellings = (name, *respellings(name, aliases))
        shapes[next((spelling for spelling in spellings if spelling in known), name)] = info.shape
    return shapes
