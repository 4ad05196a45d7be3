"""Rank 0's view of a path, which all ranks follow: the steps to try, in order."""

from collections.abc import Collection
from heapq import nlargest
from itertools import takewhile

from msgspec import Struct

from mindformers_ckpt.engine.visibility import SeenFiles, seen_files
from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.pytorch.opening import finished_steps
from mindformers_ckpt.root.catalog import Catalog, Entry, is_root, read_catalog, read_entry, read_latest
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.lookalikes import find_lookalike, readable_part
from mindformers_ckpt.root.opening import find_step, is_mindspore, list_existing, no_healthy_step, other_trainers_steps
from mindformers_ckpt.store.location import Location

_LATER_STEPS_READ = 4


class Candidates(Struct):
    """The root's steps that a load is to try, best first."""

    folders: list[str]  # relative to the path
    first: SeenFiles = SeenFiles()
    has_more: bool = False  # the older steps were not looked at; `all_fallbacks` does that
    known_damage: dict[str, str] = {}
    passed_over: dict[str, str] = {}  # newer steps that are of no use to this load, and why
    tracker_problem: str | None = None
    other_steps: list[int] = []
    has_later_commits: bool = False


def best_only(path: Location, *, needs_optimizer: bool) -> Candidates:
    """Choose a step itself, or a root's best."""
    latest, listing = _latest_and_listing(path)
    if not latest and find_step(path) == path:
        return Candidates(["."], seen_files(path))
    if latest and (latest.has_optimizer or not needs_optimizer):
        found = _from_latest(path, latest, listing)
    else:
        found = with_fallbacks(path, may_be_empty=False, needs_optimizer=needs_optimizer)
    return Candidates(found.folders[:1], found.first, passed_over=found.passed_over)


def with_fallbacks(
    path: Location, *, may_be_empty: bool, needs_optimizer: bool, ignored: Collection[Location] = ()
) -> Candidates:
    """Choose the steps for a resume. While the latest is sound, this reads a few manifests however many there are.

    `ignored` are folders in the root that the job knows to be other checkpoints than its own.
    """
    latest, listing = _latest_and_listing(path)
    if latest and (latest.has_optimizer or not needs_optimizer):
        return _from_latest(path, latest, listing)
    if is_root(listing):
        return all_fallbacks(path, may_be_empty=may_be_empty, needs_optimizer=needs_optimizer)
    # A trainer's last `save_model` may lie beside its steps, and the job's own root is resumed from those.
    if steps := finished_steps(path, listing) if may_be_empty else other_trainers_steps(path, listing):
        return Candidates(steps, seen_files(path / steps[0]))
    if not may_be_empty or (any(name.endswith(".safetensors") for name in listing) and not is_mindspore(path, listing)):
        return Candidates(["."], seen_files(path))
    if lookalike := find_lookalike(path, ignored):
        advice = "Give the folder of that checkpoint to load it, or move it away to start fresh."
        if readable := readable_part(lookalike):
            advice = (
                f"To carry on from it, save to a new folder and pass path={str(readable)!r} to `resume`, or make that "
                "the callback's load_path. To start fresh, move it away."
            )
        raise UnsupportedFormatError(
            f"{path} holds no step that can be resumed, but {lookalike} looks like a checkpoint, so the job does not "
            f"start from scratch. {advice}",
            file=path,
        )
    return Candidates([])


def all_fallbacks(root: Location, *, may_be_empty: bool, needs_optimizer: bool) -> Candidates:
    catalog = read_catalog(root)
    history = run_history(catalog)
    if history.is_new_run and may_be_empty:
        return Candidates([])
    if not history.resumable and (history.diverged or not catalog.tracker_problem()):
        raise no_healthy_step(catalog, history)
    return _describe(catalog, needs_optimizer=needs_optimizer)


def _latest_and_listing(path: Location) -> tuple[Entry | None, list[str]]:
    latest, listing = path.store.at_once(lambda: read_latest(path), lambda: list_existing(path))
    return latest, listing


def _from_latest(root: Location, latest: Entry, listing: list[str]) -> Candidates:
    later = _later_entries(root, latest, listing)
    kept_aside = [entry for entry in later if entry.is_kept_aside]
    entries = {entry.step: entry for entry in (latest, *later) if not entry.is_kept_aside}
    found = _describe(Catalog(root, entries, True, latest.step, None, kept_aside), needs_optimizer=False)
    found.folders, found.has_more = found.folders[:1], True
    return found


def _later_entries(root: Location, latest: Entry, listing: list[str]) -> list[Entry]:
    """The few steps that are most likely to have been saved after the tracked one, for the log and the report."""
    own, kept = latest.folder.name, [name for name in listing if name.startswith("kept_")]
    higher = [name for name in listing if name > own and name.startswith("iteration_")]
    names = nlargest(_LATER_STEPS_READ, higher) + nlargest(1, kept, key=lambda name: (len(name), name))
    steps = {name: paths.step_of(name) if name in higher else paths.kept_step_of(name) for name in names}
    return [read_entry(step, root / name) for name, step in steps.items() if step is not None]


def _describe(catalog: Catalog, *, needs_optimizer: bool) -> Candidates:
    history = run_history(catalog)
    order = [step for step in history.best_first(needs_optimizer=needs_optimizer) if isinstance(step, Entry)]
    passed_over = {entry.folder.name: f"{entry.folder} has diverged: {entry.divergence}" for entry in history.diverged}
    for entry in takewhile(lambda entry: entry is not order[0], history.resumable):
        passed_over[entry.folder.name] = f"{entry.folder} holds no optimizer state"
    damage = {e.folder.name: str(e.problem) for e in order if isinstance(e.problem, DamagedCheckpointError)}
    return Candidates(
        [entry.folder.name for entry in order],
        seen_files(order[0].folder) if order else SeenFiles(),
        known_damage=damage,
        passed_over=passed_over,
        tracker_problem=catalog.tracker_problem(),
        other_steps=sorted(catalog.entries.keys() - {entry.step for entry in (*history.line, *history.diverged)}),
        has_later_commits=bool(order) and 0 < order[0].sequence < catalog.last_sequence,
    )
