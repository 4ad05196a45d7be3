"""From any checkpoint to a folder that transformers loads."""

import logging

from mindformers_ckpt.arguments import check_flags, whole_number
from mindformers_ckpt.convert.casting import cast_dtype, float_dtype
from mindformers_ckpt.convert.exporting import ToHuggingFace
from mindformers_ckpt.convert.lora import MergedLora, adapters
from mindformers_ckpt.convert.recorded import recorded_unused
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.tables.forms import stored_form
from mindformers_ckpt.convert.tables.model_config import with_values
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import ADAPTER_CONFIG
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.offline.hf_adapters import find_lora_options
from mindformers_ckpt.offline.hf_files import copy_assets, updated_config, write_weights
from mindformers_ckpt.offline.output import for_others, new_folder
from mindformers_ckpt.offline.streaming import OnProgress
from mindformers_ckpt.offline.trained_model import TrainedModel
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
    base: PathLike | None = None,
    rules: Conversion | None = None,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
    store: Store | None = None,
) -> PublicPath:
    """Write a step's weights as a Hugging Face folder, which appears whole or not at all, and return its path.

    Args:
        checkpoint: A step, a root for its latest, or a PEFT adapter's folder.
        out: A new or empty folder.
        config_from: The folder of the model that was trained. Its config and tokenizer are copied.
        dtype: The float type to write, if not the stored one.
        max_shard_bytes: The largest size of one file.
        merge_lora, lora_alpha: Merge adapters into their weights, by the recorded scale or this one.
        base: Where the base of a trainable-only step is now.
        rules: Changes to the family's table, or to the rules that the weights were imported by.
        progress: Is called with the bytes done and their total.

    Raises:
        MismatchError: The weights do not fit the model in `config_from`.

    Example:
        >>> folder = export_hf("saved", "out", config_from="hf-model", rules=load_rules("rules.yaml"))
    """
    checkpoint = locate(checkpoint, storage_options=storage_options, store=store)
    out, dtype = checkpoint.locate(out), float_dtype(dtype)
    max_shard_bytes = whole_number("max_shard_bytes", max_shard_bytes, least=1)
    check_flags(merge_lora=merge_lora)
    if lora_alpha is not None and not merge_lora:
        raise InvalidArgumentError("lora_alpha has an effect only with merge_lora")
    trained = TrainedModel(checkpoint, out, config_from, base, rules)
    stored, target = trained.stored, trained.target
    weights: Source = trained.weights
    _check_adapters(trained, merge_lora, lora_alpha)
    merged = list(adapters(weights)) if merge_lora else []
    if merged:
        weights = MergedLora(weights, find_lora_options(stored, lora_alpha), target.config, trained.known_as)
    source = ToHuggingFace(weights, trained.table, target.links_for(weights, trained.table))
    if not source.tensors:
        raise MismatchError(f"the rules leave nothing of {stored.path} to export", file=stored.path)
    unused = target.check(source, recorded_unused(stored))
    source.check_ties(trained.untrained_repeats(), merged)

    written = stored_form(source, trained.table, target.weights)
    if unused and target.weights:
        logger.warning("The model had no %s, so they are copied from %s", some_of(unused, 3), target.folder)
        written = LayeredSource(written, Aliased(target.weights, {name: name for name in unused}))
    written = target.with_own_prefix(written)
    tensors = {
        name: TensorInfo(cast_dtype(name, info.dtype, dtype), info.shape) for name, info in written.tensors.items()
    }
    new_config = updated_config(with_values(target.config, trained.table.conversion.config), tensors)
    with new_folder(for_others(out), ()) as folder:
        copy_assets(target.folder, folder, None if new_config == target.config else new_config)
        write_weights(folder, written, tensors, max_shard_bytes, progress)
    return out.public


def _check_adapters(trained: TrainedModel, merge_lora: bool, lora_alpha: float | None) -> None:
    path, factors = trained.stored.path, [name for pair in adapters(trained.weights).values() for name in pair]
    if trained.is_peft_folder and lora_alpha is not None:
        raise InvalidArgumentError(f"{path} has its scale in {ADAPTER_CONFIG}, so lora_alpha would have no effect")
    if trained.is_peft_folder and not merge_lora:
        raise MismatchError(f"{path} is a PEFT adapter; pass merge_lora to add it to its base", file=path)
    if merge_lora and not factors and not trained.is_peft_folder:
        raise MismatchError(f"{path} has no LoRA adapters to merge: no names have lora_a and lora_b", file=path)
    if not merge_lora and (unmerged := [name for name in factors if not trained.is_dealt_with(name)]):
        raise MismatchError(
            f"{path} has the LoRA adapters {some_of(unmerged)}; pass merge_lora to add them in, or write them alone "
            "with export_adapter",
            file=path,
        )
