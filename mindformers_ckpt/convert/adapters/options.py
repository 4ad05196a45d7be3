"""What a recorded `lora_config`, in MindFormers' or PEFT's words, means for merging the adapters."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.store.location import Location

_T = TypeVar("_T")
_DOTTED_NAME = re.compile(r"[\w.]+")

# With any of these, a layer does not compute its weight plus a scaled product of two factors.
_UNMERGEABLE = frozenset(
    {"use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens", "arrow_config"}
    | {"target_parameters"}
)
# The other initialisations change the base's weights too, so the adapter does not fit those that were published.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal")
# These choose the layers, their first values or how they train. The checkpoint holds the outcome, and that includes
# the frozen weights that an initialisation such as PiSSA changes.
_WITHOUT_EFFECT = frozenset(
    {
        *("target_modules", "exclude_modules", "exclude_layers", "modules_to_save", "bias"),
        *("layers_to_transform", "layers_pattern", "freeze_include", "freeze_exclude", "ensure_weight_tying"),
        *("lora_a_std", "lora_b_std", "lora_a_init", "lora_b_init", "init_lora_weights", "param_init_type"),
        *("loftq_config", "eva_config", "corda_config", "lora_ga_config", "qalora_group_size"),
        *("lora_dropout", "compute_dtype", "inference_mode", "runtime_config", "megatron_config", "megatron_core"),
        *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "peft_version"),
    }
)


class LoraOptions(Struct, frozen=True):
    """The options that decide what each adapter adds to its weight."""

    lora_alpha: float | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    lora_rank: int | None = None  # MindFormers' name
    r: int | None = None  # PEFT's name
    rank_pattern: dict[str, int] | None = None
    fan_in_fan_out: bool | None = False
    use_dora: bool | None = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    pet_type: str | None = None
    peft_type: str | None = None

    def scales(self, ranks: Mapping[str, int]) -> dict[str, float]:
        """The scale of each weight's adapter, given the rank that its factors have."""
        alphas = self.alphas(ranks)
        return {name: alphas[name] / (math.sqrt(rank) if self.use_rslora else rank) for name, rank in ranks.items()}

    def alphas(self, ranks: Mapping[str, int]) -> dict[str, float]:
        alphas = _by_pattern("alpha_pattern", self.alpha_pattern or {}, ranks)
        stated_ranks = _by_pattern("rank_pattern", self.rank_pattern or {}, ranks)
        for name, rank in ranks.items():
            if (stated := stated_ranks.get(name, self.lora_rank or self.r or rank)) != rank:
                raise MismatchError(
                    f"the adapter of {name!r} has rank {rank}, but lora_config says {stated}, so its scale is unknown",
                    tensor=name,
                )
            alpha = alphas.get(name, self.lora_alpha)
            if alpha is None:
                raise InvalidArgumentError(f"the checkpoint does not record the scale for {name!r}; pass lora_alpha")
            if not 0 < alpha < math.inf:
                raise InvalidArgumentError(f"lora_alpha must be a positive number, not {alpha}")
            alphas[name] = alpha
        return alphas


def read_lora_options(
    path: Location, recorded: Any, alpha: float | None, advice: str = "pass lora_alpha"
) -> LoraOptions:
    """Refuse what cannot be merged. A caller who gives `alpha` answers for the options that are not known here."""
    try:
        config = msgspec.convert(recorded, dict[str, Any])
        options = msgspec.convert(config | ({} if alpha is None else {"lora_alpha": alpha}), LoraOptions, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"lora_alpha, or the lora_config of {path}, is not valid: {error}") from None
    in_use = {key for key, value in config.items() if value}
    refuse_unmergeable(path, config)
    if alpha is None and (unknown := sorted(in_use - _WITHOUT_EFFECT - set(options.__struct_fields__))):
        raise UnsupportedFormatError(
            f"the lora_config of {path} has {some_of(unknown)}, whose effect on a merge is not known. If it has none, "
            f"{advice}.",
            file=path,
        )
    return options


def refuse_unmergeable(path: Location, config: Mapping[str, Any]) -> None:
    if unmergeable := why_not_lora(config):
        raise UnsupportedFormatError(
            f"the lora_config of {path} has {some_of(unmergeable)}, so its adapters are not a scaled product of two "
            "factors. Merge them in the model, and save that.",
            file=path,
        )


def why_not_lora(config: Mapping[str, Any]) -> list[str]:
    """The method, or the options, by which an adapter is neither LoRA nor DoRA on a layer's weight."""
    methods = [str(config[key]) for key in ("pet_type", "peft_type") if config.get(key)]
    return sorted(key for key in _UNMERGEABLE if config.get(key)) + [one for one in methods if one.lower() != "lora"]


def changes_the_base(config: Mapping[str, Any]) -> bool:
    return str(config.get("init_lora_weights", True)).lower() not in _INITS_THAT_KEEP_THE_BASE


def without_idle_patterns(config: Mapping[str, Any], weights: Collection[str]) -> dict[str, Any]:
    """PEFT ignores a pattern that matches no layer. Only in its own config is that known to be no misspelling."""
    used = {
        option: {key: config[option][key] for key, names in _matching(option, config[option], weights).items() if names}
        for option in ("alpha_pattern", "rank_pattern")
        if config.get(option) and not why_not_lora(config)
    }
    return {**config, **used}


def _matching(option: str, keys: Collection[str], weights: Collection[str]) -> dict[str, list[str]]:
    """The weights of each key. As in PEFT, a key is a regular expression for the last dotted parts of a layer's name.

    There may be a key for each layer. So keys that are names share one search if their parts have the same lengths.
    """
    matched: dict[str, list[str]] = {key: [] for key in keys}
    names = {key for key in keys if _DOTTED_NAME.fullmatch(key)}
    for form in {".".join(f"([^.]{{{len(part)}}})" for part in key.split(".")) for key in names}:
        for weight, found in _search(form, weights):
            if (key := ".".join(found.groups())) in names:
                matched[key].append(weight)
    for key in (key for key in keys if key not in names):
        try:
            matched[key] = [weight for weight, _ in _search(key, weights)]
        except re.error as error:
            raise InvalidArgumentError(f"{key!r} in {option} is not a regular expression: {error}") from None
    return matched


def _search(expression: str, weights: Collection[str]) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield each match at the end of a weight's name, or of its layer's."""
    ending = re.compile(rf"(?:^|\.)(?:{expression})$")
    for weight in weights:
        for name in (weight, weight.rpartition(".")[0]):
            if found := ending.search(name):
                yield weight, found


def _by_pattern(option: str, patterns: Mapping[str, _T], weights: Mapping[str, int]) -> dict[str, _T]:
    """The value of the first pattern that matches each weight."""
    values: dict[str, _T] = {}
    for key, names in _matching(option, patterns, weights).items():
        if not names:
            raise MismatchError(
                f"{key!r} in the {option} of lora_config matches no adapter, so their scales are unknown. They "
                f"belong to {some_of(list(weights))}."
            )
        for name in names:
            values.setdefault(name, patterns[key])
    return values
