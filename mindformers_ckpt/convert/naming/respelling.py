"""The ways in which one tensor's name differs between a folder and a model of `transformers`.

Each is tried, and is used only if more of the folder's names are then the model's. A name that the model has is
never changed.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from mindformers_ckpt.convert.families import family_of

Respelling = Mapping[str, str]  # from regular expressions to their replacements, applied in order

# Models with a `text_config` keep their files as they were before their parts were regrouped.
_LIKE_LLAVA = {
    r"^(?!language_model\.|lm_head\.|model\.)": "model.",
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
_LIKE_QWEN2_VL = {r"^model\.(?!language_model\.|visual\.)": "model.language_model.", r"^visual\.": "model.visual."}
_FLAT_TOWER = {r"(^|\.)(vision_tower|vision_encoder)\.vision_model\.": r"\1\2."}
_LIKE_GPT_NEOX = {r"^embed_out\.": "lm_head."}
_LIKE_VIT = [
    {r"(^|[._])encoder\.layer\.": r"\1layers."},
    {r"\.attention\.attention\.(q|k|v)(?:uery|ey|alue)\.": r".attention.\1_proj."},
    {r"\.attention\.output\.dense\.": ".attention.o_proj."},
    {r"(\d)\.intermediate\.dense\.": r"\1.mlp.fc1.", r"(\d)\.output\.dense\.": r"\1.mlp.fc2."},
]
_VIT_TYPES = ("vit", "deit", "beit", "ijepa", "vit_mae", "vit_msn", "vivit", "audio-spectrogram-transformer")
_DINOV2_TYPES = ("dinov2", "dinov2_with_registers")
_LIKE_DINOV2 = _LIKE_VIT[1] | _LIKE_VIT[2] | {r"\.mlp\.weights_out\.": ".mlp.down_proj."}
_LIKE_SWIN = {
    r"\.attention\.self\.(q|k|v)(?:uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attention\.self\.(relative_position_bias)_table$": r".attention.\1.\1_table",
    **_LIKE_VIT[2],
    **_LIKE_VIT[3],
}
_ALL_OF_VIT = {old: new for respelling in _LIKE_VIT for old, new in respelling.items()}
_BY_MODEL_TYPE: dict[str, Respelling] = {
    **dict.fromkeys(_VIT_TYPES, _ALL_OF_VIT),
    **dict.fromkeys(_DINOV2_TYPES, _LIKE_DINOV2),
    "swin": _LIKE_SWIN,
    "gpt_neox": _LIKE_GPT_NEOX,
}

RESPELLINGS: list[Respelling] = [
    # Before PyTorch had these layers.
    {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
    {r"\.weight_g$": ".parametrizations.weight.original0", r"\.weight_v$": ".parametrizations.weight.original1"},
    *(_LIKE_LLAVA, _LIKE_QWEN2_VL, _FLAT_TOWER),
    {r"^language_model\.model\.": "language_model."},
    # The language model alone, out of such a folder.
    {r"^language_model\.": ""},
    {r"^model\.language_model\.": "model."},
    # Mixtures of experts.
    {r"\.block_sparse_moe\.": ".mlp."},
    {r"\.mlp\.gate\.weight$": ".mlp.router.weight"},
    {
        r"_moe\.input_linear\.weight$": "_moe.experts.gate_up_proj",
        r"_moe\.output_linear\.weight$": "_moe.experts.down_proj",
        r"_moe\.router\.layer\.": "_moe.router.",
    },
    _LIKE_GPT_NEOX,
    *_LIKE_VIT,
]
# What a model with a head calls its backbone, if that is not its `model_type`.
_BACKBONES = ("model", "transformer", "backbone", "roberta", "bert", "vit")


def respelled(names: Collection[str], config: Mapping[str, Any], model_has: Callable[[str], bool]) -> dict[str, str]:
    """For each of a folder's names that the model spells in another way, that spelling."""
    spellings = {name: name for name in names if not model_has(name)}
    taken = set(names).difference(spellings)
    found: dict[str, str] = {}
    choices = [*_backbone_prefixes(names, config.get("model_type")), *RESPELLINGS]
    if family := family_of(config):
        choices.append({re.escape(old).replace(r"\^", "^"): new.removeprefix("^") for old, new in family.in_memory})

    def gain(tried: Mapping[str, str]) -> dict[str, str]:
        is_distinct = taken.isdisjoint(tried.values()) and len(set(tried.values())) == len(tried)
        return {name: new for name, new in tried.items() if is_distinct and new != spellings[name] and model_has(new)}

    # The best comes first, and each is used once. Another may show only after it.
    while spellings and choices:
        best = max(choices, key=lambda choice: len(gain(_applied(choice, spellings))))
        if not (gained := gain(tried := _applied(best, spellings))):
            break
        choices.remove(best)
        found |= gained
        taken.update(gained.values())
        spellings = {name: new for name, new in tried.items() if name not in gained}
    return found | {name: new for name, new in spellings.items() if new != name}


def in_memory(names: Collection[str], held: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """What transformers calls these tensors of a model that was ported with its folder's names, and has `held`.

    PEFT goes by these names. It leaves out an adapter whose layer it does not find, as long as it finds another.
    """
    tops, kinds = {name.partition(".")[0] for name in held}, str(config.get("architectures"))
    family = family_of(config)
    spellings = {
        name: family.name_in_memory(name) if family and "text_config" not in config else name for name in names
    }
    if "LMHeadModel" in kinds and "h" in tops:
        return _applied({r"^(?!lm_head\.)": "transformer."}, spellings)
    if "ForConditionalGeneration" in kinds and tops >= {"language_model", "multi_modal_projector"}:
        return _applied({**_LIKE_LLAVA, **_FLAT_TOWER}, spellings)
    if "ForConditionalGeneration" in kinds and tops >= {"model", "visual"}:
        return _applied(_LIKE_QWEN2_VL, spellings)
    return _applied(_BY_MODEL_TYPE.get(str(config.get("model_type")), {}), spellings)


def split_in_memory(names: Collection[str], config: Mapping[str, Any]) -> list[str]:
    """The names whose layers transformers splits in two as it loads them, so that no one name stands for them."""
    is_dinov2 = config.get("model_type") in _DINOV2_TYPES
    return [name for name in names if is_dinov2 and ".mlp.weights_in." in name]


def _applied(respelling: Respelling, spellings: Mapping[str, str]) -> dict[str, str]:
    result = dict(spellings)
    for pattern, replacement in respelling.items():
        compiled = re.compile(pattern)
        result = {name: compiled.sub(replacement, spelling, 1) for name, spelling in result.items()}
    return result


def _backbone_prefixes(names: Collection[str], model_type: object) -> Iterator[Respelling]:
    """A backbone may be loaded from the folder of a model with a head, and the other way round."""
    words = re.findall(r"[a-z0-9]+", str(model_type).lower())[:8]
    firsts = {name.partition(".")[0] for name in names}
    for prefix in dict.fromkeys(["_".join(words), "".join(words), *words, *_BACKBONES]):
        if prefix in firsts:
            yield {rf"^{prefix}\.": ""}
        yield {rf"^(?!{prefix}\.)": f"{prefix}."}
