"""From any checkpoint to a folder that transformers loads."""

from mindformers_ckpt.arguments import check_flags, whole_number
from mindformers_ckpt.convert.casting import cast_dtype, float_dtype
from mindformers_ckpt.convert.exporting import ToHuggingFace
from mindformers_ckpt.convert.lora import MergedLora, adapters
from mindformers_ckpt.convert.own_names import UNCHANGED, fitted_rules
from mindformers_ckpt.convert.recorded import laid_over, recorded_names, recorded_rules
from mindformers_ckpt.convert.renaming import Renamed
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.convert.table import Table
from mindformers_ckpt.convert.target_model import TargetModel
from mindformers_ckpt.errors import CheckpointNotFoundError, InvalidArgumentError, MismatchError, some_of
from mindformers_ckpt.formats.huggingface import CONFIG, read_config
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.offline.hf_adapters import (
    check_base_is_used,
    find_lora_options,
    open_with_base,
    untrained_aliases,
)
from mindformers_ckpt.offline.hf_files import copy_assets, updated_config, write_weights
from mindformers_ckpt.offline.output import check_output, folders_of, for_others, new_folder
from mindformers_ckpt.offline.streaming import OnProgress
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions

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
        checkpoint: A step, or a root for its latest.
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
    out, config_from = checkpoint.locate(out), checkpoint.locate(config_from)
    dtype, conversion = float_dtype(dtype), checked_conversion(rules)
    max_shard_bytes = whole_number("max_shard_bytes", max_shard_bytes, least=1)
    check_flags(merge_lora=merge_lora)
    if lora_alpha is not None and not merge_lora:
        raise InvalidArgumentError("lora_alpha has an effect only with merge_lora")
    if not (config_from / CONFIG).exists():
        raise CheckpointNotFoundError(
            f"{config_from} has no {CONFIG}; give the folder of the model that was trained", file=config_from
        )
    check_output(out, [checkpoint, config_from])

    config = read_config(config_from)
    stored = open_with_base(checkpoint, None if base is None else checkpoint.locate(base), conversion)
    check_output(out, folders_of(stored))
    if base is not None:
        check_base_is_used(stored)
    given, conversion = conversion, laid_over(recorded_rules(stored), conversion)
    folder_names = TargetModel(config_from, config, UNCHANGED).stored_names
    conversion = fitted_rules(conversion, config_from / CONFIG, config, folder_names, stored.tensors.__contains__)
    target = TargetModel(config_from, config, conversion)
    table = target.table if given.skip else target.table_that_skips_only_surplus(stored.tensors)
    stored.check_files(optimizer=False)
    _check_adapters(stored, table, merge_lora)
    weights = MergedLora(stored, find_lora_options(stored, lora_alpha)) if merge_lora else stored
    original_names = {new: old for new, old in recorded_names(stored).items() if not target.knows(new)}
    source = ToHuggingFace(Renamed(weights, original_names, stored.spare), table)
    tensors = {
        name: TensorInfo(cast_dtype(name, info.dtype, dtype), info.shape) for name, info in source.tensors.items()
    }
    if not tensors:
        raise MismatchError(f"the rules leave nothing of {stored.path} to export", file=stored.path)
    target.check(stored.location, tensors)
    merged = [original_names.get(name, name) for name in adapters(stored)] if merge_lora else []
    source.check_ties(untrained_aliases(stored).difference(original_names.values()), merged)

    new_config = updated_config({**config, **conversion.config}, tensors)
    with new_folder(for_others(out), ()) as folder:
        copy_assets(config_from, folder, None if new_config == config else new_config)
        write_weights(folder, source, tensors, max_shard_bytes, progress)
    return out.public


def _check_adapters(source: Source, table: Table, merge_lora: bool) -> None:
    factors = [name for pair in adapters(source).values() for name in pair]
    if merge_lora and not factors:
        raise MismatchError(
            f"{source.path} has no LoRA adapters to merge: no names end in lora_a and lora_b", file=source.path
        )
    if not merge_lora and (unmerged := [name for name in factors if not table.mentions(name)]):
        raise MismatchError(
            f"{source.path} has the LoRA adapters {some_of(unmerged)}; pass merge_lora to add them in", file=source.path
        )
