"""Makes an intact step the latest of its root. No step is removed."""

from msgspec import Struct
from msgspec.structs import replace

from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    DivergedError,
    InvalidArgumentError,
    some_of,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.offline.maintenance import existing_root, no_such_step, root_and_step
from mindformers_ckpt.offline.streaming import OnProgress
from mindformers_ckpt.offline.verification import verify_entry
from mindformers_ckpt.root.catalog import Catalog, Entry, read_catalog
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.local_record import Head, intact_local_record
from mindformers_ckpt.root.opening import no_healthy_step
from mindformers_ckpt.root.writer import RootWriter
from mindformers_ckpt.store.location import PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions


class Rollback(Struct, frozen=True):
    """The result of `rollback`. The command's `--json` prints these fields.

    Attributes:
        root: The checkpoint directory.
        step: The step that is now the latest.
        previous_step: The step that the tracker named, or None if it was missing or unreadable.
        skipped: The damaged checkpoints that were passed over, and what is wrong with each.
        later_steps: The steps that are still there, but that no resume will take.
        unchecked: What could not be verified.
        notes: Damage that does not stop a resume.
    """

    root: PublicPath
    step: int
    previous_step: int | None
    skipped: dict[int, str]
    later_steps: list[int]
    unchecked: list[str]
    notes: list[str]


def rollback(
    root: PathLike,
    step: int | None = None,
    *,
    quick: bool = False,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
) -> Rollback:
    """Verify a checkpoint and make it the latest, so that the next resume takes it. Nothing is removed.

    A job of stock MindFormers takes no lock and cannot be noticed, so stop it first.

    Args:
        root: The checkpoint directory, or the checkpoint to go back to.
        step: The step to go back to. With none, a tracker that is missing, unreadable or names a lost checkpoint is
            mended: it gets the newest intact checkpoint that a resume would reach, and an earlier rollback still holds.
        quick: Check only headers and sizes.
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.

    Raises:
        RootInUseError: A job is writing to the directory.
        DamagedCheckpointError: The checkpoint is not intact.
        DivergedError: The checkpoint is marked as diverged.

    Example:
        >>> offline.rollback("saved", 1).later_steps
        [2]
    """
    if paths.kept_step_of((where := locate(root, storage_options=storage_options)).name) is not None:
        raise InvalidArgumentError(f"the tracker cannot name {where}, which is kept aside; resume once with that path")
    path, step = root_and_step(where, step)
    with RootWriter.open(existing_root(path)) as writer:
        catalog = read_catalog(path)
        skipped: dict[int, str] = {}
        for entry in _candidates(catalog, step):
            verdict = verify_entry(entry, quick=quick, progress=progress)
            if verdict.fatal:
                skipped[entry.step] = verdict.fatal[0].message
                continue
            if step is None:
                _mend_tracker(writer, catalog, entry)
            else:
                _go_back(writer, catalog, entry)
            later = [other for other in catalog.entries if other > entry.step]
            notes = [damage.message for damage in verdict.damage]
            return Rollback(path.public, entry.step, catalog.tracked_step, skipped, later, verdict.unchecked, notes)
    others = sorted(catalog.entries.keys() - skipped.keys())
    raise DamagedCheckpointError(
        f"step {some_of(list(skipped))} is not intact, so the tracker was left as it is: {next(iter(skipped.values()))}"
        + (f". There is also step {some_of(others)}" if others else "")
    )


def _go_back(writer: RootWriter, catalog: Catalog, entry: Entry) -> None:
    writer.write_local_record(None)  # or a newer local step would be resumed
    if entry is catalog.tracked and not catalog.is_tracker_overruled:
        return
    if entry.summary:
        writer.start_branch(catalog, catalog.child_of(entry.summary.lineage), entry.summary.attempt)
    else:
        writer.point_tracker(entry.step)


def _mend_tracker(writer: RootWriter, catalog: Catalog, entry: Entry) -> None:
    """This is no rollback, so the local steps that counted before still do."""
    history = run_history(catalog, intact_local_record(catalog.root))
    if entry is (history.head if catalog.is_tracker_overruled else catalog.tracked):
        return
    writer.point_tracker(entry.step)
    if history.record:
        writer.write_local_record(replace(history.record, head=Head.of(entry)))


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
    history = run_history(catalog)
    if catalog.is_tracker_overruled:  # so the tracker is as it should be, unless the newest step is damaged
        if history.head is None:
            raise no_healthy_step(catalog, history)
        return [history.head, *(entry for entry in history.trackable if entry is not history.head)]
    # MindFormers can prune the tracked step before it tracks the next, which leaves only later ones.
    order = history.resumable or list(reversed(catalog.entries.values()))
    usable = [entry for entry in order if not entry.divergence and not entry.is_kept_aside]
    if not usable:
        raise DivergedError(f"{catalog.root} has no healthy step for the tracker to name", file=catalog.root)
    return usable
