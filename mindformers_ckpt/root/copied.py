"""Where steps that come from another root go in this one, and whether they may come at all.

A step keeps its manifest, and with it its lineage. Sequence numbers count the commits of one root, so two roots that
have both been trained in cannot be told from one line by lineage alone. A root therefore notes which steps were copied
into it. It takes more of them only while its newest step is one that the source knows of.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress

import msgspec

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.root.catalog import Branch, Catalog, Entry
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.publisher import Placing, unused_kept_name
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

RECORD = ".copied.json"
_MAX_RECORD_BYTES = 256 << 20


def identity_of(entry: Entry) -> str:
    """The id of the save that made a step. MindFormers records none, so its steps go by where they are."""
    return entry.summary.attempt if entry.summary else ascii(f"{entry.folder} {entry.folder.store.endpoint}".strip())


def read_record(root: Location) -> set[str]:
    """The identities of the steps that were ever copied into the root."""
    with suppress(DamagedCheckpointError, *JSON_ERRORS), reading():
        return msgspec.json.decode((root / RECORD).get(_MAX_RECORD_BYTES), type=set[str])
    return set()


def add_to_record(root: Location, entries: Iterable[Entry]) -> None:
    """Call it before the steps are published, so that no crash leaves one there that the record lacks."""
    known = read_record(root)
    if new := set(map(identity_of, entries)) - known:
        (root / RECORD).put(msgspec.json.encode(sorted(known | new)))


def find_unrelated_step(target: Catalog, source: Catalog, shared: Collection[Location]) -> Entry | None:
    """Find a newest step of the target that the source knows nothing of. `shared` folders hold the source's steps."""
    readable = [entry for entry in (*run_history(target).line, *reversed(target.all_entries)) if not entry.problem]
    if not readable:
        return None
    runs, head = {summary.lineage.run_id for summary in source.summaries}, readable[0]
    known = read_record(target.root) | read_record(source.root) | {summary.attempt for summary in source.summaries}

    def is_known(entry: Entry) -> bool:
        if entry.summary:
            return entry.summary.attempt in known and entry.summary.lineage.run_id in runs
        was_copied = identity_of(Entry(entry.step, source.root / entry.folder.name)) in read_record(target.root)
        return entry.folder in shared or was_copied

    newest = max((entry for entry in readable if _run_of(entry) == _run_of(head)), key=_age)
    return next((entry for entry in (head, newest) if not is_known(entry)), None)


def is_later(entry: Entry, other: Entry) -> bool:
    """Whether `entry` was saved after `other`, by the same run."""
    if entry.summary and other.is_foreign:
        return other.step <= (-1 if (adopted := entry.summary.lineage.adopted_step) is None else adopted)
    return not entry.problem and _run_of(entry) == _run_of(other) and _age(entry) > _age(other)


def place(target: Catalog, new: Entry, *, is_tracked: bool, is_aside: bool) -> Placing:
    """No step is ever replaced. Of two that have one number, the one that a resume would not want is kept aside.

    `is_tracked` makes the new step the target's latest, and `is_aside` says that the source has kept it aside.
    """
    root, old, keep_as = target.root, target.entries.get(new.step), None
    folder = root / paths.step_folder(new.step)
    yields = old and (old.step == target.tracked_step or is_later(old, new) or (new.divergence and not old.divergence))
    if not is_tracked and (is_aside or yields):
        folder = root / unused_kept_name(root, new.sequence, new.step)
    elif old:
        keep_as = unused_kept_name(root, old.sequence, new.step)
    return Placing(folder, new.step if is_tracked else None, target.tracked_step, keep_as)


def branch_to_record(catalog: Catalog) -> Branch | None:
    """Return the latest step's line if there are steps off it, which a save would note after a rollback."""
    line = run_history(catalog).line
    tip = line[0].lineage if line else None
    if tip is None or catalog.is_tracker_overruled or catalog.branch == Branch(tip):
        return None
    earlier = {entry.folder for entry in catalog.all_entries if entry.sequence <= tip.sequence}
    return Branch(tip) if catalog.branch or earlier - {entry.folder for entry in line} else None


def _run_of(entry: Entry) -> str | None:
    return entry.summary.lineage.run_id if entry.summary else None


def _age(entry: Entry) -> tuple[int, int]:
    return entry.sequence, entry.step
