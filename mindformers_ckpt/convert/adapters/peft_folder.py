"""A PEFT adapter folder, seen under the names that a model can take it by."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from mindformers_ckpt.convert.adapters.lora import refuse_lost_adapters, refuse_other_adapters
from mindformers_ckpt.convert.adapters.options import LoraOptions, changes_the_base, read_lora_options, why_not_lora
from mindformers_ckpt.convert.naming.record import ModelRecord
from mindformers_ckpt.convert.naming.ties import has_a_row_per_token
from mindformers_ckpt.convert.wrappers import (
    PEFT_PREFIX,
    ModelNames,
    adapted_weight,
    is_trained_copy,
    plain_name,
)
from mindformers_ckpt.errors import DamagedCheckpointError, MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import ADAPTER_CONFIG, HuggingFaceFolder, read_config
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.shard import MODEL

_MERGE_IN_PEFT = "Merge it with PEFT's merge_and_unload, and load the folder that save_pretrained then writes."
# No tensor shows these, and they change what an adapter computes. LoRA's scale is checked with every load.
_MUST_AGREE = ("peft_type", "alpha", "scaling", "trainable_token_indices", "token_indices")
_PROMPT, _PROMPT_IN_MEMORY = "prompt_embeddings", "prompt_encoder.*.embedding.weight"


class PeftAdapter(Aliased):
    """The adapter's tensors under their plain names, or under the model's own where those would be ambiguous.

    `base_init` is the `init_lora_weights` that the model's base has been through, if the load leaves that as it is.

    Attributes:
        config: The contents of `adapter_config.json`.
        is_merged: The model has no place for the adapter, so it goes into the weights.
    """

    def __init__(self, folder: HuggingFaceFolder, model: ModelNames | None, base_init: object = None) -> None:
        path = folder.location / ADAPTER_CONFIG
        self.config = read_config(folder.location, ADAPTER_CONFIG)
        if not self.config:
            raise DamagedCheckpointError(f"{folder.path} holds a PEFT adapter, but not its {ADAPTER_CONFIG}", file=path)
        if changes_the_base(self.config) and self.config["init_lora_weights"] != base_init:
            raise UnsupportedFormatError(
                f"{path} has init_lora_weights={self.config['init_lora_weights']!r}, so the adapter does not fit its "
                "base as that was published. To train on, build the model with the same init_lora_weights, and give "
                f"no base. Otherwise: {_MERGE_IN_PEFT}",
                file=path,
            )
        if self.config.get("peft_type") == "P_TUNING" or self.config.get("prefix_projection"):
            raise UnsupportedFormatError(
                f"{folder.path} holds only the output of its prompt encoder, whose weights PEFT does not save, so "
                "training cannot carry on from it. For inference, load it with PEFT.",
                file=path,
            )
        self._model, self._model_copies = model, _trained_copies(model) if model else {}
        # With an embedding, PEFT writes the trained copy of it twice.
        keys = [key for key in folder.tensors if not is_trained_copy(key)]
        other_kind = why_not_lora(self.config)
        places = _places(keys, model) if other_kind and model else {}
        if other_kind and not places:
            raise UnsupportedFormatError(
                f"{path} has {some_of(other_kind)}, so only a model with that adapter can take it. {_MERGE_IN_PEFT}",
                file=path,
            )
        self.is_merged = not other_kind and not (model and model.has_adapters)
        super().__init__(folder, self._shown_names(folder, keys, places))
        if not other_kind:
            _ = self.options  # which refuses those whose effect is not known
            refuse_other_adapters(self)
        elif model and (lost := [name for name in self.tensors if not model.has(name)]):
            raise MismatchError(
                f"{folder.path} has {some_of(lost, 3)}, for which the model has no place. Give it the same adapter.",
                file=folder.path,
                tensor=lost[0],
            )
        if model and model.record and not self.is_merged:
            self._check_options(model.record.selected_adapters(model.selects).values())

    @property
    def vocabulary_size(self) -> int | None:
        return vocabulary_size_of(self)

    def refuse_without_base(self, model: ModelNames | None) -> None:
        """A model whose other weights were never loaded would otherwise train from random ones."""
        given = {name for stored in self.tensors for name in (stored, model.renamed(stored))} if model else set()
        if model and all(
            not (model.strict and model.selects(name)) or name in given or plain_name(name) in given
            for name in model.names
        ):
            refuse_lost_adapters(self, model, can_merge=False)
            if any(map(model.has, self.tensors)):
                return
        trained_on = self.config.get("base_model_name_or_path")
        raise MismatchError(
            f"{self.path} holds only a PEFT adapter. Pass the folder of the model that it was trained on"
            + f" ({trained_on})" * bool(trained_on)
            + " as `base`"
            + ", or strict=False if the model has its other weights already" * (not self.is_merged),
            file=self.path,
        )

    @cached_property
    def options(self) -> LoraOptions:
        return read_lora_options(self.location, self.config, None, advice="remove it from that file")

    def is_trained_copy(self, name: str) -> bool:
        """Whether a tensor comes from `modules_to_save`, and so stands for only one of the base's names."""
        key, modules = self.stored_as[name], self.config.get("modules_to_save") or ()
        path = f".{plain_name(key)}"
        is_own = adapted_weight(path) is None and ".original_module." not in key and ".base_layer." not in key
        is_listed = any(f".{module}." in path for module in modules)
        return is_own and (is_listed or plain_name(key) in self._model_copies)

    def _shown_names(self, folder: Source, keys: list[str], places: Mapping[str, str]) -> dict[str, str]:
        shown: dict[str, str] = {}
        for key in sorted(keys, key=lambda key: ".original_module." in key):
            plain, is_original = plain_name(key), ".original_module." in key
            name = places.get(key) or (plain if is_original else self._model_copies.get(plain, plain))
            if shown.setdefault(name, key) != key and not is_original:
                raise MismatchError(f"{folder.path} holds several adapters for one layer", file=folder.path)
        if self._model and self._model.record:
            shown |= _shared_tensors(self._model.record, shown)
        return shown

    def _check_options(self, configs: Iterable[Mapping[str, Any]]) -> None:
        """Raise if the model's adapter would compute something else from these tensors."""
        for own in configs:
            keys = [key for key in _MUST_AGREE if key in self.config] + ["alpha_pattern"] * ("alpha" in own)
            if differing := [key for key in keys if (self.config.get(key) or None) != (own.get(key) or None)]:
                wanted = ", ".join(f"{key}={self.config.get(key)!r}" for key in differing)
                raise MismatchError(
                    f"the adapter in {self.path} was trained with {wanted}; give the model's adapter the same",
                    file=self.path,
                )


def vocabulary_size_of(adapter: Source) -> int | None:
    """That of the embedding or the head that comes with an adapter, if one does."""
    weights = {plain_name(name): info for name, info in adapter.tensors.items() if info.role == MODEL}
    sizes = {info.shape[0] for name, info in weights.items() if info.shape and has_a_row_per_token(name)}
    return sizes.pop() if len(sizes) == 1 else None


def _shared_tensors(record: ModelRecord, shown: Mapping[str, str]) -> dict[str, str]:
    """Where tied layers share a tensor of the adapter, the folder may have it under only one of its names."""
    further = {}
    for name, twins in record.twins.items():
        held = [shown[spelling] for twin in twins for spelling in (twin, plain_name(twin)) if spelling in shown]
        if held and record.by_name[name].adapter and name not in shown and plain_name(name) not in shown:
            further[name] = held[0]
    return further


def _trained_copies(model: ModelNames) -> dict[str, str]:
    """A model that PEFT has wrapped holds both the base's module and a copy of it. One that is selected counts."""
    names = sorted(filter(is_trained_copy, model.names), key=lambda name: (model.selects(name), name))
    return {plain_name(name): name for name in names}


def _places(keys: list[str], model: ModelNames) -> dict[str, str]:
    """For the keys that are an adapter's own, the model's names. Those have the adapter's name as one more part."""
    known = {key.removeprefix(PEFT_PREFIX): key for key in keys}
    names = sorted(name for name in model.names if model.selects(name) and not is_trained_copy(name))
    places: dict[str, str] = {}
    for name in names:
        for key in (known[short] for short in _without_adapter(name.removeprefix(PEFT_PREFIX)) if short in known):
            if places.setdefault(key, name) != name:
                raise MismatchError(
                    f"the model has both {places[key]!r} and {name!r} for one tensor of the adapter; leave the other "
                    "adapters out with `exclude`",
                    tensor=name,
                )
    return places


def _without_adapter(name: str) -> list[str]:
    """What a name in memory may be in a file: it loses its last part, or the one before that. A prompt has its own."""
    if fnmatchcase(name, _PROMPT_IN_MEMORY):
        return [_PROMPT]
    parts = name.split(".")
    if len(parts) < 2 or parts[-2] in ("base_layer", "original_module"):
        return []
    choices = [parts[:-1], [*parts[:-2], parts[-1]]]
    if parts[-3:-2] == ["lora_magnitude_vector"]:  # which loses both
        choices.append(parts[:-2])
    return [".".join(choice) for choice in choices]
