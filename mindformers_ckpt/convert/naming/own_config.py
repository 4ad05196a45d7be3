"""The config.json of an export: the folder's, corrected wherever the model that was trained had other values."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from mindformers_ckpt.convert.naming.record import Architecture
from mindformers_ckpt.convert.naming.ties import TIE_KEY
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.huggingface import CONFIG, DTYPE_KEYS
from mindformers_ckpt.store.location import Location

# These say how a model was loaded or trained, not what it computes.
_INCIDENTAL = frozenset(
    {"transformers_version", "_name_or_path", "use_cache", "gradient_checkpointing", "architectures", *DTYPE_KEYS}
    | {"output_hidden_states", "output_attentions", "return_dict"}
)


class OwnConfig(NamedTuple):
    """`changed` has the keys, at any depth, for which the model has another value than the folder, or the only one."""

    values: dict[str, Any]
    changed: dict[str, Any]


def own_config(model: Architecture, config: Mapping[str, Any], folder: Location) -> OwnConfig:
    """The config that describes `model`. The folder's other keys stay, since older programs may read them."""
    ours, theirs = str(model.config.get("model_type")), config.get("model_type")
    if ours == theirs:
        values, changed = corrected(config, model)
    elif theirs is None or _may_hold(config, ours) or _may_hold(model.config, str(theirs)):
        values, changed = dict(model.config), dict(model.config)
    else:
        raise MismatchError(
            f"the model that was trained is a {ours!r}, but {folder / CONFIG} describes a {theirs!r}. Pass the folder "
            "that it was built from, or one with its own config.json and tokenizer, as `config_from`.",
            file=folder,
        )
    return OwnConfig(values | {"architectures": [model.name]}, changed)


def corrected(config: Mapping[str, Any], model: Architecture, left_alone: Container[str] = ()) -> OwnConfig:
    """The folder's config, for a model of the same `model_type`."""
    own = {key: value for key, value in model.defaults.items() if key in config} | model.config
    changed: dict[str, Any] = {}
    return OwnConfig(_corrected(config, own, left_alone, changed), changed)


def _corrected(
    config: Mapping[str, Any], own: Mapping[str, Any], left_alone: Container[str], changed: dict[str, Any]
) -> dict[str, Any]:
    values = dict(config)
    for key, value in own.items():
        # transformers 5 calls every T5 tied, and reads this key only for whether to scale the decoder's output.
        is_t5_tie = key == TIE_KEY and "scale_decoder_outputs" in own
        if key in _INCIDENTAL or key in left_alone or is_t5_tie or (key in config and config[key] == value):
            continue
        if isinstance(value, dict) and "model_type" in value and isinstance(config.get(key), dict):
            values[key] = _corrected(config[key], value, left_alone, changed)
        else:
            values[key] = value
            if key in config or key == "id2label":
                changed[key] = value
    if "id2label" in changed:
        values.pop("num_labels", None)
    return values | _older_rope_keys(config, own.get("rope_parameters"))


def _older_rope_keys(config: Mapping[str, Any], rope: object) -> dict[str, Any]:
    """transformers 5 keeps these in `rope_parameters`, but still reads them."""
    if not isinstance(rope, dict) or "rope_type" not in rope:
        return {}
    older = {"rope_theta": rope["rope_theta"]} if "rope_theta" in config and "rope_theta" in rope else {}
    scaling = config.get("rope_scaling") or {"rope_type": "default"}
    if "rope_parameters" not in config and any(rope.get(key) != value for key, value in scaling.items()):
        older["rope_scaling"] = rope
    return older


def _may_hold(config: Mapping[str, Any], model_type: str) -> bool:
    """Whether a model of this type can be a part of the one in `config`, as a language model is of a larger one."""
    parts = (value for value in config.values() if isinstance(value, dict))
    is_named_after = model_type.startswith(f"{config.get('model_type')}_")
    return is_named_after or any(part.get("model_type") == model_type for part in parts)
