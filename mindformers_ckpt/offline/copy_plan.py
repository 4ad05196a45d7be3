"""Which steps a copy takes, in which order, and to which root."""

from contextlib import suppress
from typing import NamedTuple

from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    DivergedError,
    InvalidArgumentError,
    some_of,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.mindformers.adapter_record import read_adapter_record
from mindformers_ckpt.formats.mindformers.reader import MindFormersCheckpoint
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.offline.maintenance import lasting_catalog
from mindformers_ckpt.root.catalog import Catalog, Entry, is_root
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.opening import list_existing, no_healthy_step, open_step, other_checkpoint_in
from mindformers_ckpt.store.location import Location


class CopyPlan(NamedTuple):
    """What the source holds now."""

    catalog: Catalog  # of the source, or of the root around it
    steps: list[Entry]  # those that a resume would want most come first
    heads: list[Entry]  # the first of these that arrives is the one for the target's tracker
    is_one_step: bool
    notes: list[str]

    @property
    def bases(self) -> set[str]:
        """The identities of the bases that the steps rest on."""
        found = set()
        for entry in self.steps:
            if entry.summary and entry.summary.progress.base:
                found.add(entry.summary.progress.base.digest)
            with suppress(DamagedCheckpointError, CheckpointNotFoundError):  # which is reported when its turn comes
                if not entry.summary and (record := read_adapter_record(entry.folder)).base_load_path:
                    found.add(record.copy_name)
        return found

    def is_rolled_back(self, head: Entry, later: Entry) -> bool:
        """Whether the source's tracker names `head`, although the source has the step `later` too."""
        has_later = any(e.step == later.step and e.summary == later.summary for e in self.catalog.all_entries)
        return not self.is_one_step and head.step == self.catalog.tracked_step and has_later


def plan_copy(source: Location, last: int | None) -> CopyPlan:
    """`last` limits a root to that many of its newest healthy steps."""
    if not is_root(listing := list_existing(source)):
        if last is not None:
            raise InvalidArgumentError(f"{source} is one step, so `last` would have no effect; give its root")
        return _plan_one_step(source)
    catalog = lasting_catalog(source)
    if not catalog.entries:
        raise CheckpointNotFoundError(f"{source} holds no finished step", file=source)
    history, notes = run_history(catalog), []
    line, healthy = history.line, history.resumable
    if problem := catalog.tracker_problem():
        notes.append(f"{problem}, so the target's tracker names the step that a resume would take")
    if others := sorted(name for name in listing if not _belongs_to_root(name)):
        notes.append(f"only steps are copied, which leaves out {some_of(others, 4)}")
    # MindFormers writes straight into a step's folder, and only its tracker says when it has finished.
    unfinished = [e for e in catalog.entries.values() if line and line[0].is_foreign and e.is_foreign and e not in line]
    notes += [f"step {e.step} is later than the tracker, so MindFormers may not have finished it" for e in unfinished]
    if last is None:
        rest = sorted(catalog.all_entries, key=lambda entry: (-entry.sequence, -entry.step))
        steps = list({e.folder: e for e in (*line[:1], *healthy, *rest) if e not in unfinished}.values())
    elif not (steps := healthy[:last]):
        if not history.diverged:
            raise no_healthy_step(catalog, history)
        raise DivergedError(f"{source} has no healthy step; leave `last` out to copy the others", file=source)
    return CopyPlan(catalog, steps, [e for e in (*line[:1], *healthy) if not e.is_kept_aside], False, notes)


def _plan_one_step(folder: Location) -> CopyPlan:
    if paths.any_step_of(folder.name) is None:
        folder = folder.resolve()  # it may be a link such as `best`
    step = open_step(folder)
    number = paths.any_step_of(folder.name)
    number = step.step if number is None else number
    if number is None or not isinstance(step, NativeCheckpoint | MindFormersCheckpoint):
        advice = "`mfckpt import-hf`" if isinstance(step, HuggingFaceFolder) else "`mfckpt reshard`"
        raise InvalidArgumentError(f"{folder} is not a step of a run; {advice} makes one of it")
    entry = Entry(number, folder, step.manifest.summary if isinstance(step, NativeCheckpoint) else None)
    is_in_root = paths.any_step_of(folder.name) is not None
    catalog = lasting_catalog(folder.parent) if is_in_root else Catalog(folder.parent, {number: entry}, False, None)
    return CopyPlan(catalog, [entry], [entry], True, [])


def target_root(source: Location, target: Location) -> Location:
    """A step may be copied to a folder of its own name, which stands for the root around that."""
    if paths.any_step_of(target.name) is not None:
        if target.name != source.name:
            raise InvalidArgumentError(f"{target} has the name of a step, but a step keeps its number; give a root")
        target = target.parent
    is_step = paths.any_step_of((real := source.resolve()).name) is not None
    if target.is_within(source) or (is_step and target.resolve() == real.parent):
        raise InvalidArgumentError(f"the target {target} is its source, or is within it; choose another folder")
    if target.exists():
        if not target.is_folder():
            raise InvalidArgumentError(f"the target {target} is a file; choose a folder")
        if found := other_checkpoint_in(target):
            raise InvalidArgumentError(
                f"the target {target} is not a root, but holds {found}; choose a new folder for the steps to go in"
            )
    return target


def _belongs_to_root(name: str) -> bool:
    return (
        name in (paths.TRACKER, paths.LOCAL_NOTICE)
        or name.startswith((".", "base_", "mindformers_base_"))
        or paths.any_step_of(name) is not None
    )
