"""From any checkpoint to a folder that transformers loads."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mindformers_ckpt.arguments import check_flags, whole_number
from mindformers_ckpt.convert.adapters.lora import adapters, merged_adapters
from mindformers_ckpt.convert.adapters.options import refuse_unmergeable
from mindformers_ckpt.convert.casting import cast_dtype, float_dtype
from mindformers_ckpt.convert.exporting import ToHuggingFace
from mindformers_ckpt.convert.naming.own_config import corrected
from mindformers_ckpt.convert.naming.ties import TIE_KEY, untied
from mindformers_ckpt.convert.recorded import laid_over, recorded_unused
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.tables.forms import stored_form
from mindformers_ckpt.convert.tables.model_config import text_values, with_values
from mindformers_ckpt.convert.wrappers import adapted_weight
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import ADAPTER_CONFIG
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import DifferingCopies, Source, TensorInfo
from mindformers_ckpt.offline.hf_assets import copy_assets
from mindformers_ckpt.offline.hf_files import updated_config, write_weights
from mindformers_ckpt.offline.output import for_others, new_folder
from mindformers_ckpt.offline.recorded_model import RecordedModel
from mindformers_ckpt.offline.streaming import OnProgress
from mindformers_ckpt.offline.trained_model import TrainedModel
from mindformers_ckpt.offline.trained_step import TrainedStep
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions

logger = logging.getLogger("mindformers_ckpt")

DEFAULT_SHARD_BYTES = 5_000_000_000


def export_hf(
    checkpoint: PathLike,
    out: PathLike,
    *,
    config_from: PathLike,
    dtype: str | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    merge_lora: bool = False,
    lora_alpha: float | None = None,
    adapter: str | None = None,
    weights: str | None = None,
    differing_copies: DifferingCopies = "refuse",
    base: PathLike | None = None,
    rules: Conversion | None = None,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
    store: Store | None = None,
) -> PublicPath:
    """Write a checkpoint's weights as a Hugging Face folder, which appears whole or not at all, and return its path.

    The model's weights are exported, not the optimizer's fp32 masters. The folder's permissions follow the umask.
    `config.json` gets the dtype of the weights, and loses the keys that describe the old files and their quantisation.

    The checkpoint of a `transformers` model records its config, names and ties, and the export follows that record:

    - A new head is exported with the model's own `architectures`. A part of the folder that `load_hf_checkpoint` left
      unused is copied back, if the rest fits the folder.
    - A head that no longer equals its tied embedding is stored too, and `tie_word_embeddings` becomes false. An
      encoder-decoder keeps that key, which also scales its output.
    - Layers that `transformers` renames, stacks, splits or transposes get the folder's form. A tensor that is
      rearranged in any other way keeps its name in memory, and is refused if `transformers` 5 would not read that.
    - A model within a module of your own is exported alone. Name the module's other tensors in `Conversion.skip`.
    - Layers that were replaced or removed by hand are refused if the weights in `config_from` show it. Give the new
      sizes in `Conversion.config`.

    Any other checkpoint is checked against its family's table and the weights in `config_from`. It must have each of
    those in the same shape, unless `skip` names it. A further tensor is exported only if a rule, or a `keep` pattern
    other than "*", names it. Those weights are not consulted if they are absent or unreadable, or if
    `Conversion.config` changes the model's sizes. With neither weights nor a table, the export goes ahead with a
    warning, and only if the model was imported from a Hugging Face folder or `rules` are given.

    Args:
        checkpoint: A checkpoint, a checkpoint directory for its latest healthy one, or a PEFT adapter's folder.
        out: A folder that is new or empty.
        config_from: The folder of the model that was trained. Its config, tokenizer, templates, code and licence are
            copied, with the sub-folders that the model needs, such as those that `modules.json` names. Other
            sub-folders and `trainer_state.json` are left out.
        dtype: Write floats as "bf16", "fp16" or "fp32". A router's fp32 weight and bias stay as they are, and a value
            that is too large for fp16 is an error. By default all stay as stored.
        max_shard_bytes: The most tensor data in one file, 5 GB by default. A larger tensor gets a file to itself.
        merge_lora: Add each adapter to its weight, in fp32, and round the sum to the weight's dtype or to `dtype`. If
            PEFT has changed only one of a tied embedding and head, they are untied.
        lora_alpha: The alpha to merge with, in place of the recorded one.
        adapter: The name of the PEFT adapter to take, in place of those that were active.
        weights: A key of `extra`, such as "ema", whose copy of the weights is exported in their place.
        differing_copies: With "first", take the lowest rank's copy of a tensor whose saved copies differ between ranks.
        base: Where the base of a trainable-only checkpoint is now. It is refused for a full one. An adapter that
            MindFormers saved knows its base by file times, so it needs this once the base has been copied or added to,
            and then takes it on trust. A PEFT run in Transformers' Trainer records no base, so its default is
            `config_from`.
        rules: Changes to the family's table, or to the rules that the weights were imported by.
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.
        store: A store of your own, in which the paths are keys.

    Raises:
        MismatchError: The weights do not fit the model in `config_from`, or tied tensors differ.
        DamagedCheckpointError: The checkpoint is damaged.

    Example:
        >>> folder = export_hf("saved", "out", config_from="hf-model", rules=load_rules("rules.yaml"))
    """
    checkpoint = locate(checkpoint, storage_options=storage_options, store=store)
    out, dtype = checkpoint.locate(out), float_dtype(dtype)
    max_shard_bytes = whole_number("max_shard_bytes", max_shard_bytes, least=1)
    check_flags(merge_lora=merge_lora)
    if lora_alpha is not None and not merge_lora:
        raise InvalidArgumentError("lora_alpha has an effect only with merge_lora")
    step = TrainedStep(
        checkpoint,
        out,
        config_from,
        base=base,
        rules=rules,
        adapter=adapter,
        weights=weights,
        differing_copies=differing_copies,
        needs_base=merge_lora,
    )
    written, config = _model_to_write(step, merge_lora, lora_alpha)
    if not written.tensors:
        raise MismatchError(f"the rules leave nothing of {step.stored.path} to export", file=step.stored.path)
    tensors = {
        name: TensorInfo(cast_dtype(name, info.dtype, dtype), info.shape) for name, info in written.tensors.items()
    }
    config = updated_config(config, tensors)
    if text_values(config).get("vocab_size") != text_values(step.config).get("vocab_size"):
        logger.warning("The model's vocabulary is not that of %s, so save its tokenizer to %s", step.folder, out)
    with new_folder(for_others(out), ()) as folder:
        copy_assets(step.folder, folder, None if config == step.config else config)
        write_weights(folder, written, tensors, max_shard_bytes, progress)
    return out.public


def _model_to_write(step: TrainedStep, merge_lora: bool, lora_alpha: float | None) -> tuple[Source, dict[str, Any]]:
    """The tensors and the config."""
    if config := step.adapter.config:  # the record says which parameters are meant
        refuse_unmergeable(
            step.stored.location, config | {"target_parameters": None} if step.goes_by_record else config
        )
    if not step.goes_by_record:
        return _fitted_to_folder(step, merge_lora, lora_alpha)
    assert step.record
    # A model that is a part of its folder's, or of a larger module, goes back into that folder's model if it fits.
    if recorded_unused(step.stored) or step.record.prefix:
        with suppress(MismatchError, UnsupportedFormatError):
            return _fitted_to_folder(step, merge_lora, lora_alpha)
    model = RecordedModel(step)
    _check_adapters(step, [name for name in model.weights.tensors if adapted_weight(name)], merge_lora)
    return model.export(lora_alpha)


def _fitted_to_folder(step: TrainedStep, merge_lora: bool, lora_alpha: float | None) -> tuple[Source, dict[str, Any]]:
    if step.is_peft_folder and lora_alpha is not None:
        raise InvalidArgumentError(
            f"{step.stored.path} has its scale in {ADAPTER_CONFIG}, so lora_alpha would have no effect"
        )
    trained = TrainedModel(step, laid_over(Conversion(config=step.implied), step.given))
    target = trained.target
    weights: Source = trained.weights
    factors = [name for pair in adapters(weights).values() for name in pair]
    _check_adapters(step, [name for name in factors if merge_lora or not trained.is_dealt_with(name)], merge_lora)
    merged = list(adapters(weights)) if merge_lora else []
    if merged:
        weights = merged_adapters(weights, step.lora_options(lora_alpha), target.config, trained.known_as)
    source = ToHuggingFace(weights, trained.table, target.links_for(weights, trained.table))
    if not source.tensors:
        return source, step.config
    unused = target.check(source, recorded_unused(step.stored))
    source.check_ties(trained.untrained_repeats(), merged)

    written = stored_form(source, trained.table, target.weights)
    if unused and target.weights:
        logger.warning("The model had no %s, so they are copied from %s", some_of(unused, 3), target.folder)
        written = LayeredSource(written, Aliased(target.weights, {name: name for name in unused}))
    return target.with_own_prefix(written), _fitted_config(step, trained.table.conversion.config)


def _fitted_config(step: TrainedStep, values: Mapping[str, Any]) -> dict[str, Any]:
    """The folder's config, with what the trained model had otherwise, and with the `values` of the rules."""
    config, model = step.config, step.record and step.record.architecture
    if model and model.config.get("model_type") == config.get("model_type"):
        config = corrected(config, model, left_alone=[TIE_KEY]).values
    if TIE_KEY in step.implied and TIE_KEY not in step.given.config:
        config, values = untied(config), {key: value for key, value in values.items() if key != TIE_KEY}
    return with_values(config, values)


def _check_adapters(step: TrainedStep, factors: list[str], merge_lora: bool) -> None:
    path = step.stored.path
    if step.is_peft_folder and not merge_lora:
        raise MismatchError(f"{path} is a PEFT adapter; pass merge_lora to add it to its base", file=path)
    if merge_lora and not factors and not step.is_peft_folder:
        raise MismatchError(f"{path} has no LoRA adapters to merge: no names have lora_a and lora_b", file=path)
    if factors and not merge_lora:
        raise MismatchError(
            f"{path} has the LoRA adapters {some_of(factors)}; pass merge_lora to add them in, or write them alone "
            "with export_adapter",
            file=path,
        )
