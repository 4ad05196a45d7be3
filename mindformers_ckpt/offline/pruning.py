"""Applying a retention policy to a root. While a job runs there, the job is asked to remove the steps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct, structs

from mindformers_ckpt.arguments import as_list, check_flags
from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError, RootInUseError, some_of, unknown_name
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import retry_if_pruned
from mindformers_ckpt.formats.native.manifest import Lineage, Progress, Summary
from mindformers_ckpt.offline.maintenance import existing_root, lasting_catalog
from mindformers_ckpt.offline.streaming import OnProgress
from mindformers_ckpt.offline.survey import tree_bytes
from mindformers_ckpt.offline.verification import verify_entry
from mindformers_ckpt.root import work_folder
from mindformers_ckpt.root.catalog import Catalog, Entry
from mindformers_ckpt.root.dependents import without_bases
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.holding import find_moved_step
from mindformers_ckpt.root.local_record import intact_local_record
from mindformers_ckpt.root.opening import list_existing
from mindformers_ckpt.root.prune_requests import ask_job
from mindformers_ckpt.root.publisher import SparedError
from mindformers_ckpt.root.retention import KeepBest, KeepLast, KeepPolicy, KeepSteps, plan_pruning
from mindformers_ckpt.root.writer import RootWriter
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location, PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions

_KEPT_BY_JOB = "the running job has come to need it, or could not remove it; see that job's log"


class Removal(Struct, frozen=True):
    path: PublicPath
    step: int | None  # None for a leftover
    nbytes: int


class Pruning(Struct, frozen=True):
    """The result of `prune`. The command's `--json` prints these fields.

    Attributes:
        root: The checkpoint directory.
        deleted: False if this is only a plan.
        removals: The `path`, `step` and `nbytes` of each folder that goes. A leftover has no step.
        kept: The steps that stay.
        damaged: What is wrong with each damaged checkpoint. These stay for you to look at, and the policies ignore
            them.
        stuck: The folders that could not be removed, and why.
    """

    root: PublicPath
    deleted: bool
    removals: list[Removal]
    kept: list[int]
    damaged: dict[int, str]
    stuck: dict[str, str] = {}


class _Plan(NamedTuple):
    catalog: Catalog
    doomed: list[Entry]
    sizes: list[int]
    damaged: dict[int, str]

    def result(self, leftovers: list[Removal], left: dict[Location, str], *, deleted: bool) -> Pruning:
        """`left` has the folders that are still there, with a reason unless they have been pinned or held since."""
        steps = [
            Removal(entry.folder.public, entry.step, size) for entry, size in zip(self.doomed, self.sizes, strict=True)
        ]
        removals = [removal for removal in steps + leftovers if locate(removal.path) not in left]
        gone = {locate(removal.path) for removal in removals}
        kept = sorted({entry.step for entry in self.catalog.all_entries if entry.folder not in gone})
        stuck = {str(folder): reason for folder, reason in left.items() if reason}
        return Pruning(self.catalog.root.public, deleted, removals, kept, self.damaged, stuck)


def prune(
    root: PathLike,
    *,
    keep_last: int | None = None,
    keep: KeepPolicy | Sequence[KeepPolicy] = (),
    delete: bool = False,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
) -> Pruning:
    """Plan which checkpoints to remove, and with `delete` remove them. With no policy, only leftovers go.

    Pinned and held checkpoints, bases and other runs' checkpoints always stay. So do those that stock MindFormers has
    written after the one that the tracker names, since it takes no lock. The latest checkpoint, and the latest with
    optimizer state, are verified first. If one is damaged, it stays, and so does the newest intact one before it. If a
    policy names a step or a metric that the directory lacks, nothing is removed.

    If a job is running, it removes the checkpoints between two of its saves, and this call waits for that. A plan may
    show its save under way as a leftover, but that is never removed. The job also keeps a checkpoint that it has
    resumed from and not yet saved past, which the result lists in `stuck`.

    Args:
        root: The checkpoint directory.
        keep_last: Keep this many of the latest healthy checkpoints.
        keep: Further policies. A checkpoint stays if any policy wants it.
        delete: Remove the checkpoints. Without it, the result is only a plan.
        progress: A function that is called with the bytes verified and their total.
        storage_options: How to reach a bucket.

    Raises:
        RootInUseError: Something holds the directory's lock and does not answer, such as another command.
        DamagedCheckpointError: No checkpoint is intact, so none was removed.

    Example:
        >>> offline.prune("saved", keep_last=1, delete=True).kept
        [2]
    """
    check_flags(delete=delete)
    policies = as_list("keep", keep, KeepPolicy) + ([] if keep_last is None else [KeepLast(keep_last)])
    path = existing_root(locate(root, storage_options=storage_options))
    plan = partial(_plan_for, path, policies, progress)
    if not delete:
        return _prune_alone(path, plan, None)
    removals: list[Removal] = []
    has_answered = True
    for _ in range(2):  # the job may end, or die, while it is being asked
        with ExitStack() as stack:
            try:
                writer = stack.enter_context(RootWriter.open(path, recover=False))
            except RootInUseError as error:
                in_use = error
            else:
                done = _prune_alone(path, plan, writer)
                return structs.replace(done, removals=removals + done.removals)
        if not has_answered:
            raise RootInUseError(f"{in_use} It does not answer when it is asked to remove steps.", file=path)
        done, has_answered = _prune_through_job(path, plan)
        removals += done.removals
        if not done.stuck:
            break
    return structs.replace(done, removals=removals)


def _prune_alone(root: Location, plan: Callable[[], _Plan], writer: RootWriter | None) -> Pruning:
    """Prune a root that no job holds. With no writer, only plan that."""
    replaced = _replaced_steps(root)
    with reading():
        leftovers = work_folder.leftovers(root) + work_folder.stray_trash(root)
    cleared = [Removal(leftover.public, None, tree_bytes(leftover)) for leftover in leftovers]
    stuck = writer.recover() if writer else {}  # before the plan, or a replaced step could stand in for a removed one
    chosen = retry_if_pruned(plan)
    if writer:
        stuck |= writer.remove(chosen.doomed)
    reasons = {folder: "" if isinstance(error, SparedError) else str(error) for folder, error in stuck.items()}
    return chosen.result(cleared + replaced, reasons, deleted=writer is not None)


def _prune_through_job(root: Location, plan: Callable[[], _Plan]) -> tuple[Pruning, bool]:
    """Also returns whether the job has answered. It clears leftovers by itself."""
    chosen = retry_if_pruned(plan)
    has_answered = not chosen.doomed or ask_job(root, chosen.doomed)
    left = {entry.folder: _KEPT_BY_JOB for entry in chosen.doomed if find_moved_step(entry)}
    return chosen.result([], left, deleted=True), has_answered


def _plan_for(root: Location, policies: Sequence[KeepPolicy], progress: OnProgress | None) -> _Plan:
    catalog = lasting_catalog(root)
    doomed, damaged = _plan(catalog, policies, progress)
    return _Plan(catalog, doomed, [tree_bytes(entry.folder) for entry in doomed], damaged)


def _replaced_steps(root: Location) -> list[Removal]:
    """Those that a crash left behind, although their replacements had arrived."""
    listing = set(list_existing(root))
    asides = [root / aside for name in sorted(listing) if (aside := paths.REPLACED + name) in listing]
    return [Removal(aside.public, None, tree_bytes(aside)) for aside in asides]


def _plan(
    catalog: Catalog, policies: Sequence[KeepPolicy], progress: OnProgress | None
) -> tuple[list[Entry], dict[int, str]]:
    """What is kept in place of the rest has to be intact: the latest step, and the latest with optimizer state."""
    if not policies or not catalog.entries:
        return [], {}
    history = run_history(catalog, intact_local_record(catalog.root))
    order, local_bases = history.resumable or history.line, history.local_bases
    if not order and catalog.is_tracker_overruled:  # all that is here belongs to other runs
        return [], {}
    if not order or (catalog.tracked_step is None and not catalog.is_tracker_overruled):
        raise DamagedCheckpointError(f"{catalog.tracker_problem()}, so no step was removed; see `mfckpt rollback`")
    judged = _with_summaries(catalog, order)
    _check_policies(judged, policies)
    line = [entry if entry.is_kept_aside else judged.entries[entry.step] for entry in order]
    if line[0].summary and not plan_pruning(judged, line[0].summary.lineage, policies, local_bases).doomed:
        return [], {}
    latest, damaged = None, {}
    for entry in line:
        has_optimizer = entry.summary is not None and entry.summary.has_optimizer
        if latest and not has_optimizer:
            continue
        if damage := verify_entry(entry, progress=progress).damage:
            damaged[entry.step] = damage[0].message
            continue
        latest = latest or entry
        if has_optimizer:
            break
    if latest is None:
        raise DamagedCheckpointError(f"no step was removed, as none is intact: {next(iter(damaged.values()))}")
    sound = replace(
        judged,
        entries={step: entry for step, entry in judged.entries.items() if step not in damaged},
        kept_aside=[entry for entry in judged.kept_aside if entry.step not in damaged or entry is latest],
    )
    # Those that a stand-in summary cannot protect by digest.
    records = [*local_bases, *(summary.progress.base for summary in catalog.summaries)]
    bases = {record.path.rpartition("/")[2] for record in records if record}
    with reading():
        doomed = without_bases(
            plan_pruning(sound, latest.lineage, policies, local_bases).doomed if latest.lineage else []
        )
    spared = {entry.folder for entry in catalog.entries.values() if entry.is_foreign and entry.folder.name in bases}
    spared |= {entry.folder for entry in history.line[:1]}
    return [entry for entry in doomed if entry.folder not in spared], damaged


def _with_summaries(catalog: Catalog, order: list[Entry]) -> Catalog:
    """MindFormers' steps up to its tracker count as one run. Later ones stay: it takes no lock while it writes."""
    entries = dict(catalog.entries)
    for entry in takewhile(lambda entry: entry.is_foreign, order):
        lineage = Lineage("mindformers", entry.step + 1)
        summary = Summary(Progress(entry.step), lineage, "", 0.0, 1, entry.has_optimizer, 0, "")
        entries[entry.step] = replace(entry, summary=summary)
    return replace(catalog, entries=entries)


def _check_policies(catalog: Catalog, policies: Sequence[KeepPolicy]) -> None:
    """A mistyped metric or step would keep nothing."""
    known = {name for entry in catalog.entries.values() if entry.summary for name in entry.summary.progress.metrics}
    for policy in policies:
        if isinstance(policy, KeepBest) and policy.metric not in known:
            raise InvalidArgumentError(f"{unknown_name('metric', policy.metric, known)}. No step was removed")
        if isinstance(policy, KeepSteps) and (absent := sorted(set(policy.steps) - catalog.entries.keys())):
            raise InvalidArgumentError(
                f"{catalog.root} has no step {some_of(absent)} to keep, only {some_of(list(catalog.entries))}. "
                "No step was removed"
            )
