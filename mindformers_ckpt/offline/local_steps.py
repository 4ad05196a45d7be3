"""Listing and clearing what jobs have left in this host's local folder."""

from collections import defaultdict
from typing import Literal

from msgspec import Struct

from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, RootInUseError
from mindformers_ckpt.root.catalog import read_recent
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.local_folder import LocalFolder, Part
from mindformers_ckpt.root.local_record import read_local_record
from mindformers_ckpt.root.opening import list_existing
from mindformers_ckpt.store.location import PathLike, locate

# "newer" is work that the root lacks, and "unknown" may be: the root cannot be read from here, or the job died
# before this host had heard whether the step was committed.
Status = Literal["newer", "in root", "obsolete", "diverged", "damaged", "unknown"]


class LocalStepInfo(Struct, frozen=True):
    """One local step, as far as this host has it."""

    step: int
    ranks: list[int]  # whose parts are here
    world_size: int | None
    status: Status


class LocalRun(Struct, frozen=True):
    """All that this host's local tier holds for one checkpoint directory.

    Attributes:
        folder: Where it is on this host.
        root: The checkpoint directory that it belongs to, if that is known.
        nbytes: Its size.
        in_use: Whether a job is running on it.
        steps: The local checkpoints, each with its `step`, its `status` and the `ranks` whose files are here.
        cleared: Whether `clear_local` has removed it.
    """

    folder: str
    root: str | None
    nbytes: int
    in_use: bool
    steps: list[LocalStepInfo]
    cleared: bool = False

    @property
    def holds_unsaved_work(self) -> bool:
        return any(step.status in ("newer", "unknown") for step in self.steps)


def list_local(local: PathLike) -> list[LocalRun]:
    """Say what this host's local tier holds, for each checkpoint directory.

    Args:
        local: The folder that jobs were given as `local`.

    Raises:
        CheckpointNotFoundError: The folder does not exist.

    Example:
        >>> with Checkpointer("run", local="memory") as ckpt:
        ...     handle = ckpt.save(1, stages, optimizer, local_only=True)
        >>> [step.status for step in offline.list_local("memory")[0].steps]
        ['newer']
    """
    list_existing(path := locate(local))
    return [_describe(folder) for folder in LocalFolder.all_in(path)]


def clear_local(local: PathLike, *, root: PathLike | None = None, force: bool = False) -> list[LocalRun]:
    """Remove the local checkpoints that dead jobs have left on this host, and return what there was.

    What a running job holds always stays.

    Args:
        local: The folder that jobs were given as `local`.
        root: Clear only those of this checkpoint directory.
        force: Also clear those that are newer than their directory's latest, or whose directory cannot be read.

    Raises:
        InvalidArgumentError: The folder holds nothing of `root`.
        RootInUseError: A job of `root` is running on this host.

    Example:
        >>> with Checkpointer("run", local="memory") as ckpt:
        ...     handle = ckpt.save(1, stages, optimizer, local_only=True)
        >>> [run.cleared for run in offline.clear_local("memory", force=True)]
        [True]
    """
    list_existing(path := locate(local))
    folders = LocalFolder.all_in(path)
    if root is not None:
        folders = [one for one in folders if one.root() == str(root) or one.belongs_to(locate(root))]
        if not folders:
            raise InvalidArgumentError(f"{path} holds nothing of {root}")
    runs = []
    for folder in folders:
        run = _describe(folder)
        if run.in_use and root is not None:
            raise RootInUseError(f"a job is at work in {folder.path}", file=folder.path)
        if cleared := not run.in_use and (force or not run.holds_unsaved_work):
            for part in folder.part_names():
                folder.discard(part)
            folder.path.delete()
        runs.append(LocalRun(run.folder, run.root, run.nbytes, run.in_use, run.steps, cleared))
    return runs


def _describe(folder: LocalFolder) -> LocalRun:
    by_save: dict[tuple[int, str], list[Part]] = defaultdict(list)
    for part in folder.parts():
        by_save[part.name.step, part.name.attempt].append(part)
    root, steps = folder.root(), []
    for (step, _), parts in by_save.items():
        sound = next((part for part in parts if part.summary), parts[0])
        ranks, world_size = [part.name.rank for part in parts], sound.summary.world_size if sound.summary else None
        steps.append(LocalStepInfo(step, ranks, world_size, _status(sound, folder, root)))
    return LocalRun(str(folder.path), root, folder.nbytes(), folder.is_in_use(), steps)


def _status(part: Part, folder: LocalFolder, root: str | None) -> Status:
    if part.summary is None:
        return "damaged" if part.is_damaged else "unknown"
    if part.summary.divergence:
        return "diverged"
    try:
        path = None if root is None else folder.path.locate(root)
        if path is None or not path.exists() or not folder.belongs_to(path):
            return "unknown"  # it may only not be mounted, or be reached with other settings
        history = run_history(read_recent(path), read_local_record(path), [part.summary])
    except CheckpointError:
        return "unknown"
    if not (history.local and history.record):
        return "obsolete"
    return "in root" if history.record.head.attempt == part.summary.attempt else "newer"
