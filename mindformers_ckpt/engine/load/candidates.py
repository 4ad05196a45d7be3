"""Rank 0's view of a path, which all ranks follow: the steps to try, in order."""

from collections.abc import Collection
from heapq import nlargest

from msgspec import Struct

from mindformers_ckpt.engine.visibility import SeenFiles, seen_files
from mindformers_ckpt.errors import DamagedCheckpointError, DivergedError, UnsupportedFormatError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.catalog import Catalog, Entry, is_root, read_catalog, read_entry, read_latest
from mindformers_ckpt.root.lookalikes import find_lookalike, readable_part
from mindformers_ckpt.root.opening import find_step, is_mindspore, list_existing
from mindformers_ckpt.store.location import Location

_LATER_STEPS_READ = 4


class Candidates(Struct):
    folders: list[str]  # relative to the path
    first: SeenFiles = SeenFiles()
    has_more: bool = False  # the older steps were not looked at; `all_fallbacks` does that
    known_damage: dict[str, str] = {}
    diverged: dict[str, str] = {}  # newer steps that are passed over, and why
    tracker_problem: str | None = None
    other_steps: list[int] = []
    has_later_commits: bool = False


def latest_only(path: Location) -> Candidates:
    """A step, or a root's newest healthy one."""
    latest = read_latest(path)
    if not latest and find_step(path) == path:
        return Candidates(["."], seen_files(path))
    found = _from_latest(path, latest) if latest else with_fallbacks(path, may_be_empty=False)
    return Candidates(found.folders[:1], found.first, diverged=found.diverged)


def with_fallbacks(path: Location, *, may_be_empty: bool, ignored: Collection[Location] = ()) -> Candidates:
    """While the latest step is sound, this reads the same few manifests however many steps the root keeps.

    `ignored` are folders in the root that the job knows to be other checkpoints than its own.
    """
    if latest := read_latest(path):
        return _from_latest(path, latest)
    listing = list_existing(path)
    if is_root(listing):
        return all_fallbacks(path)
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


def all_fallbacks(root: Location) -> Candidates:
    catalog = read_catalog(root)
    if not catalog.resume_order() and (diverged := catalog.passed_over()):
        raise DivergedError(
            f"{root} has no healthy step: in {diverged[0].folder.name}, {diverged[0].divergence}. To load that step "
            "all the same, give its own folder.",
            file=root,
        )
    return _describe(catalog)


def _from_latest(root: Location, latest: Entry) -> Candidates:
    later = _later_entries(root, latest, list_existing(root))
    kept_aside = [entry for entry in later if entry.is_kept_aside]
    entries = {entry.step: entry for entry in (latest, *later) if not entry.is_kept_aside}
    found = _describe(Catalog(root, entries, True, latest.step, None, kept_aside))
    found.folders, found.has_more = found.folders[:1], True
    return found


def _later_entries(root: Location, latest: Entry, listing: list[str]) -> list[Entry]:
    """The few steps that are most likely to have been saved after the tracked one, for the log and the report."""
    own, kept = latest.folder.name, [name for name in listing if name.startswith("kept_")]
    higher = [name for name in listing if name > own and name.startswith("iteration_")]
    names = nlargest(_LATER_STEPS_READ, higher) + nlargest(1, kept, key=lambda name: (len(name), name))
    steps = {name: paths.step_of(name) if name in higher else paths.kept_step_of(name) for name in names}
    return [read_entry(step, root / name) for name, step in steps.items() if step is not None]


def _describe(catalog: Catalog) -> Candidates:
    order, diverged = catalog.resume_order(), catalog.passed_over()
    damage = {e.folder.name: str(e.problem) for e in order if isinstance(e.problem, DamagedCheckpointError)}
    return Candidates(
        [entry.folder.name for entry in order],
        seen_files(order[0].folder) if order else SeenFiles(),
        known_damage=damage,
        diverged={entry.folder.name: f"{entry.folder} has diverged: {entry.divergence}" for entry in diverged},
        tracker_problem=catalog.tracker_problem(),
        other_steps=sorted(catalog.entries.keys() - {entry.step for entry in (*order, *diverged)}),
        has_later_commits=bool(order) and 0 < order[0].sequence < catalog.last_sequence,
    )
