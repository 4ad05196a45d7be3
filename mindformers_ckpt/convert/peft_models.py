"""The options of a model that PEFT has wrapped, which say how its adapters are scaled."""

import json
from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.errors import MismatchError

LORA_KEY = "lora_config"
_DECIDE_THE_SCALE = ("lora_alpha", "use_rslora", "alpha_pattern")


def peft_note(stages: Any) -> dict[str, Any]:
    """The entry of `extra` that records the options. It is empty unless the stages have exactly one adapter."""
    for stage in stages if isinstance(stages, list | tuple) else [stages]:
        configs = getattr(getattr(stage, "module", stage), "peft_config", None)
        if isinstance(configs, Mapping) and len(configs) == 1:
            (config,) = configs.values()
            return {LORA_KEY: json.loads(json.dumps(config.to_dict(), default=_plain))}
    return {}


def check_same_scale(path: object, stored: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Factors that were trained for one scale compute something else under another."""
    if differing := [key for key in _DECIDE_THE_SCALE if _setting(stored, key) != _setting(own, key)]:
        wanted = ", ".join(f"{key}={stored.get(key)!r}" for key in differing)
        raise MismatchError(
            f"the adapter in {path} was trained with {wanted}, and the model has another scale. Give its LoraConfig "
            "the same values.",
            file=path,
        )


def _setting(config: Mapping[str, Any], key: str) -> Any:
    return config.get(key) or None


def _plain(value: object) -> object:
    """Sets are sorted, so that all ranks record the same."""
    return sorted(value) if isinstance(value, set) else str(value)
