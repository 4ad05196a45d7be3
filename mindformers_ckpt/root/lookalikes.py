"""Recognising checkpoints that are not steps of a root, so that a job never starts from scratch beside one."""

import re
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.mindspore.files import SAFETENSORS, is_tensor_file
from mindformers_ckpt.formats.mindspore.saves import numbered, rank_of, saved_files
from mindformers_ckpt.formats.mindspore.strategy import is_strategy_file
from mindformers_ckpt.formats.pytorch.opening import checkpoint_of
from mindformers_ckpt.store.interface import DeniedError, NotFoundError
from mindformers_ckpt.store.location import Location

_DEEPEST = 4
_MOST_FOLDERS = 2000

_STATE = r"(ckpt|checkpoint|model|weight|optim|state|param|step|epoch|iter)"
_FILE = re.compile(
    r".*\.(ckpt|safetensors|pt|pth|distcp|gguf|mindir|onnx|h5|keras|pdparams|pdopt|nemo|msgpack)(\.\w+)?"
    rf"|.*{_STATE}.*\.(bin|pkl|pickle|npy|npz|index|tar|tgz|gz|zip|zst)"
    r"|\.metadata|_checkpoint_metadata|latest_checkpointed_iteration\.txt|.*\.data-\d+-of-\d+",
    re.IGNORECASE,
)
_STEP_FOLDER = re.compile(r"(kept_\d+_)?(iteration|iter|checkpoint|ckpt|(global_)?step)[-_]?\d+\b.*", re.IGNORECASE)
_BASE_COPY = re.compile(r"(mindformers_)?base_[0-9a-f]{16}")
_LOG = re.compile(r".*\.(log|txt|jsonl|csv|png)(\.\w+)*|events\.out\..*", re.IGNORECASE)


def find_lookalike(root: Location, ignored: Collection[Location] = ()) -> Location | None:
    """Something under a folder with no step of ours that looks like a checkpoint. Logs and configs do not."""
    if is_tensor_file(root.name) and (info := root.stat()) and not info.is_folder:
        return root  # in a bucket, nothing else stops a job from saving "into" a file
    # One rank's file stands for those of all the ranks.
    skipped = {(_job_of(path) or path).resolve() for path in ignored}
    waiting, strategy_file = deque([(root, 0)]), None
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            break
        folder, depth = waiting.popleft()
        with suppress(NotFoundError, DeniedError):
            for name in sorted(folder.list()):
                path = folder / name
                if name == paths.WORK or _BASE_COPY.fullmatch(name) or (_LOG.fullmatch(name) and name != paths.TRACKER):
                    continue
                if not path.is_folder():
                    looks_alike = _FILE.fullmatch(name) or (depth and _STEP_FOLDER.fullmatch(folder.name))
                    if looks_alike and path.resolve() not in skipped:
                        if not is_strategy_file(name):
                            return path
                        strategy_file = path  # it is better to name the checkpoint that this belongs to
                elif depth < _DEEPEST and path.resolve() not in skipped:
                    waiting.append((path, depth + 1))
    return strategy_file


def readable_part(lookalike: Location) -> Location | None:
    """The path to give to a load, if the file is of a kind that can be read."""
    if paths.any_step_of(lookalike.parent.name) is not None or lookalike.name == paths.TRACKER:
        return lookalike.parent
    if found := checkpoint_of(lookalike):
        return found
    if not saved_files([lookalike.name]):
        return None
    is_one_of_many = lookalike.name.lower().endswith(SAFETENSORS) or numbered(lookalike.name)
    return _job_of(lookalike) or (lookalike.parent if is_one_of_many else lookalike)


def _job_of(path: Location) -> Location | None:
    """The folder that holds the rank folders, for one of them or a file in one."""
    return next((folder.parent for folder in (path, path.parent) if rank_of(folder.name) is not None), None)
