"""The options of a model that PEFT has wrapped, which say how its adapters are scaled."""

import json
from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.convert.naming.record import LAYER_LISTS
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError

LORA_KEY = "lora_config"
_DECIDE_THE_SCALE = ("lora_alpha", "use_rslora", "alpha_pattern")
_STATE_THE_RANK = ("r", "rank_pattern")


def peft_note(stages: Any) -> dict[str, Any]:
    """The entry of `extra` that records the options on which all of the stages' adapters agree."""
    configs: list[dict[str, Any]] = []
    for stage in stages if isinstance(stages, list | tuple) else [stages]:
        module = getattr(stage, "module", stage)
        if by_adapter := adapter_configs(module):
            _refuse_merged(module)
            configs += by_adapter.values()
    if not configs:
        return {}
    disputed = {key for config in configs for key in config if any(config[key] != one.get(key) for one in configs)}
    for together in (_DECIDE_THE_SCALE, _STATE_THE_RANK):  # a part of either would be taken for the whole
        if not disputed.isdisjoint(together):
            disputed.update(together)
    left_out = disputed.union(LAYER_LISTS)  # the tensors show these, and they differ between a pipeline's stages
    return {LORA_KEY: {key: value for key, value in configs[0].items() if key not in left_out}}


def adapter_configs(model: Any) -> dict[str, dict[str, Any]]:
    """The config of each of a model's adapters, as JSON would hold it. Empty unless PEFT has wrapped the model."""
    by_adapter = getattr(model, "peft_config", None)
    if not isinstance(by_adapter, Mapping):
        return {}
    return {name: json.loads(json.dumps(config.to_dict(), default=_plain)) for name, config in by_adapter.items()}


def check_same_scale(path: object, stored: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Factors that were trained for one scale compute something else under another."""
    if "lora_alpha" not in stored or "lora_alpha" not in own:
        return
    if differing := [key for key in _DECIDE_THE_SCALE if (stored.get(key) or None) != (own.get(key) or None)]:
        wanted = ", ".join(f"{key}={stored.get(key)!r}" for key in differing)
        raise MismatchError(
            f"the adapter in {path} was trained with {wanted}, and the model has another scale. Give it the same "
            f"values, or name 'extra.{LORA_KEY}' in `exclude` to change the scale.",
            file=path,
        )


def _refuse_merged(stage: Any) -> None:
    """No tensor shows that an adapter is in its weight already, so a resume or an export would add it again."""
    if hasattr(stage, "modules") and any(vars(layer).get("merged_adapters") for layer in stage.modules()):
        raise InvalidArgumentError("PEFT has merged the model's adapters into its weights; call unmerge_adapter first")


def _plain(value: object) -> object:
    """Sets are sorted, so that all ranks record the same."""
    return sorted(value) if isinstance(value, set) else str(value)
