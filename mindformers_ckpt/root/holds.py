"""The notes by which other processes keep a root's steps from being pruned, with no lock. `holding` leaves them.

Each is a small file in the root's `.holds` folder, whose name says all but who left it, so that one listing reads them:

    pinned~STEP~SAVE~BASE        an operator's pin
    unpinned~STEP~SAVE~BASE      takes back the pin that a step was saved with
    held~STEP~SAVE~BASE~TOKEN    a reader's hold, which ends with its process

SAVE tells apart the steps that have had one number, so a note stays true when its step is moved aside. BASE stands
for the weights that a trainable-only step rests on, which the note keeps too.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from mindformers_ckpt.errors import DamagedCheckpointError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.store.interface import DeniedError, NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import is_alive

PINNED, UNPINNED, HELD = "pinned", "unpinned", "held"
HOLD_SECONDS = 300.0  # how long the hold of another host outlives its last renewal

_MAX_BYTES = 4096


def step_key(step: int, summary: Summary | None) -> str:
    """Return the part of a note's name that identifies its step. MindFormers' steps have no summary."""
    base = summary.progress.base if summary else None
    return f"{step}~{_as_name(summary.attempt if summary else '')}~{_as_name(base.digest) if base else ''}"


@dataclass(frozen=True)
class Holds:
    """The notes that a root had at one moment."""

    notes: tuple[Location, ...] = ()

    @cached_property
    def pins(self) -> frozenset[str]:
        """The names of all notes that pin or unpin."""
        return frozenset(note.name for note in self.notes if not note.name.startswith(HELD))

    def is_pinned(self, step: int, summary: Summary | None) -> bool:
        was_saved_pinned = summary is not None and summary.progress.pinned
        if not self.pins:
            return was_saved_pinned
        key = step_key(step, summary)
        return f"{PINNED}~{key}" in self.pins or (was_saved_pinned and f"{UNPINNED}~{key}" not in self.pins)

    def readers(self, step: int, summary: Summary | None) -> list[str]:
        """The processes that hold the step, for a person to read."""
        holds = (note for note in self.about(step, summary) if note.name.startswith(HELD))
        return [reader for note in holds if (reader := _reader(note, None))]

    def about(self, step: int, summary: Summary | None) -> list[Location]:
        key = step_key(step, summary).split("~")
        return [note for note in self.notes if note.name.split("~")[1:4] == key]

    def keep(self, step: int, summary: Summary | None, just_written: Location | None = None) -> bool:
        """Whether an operator's pin or a living reader needs the step, itself or as a base.

        A file that was `just_written` tells the store's own time, so that a wrong clock here cannot end a hold.
        """
        weights = [_as_name(summary.weights_digest)] if summary else None
        resting = [note for note in self.notes if note.name.split("~")[3:4] == weights]
        return any(
            note.name.startswith(PINNED) or (note.name.startswith(HELD) and _reader(note, just_written))
            for note in self.about(step, summary) + resting
        )


def read_holds(root: Location, *, to_remove: bool = False) -> Holds:
    """A folder that another user has made private must not fail a save or a resume. It only stops removals."""
    folder = root / paths.HOLDS
    with suppress(NotFoundError, *([] if to_remove else [DeniedError])):
        kinds = tuple(f"{kind}~" for kind in (PINNED, UNPINNED, HELD))
        return Holds(tuple(folder / name for name in sorted(folder.list()) if name.startswith(kinds)))
    return Holds()


def set_pin(root: Location, step: int, summary: Summary | None, is_pinned: bool) -> None:
    """Durably pin or unpin a step. Without the root's lock, go on to `holding.await_safety`."""
    folder, key = root / paths.HOLDS, step_key(step, summary)
    folder.make_folder()
    root.sync()  # also if a reader has made the folder
    if is_pinned:
        (folder / f"{PINNED}~{key}").put(b"")
    elif summary and summary.progress.pinned:
        (folder / f"{UNPINNED}~{key}").put(b"")
    folder.store.delete_files([(folder / f"{UNPINNED if is_pinned else PINNED}~{key}").key])
    folder.sync()


def delete_notes(notes: list[Location]) -> None:
    """Errors are ignored, since the note of a step or of a reader that is gone does no harm."""
    for note in notes:
        with suppress(StorageError):
            note.store.delete_files([note.key])


def _reader(note: Location, just_written: Location | None) -> str | None:
    """Who has this hold, or None if it has ended."""
    try:
        claim = bytes(note.get(_MAX_BYTES))
    except NotFoundError:
        return None
    except (DeniedError, DamagedCheckpointError):
        claim = b""
    if (lives := is_alive(claim)) is None:
        renewed, now = _written_ns(note), (just_written and _written_ns(just_written)) or time.time_ns()
        lives = renewed is None or now - renewed < HOLD_SECONDS * 1e9
    return (claim.partition(b"\n")[0].decode(errors="replace") or "another process") if lives else None


def _written_ns(file: Location) -> int | None:
    return info.modified_ns if (info := file.stat()) else None


def _as_name(text: str) -> str:
    return checksums.digest(text.encode())
