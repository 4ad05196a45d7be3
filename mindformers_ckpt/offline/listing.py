"""What a root holds. Reads indexes and file names only, so "complete" does not yet mean intact."""

import time
from contextlib import suppress
from datetime import datetime, timezone
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from mindformers_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DamagedCheckpointError,
    StorageError,
    some_of,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity, is_unfinished, retry_if_pruned
from mindformers_ckpt.formats.mindspore.opening import list_saves
from mindformers_ckpt.formats.native.manifest import Summary, read_summary
from mindformers_ckpt.offline.maintenance import is_hidden, lasting_catalog
from mindformers_ckpt.offline.survey import SavedLayout, bytes_by_rank, survey, tree_bytes
from mindformers_ckpt.root import work_folder
from mindformers_ckpt.root.catalog import Catalog, Entry, is_native, is_root
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.opening import is_mindspore, list_existing, open_folder, other_trainers_steps
from mindformers_ckpt.store.location import Location, PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions

State = Literal["complete", "unfinished", "missing files", "damaged", "unreadable", "diverged"]


class StepInfo(Struct, kw_only=True):
    step: int | None
    path: PublicPath
    state: State = "complete"
    problem: str | None = None
    format: str | None = None
    time: datetime | None = None
    nbytes: int = 0
    layout: SavedLayout | None = None
    has_optimizer: bool = False
    trainable_only: bool = False
    pinned: bool = False
    held_by: list[str] = []  # the processes that are reading it, which keeps it from being pruned
    kept_aside: bool = False  # another step has taken its number's folder
    metrics: dict[str, float | None] = {}
    on_resume_path: bool = False  # the latest step, or one that a resume could fall back to


class Listing(Struct, frozen=True):
    """The result of `list_steps`. The command's `--json` prints these fields.

    Attributes:
        path: The folder that was listed.
        steps: The checkpoints in ascending order, and then the saves that are under way or were cut short. Each has a
            `step`, `path`, `state`, `time`, `nbytes`, `metrics`, `pinned` and `held_by`, among others.
        resume: The one that a resume would take, if any.
        tracker_problem: What is wrong with the tracker, if anything.
        age_seconds: The time since `resume` was saved.
    """

    path: PublicPath
    steps: list[StepInfo]
    resume: StepInfo | None
    tracker_problem: str | None = None
    age_seconds: float | None = None


def list_steps(path: PathLike, *, storage_options: StorageOptions | None = None) -> Listing:
    """Describe each checkpoint in a directory, and say which one a resume would take. This reads no tensor data.

    For an alert, compare the result's `age_seconds` with a limit. It is None if there is no healthy checkpoint.

    Args:
        path: The checkpoint directory.
        storage_options: How to reach a bucket.

    Raises:
        CheckpointNotFoundError: The path is not a folder.

    Example:
        >>> offline.list_steps("saved").resume.step
        2
    """
    found = _list(locate(path, storage_options=storage_options))
    saved = found.resume.time if found.resume else None
    return replace(found, age_seconds=max(0.0, time.time() - saved.timestamp())) if saved else found


def _list(path: Location) -> Listing:
    listing = list_existing(path)
    if not is_root(listing) and is_mindspore(path, listing):
        return _list_mindspore_saves(path, listing)
    if not is_root(listing) and (names := other_trainers_steps(path, listing)):
        steps = [_describe(path / name, None, None) for name in reversed(names)]
        for info in steps:
            info.on_resume_path = True
        return Listing(path.public, steps, next((info for info in reversed(steps) if info.state == "complete"), None))
    if not is_root(listing) and listing and paths.WORK not in listing:
        only = _describe(path, paths.step_of(path.name), None)
        only.on_resume_path = True
        return Listing(path.public, [only], only if only.state == "complete" else None)
    return retry_if_pruned(lambda: _list_root(path))


def _list_mindspore_saves(path: Location, listing: list[str]) -> Listing:
    steps = [_describe(save, None, None) for save in list_saves(path, listing)]
    try:
        latest = steps[0].path if len(steps) == 1 else open_folder(path).path
    except CheckpointError as error:
        return Listing(path.public, steps, None, str(error))
    resume = next((info for info in steps if info.path == latest and info.state == "complete"), None)
    for info in steps:
        info.on_resume_path = info is resume
    return Listing(path.public, steps, resume)


def _list_root(path: Location) -> Listing:
    catalog = lasting_catalog(path)
    entries = sorted(catalog.all_entries, key=lambda entry: (entry.step, entry.sequence))
    described = {entry.folder: _describe_entry(entry, catalog) for entry in entries}
    steps = {folder: info for folder, info in described.items() if info}
    history = run_history(catalog)
    if any(entry.folder not in steps for entry in history.line[:1]):
        raise CheckpointPrunedError(f"the steps of {path} are pruned faster than they can be listed", file=path)
    order = [steps[entry.folder] for entry in history.resumable if entry.folder in steps]
    for info in order:
        info.on_resume_path = True
    # A resume passes over damage, but stops at a step that it is not able or allowed to read.
    first = next((info for info in order if info.state in ("complete", "unreadable")), None)
    resume = first if first and first.state == "complete" else None
    tracker_problem = None if catalog.is_empty else catalog.tracker_problem()
    return Listing(path.public, [*steps.values(), *_unfinished_saves(path)], resume, tracker_problem)


def _describe_entry(entry: Entry, catalog: Catalog) -> StepInfo | None:
    """None if a job prunes the step meanwhile."""
    identity = StepIdentity(entry.folder)
    try:
        info = _describe(entry.folder, entry.step, entry.summary)
    except CheckpointNotFoundError as error:
        info = StepInfo(step=entry.step, path=entry.folder.public, state="damaged", problem=str(error))
    if info.problem and identity.has_gone():
        return None
    info.kept_aside, info.pinned = entry.is_kept_aside, catalog.is_pinned(entry)
    info.held_by = catalog.holds.readers(entry.step, entry.summary)
    if entry.problem and info.state == "complete":
        info.state, info.problem = "damaged", str(entry.problem)
    # MindFormers writes a step in place, and moves the tracker last.
    if entry.is_foreign and info.state != "unreadable" and info.problem and entry.step > (catalog.tracked_step or -1):
        info.state = "unfinished"
    return info


def _describe(folder: Location, step: int | None, summary: Summary | None) -> StepInfo:
    info = StepInfo(step=step, path=folder.public, time=_changed(folder) or _changed(folder / paths.COMMON))
    try:
        found = survey(folder)
        summary = summary or (read_summary(folder) if is_native(found.listing) else None)
    except CheckpointNotFoundError:
        raise
    except CheckpointError as error:
        info.state = "damaged" if isinstance(error, DamagedCheckpointError) else "unreadable"
        info.problem = str(error)
        with suppress(CheckpointError):
            info.nbytes = tree_bytes(folder)
        return info
    info.format, info.layout, info.nbytes = found.format, found.layout, sum(bytes_by_rank(folder, found))
    info.has_optimizer = summary.has_optimizer if summary else any(map(paths.is_optimizer_file, found.files))
    if source := found.source:
        info.step, info.path, info.has_optimizer = source.step, source.path, source.has_optimizer
    info.trainable_only = paths.ADAPTER_CONFIG in found.listing
    # We never read MindFormers' two files of our own steps, and can do without its common.json.
    if missing := [name for name in found.missing if found.files[name].rank is not None]:
        info.state, info.problem = "missing files", f"{folder} lacks {some_of(missing, 3)}"
    if is_hidden(folder):
        info.state, info.problem = "unfinished", f"{folder} is an unfinished save, or is being removed"
    if summary:
        progress = summary.progress
        info.step = progress.step if step is None else step
        info.time = datetime.fromtimestamp(summary.created, timezone.utc)
        info.pinned, info.metrics, info.trainable_only = progress.pinned, progress.metrics, progress.base is not None
        if summary.divergence and info.state == "complete":
            info.state, info.problem = "diverged", f"{folder} has diverged: {summary.divergence}"
    return info


def _unfinished_saves(root: Location) -> list[StepInfo]:
    leftovers = work_folder.leftovers(root)
    hidden = {intent.folder for intent in work_folder.intents_among(leftovers) if is_unfinished(intent.folder)}
    dated = {path: path / "data" for path in leftovers if (path / "data").is_folder()}
    dated |= {folder: folder / paths.METADATA for folder in sorted(hidden, key=str)}
    return [
        StepInfo(step=None, path=path.public, state="unfinished", time=_changed(inner), nbytes=tree_bytes(path))
        for path, inner in dated.items()
    ]


def _changed(path: Location) -> datetime | None:
    with suppress(StorageError):
        if (info := path.stat()) and info.modified_ns:
            return datetime.fromtimestamp(info.modified_ns / 1e9, timezone.utc)
    return None
