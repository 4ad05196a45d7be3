"""The library's advice names Python's arguments. Users of a callback or of `mfckpt` know them by other names."""

import re
from collections.abc import Mapping

CALLBACK_NAMES = {
    "cast=True": "load_cast=True",
    "strict=False": "load_strict=False",
    "weights_only=True": "no_load_optim=True",
    "exclude=": "load_exclude=",
    "pass rename=lambda": "first rewrite it with offline.reshard and rename=lambda",  # `load_rename` takes no function
    "rename=": "load_rename=",
    "`exclude`": "`load_exclude`",
    "`rename`": "`load_rename`",
    "`base`": "`base_load_path`",
    "Call resume() first": "Set auto_resume=True",
}

COMMAND_NAMES = {
    "lora_alpha has an effect only with merge_lora": "--lora-alpha has an effect only with --merge-lora",
    "pass merge_lora": "pass --merge-lora",
    "with export_adapter": "with `mfckpt export-adapter`",
    "pass lora_alpha": "pass --lora-alpha",
    "lora_alpha must": "--lora-alpha must",
    "max_shard_bytes must": "--max-shard-size must",
    "`base`": "--base",
    "`with_base`": "--with-base",
    "`include`": "--include",
    "`exclude`": "--exclude",
    "`rename`": "--rename",
    "`rules`": "--rules",
    "`last`": "--last",
    "`steps`": "--step",
    "`weights`": "--weights",
    "`follow`": "--follow",
    "`timeout`": "--timeout",
    "`with_optimizer`": "--with-optimizer",
    'differing_copies="first"': "--differing-copies first",
    "pass overwrite=True": "pass --overwrite",
}


def reworded(message: str, names: Mapping[str, str]) -> str:
    """Only after a space or a bracket, which leaves paths and longer names alone."""
    return re.sub(rf"(?<![^ (])(?:{'|'.join(map(re.escape, names))})", lambda found: names[found[0]], message)
