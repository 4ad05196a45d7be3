"""What every export starts from: one step on its base, with the weights and the adapter that were asked for."""

import logging
from functools import cached_property
from typing import Any

from mindformers_ckpt.convert.adapters.choosing import ChosenAdapter
from mindformers_ckpt.convert.adapters.options import LoraOptions, read_lora_options
from mindformers_ckpt.convert.adapters.peft_folder import PeftAdapter, vocabulary_size_of
from mindformers_ckpt.convert.folders.target_model import folder_weights
from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.moving_average import with_weights_from
from mindformers_ckpt.convert.naming.fitting import OWN_NAMES
from mindformers_ckpt.convert.naming.record import ModelRecord, stored_record
from mindformers_ckpt.convert.naming.ties import TIE_KEY, has_a_row_per_token
from mindformers_ckpt.convert.recorded import laid_over, recorded_rules
from mindformers_ckpt.convert.rules import Conversion, checked_conversion, listed
from mindformers_ckpt.convert.tables.model_config import text_values
from mindformers_ckpt.convert.wrappers import PEFT_PREFIX, ModelNames, adapted_weight, is_trained_copy, plain_name
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    InvalidArgumentError,
    MismatchError,
    UnsupportedFormatError,
    some_of,
)
from mindformers_ckpt.formats.first_copies import FirstCopies
from mindformers_ckpt.formats.huggingface import CONFIG, HuggingFaceFolder, read_config
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import DifferingCopies, Source
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.offline.hf_adapters import (
    check_base_is_used,
    find_lora_options,
    is_peft_without_base,
    on_unrecorded_base,
    open_with_base,
    recorded_lora_config,
    refuse_changed_base,
)
from mindformers_ckpt.offline.output import check_output, folders_of
from mindformers_ckpt.offline.selection import open_stored
from mindformers_ckpt.store.location import Location, PathLike

logger = logging.getLogger("mindformers_ckpt")


class TrainedStep:
    """Checks the arguments that the exports share, and reads no more than indexes and what a base is known by.

    With `needs_base`, a PEFT model's checkpoint that records no base is taken to be on the weights in `config_from`.

    Attributes:
        folder, config: Those of `config_from`.
        stored: The checkpoint, on top of its base.
        record: What its model said about itself, if it did.
        adapter: The chosen adapter. Its `weights` are all that the export reads.
        given: The caller's rules.
        implied: The values of the config that follow from what PEFT has done, where no record says so.
    """

    def __init__(
        self,
        checkpoint: Location,
        out: Location,
        config_from: PathLike,
        *,
        base: PathLike | None,
        rules: Conversion | None,
        adapter: str | None,
        weights: str | None,
        differing_copies: DifferingCopies,
        needs_base: bool = False,
    ) -> None:
        LoadOptions(weights=weights, differing_copies=differing_copies)
        if adapter is not None and not isinstance(adapter, str):
            raise InvalidArgumentError(f"adapter must be the name of one adapter, not {adapter!r}")
        self.folder, self.given = checkpoint.locate(config_from), checked_conversion(rules)
        if not (self.folder / CONFIG).exists():
            raise CheckpointNotFoundError(
                f"{self.folder} has no {CONFIG}; give the folder of the model that was trained", file=self.folder
            )
        self.config = read_config(self.folder)
        check_output(out, [checkpoint, self.folder])
        top, below = open_stored(checkpoint), None if base is None else checkpoint.locate(base)
        self.is_peft_folder = isinstance(top, HuggingFaceFolder) and top.is_adapter
        self.implied: dict[str, Any] = {}
        if isinstance(top, HuggingFaceFolder) and top.is_adapter:
            self.implied = self._implied_by_folder(PeftAdapter(top, None))
            own = laid_over(Conversion(family=OWN_NAMES, config=self.implied), self.given)
            self.stored = open_with_base(top.location, below or self.folder, own)
        else:
            self.stored = open_with_base(top.location, below, self.given)
            if is_peft_without_base(self.stored):
                refuse_changed_base(self.stored)
                if needs_base and below is None and folder_weights(self.folder) is None:
                    raise MismatchError(
                        f"{top.path} holds only adapters, and {self.folder} has no weights to merge them into. Pass "
                        "the model that they were trained on as `base`.",
                        file=self.folder,
                    )
                if needs_base or below:
                    self.implied = self._resizing(self.stored)
                    own = laid_over(Conversion(family=OWN_NAMES, config=self.implied), self.given)
                    self.stored = on_unrecorded_base(self.stored, below or self.folder, own)
        check_output(out, folders_of(self.stored))
        if base is not None:
            check_base_is_used(self.stored)
        self.stored.check_files(optimizer=False)

        shown = self.stored
        if differing_copies == "first" and shown.differing:
            if differing := sorted(name for name in shown.differing if shown.tensors[name].role == MODEL):
                logger.warning("The copies of %s differ between ranks, so the first is exported", some_of(differing))
            shown = FirstCopies(shown)
        if weights is not None:
            shown = with_weights_from(shown, weights)
        self.record = self._whole_record()
        self.adapter = ChosenAdapter(shown, self.record, adapter, self.given.skip)
        if not self.is_peft_folder:
            changed = [n for n in self.adapter.tensors if n.startswith(PEFT_PREFIX) or is_trained_copy(n)]
            self.implied |= self._untying([adapted_weight(plain_name(name)) or plain_name(name) for name in changed])

    @cached_property
    def rules(self) -> Conversion:
        """The recorded rules, with the caller's on top."""
        return laid_over(recorded_rules(self.stored), self.given)

    @property
    def goes_by_record(self) -> bool:
        """Whether the model was one of `transformers`, and no rules say how else to name its tensors."""
        rules = self.rules
        is_ruled = rules.rules or rules.hf_aliases or "*" in listed(rules.keep)
        has_table = str(rules.family or OWN_NAMES).lower() != OWN_NAMES
        return bool(self.record and self.record.architecture) and not is_ruled and not has_table

    @cached_property
    def original(self) -> FromHuggingFace | None:
        """The weights in `folder`, under the names that the recorded model has in memory. None if there are none."""
        assert self.record
        if (stored := folder_weights(self.folder)) is None:
            return None
        try:
            model = ModelNames(self.record.in_memory, record=self.record)
            return FromHuggingFace(stored, Conversion(family=OWN_NAMES), model=model)
        except (MismatchError, UnsupportedFormatError):  # such as weights that are quantised in an unknown way
            return None

    def lora_config(self) -> dict[str, Any]:
        config: dict[str, Any] = self.adapter.config or recorded_lora_config(self.stored)
        return config

    def lora_options(self, alpha: float | None) -> LoraOptions:
        if self.adapter.config is None:
            return find_lora_options(self.stored, alpha)
        return read_lora_options(self.stored.location, self.adapter.config, alpha)

    def is_from_folder(self, name: str) -> bool:
        """Whether a weight is known, without reading it, to be the one in `folder`."""
        is_on_folder = isinstance(self.stored, LayeredSource) and self.stored.base.location == self.folder
        return is_on_folder and name in self.adapter.weights.spare

    def _whole_record(self) -> ModelRecord | None:
        """The record, unless the step's weights have been renamed since."""
        record, stored = stored_record(self.stored), self.stored
        own = (name for name, info in stored.tensors.items() if info.role == MODEL and name not in stored.spare)
        if record and (all(name in record.by_name for name in own) or record.by_name.keys() <= stored.tensors.keys()):
            return record
        return None

    def _implied_by_folder(self, adapter: PeftAdapter) -> dict[str, Any]:
        copies = filter(adapter.is_trained_copy, adapter.tensors)
        return self._untying([*copies, *filter(None, map(adapted_weight, adapter.tensors))]) | self._resizing(adapter)

    def _resizing(self, adapter: Source) -> dict[str, Any]:
        """An adapter with added tokens comes with the embedding or the head, in its new size."""
        size = vocabulary_size_of(adapter)
        return {"vocab_size": size} if size and text_values(self.config).get("vocab_size") not in (None, size) else {}

    def _untying(self, changed: list[str]) -> dict[str, Any]:
        """PEFT adapts or replaces a tensor under one of its names, and leaves what is tied to it as it is."""
        may_tie = text_values(self.config).get(TIE_KEY) is not False or "scale_decoder_outputs" in self.config
        return {TIE_KEY: False} if may_tie and any(map(has_a_row_per_token, changed)) else {}
