"""From a checkpoint with adapters to a folder that PEFT loads on top of the base model."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.adapters.links import factor_links, unchanged
from mindformers_ckpt.convert.adapters.lora import adapters, is_transposed, magnitude_of, refuse_other_adapters
from mindformers_ckpt.convert.adapters.options import LoraOptions, why_not_lora
from mindformers_ckpt.convert.casting import cast_dtype, float_dtype
from mindformers_ckpt.convert.exporting import ToHuggingFace
from mindformers_ckpt.convert.families.common import DERIVED
from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.naming.respelling import in_memory, split_in_memory
from mindformers_ckpt.convert.naming.ties import EMBEDDING
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.tables.links import Link
from mindformers_ckpt.convert.wrappers import MAGNITUDE, PEFT_PREFIX, ModelNames, adapted_weight
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mindformers_ckpt.formats.source import DifferingCopies, Source, TensorInfo
from mindformers_ckpt.offline.changed_modules import MERGE_INSTEAD, changed_modules, module_of
from mindformers_ckpt.offline.hf_files import write_one_file
from mindformers_ckpt.offline.output import for_others, new_folder
from mindformers_ckpt.offline.recorded_adapter import RecordedAdapter
from mindformers_ckpt.offline.streaming import Meter, OnProgress
from mindformers_ckpt.offline.trained_model import TrainedModel
from mindformers_ckpt.offline.trained_step import TrainedStep
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions

_PEFT_ENDINGS = {
    ".lora_a": ".lora_A.weight",
    ".lora_b": ".lora_B.weight",
    ".lora_embedding_a": ".lora_embedding_A",
    ".lora_embedding_b": ".lora_embedding_B",
    MAGNITUDE: ".lora_magnitude_vector",
}
_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[^/]+")


def export_adapter(
    checkpoint: PathLike,
    out: PathLike,
    *,
    config_from: PathLike,
    lora_alpha: float | None = None,
    dtype: str | None = None,
    adapter: str | None = None,
    weights: str | None = None,
    differing_copies: DifferingCopies = "refuse",
    base: PathLike | None = None,
    rules: Conversion | None = None,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
    store: Store | None = None,
) -> PublicPath:
    """Write a checkpoint's adapter as a PEFT folder, which appears whole or not at all, and return its path.

    The other weights are compared with those in `config_from`, and each module that differs, such as a new head, is
    written as one of PEFT's `modules_to_save`. In a model that PEFT has wrapped, a weight that is tied or has an
    adapter goes under its own name instead, as a resized embedding or PiSSA's changed weights do. Resize the base
    before you load an adapter with added tokens.

    The adapter of a fused layer, such as MindFormers' `linear_qkv`, becomes one adapter for each part. Plain LoRA
    adapters that were active together become one, whose rank is the sum of theirs. For layers that PEFT did not make,
    adapters of routed experts, of convolutions and of a layer whose own weight has changed are refused; export the
    merged model instead.

    The options in `extra["lora_config"]` are used as follows. Any other that is set is refused, unless `lora_alpha` is
    given.

    - `lora_alpha`, `use_rslora`, `alpha_pattern`, `use_dora` and `trainable_token_indices` mean what they do in PEFT.
      Each key of `alpha_pattern` must match an adapter.
    - `lora_rank`, `r` and `rank_pattern` must agree with the adapters' shapes.
    - `fan_in_fan_out` says that weights are stored as `(in, out)`. GPT-2's layers are known to be.
    - Targets, dropout, initialisation and dtypes have no effect.

    Args:
        checkpoint: A checkpoint, or a checkpoint directory for its latest healthy one.
        out: A folder that is new or empty.
        config_from: The folder of the model that the adapters are to be loaded on top of.
        lora_alpha: The alpha to use in place of the recorded one. The scale of an adapter is this over its rank.
        dtype: Write floats as "bf16", "fp16" or "fp32". By default they stay as stored.
        adapter: The name of the PEFT adapter to take, in place of those that were active. A checkpoint of release 0.3.0
            with several adapters needs it.
        weights: A key of `extra`, such as "ema", whose copy of the weights is exported in their place.
        differing_copies: With "first", take the lowest rank's copy of a tensor whose saved copies differ between ranks.
        base: Where the base of a trainable-only checkpoint is now.
        rules: Changes to the family's table, or to the rules that the weights were imported by.
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.
        store: A store of your own, in which the paths are keys.

    Raises:
        MismatchError: There are no adapters, or they do not fit the model in `config_from`.
        UnsupportedFormatError: PEFT's folder cannot express what was trained.

    Example:
        >>> import numpy as np
        >>> adapter = {"layers.0.lora_A": np.ones((2, 4), "float32"), "layers.0.lora_B": np.ones((4, 2), "float32")}
        >>> with Checkpointer("tuned") as ckpt:
        ...     handle = ckpt.save(1, adapter)
        >>> folder = export_adapter("tuned", "out", config_from="hf-model", lora_alpha=4)
    """
    checkpoint = locate(checkpoint, storage_options=storage_options, store=store)
    out, dtype = checkpoint.locate(out), float_dtype(dtype)
    step = TrainedStep(
        checkpoint,
        out,
        config_from,
        base=base,
        rules=rules,
        adapter=adapter,
        weights=weights,
        differing_copies=differing_copies,
    )
    if step.is_peft_folder:
        raise InvalidArgumentError(f"{step.stored.path} is a PEFT adapter already")
    if step.adapter.config and (step.goes_by_record or why_not_lora(step.adapter.config)):
        recorded = RecordedAdapter(step, lora_alpha)
        written, config = recorded.tensors, recorded.config
    else:
        written, config = _converted_adapter(TrainedModel(step, step.given), lora_alpha)
    hub = _SNAPSHOT.fullmatch(str(step.folder))
    config["base_model_name_or_path"] = f"{hub[1]}/{hub[2]}" if hub else str(step.folder)
    tensors = {
        name: TensorInfo(cast_dtype(name, info.dtype, dtype), info.shape) for name, info in written.tensors.items()
    }
    with new_folder(for_others(out), ()) as folder:
        meter = Meter(progress, sum(info.nbytes for info in tensors.values()))
        write_one_file(folder / ADAPTER_WEIGHTS, written, tensors, meter)
        (folder / ADAPTER_CONFIG).write([json.dumps(config, indent=2).encode() + b"\n"])
    return out.public


def _converted_adapter(trained: TrainedModel, lora_alpha: float | None) -> tuple[Source, dict[str, Any]]:
    """The tensors and the config, for LoRA layers that PEFT did not make, or in a step that has no record of them."""
    weights, target = trained.weights, trained.target
    options = trained.step.lora_options(lora_alpha)
    refuse_other_adapters(weights)
    if options.trainable_token_indices:
        raise UnsupportedFormatError(f"{weights.path} has trainable_token_indices. {MERGE_INSTEAD}", file=weights.path)
    factors = {name: pair for name, pair in adapters(weights).items() if not trained.table.is_skipped(pair[0])}
    if not factors:
        raise MismatchError(f"{weights.path} has no LoRA adapters: no names have lora_a and lora_b", file=weights.path)
    original = target.as_model_sees(ModelNames(dict.fromkeys([*weights.tensors, *factors]), is_at_hand=False), weights)
    ranks = {name: _rank(trained, original, options, name, pair) for name, pair in factors.items()}
    alphas = options.alphas({trained.known_as[name]: rank for name, rank in ranks.items()})

    links = {} if target.is_own else {link.name: link for link in trained.table.links if not link.rule.copy}
    layers = {name: _layers(links.get(name), name, weights.path) for name in factors}
    magnitudes = [magnitude_of(name) for name in factors if magnitude_of(name) in weights.tensors]
    if magnitudes and (links or len(magnitudes) < len(factors)):
        raise UnsupportedFormatError(f"PEFT has no form for {some_of(magnitudes, 3)}. {MERGE_INSTEAD}")
    whole = changed_modules(trained, original, factors, links)
    chosen = [unchanged(factor, factor) for name in factors if name not in links for factor in factors[name]]
    chosen += (unchanged(name, name) for name in magnitudes)
    chosen += factor_links(links.values(), lambda link: link.name in factors)
    chosen += (replace(links[name], tied_to=None) if name in links else unchanged(name, name) for name in whole)
    converted = ToHuggingFace(weights, trained.table, chosen)
    if derived := [name.partition(DERIVED)[0] for name in converted.tensors if DERIVED in name]:
        raise UnsupportedFormatError(f"an adapter cannot replace {some_of(derived, 3)}. {MERGE_INSTEAD}")
    known = _names_in_peft(trained, [*converted.tensors, *(f"{one}.weight" for own in layers.values() for one in own)])
    source = Aliased(converted, {known[name]: name for name in converted.tensors})

    settings = {
        module_of(known[f"{layer}.weight"]): (ranks[name], alphas[trained.known_as[name]])
        for name in factors
        for layer in layers[name]
    }
    written = Aliased(source, {_peft_name(name, settings): name for name in sorted(source.tensors)})
    recorded = trained.step.lora_config()
    config = _config(settings, options, recorded) | {"use_dora": bool(magnitudes)}
    has_new_head = original and not original.tensors.keys() >= set(whole)
    is_causal = re.search("ForCausalLM|LMHeadModel", str(target.config.get("architectures"))) and not has_new_head
    config["task_type"] = recorded.get("task_type", "CAUSAL_LM" if is_causal else None)
    config["fan_in_fan_out"] = any(is_transposed(name, options, target.config) for name in factors)
    others = [name for name in source.tensors if not adapted_weight(name)]
    # A checkpoint without its base has such a bias, but not the rest of its module, which PEFT would ask for.
    trains_biases = recorded.get("bias") == "all"
    modules = {module_of(name) for name in others if not (trains_biases and name.endswith(".bias"))}
    config["modules_to_save"] = sorted(modules - settings.keys()) or None
    config["bias"] = "all" if trains_biases else "lora_only" if modules & settings.keys() else "none"
    return written, config


def _rank(
    trained: TrainedModel, original: FromHuggingFace | None, options: LoraOptions, name: str, pair: tuple[str, str]
) -> int:
    """Also checks that the factors fit the weight that PEFT will add them to."""
    path, tensors, is_embedding = trained.weights.path, trained.weights.tensors, pair[0].endswith("embedding_b")
    # transformers keeps a layer's experts in one tensor, so PEFT finds no layer for an adapter of one.
    if (
        not pair[0].endswith(tuple(_PEFT_ENDINGS))
        or ".experts." in name
        or (EMBEDDING.search(name) and not is_embedding)
    ):
        raise UnsupportedFormatError(f"PEFT has no form for the adapter of {name!r}. {MERGE_INSTEAD}", file=path)
    if lacking := [factor for factor in pair if factor not in tensors]:
        raise MismatchError(f"{path} has an adapter for {name!r}, but lacks {lacking[0]!r}", file=path, tensor=name)
    left, right = (tensors[factor].plain_shape for factor in pair)
    weight = (original.tensors if original else tensors).get(name)
    if weight is None and original:
        raise MismatchError(
            f"{path} has an adapter for {name!r}, which the model in {trained.target.folder} lacks. Pass the folder of "
            "the model that was trained.",
            file=path,
            tensor=name,
        )
    product = left[:1] + right[1:]
    if is_embedding or is_transposed(name, options, trained.target.config):
        product = product[::-1]
    if len(left) < 2 or left[1:2] != right[:1] or not left[1] or (weight and weight.plain_shape != product):
        shape = f" {weight.plain_shape}" if weight else ""
        raise MismatchError(f"{pair[0]!r} {left} times {pair[1]!r} {right} is not {name!r}{shape}", tensor=name)
    return left[1]


def _layers(link: Link | None, weight: str, path: object) -> list[str]:
    """The Hugging Face layers that one of the model's stands for."""
    if link and not any(factor_links([link], lambda _: True)):
        raise UnsupportedFormatError(f"PEFT has no form for the adapter of {weight!r}. {MERGE_INSTEAD}", file=path)
    return [module_of(name) for name in (link.hf[0] if link else [weight])]


def _names_in_peft(trained: TrainedModel, names: list[str]) -> dict[str, str]:
    if not trained.target.is_own:
        return {name: trained.table.name_in_memory(name) for name in names}
    if any(name.startswith(PEFT_PREFIX) for name in trained.stored.tensors):
        return {name: name for name in names}
    if split := split_in_memory(names, trained.target.config):
        message = f"transformers splits the layer of {split[0]!r} in two, so PEFT would not find it. {MERGE_INSTEAD}"
        raise UnsupportedFormatError(message, file=trained.stored.path)
    return in_memory(names, trained.weights.tensors, trained.target.config)


def _peft_name(name: str, adapted: Collection[str]) -> str:
    module, ending = module_of(name), name.removeprefix(module_of(name))
    within = _PEFT_ENDINGS.get(ending) or (f".base_layer{ending}" if module in adapted else ending)
    return f"{PEFT_PREFIX}{module}{within}"


def _config(
    settings: Mapping[str, tuple[int, float]], options: LoraOptions, recorded: Mapping[str, Any]
) -> dict[str, Any]:
    """`settings` has each layer's rank and alpha."""
    rank, alpha = Counter(settings.values()).most_common(1)[0][0]
    return {
        "peft_type": "LORA",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if float(alpha).is_integer() else alpha,
        "use_rslora": bool(options.use_rslora),
        "lora_dropout": recorded.get("lora_dropout") or 0.0,
        "target_modules": sorted(settings),
        "rank_pattern": {re.escape(layer): own for layer, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {re.escape(layer): own for layer, (_, own) in settings.items() if own != alpha},
    }
