"""The names of everything in a root."""

import re
from collections.abc import Collection
from typing import Literal

from mindformers_ckpt.arguments import LARGEST_NUMBER
from mindformers_ckpt.errors import InvalidArgumentError

TRACKER = "latest_checkpointed_iteration.txt"
WORK = ".mindformers_ckpt"  # locks, saves under way and trash: nothing in it is a checkpoint
BRANCH = ".branch.json"
LOCAL_RECORD = ".local.json"  # says which steps in the hosts' local folders carry this root on
LOCAL_NOTICE = "local_steps.txt"  # while a run has only local steps; not hidden, so that `rm ROOT/*` takes it
REPLACED = ".replaced-"  # before the name of a step that is being saved again
TRASH = ".trash-"  # in the work folder, or in the root if a full disk has no room for that folder
SUMMARIES = ".summaries"  # a cache, in roots with many steps
HOLDS = ".holds"  # the pins that were made after a save, and the holds of readers
USED_BY = "used_by"  # in a step that is the base of other roots' steps
MANIFEST = "manifest.json"
METADATA = "metadata.json"
COMMON = "common.json"
ADAPTER_CONFIG = "mindformers_adapter_config.json"
STATE_SUFFIX = ".state"

MAX_STEP = LARGEST_NUMBER
MAX_PREFIX_BYTES = 128

FileKind = Literal["model", "optimizer", "state", "copies"]

_STEP_FOLDER = re.compile(r"iteration_([0-9]{8}|[1-9][0-9]{8,18})")
_KEPT_FOLDER = re.compile(r"kept_[0-9]+_(.*)")


def step_folder(step: int) -> str:
    return f"iteration_{step:08d}"


def step_of(folder_name: str) -> int | None:
    match = _STEP_FOLDER.fullmatch(folder_name)
    return int(match[1]) if match else None


def kept_folder(number: int, step: int) -> str:
    """The name of a step whose own name belongs to another step of that number."""
    return f"kept_{number}_{step_folder(step)}"


def kept_step_of(folder_name: str) -> int | None:
    match = _KEPT_FOLDER.fullmatch(folder_name)
    return step_of(match[1]) if match else None


def any_step_of(folder_name: str) -> int | None:
    """The step in a folder of either kind: under its own name, or kept aside."""
    return step_of(folder_name) if kept_step_of(folder_name) is None else kept_step_of(folder_name)


def replaced_step_of(folder_name: str) -> int | None:
    """The step that a folder holds which was set aside for a replacement."""
    if (name := folder_name.removeprefix(REPLACED)) == folder_name:
        return None
    return any_step_of(name)


def check_prefix(prefix: str | None) -> None:
    if prefix is not None and not (
        isinstance(prefix, str)
        and prefix.isprintable()
        and not re.search(r"[/\\]|^\.", prefix)
        and len(prefix.encode()) <= MAX_PREFIX_BYTES
    ):
        raise InvalidArgumentError(
            f"prefix {prefix!r} must be printable text of at most {MAX_PREFIX_BYTES} bytes, "
            "with no path separator and no leading dot"
        )


def rank_file(
    kind: FileKind, prefix: str | None, rank: int, world_size: int, tag: str | None = None, part: int = 0
) -> str:
    """Where files are written in place, the `tag` keeps those of two attempts at one step apart."""
    if kind in ("state", "copies"):
        return ".".join(filter(None, (f"rank-{rank:07d}", tag, kind)))
    prefix = ".".join(filter(None, (prefix, tag, f"part{part:02d}" if part else None)))
    stem = f"{'model' if kind == 'model' else 'opt'}-{rank:07d}-{world_size:07d}.safetensors"
    return f"{prefix}-{stem}" if prefix else stem


def spare_manifest(tag: str) -> str:
    """The name of the second copy of the manifest that a step has in a bucket. No other save ever uses it."""
    return f"manifest.{tag}.json"


def spare_common(tag: str) -> str:
    return f"common.{tag}.json"


def spare_refusal(tag: str) -> str:
    """The name of a second copy of a `metadata.json` that refuses MindFormers.

    If that file is lost, MindFormers reads every safetensors file of the folder, and then fails on this one.
    """
    return f"refusal.{tag}.safetensors"


def spares(tag: str) -> set[str]:
    """The names of all second copies that a step in a bucket may have."""
    return {spare_manifest(tag), spare_common(tag), spare_refusal(tag)}


def is_spare(name: str) -> bool:
    found = re.fullmatch(r"\w+\.([0-9a-f]{16})\.\w+", name)
    return found is not None and name in spares(found[1])


def is_spare_manifest(name: str) -> bool:
    return re.fullmatch(r"manifest\.[0-9a-f]{16}\.json", name) is not None


def has_tag(name: str) -> bool:
    return is_spare(name) or (
        re.search(r"(^|\.)[0-9a-f]{16}((\.part\d+)?-(model|opt)-.*\.safetensors|\.state|\.copies)$", name) is not None
    )


def without_late_files(listing: Collection[str]) -> list[str]:
    """The names in a folder, less those that a failed save has added to a step of another program's."""
    is_ours = MANIFEST in listing or any(map(is_spare_manifest, listing))
    untagged = [] if is_ours else [name for name in listing if not has_tag(name)]
    return untagged if any(name.endswith(".safetensors") for name in untagged) else list(listing)


def is_optimizer_file(name: str) -> bool:
    return re.search(r"(^|-)opt-\d+-\d+\.safetensors$", name) is not None


def is_one_of_several(name: str) -> bool:
    match = re.search(r"(?:model|opt)-\d{7}-(\d{7})\.safetensors$", name)
    return match is not None and int(match[1]) > 1
