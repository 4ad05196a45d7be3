"""One schema for a whole file. Sections that belong to the trainer are passed over."""

import difflib
import unicodedata
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from mindformers_ckpt.config.callback_options import CheckpointOptions, LossOptions, MaxLogitsOptions
from mindformers_ckpt.config.loading import convert, read_yaml
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.errors import InvalidArgumentError, unknown_name
from mindformers_ckpt.offline.target import TargetLayout
from mindformers_ckpt.store.location import PathLike

# MindFormers refuses keys of ours in `checkpoint:`, so an entry of these types adds to that section.
CHECKPOINT_TYPES = ("CheckpointCallback", "DropIn")
OPTIONS_BY_TYPE: dict[str, type[Struct]] = {"LossCallback": LossOptions, "MaxLogitsMonitor": MaxLogitsOptions}

_LIKE_A_TYPO = 0.8
_GRAPH_MODE_KEYS = ("load_checkpoint", "remove_redundancy", "runner_config")
# One of these that has lost its indent would otherwise pass for a section of the trainer's.
_COMMON_WORDS = {"timeout", "scratch", "prefix", "threads", "jsonl_path", "tensorboard_dir"}
_SECTION_KEYS = frozenset(CheckpointOptions.__struct_fields__) - _COMMON_WORDS


class CallbackEntry(Struct, frozen=True):
    type: str
    arguments: dict[str, Any] = {}  # checked already, if the type is one of ours


class Config(Struct, frozen=True):
    """The sections of a YAML file that this library reads.

    Attributes:
        checkpoint: The arguments of `CheckpointCallback`, or None if the file has no such section.
        callbacks: The entries of `callbacks:`, each with its `type` and its `arguments`.
        target_layout: The layout for `mfckpt reshard`.
        conversion: The rules for Hugging Face weights.
    """

    checkpoint: CheckpointOptions | None = None
    callbacks: list[CallbackEntry] = []
    target_layout: TargetLayout | None = None
    conversion: Conversion | None = None


def load_config(config: PathLike | Mapping[str, Any]) -> Config:
    """Check a job's configuration, and return the sections that this library reads. No framework is imported.

    A file may have a byte-order mark, UTF-16, CRLF line ends, anchors and merge keys. Values such as `"5"`, `1e3`,
    `"True"` and `yes` are read as the number or the boolean that their key takes. A relative path in it starts from the
    working directory. These are refused:

    - an empty file, or that of a graph-mode job, which has `load_checkpoint` or `runner_config` at its top level;
    - an unknown or repeated key, a misspelt section, or a key of `checkpoint:` that has lost its indent;
    - a whole number such as `010` or `1:30`, which YAML 1.1 would read as 8 and 90, or a value with a Python tag;
    - more than 256 KiB, 32 levels of nesting, or 100,000 values once aliases are expanded.

    Args:
        config: A YAML file, or a mapping with its contents.

    Raises:
        InvalidArgumentError: The configuration is refused. The message names the file, and the key or the line.
    """
    data, source = (config, "the config") if isinstance(config, Mapping) else (read_yaml(config), str(config))
    if not isinstance(data, Mapping) or not data:
        raise InvalidArgumentError(f"{source}: expected sections such as `checkpoint:`, not {data!r:.80}")
    for name in sorted(data.keys() & _GRAPH_MODE_KEYS):
        if name not in _SECTION_KEYS or "checkpoint" not in data:
            raise InvalidArgumentError(
                f"{source}: a top-level `{name}` belongs to MindFormers' graph mode, and only its PyNative files are "
                "read. Put the settings under `checkpoint:`, with `load_path` for `load_checkpoint`"
            )
    for name in data.keys() & _SECTION_KEYS:
        raise InvalidArgumentError(f"{source}: `{name}` belongs under `checkpoint:`; indent it")
    sections = {name: value for name, value in data.items() if _is_meant_for_us(name) and value is not None}
    if "checkpoint" in data:
        sections.setdefault("checkpoint", {})  # an empty section still asks for saves
    entries = [
        _entry(entry, f"{source}, callbacks[{index}]")
        for index, entry in enumerate(convert(sections.pop("callbacks", []), list[Any], f"{source}, callbacks"))
    ]
    types = [CHECKPOINT_TYPES[0] if entry["type"] in CHECKPOINT_TYPES else entry["type"] for entry in entries]
    for name in (CHECKPOINT_TYPES[0], *OPTIONS_BY_TYPE):
        if types.count(name) > 1:
            raise InvalidArgumentError(f"{source}: `callbacks` lists {name} twice; keep one entry")
    for entry in entries:
        if entry["type"] in CHECKPOINT_TYPES and isinstance(section := sections.get("checkpoint", {}), Mapping):
            sections["checkpoint"] = {**section, **entry["arguments"]}
    sections["callbacks"] = [entry for entry in entries if entry["type"] not in CHECKPOINT_TYPES]
    return convert(sections, Config, source)


def _is_meant_for_us(name: object) -> bool:
    """A misspelt section must be an error, not a job that silently saves nothing."""
    return bool(difflib.get_close_matches(str(name).lower(), Config.__struct_fields__, 1, _LIKE_A_TYPO))


def _entry(entry: Any, source: str) -> dict[str, Any]:
    if not isinstance(entry, Mapping) or not isinstance(name := entry.get("type"), str):
        raise InvalidArgumentError(f"{source}: each entry needs a `type`, as in `- type: LossCallback`")
    arguments = {key: value for key, value in entry.items() if key not in ("type", "auto_register")}
    bare = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name))).lower()
    for known in (*CHECKPOINT_TYPES, *OPTIONS_BY_TYPE):
        if name != known and bare == known.lower():  # any other name may be a class of the user's
            raise InvalidArgumentError(f"{source}: {unknown_name('callback type', name, [known])}")
    if name == "MaxLogitsReset":
        name, arguments = "MaxLogitsMonitor", {**arguments, "enable_logging": False}
    if name in OPTIONS_BY_TYPE:
        arguments = asdict(convert(arguments, OPTIONS_BY_TYPE[name], source))
    return {"type": name, "arguments": arguments}
