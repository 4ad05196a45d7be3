"""A Hugging Face folder's weights as plain floats, under names from which training wrappers have been taken off."""

from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.convert.families import family_of
from mindformers_ckpt.convert.folders.fp8 import dequantised
from mindformers_ckpt.convert.naming.ties import HEADS, TIE_KEY, tied_groups, usual_head
from mindformers_ckpt.convert.rules import Conversion, listed
from mindformers_ckpt.convert.tables.table import matches
from mindformers_ckpt.convert.wrappers import ModelNames, plain_name
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import ADAPTER_CONFIG, ADAPTER_WEIGHTS, HuggingFaceFolder
from mindformers_ckpt.formats.source import Source


def unwrapped(folder: Source, config: Mapping[str, Any], given: Conversion, model: ModelNames | None) -> Source:
    """Names that the caller's rules or `rename` deal with stay as they are stored."""
    weights = dequantised(folder, config)
    ruled = {name for rule in given.rules for name in listed(rule.hf)}
    prefixes = (*filter(None, given.hf_aliases), *(name.partition("{")[0] or "{" for name in ruled))

    def shown(name: str) -> str:
        if (plain := plain_name(name)) == name or name.startswith(prefixes):
            return name
        is_renamed = model and model.renamed(name) != name and model.has(name) and not model.has(plain)
        return name if is_renamed or matches(name, (*listed(given.skip), *listed(given.keep))) else plain

    stored_as: dict[str, str] = {}
    # PEFT's trained copy of a module takes the place of the original.
    for stored in sorted(weights.tensors, key=lambda name: ".original_module." in name):
        first = stored_as.setdefault(name := shown(stored), stored)
        if first != stored and ".original_module." not in stored:
            raise MismatchError(
                f"{first!r} and {stored!r} in {folder.path} both stand for {name!r}; name one in the `skip` of `rules`",
                file=folder.path,
                tensor=name,
            )
    shown_weights = (
        weights if all(name == stored for name, stored in stored_as.items()) else Aliased(weights, stored_as)
    )
    return _with_untied_head(shown_weights, config, model) if unties(given) else shown_weights


def unties(rules: Conversion) -> bool:
    return str(rules.config.get(TIE_KEY)).lower() in ("false", "0")


def _with_untied_head(weights: Source, config: Mapping[str, Any], model: ModelNames | None) -> Source:
    """A head that the rules untie starts as a copy of the embedding."""
    if not weights.tensors.keys().isdisjoint(HEADS):
        return weights
    heads = [head for head in HEADS if model and model.has(head)] or [usual_head(weights.tensors, config) or ""]
    groups = tied_groups(weights.tensors, config, weights.location, weights, by_default=family_of(config) is None)
    copies = {name: group[0] for group in groups for name in group if name in heads}
    return Aliased(weights, {name: name for name in weights.tensors} | copies)


def refuse_adapter_beside(folder: HuggingFaceFolder) -> None:
    """transformers would apply the adapter, although the weights may have had it merged in already."""
    files = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
    config_file, *weights = ((folder.location / name).exists() for name in files)
    if config_file and any(weights):
        raise UnsupportedFormatError(
            f"{folder.path} holds both a model and a PEFT adapter, which may be merged into it already. Move the "
            "adapter's files to a folder of their own. To apply it, load that folder with this one as `base`.",
            file=folder.path,
        )
