"""Pointing a root's tracker at an intact step. No step is removed."""

from msgspec import Struct

from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    DivergedError,
    InvalidArgumentError,
    some_of,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.offline.maintenance import existing_root, locked, no_such_step, root_and_step
from mindformers_ckpt.offline.streaming import OnProgress
from mindformers_ckpt.offline.verification import verify_entry
from mindformers_ckpt.root import commit
from mindformers_ckpt.root.catalog import Catalog, Entry, read_catalog
from mindformers_ckpt.root.local_line import keeping_local_steps
from mindformers_ckpt.store.location import PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions


class Rollback(Struct, frozen=True):
    """The result of `rollback`. The command's `--json` prints these fields."""

    root: PublicPath
    step: int
    previous_step: int | None  # None if the tracker was missing or unreadable
    skipped: dict[int, str]  # damaged steps that were passed over
    later_steps: list[int]  # still there, but no resume will take them
    unchecked: list[str]
    notes: list[str]  # on damage that a resume does not mind


def rollback(
    root: PathLike,
    step: int | None = None,
    *,
    quick: bool = False,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
) -> Rollback:
    """Make an intact step the root's latest, and remove no step. `root` may be that step's own folder.

    With no step, this mends the tracker by taking the step that a resume would. `quick` checks only headers and sizes.

    Raises:
        RootInUseError: A job is writing to the root.
        DamagedCheckpointError: The step is not intact.
        DivergedError: The step is marked as diverged.

    Example:
        >>> offline.rollback("saved", 1).later_steps
        [2]
    """
    if paths.kept_step_of((where := locate(root, storage_options=storage_options)).name) is not None:
        raise InvalidArgumentError(f"the tracker cannot name {where}, which is kept aside; resume once with that path")
    path, step = root_and_step(where, step)
    with locked(existing_root(path)) as confirm:
        commit.fence(path, confirm)
        commit.clear_leftovers(path, confirm=confirm)
        commit.settle_replaced_steps(path, confirm)
        catalog = read_catalog(path)
        skipped: dict[int, str] = {}
        for entry in _candidates(catalog, step):
            verdict = verify_entry(entry, quick=quick, progress=progress)
            if verdict.fatal:
                skipped[entry.step] = verdict.fatal[0].message
                continue
            if step is not None and (path / paths.LOCAL_LINE).exists():  # or a newer local step would be resumed
                (path / paths.LOCAL_LINE).delete()
                path.sync()
            if entry.step != catalog.tracked_step:
                with keeping_local_steps(path):
                    commit.point_tracker(path, entry.step, confirm)
            later = [other for other in catalog.entries if other > entry.step]
            notes = [damage.message for damage in verdict.damage]
            return Rollback(path.public, entry.step, catalog.tracked_step, skipped, later, verdict.unchecked, notes)
    others = sorted(catalog.entries.keys() - skipped.keys())
    raise DamagedCheckpointError(
        f"step {some_of(list(skipped))} is not intact, so the tracker was left as it is: {next(iter(skipped.values()))}"
        + (f". There is also step {some_of(others)}" if others else "")
    )


def _candidates(catalog: Catalog, step: int | None) -> list[Entry]:
    if not catalog.entries:
        raise CheckpointNotFoundError(f"{catalog.root} holds no step", file=catalog.root)
    if step is not None:
        if step not in catalog.entries:
            raise no_such_step(catalog, step)
        if divergence := catalog.entries[step].divergence:
            raise DivergedError(
                f"in step {step} of {catalog.root}, {divergence}, so a resume would pass over it. Choose a healthy "
                "step, or resume once with that step's folder as the path.",
                file=catalog.root,
            )
        return [catalog.entries[step]]
    # MindFormers can prune the tracked step before it tracks the next, which leaves only later ones.
    order = catalog.resume_order() or list(reversed(catalog.entries.values()))
    if not (usable := [entry for entry in order if not entry.divergence and not entry.is_kept_aside]):
        raise DivergedError(f"{catalog.root} has no healthy step for the tracker to name", file=catalog.root)
    return usable
