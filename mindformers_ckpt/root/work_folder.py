"""Reads a root's work folder, which holds its lock, the saves under way, trash and intents. Reading takes no lock.

An *intent* is an entry named `VERB~CHANGE~FOLDER`. It announces that a change is about to make, replace or remove a
folder of the root, so that readers can wait for that, and the next writer can finish it after a crash.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from mindformers_ckpt.formats import paths
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import LOCK_FILES

MAKING, REMOVING, REPLACING = "making", "removing", "replacing"


class Intent(NamedTuple):
    """What a change is about to do to one folder of a root."""

    verb: str
    change_id: str
    folder: Location

    @property
    def path(self) -> Location:
        return self.folder.parent / paths.WORK / f"{self.verb}~{self.change_id}~{self.folder.name}"

    @staticmethod
    def at(path: Location) -> "Intent | None":
        """Parse an entry of the work folder. Returns None if it is no intent."""
        words = path.name.split("~", 2)
        if len(words) != 3 or words[0] not in (MAKING, REMOVING, REPLACING):
            return None
        return Intent(words[0], words[1], path.parent.parent / words[2])


def work_names(root: Location) -> list[str]:
    with suppress(NotFoundError):
        return sorted((root / paths.WORK).list())
    return []


def leftovers(root: Location, keep: Collection[str] = ()) -> list[Location]:
    """List all that the work folder holds but the lock. `keep` has names, or their first parts, to leave out."""
    wanted = {*LOCK_FILES, *keep}
    names = (name for name in work_names(root) if name not in wanted and name.partition("~")[0] not in wanted)
    return [root / paths.WORK / name for name in names]


def stray_trash(root: Location) -> list[Location]:
    """List what a removal on a full disk left in the root itself, when it was cut short."""
    return [root / name for name in root.list() if name.startswith(paths.TRASH)]


def intents_among(entries: Sequence[Location]) -> list[Intent]:
    return [intent for intent in map(Intent.at, entries) if intent]


def being_removed(root: Location) -> list[Location]:
    return [intent.folder for intent in intents_among(leftovers(root)) if intent.verb == REMOVING]


def delete_all(files: Sequence[Location]) -> None:
    if files:
        files[0].store.delete_files([file.key for file in files])
