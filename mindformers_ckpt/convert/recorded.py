"""The rules that weights were imported by. They travel in `extra`, since nothing else shows the order of fused rows."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict

from mindformers_ckpt.convert.adapters.live import LORA_KEY as LORA_KEY
from mindformers_ckpt.convert.adapters.peft_folder import PeftAdapter
from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.convert.wrappers import adapted_weight, plain_name
from mindformers_ckpt.errors import UnsupportedFormatError
from mindformers_ckpt.formats.aliased import Aliased, unaliased
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.values import decode_value
from mindformers_ckpt.layout.shard import MODEL

RULES_KEY = "hf_conversion"
RENAMED_KEY = "hf_renamed"
TIED_KEY = "hf_tied"  # in the result of `import_hf`, which stores a tied head once
UNUSED_KEY = "hf_unused"  # the parts of the folder that the model does not have
ROTARY_KEY = "hf_rotary_in_pairs"  # in a trainable-only step whose base had its rotary rows reordered

_DEFAULT = Conversion()
_T = TypeVar("_T")


def rules_note(rules: Conversion) -> dict[str, Any]:
    """The entry of `extra` that records the rules. The default rules need none."""
    return {} if rules == _DEFAULT else {RULES_KEY: msgspec.to_builtins(rules)}


def noted_rules(notes: Mapping[str, Any]) -> Conversion:
    """The reverse of `rules_note`."""
    return msgspec.convert(notes.get(RULES_KEY, {}), Conversion)


def import_notes(source: Source, rules: Conversion | None, renamed: Callable[[str], str]) -> dict[str, Any]:
    """The entries of `extra` that say how weights loaded from `source` go back to Hugging Face's form."""
    notes = rules_note(laid_over(recorded_rules(source), rules))
    earlier = recorded_names(source)
    if unused := recorded_unused(source):
        notes[UNUSED_KEY] = unused
    if config := lora_config_of(source):
        notes[LORA_KEY] = config
    if earlier or source.format == HuggingFaceFolder.format:
        # Name by name, because a function cannot be stored, and a mapping of parts cannot always be reversed.
        pairs = ((renamed(name), earlier.get(name, name)) for name in dict.fromkeys([*source.tensors, *earlier]))
        weights = {name for name, info in source.tensors.items() if info.role == MODEL} | set(earlier.values())
        if names := {new: old for new, old in pairs if new != old and old in weights}:
            notes[RENAMED_KEY] = names
    return notes


def recorded_unused(source: Source) -> list[str]:
    if isinstance(source, LayeredSource):
        return recorded_unused(source.adapter)
    view = unaliased(source)
    return view.unused if isinstance(view, FromHuggingFace) else _recorded(source, UNUSED_KEY, list[str]) or []


def lora_config_of(source: Source) -> dict[str, Any]:
    """The options of the adapters that `source` gives. They were trained for that scale, so it stays with them."""
    while isinstance(source, Aliased) and not isinstance(source, PeftAdapter):
        source = source.inner
    if isinstance(source, FromHuggingFace):
        return source.adapter.config if source.adapter and not source.adapter.is_merged else {}
    if isinstance(source, PeftAdapter):
        return source.config
    config = _recorded(source, LORA_KEY, Any)
    return config if isinstance(config, dict) and any(adapted_weight(plain_name(n)) for n in source.tensors) else {}


def ties_of(source: Source) -> Mapping[str, str]:
    """For each name that only repeats another tensor, as a tied head does, that tensor."""
    if isinstance(source, FromHuggingFace | Aliased):
        return source.ties
    return _recorded(source, TIED_KEY, dict[str, str]) or {}


def recorded_names(source: Source) -> dict[str, str]:
    """For each weight that was renamed since its import, the name that the rules gave it."""
    if isinstance(source, LayeredSource):
        return recorded_names(source.base) | recorded_names(source.adapter)
    return _recorded(source, RENAMED_KEY, dict[str, str]) or {}


def recorded_rules(source: Source) -> Conversion:
    if isinstance(view := unaliased(source), FromHuggingFace):
        return view.conversion
    if isinstance(source, LayeredSource):
        return laid_over(recorded_rules(source.adapter), recorded_rules(source.base))
    return _recorded(source, RULES_KEY, Conversion) or _DEFAULT


def _recorded(source: Source, key: str, kind: type[_T]) -> _T | None:
    if (blob := source.extra_blobs(wanted=lambda stored: stored == key).get(key)) is None:
        return None
    try:
        return msgspec.convert(decode_value(blob, key), kind)
    except msgspec.ValidationError as error:
        raise UnsupportedFormatError(
            f"the rules in extra[{key!r}] of {source.path} are not valid: {error}", file=source.path
        ) from None


def laid_over(recorded: Conversion, given: Conversion | None) -> Conversion:
    """Merge key by key, so that a rule about something else does not undo the recorded order of rows."""
    merged = asdict(recorded)
    for key, value in asdict(checked_conversion(given)).items():
        if value != getattr(_DEFAULT, key):
            merged[key] = merged[key] | value if key == "config" else value
    return Conversion(**merged)
