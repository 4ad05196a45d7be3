"""From a path to the reader of its format."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from mindformers_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    DivergedError,
    some_of,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder, is_huggingface
from mindformers_ckpt.formats.identity import StepIdentity, is_unfinished, retry_if_pruned
from mindformers_ckpt.formats.mindformers.reader import MindFormersCheckpoint
from mindformers_ckpt.formats.mindspore import opening as mindspore_files
from mindformers_ckpt.formats.mindspore.files import is_tensor_file
from mindformers_ckpt.formats.native.manifest import identify
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.pytorch.opening import finished_steps, is_pytorch, is_saved_file, open_pytorch
from mindformers_ckpt.formats.source import FileSource
from mindformers_ckpt.root.catalog import Catalog, is_native, is_root, read_catalog, read_latest
from mindformers_ckpt.root.history import History, run_history
from mindformers_ckpt.root.lookalikes import find_lookalike, readable_part
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location


def list_existing(path: Location) -> list[str]:
    """The names in a folder. A checkpoint that is a single file lists itself, as with `ls`."""
    with suppress(NotFoundError):
        return list(path.list())
    if (is_file := _is_file(path)) and (is_tensor_file(path.name) or is_saved_file(path)):
        return [path.name]
    problem = "is not a folder, nor a .ckpt, .safetensors or torch.save file" if is_file else "does not exist"
    raise CheckpointNotFoundError(f"{path} {problem}; give a checkpoint root or one of its steps", file=path)


def is_mindspore(path: Location, listing: Sequence[str]) -> bool:
    """Whether this is one of MindSpore's own checkpoints: a file, a folder of them, or rank folders."""
    if is_native(listing) or is_pytorch(path, listing):
        return False
    if mindspore_files.is_unified(listing) or (listing == [path.name] and _is_file(path)):
        return True
    return not is_huggingface(listing) and mindspore_files.holds_mindspore_files(path, listing)


def other_checkpoint_in(folder: Location) -> Location | None:
    """If an existing folder is no root and no job has opened it, return a file in it that looks like a checkpoint."""
    listing = folder.list()
    return None if is_root(listing) or paths.WORK in listing else find_lookalike(folder)


def other_trainers_steps(path: Location, listing: Sequence[str]) -> list[str]:
    """The finished steps of a PyTorch trainer, the latest first, unless the folder is a checkpoint itself."""
    steps = finished_steps(path, listing)
    return [] if steps and (is_huggingface(listing) or is_pytorch(path, listing)) else steps


def find_step(path: Location, *, must_be_healthy: bool = False) -> Location:
    """Find a root's latest healthy step, or return `path` if it is not a root. Damage is never passed over.

    If the run has only diverged steps, the newest stands in, so that it can be examined, unless it `must_be_healthy`.
    """
    if latest := read_latest(path):
        return latest.folder
    if not is_root(listing := list_existing(path)):
        return path / next(iter(other_trainers_steps(path, listing)), ".")
    catalog = read_catalog(path)
    if catalog.has_tracker and (problem := catalog.tracker_problem()):
        raise DamagedCheckpointError(f"{problem}. Give the folder of a step, or mend it with `mfckpt rollback`.")
    history = run_history(catalog)
    step = history.head or (None if must_be_healthy else next(iter(history.diverged), None))
    if step is None:
        raise no_healthy_step(catalog, history)
    if step.problem:
        raise step.problem
    return step.folder


def no_healthy_step(catalog: Catalog, history: History) -> CheckpointError:
    """Explain why a root's run has no step to load."""
    root = catalog.root
    if history.diverged:
        newest = history.diverged[0]
        return DivergedError(
            f"{root} has no healthy step: in {newest.folder.name}, {newest.divergence}. To load that step all the "
            "same, give its own folder.",
            file=root,
        )
    if not catalog.entries:
        return CheckpointNotFoundError(f"{root} holds no finished step", file=root)
    return CheckpointNotFoundError(
        f"the current run of {root} has no step there. Step {some_of(list(catalog.entries))} is of an earlier run or "
        "branch: give its own folder, or choose it with `mfckpt rollback`.",
        file=root,
    )


def open_step(path: Location) -> FileSource:
    """Open a step, or a root's latest healthy one, as it is stored."""
    return retry_if_pruned(partial(_open_step_once, path))


def _open_step_once(path: Location) -> FileSource:
    # Thousands of ranks open one step at once, and none needs to list a step of ours.
    if paths.step_of(path.name) is not None:
        identity, text = identify(path)
        if identity.has_manifest:
            with identity.unless_pruned():
                return NativeCheckpoint(path, text)
    folder = find_step(path, must_be_healthy=True)
    identity = StepIdentity(folder)
    if folder == path:
        list_existing(folder)  # a path that never was is not a pruned step
        _refuse_unfinished(folder)
    with identity.unless_pruned():
        return open_folder(folder)


def open_folder(folder: Location) -> FileSource:
    """One step, as it is stored."""
    if paths.MANIFEST not in (listing := list_existing(folder)):
        _refuse_unfinished(folder)
        if paths.any_step_of(folder.name) is not None:
            listing = paths.without_late_files(listing)
    if is_native(listing):
        return NativeCheckpoint(folder)
    if is_pytorch(folder, listing):
        return open_pytorch(folder, listing)
    if is_mindspore(folder, listing):
        return mindspore_files.open_file(folder) if _is_file(folder) else mindspore_files.open_folder(folder, listing)
    if is_huggingface(listing):
        return HuggingFaceFolder(folder, listing)
    if paths.METADATA in listing or any(name.endswith(".safetensors") for name in listing):
        return MindFormersCheckpoint(folder, listing)
    if paths.step_of(folder.name) is not None:
        raise DamagedCheckpointError(f"{folder} holds no tensor files", file=folder)
    if "snapshots" in listing and "blobs" in listing:
        raise CheckpointNotFoundError(
            f"{folder} is a Hugging Face cache; give one of the folders in its `snapshots`", file=folder
        )
    inner = (lookalike := find_lookalike(folder)) and readable_part(lookalike)
    advice = f". It may be {inner} that you mean" if inner and inner != folder else ""
    raise CheckpointNotFoundError(
        f"{folder} holds no checkpoint: no steps, and no safetensors or .ckpt files{advice}", file=folder
    )


def _is_file(path: Location) -> bool:
    return (info := path.stat()) is not None and not info.is_folder


def _refuse_unfinished(folder: Location) -> None:
    if is_unfinished(folder) and not (folder / paths.MANIFEST).exists():
        raise CheckpointNotFoundError(f"{folder} is an unfinished save, or is being removed", file=folder)
