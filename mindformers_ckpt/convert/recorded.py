"""The rules that weights were imported by. They travel in `extra`, since nothing else shows the order of fused rows."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.errors import UnsupportedFormatError
from mindformers_ckpt.storage.layered import LayeredSource
from mindformers_ckpt.storage.source import Source
from mindformers_ckpt.storage.values import decode_value

RULES_KEY = "hf_conversion"
LORA_KEY = "lora_config"

_DEFAULT = Conversion()


def rules_note(rules: Conversion) -> dict[str, Any]:
    """For `extra`."""
    return {} if rules == _DEFAULT else {RULES_KEY: msgspec.to_builtins(rules)}


def recorded_rules(source: Source) -> Conversion:
    if isinstance(source, FromHuggingFace):
        return source.conversion
    if isinstance(source, LayeredSource):
        return laid_over(recorded_rules(source.adapter), recorded_rules(source.base))
    if (blob := source.extra_blobs(wanted=lambda key: key == RULES_KEY).get(RULES_KEY)) is None:
        return _DEFAULT
    try:
        return msgspec.convert(decode_value(blob, RULES_KEY), Conversion)
    except msgspec.ValidationError as error:
        raise UnsupportedFormatError(
            f"the rules in extra[{RULES_KEY!r}] of {source.path} are not valid: {error}"
        ) from None


def laid_over(recorded: Conversion, given: Conversion | None) -> Conversion:
    """Key by key, so that a rule about something else does not undo the recorded order of rows."""
    merged = asdict(recorded)
    for key, value in asdict(checked_conversion(given)).items():
        if value != getattr(_DEFAULT, key):
            merged[key] = merged[key] | value if key == "config" else value
    return Conversion(**merged)
