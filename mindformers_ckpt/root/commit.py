"""Changing a root so that a crash or a power loss at any point leaves whole steps. Hold the root's lock.

A store that renames moves whole folders at once. For any other, `in_place` makes and removes them file by file.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from typing import NamedTuple

from mindformers_ckpt.errors import RootInUseError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity, is_unfinished
from mindformers_ckpt.root import in_place
from mindformers_ckpt.root.catalog import read_entry
from mindformers_ckpt.root.dependents import has_dependents
from mindformers_ckpt.root.holds import delete_notes, read_holds
from mindformers_ckpt.root.in_place import Confirm, unguarded
from mindformers_ckpt.store.interface import FullError, NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import LOCK_FILES, RootLock


class SparedError(StorageError):
    """Another process has come to need a step since it was chosen for removal."""


class Placing(NamedTuple):
    """Where a finished step goes, and what becomes of the root's latest."""

    folder: Location
    tracked_step: int | None  # from now on
    previous_step: int | None  # that the tracker has named so far
    keep_replaced_as: str | None = None  # the lasting name of the step that is in `folder` now


def confirm_lock(lock: RootLock, root: Location) -> None:
    if not lock.is_held():
        raise RootInUseError(f"this job has lost its lock on {root}", file=root)


def fence(root: Location, confirm: Confirm, keep: Collection[str] = ()) -> None:
    """The first thing to do with a new lock: stop its last holder, who may only be suspended, from publishing.

    A bucket raises if that fails. Where folders are renamed, the caller's own clearing of leftovers does it.
    """
    if not root.store.renames:
        staged = [path for path in leftovers(root, keep) if in_place.folder_of(path) is None]
        for error in discard(root, staged, confirm).values():
            raise error


def begin(staged: Location, folder: Location, *, may_be_taken: bool, confirm: Confirm = unguarded) -> Location:
    """Where a save's tensor files go: in place if that saves copying them, and otherwise beside its index."""
    if folder.store.renames:
        return staged
    change = in_place.RootChange(folder.parent, staged.parent.name, confirm)
    change.stage_marker(making=None if may_be_taken else folder)
    if may_be_taken or folder.files():
        return staged
    change.hide(folder)
    return folder


def abandon(staged: Location, data: Location, confirm: Confirm) -> None:
    """Free the space of a save that has failed. `data` is what `begin` returned."""
    root, attempt_id = staged.parent.parent.parent, staged.parent.name
    discard(root, [staged], unguarded)  # no other job uses that name
    if data != staged:
        with suppress(RootInUseError):
            in_place.undo(in_place.RootChange(root, attempt_id, confirm).intent(in_place.MAKING, data), confirm)


def publish(staged: Location, data: Location, placing: Placing, confirm: Confirm = unguarded) -> None:
    """Move a durable folder into place, then the tracker. On failure, put things back.

    A step that was there is set aside under a name that says what is to become of it, so that
    `settle_replaced_steps` does the right thing after a crash too.
    """
    folder, root = placing.folder, placing.folder.parent
    aside = root / (paths.REPLACED + (placing.keep_replaced_as or folder.name))
    if not root.store.renames:
        _publish_in_place(staged, data, placing, aside, confirm)
        return
    tracker = None if placing.tracked_step is None else _stage_tracker(root, placing.tracked_step)
    with ExitStack() as undo:
        if folder.exists():
            folder.rename(aside)
            undo.callback(aside.rename, folder)
        staged.rename(folder)
        undo.callback(folder.rename, staged)
        root.sync()
        # From here the folder may be taken back only if the tracker is, or the tracker would dangle.
        folder_undo = undo.pop_all()
        if tracker:
            undo.callback(_take_back, root, tracker, placing.previous_step, folder_undo)
            tracker.rename(root / paths.TRACKER)
            root.sync()
            undo.pop_all()


def _publish_in_place(staged: Location, data: Location, placing: Placing, aside: Location, confirm: Confirm) -> None:
    folder, root, text = placing.folder, placing.folder.parent, str(placing.tracked_step).encode()
    if data not in (staged, folder):
        raise StorageError(f"another writer has changed {root} during the save", file=root)
    change = in_place.RootChange(root, staged.parent.name, confirm)
    tracker, holds_new_step, may_have_moved = change.staging / paths.TRACKER, data == folder, False
    tracker.put(text)
    intents = [change.intent(in_place.MAKING, folder)]
    replaced: Collection[str] = ()
    try:
        # A step that is there is copied aside, but its files stay until the commit. Were this job suspended while it
        # deleted them, it could later delete them again from a step that its successor had put back.
        if data == staged and folder.exists():
            intents += [change.intent(in_place.REMOVING, folder), change.intent(in_place.MAKING, aside)]
            intents[1].put(b"")
            replaced = change.fill(folder, aside)
        holds_new_step = True
        names = change.fill(staged, folder, is_hidden=data == folder)
        if may_have_moved := placing.tracked_step is not None:
            tracker.copy(root / paths.TRACKER, len(text))
    except BaseException:
        if change.marker.exists():  # otherwise the root has passed to another job
            # So that a request that is still on its way fails.
            in_place.delete_all([tracker, staged / paths.MANIFEST, staged / paths.METADATA])
            if may_have_moved:
                _restore_tracker(root, placing.previous_step, confirm)
            if holds_new_step:
                with change.removing(folder):
                    change.hide(folder)
                    if not in_place.awaits_copy(folder):
                        in_place.delete_hidden(folder, confirm)
            clear_leftovers(root, [change.staging.name], confirm)
            settle_replaced_steps(root, confirm)
        raise
    with suppress(StorageError):  # the next save clears what is left
        in_place.delete_all([folder / name for name in {*replaced} - {*names}])
        in_place.delete_all([*intents, *(staged / name for name in names), tracker, change.marker])


def move(root: Location, source: Location, folder: Location, confirm: Confirm = unguarded) -> None:
    """Move a folder of the root or of its work folder to a name in the root that holds nothing of value."""
    if root.store.renames:
        source.rename(folder)
        return
    with in_place.changing(root, confirm) as change:
        change.move(source, folder)


def point_tracker(root: Location, step: int, confirm: Confirm) -> None:
    if not root.store.renames:
        with in_place.changing(root, confirm) as change:
            change.put(root / paths.TRACKER, str(step).encode())
        return
    _stage_tracker(root, step).rename(root / paths.TRACKER)
    root.sync()


def unused_kept_name(root: Location, sequence: int, step: int) -> str:
    return next(name for number in count(sequence) if not (root / (name := paths.kept_folder(number, step))).exists())


def remove_steps(root: Location, folders: Iterable[Location], confirm: Confirm) -> dict[Location, StorageError]:
    """Out of sight first, so that no step is ever half deleted. Returns those that are stuck or spared, and why."""
    stuck: dict[Location, StorageError] = {}
    trash: dict[Location, Location] = {}
    for folder in folders:
        try:
            if root.store.renames:
                trash[_move_to_trash(root, folder)] = folder
                continue
            with in_place.changing(root, confirm) as change, change.removing(folder):
                try:
                    notes = _unless_wanted(root, folder, change.marker)
                except SparedError as error:
                    stuck[folder] = error
                else:
                    change.erase(folder)
                    delete_notes(notes)
        except StorageError as error:
            stuck[folder] = error
    return stuck | {trash[hidden]: error for hidden, error in discard(root, list(trash), confirm).items()}


def _move_to_trash(root: Location, folder: Location) -> Location:
    token = secrets.token_hex(4)
    hidden = (root / paths.WORK if (root / paths.WORK).exists() else root) / (paths.TRASH + token)
    intent = in_place.RootChange(root, token, unguarded).intent(in_place.REMOVING, folder)
    try:
        with suppress(FullError, NotFoundError):  # a disk with no room for this has none for a note either
            intent.put(b"", only_if_absent=True)
        notes = _unless_wanted(root, folder, intent)
        folder.rename(hidden)
    finally:
        delete_notes([intent])
    if has_dependents(hidden):  # an earlier release leaves that note without looking for intents
        hidden.rename(folder)
        raise SparedError(f"{folder} is the base of another root's steps", file=folder)
    delete_notes(notes)
    return hidden


def _unless_wanted(root: Location, folder: Location, just_written: Location) -> list[Location]:
    """The last look at a step whose removal has been announced. Returns the notes that are to go with it."""
    if has_dependents(folder):
        raise SparedError(f"{folder} is the base of another root's steps", file=folder)
    holds, step = read_holds(root, to_remove=True), paths.any_step_of(folder.name.removeprefix(paths.REPLACED))
    if not holds.notes or step is None:
        return []
    if isinstance((entry := read_entry(step, folder)).problem, StorageError):
        raise entry.problem
    if holds.keep(step, entry.summary, just_written):
        raise SparedError(f"{folder} has been pinned, or is held by a reader", file=folder)
    return holds.about(step, entry.summary)


def discard(root: Location, trash: Sequence[Location], confirm: Confirm) -> dict[Location, StorageError]:
    """Delete what is out of sight, once a power loss can no longer undo the renames that led there."""
    if trash:
        root.sync()
        if not root.store.renames:
            try:
                confirm()  # or what was listed may be another job's save
            except StorageError as error:
                return dict.fromkeys(trash, error)
    stuck: dict[Location, StorageError] = {}
    # What a change has staged goes before its intents, which stops the change if its job is still alive.
    for path in sorted(trash, key=lambda path: in_place.folder_of(path) is not None):
        try:
            if not root.store.renames:
                in_place.undo(path, confirm)
            path.delete()
        except StorageError as error:
            stuck[path] = error
            if not root.store.renames:
                return dict.fromkeys(trash, error)
    return stuck


def settle_replaced_steps(root: Location, confirm: Confirm) -> None:
    """Keep or delete each step that was set aside, or put it back if its replacement never arrived."""
    listing = root.list()
    for name in (name for name in listing if name.startswith(paths.REPLACED)):
        if (step := paths.replaced_step_of(name)) is None:
            continue
        aside, folder, later = root / name, root / paths.step_folder(step), root / name.removeprefix(paths.REPLACED)
        if is_unfinished(aside):
            in_place.delete_hidden(aside, confirm)
        elif folder.name not in listing or is_unfinished(folder):
            if folder.name in listing and root.store.renames:  # a root that was copied down
                in_place.delete_hidden(folder, unguarded)
            move(root, aside, folder, confirm)
        elif later != folder and not StepIdentity(aside).is_same(StepIdentity(folder)):
            move(root, aside, later, confirm)
        else:
            if not root.store.renames and StepIdentity(aside).is_same(StepIdentity(folder)):
                in_place.delete_others(folder, folder.files(), aside.files(), confirm)  # a move back was cut short
            remove_steps(root, [aside], confirm)
            # Left whole under this name, it would come back once its replacement is pruned.
            if aside.exists() and not is_unfinished(aside):
                move(root, aside, root / unused_kept_name(root, 0, step), confirm)


def leftovers(root: Location, keep: Collection[str] = ()) -> list[Location]:
    """Unfinished saves and trash in the work folder."""
    with suppress(NotFoundError):
        names = (root / paths.WORK).list()
        wanted = {*LOCK_FILES, *keep}
        return [root / paths.WORK / name for name in sorted(names) if re.split("-full-|~", name)[0] not in wanted]
    return []


def stray_trash(root: Location) -> list[Location]:
    """What a removal on a full disk left in the root itself, when it was cut short."""
    return [root / name for name in root.list() if name.startswith(paths.TRASH)]


def clear_leftovers(root: Location, keep: Collection[str] = (), confirm: Confirm = unguarded) -> None:
    """Best effort: a rank that was given up on may still be writing there."""
    with suppress(StorageError):
        discard(root, leftovers(root, keep), confirm)


def _stage_tracker(root: Location, step: int) -> Location:
    staged = root / paths.WORK / f"tracker-{secrets.token_hex(8)}"
    staged.write([str(step).encode()])
    return staged


def _restore_tracker(root: Location, step: int | None, confirm: Confirm) -> None:
    if step is None:
        confirm()
        (root / paths.TRACKER).delete()
        root.sync()
    else:
        point_tracker(root, step, confirm)


def _take_back(root: Location, tracker: Location, previous_step: int | None, folder_undo: ExitStack) -> None:
    if not tracker.exists():  # otherwise it never moved
        _restore_tracker(root, previous_step, unguarded)
    folder_undo.close()
