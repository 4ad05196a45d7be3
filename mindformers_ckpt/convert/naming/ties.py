"""Which tensors of a model are one and the same, although its folder stores only one of them."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from mindformers_ckpt.convert.tables.model_config import ModelConfig, text_values, with_values
from mindformers_ckpt.formats.huggingface import CONFIG
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.store.location import Location

TIE_KEY = "tie_word_embeddings"
HEADS = (
    *("lm_head.weight", "language_model.lm_head.weight", "lm_head.decoder.weight", "cls.predictions.decoder.weight"),
    *("predictions.decoder.weight", "vocab_projector.weight", "generator_lm_head.weight", "proj_out.weight"),
    *("embed_out.weight", "output_projection.weight", "decoder.weight", "pred_layer.proj.weight"),
    "text_model.lm_head.weight",
)
EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings?|tok_embeddings|tokens_embed|embed_in|shared|embeddings|transformer\.w)\.weight$"
)
_SEQ2SEQ = re.compile(r"(.*\.)?(shared|encoder\.embed_tokens|decoder\.embed_tokens)\.weight")
_USUAL_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight")
_HEADS_BESIDE = {
    "lm_head.dense.weight": "lm_head.decoder.weight",
    **{f"{head}.bias": f"{head}.decoder.weight" for head in ("cls.predictions", "predictions")},
    **{f"{head}.bias": f"{head}.weight" for head in ("vocab_projector", "generator_lm_head", "decoder")},
}
_HEAD_BIASES = ("cls.predictions.", "lm_head.", "predictions.")


def tied_groups(
    names: Collection[str], config: Mapping[str, Any], path: Location, folder: Source | None, *, by_default: bool
) -> Iterator[list[str]]:
    """The names that may stand for one tensor. The first of each group is among the folder's `names`.

    `by_default` says whether the head is tied if the config does not say.
    """
    for head in _HEAD_BIASES:
        yield from _group([f"{head}bias", f"{head}decoder.bias"], names, folder)
    embeddings = [name for name in names if EMBEDDING.search(name)]
    seq2seq = [_SEQ2SEQ.fullmatch(name) for name in embeddings]
    prefixes = {found[1] or "" for found in seq2seq if found}
    if all(seq2seq) and len(prefixes) == 1:
        parts = ("shared", *(f"{text}{side}coder.embed_tokens" for text in ("", "text_") for side in ("de", "en")))
        prefix = prefixes.pop()
        shares = f"{prefix}shared.weight" in names or (config.get("is_encoder_decoder") and _is_tied(config, path))
        embeddings = [f"{prefix}{part}.weight" for part in parts] if shares else embeddings * (len(embeddings) == 1)
    elif len(embeddings) > 1:
        embeddings = [
            name for name in embeddings if re.search(r"(language|text)_model\.(model\.)?(decoder\.)?embed_tokens", name)
        ]
        embeddings *= len(embeddings) == 1
    is_stated = text_values(config).get(TIE_KEY) is not None
    is_tied = _is_tied(config, path) if is_stated else by_default
    # transformers 5 calls every T5 tied, and then goes by the values.
    trusted = HEADS if is_stated and "scale_decoder_outputs" not in config else ()
    if not any(map(EMBEDDING.search, names)):  # the head may be the one that is stored
        embeddings = [name for name in _USUAL_EMBEDDINGS if any(n.startswith(name.split(".")[0] + ".") for n in names)]
    if embeddings:
        yield from _group([*embeddings, *HEADS * is_tied], names, folder, trusted)


def has_a_row_per_token(name: str) -> bool:
    return name in HEADS or EMBEDDING.search(name) is not None


def usual_members(group: list[str], names: Collection[str], config: Mapping[str, Any]) -> list[str]:
    """The names in a group that the folder's own kind of model has, for when no model is at hand to show them."""
    head = usual_head(names, config)
    return [name for name in group if name == head or (name not in HEADS and "text_" not in name)]


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a folder that stores tied tensors apart.

    In some models with an encoder, the key also says whether to scale the decoder's output, so it has to stay.
    transformers 5 then goes by the values.
    """
    return dict(config) if config.get("is_encoder_decoder") else with_values(config, {TIE_KEY: False})


def usual_head(names: Collection[str], config: Mapping[str, Any]) -> str | None:
    """What the folder's own kind of model calls the head that predicts tokens. None if it has no such head."""
    if head := next((head for beside, head in _HEADS_BESIDE.items() if beside in names), None):
        return head
    if not predicts_tokens(config):
        return None
    return "proj_out.weight" if config.get("model_type") == "whisper" else HEADS[0]


def predicts_tokens(config: Mapping[str, Any]) -> bool:
    """Whether the model has a head that predicts tokens. A config that names no architecture is taken to."""
    return (
        re.search("None|ForCausalLM|ForConditionalGeneration|LMHead", str(config.get("architectures") or None))
        is not None
    )


def _is_tied(config: Mapping[str, Any], path: Location) -> bool:
    return ModelConfig(path / CONFIG, text_values(config), {TIE_KEY: lambda _: True}).holds(TIE_KEY)


def _group(
    members: list[str], names: Collection[str], folder: Source | None, trusted: Collection[str] = ()
) -> Iterator[list[str]]:
    """A member that is stored too is left out if its values show that it is a tensor of its own."""
    if first := next((name for name in members if name in names), None):
        others = [n for n in members if n != first and (n not in names or n in trusted or _are_alike(folder, first, n))]
        yield [first, *others]


def _are_alike(folder: Source | None, first: str, second: str) -> bool:
    """Compare one row, which every rank can afford to read. The whole tensors are compared later."""
    if folder is None or (shape := folder.tensors[first].shape) != folder.tensors[second].shape or not all(shape):
        return False
    box = Box.whole(shape).along(0, shape[0] // 2, 1) if len(shape) > 1 else Box.whole(shape)
    return np.array_equal(folder.read(first, box).astype(np.float32), folder.read(second, box).astype(np.float32))
