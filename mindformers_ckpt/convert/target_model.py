"""The model that an export must fit. transformers would fill in at random whatever the export lacks."""

import glob
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.families.common import HF_HEAD
from mindformers_ckpt.convert.fp8 import dequantised
from mindformers_ckpt.convert.importing import BARE_MODEL
from mindformers_ckpt.convert.rules import Conversion, listed
from mindformers_ckpt.convert.table import NOT_WEIGHTS, Table, matches, respellings
from mindformers_ckpt.errors import DamagedCheckpointError, MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.huggingface import CONFIG, HuggingFaceFolder
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.names import leaf
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

logger = logging.getLogger("mindformers_ckpt")

_KEYS_WITHOUT_SHAPES = ("model_type", "tie_word_embeddings", "rope_interleave")


class TargetModel:
    """A family's table describes its tensors from the config alone. For all others, the folder's own weights do."""

    def __init__(self, folder: Location, config: Mapping[str, Any], conversion: Conversion) -> None:
        self._folder, self._config = folder, config
        self.table = Table(conversion, folder / CONFIG, config)
        self._links = {name: link for link in self.table.links for name in link.hf_names}
        self._ruled = {link.name for link in self.table.links}
        self._shapes = self._stored_shapes()

    @property
    def stored_names(self) -> list[str]:
        return list(self._shapes)

    def knows(self, name: str) -> bool:
        """Whether a weight of the checkpoint has a place in the model under this name."""
        return name in self._ruled or (name in self._shapes and name not in self._links)

    def table_that_skips_only_surplus(self, names: Iterable[str]) -> Table:
        """A `skip` that was meant for the import must not drop a weight that has been trained since."""
        conversion = self.table.conversion
        if not conversion.skip:
            return self.table
        surplus = tuple(glob.escape(name) for name in names if self.table.is_skipped(name) and not self.knows(name))
        return Table(replace(conversion, skip=surplus), self._folder / CONFIG, self._config)

    def check(self, checkpoint: Location, exported: Mapping[str, TensorInfo]) -> None:
        """Raise unless the names and shapes to export are the model's."""
        if not self._shapes and not self.table.has_family:
            logger.warning("%s has no weights and no known model_type to check the export against", self._folder)
            return
        problems = [
            f"{name!r} has shape {info.shape}, not {self._shapes[name]}"
            for name, info in exported.items()
            if self._shapes.get(name, info.shape) != info.shape and not self._is_sized_by_config(name)
        ]
        if unknown := [name for name in exported if self._is_unknown(name)]:
            problems.append(f"the model has no {some_of(unknown)}")
        if lacking := self._lacking(exported):
            problems.append(f"the export would lack {some_of(lacking)}")
        if problems:
            raise MismatchError(
                f"{checkpoint} does not fit the model in {self._folder}: {'; '.join(problems[-4:])}. Pass `rules` that "
                "give each weight its Hugging Face name, or the folder of the model that was trained.",
                file=checkpoint,
            )

    def _is_sized_by_config(self, name: str) -> bool:
        link = self._links.get(name)
        return link is not None and bool(link.rows) and link.columns is not None

    def _is_unknown(self, name: str) -> bool:
        """A rule or a pattern adds a tensor on purpose, but keeping "*" only says that the names are the same."""
        patterns = tuple(pattern for pattern in listed(self.table.conversion.keep) if pattern != "*")
        is_meant = name in self._links or matches(name, patterns) or leaf(name) in NOT_WEIGHTS
        return not is_meant and name not in self._shapes and name != HF_HEAD

    def _lacking(self, exported: Mapping[str, TensorInfo]) -> list[str]:
        """The folder's tensors that no rule covers. Those that one covers have been asked for already."""
        if self.table.has_family and any(name not in self._shapes for name in self._needed_by_rules(exported)):
            return []  # the folder stores them in another form that transformers reads, such as stacked experts
        is_tied = self.table.config.holds("tie_word_embeddings")
        return [
            name
            for name in self._shapes
            if name not in exported
            and name not in self._links
            and not (self.table.is_skipped(name) or leaf(name) in NOT_WEIGHTS or (is_tied and name == HF_HEAD))
        ]

    def _needed_by_rules(self, exported: Iterable[str]) -> list[str]:
        links = ((name, self._links[name]) for name in exported if name in self._links and name != HF_HEAD)
        return [name for name, link in links if link.columns is not None and not link.rule.all_or_none]

    def _stored_shapes(self) -> dict[str, Shape]:
        """Empty if the folder has only a config, or if the rules change the config into that of another model."""
        conversion = self.table.conversion
        changed = {key for key, value in conversion.config.items() if self._config.get(key) != value}
        if changed.difference(_KEYS_WITHOUT_SHAPES):
            return {}
        with reading():
            listing = self._folder.list()
        try:
            stored = dequantised(HuggingFaceFolder(self._folder, listing), self._config).tensors
        except (DamagedCheckpointError, UnsupportedFormatError, MismatchError):
            return {}  # such as a download without the weights
        aliases, shapes = {**BARE_MODEL, **conversion.hf_aliases}, {}
        for name, info in stored.items():
            spellings = (name, *respellings(name, aliases))
            shapes[next((spelling for spelling in spellings if spelling in self._links), name)] = info.shape
        return shapes
