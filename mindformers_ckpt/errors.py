"""Every failure of a save or a load is one of these, so that callers can catch them as one."""

import difflib
from collections.abc import Iterable, Sequence


class CheckpointError(Exception):
    """The root of all errors that this library raises. Each field is None where it is unknown or does not apply.

    Attributes:
        step: The step that was being saved or loaded.
        rank: The lowest rank on which the error arose. Every rank raises it.
        file: The file or folder at fault.
        tensor: The name of the tensor at fault, or of the first of several.
    """

    def __init__(
        self,
        message: str = "",
        *,
        step: int | None = None,
        rank: int | None = None,
        file: object = None,
        tensor: str | None = None,
    ) -> None:
        super().__init__(message)
        self.step, self.rank, self.tensor = step, rank, tensor
        self.file = None if file is None else str(file)


class InvalidArgumentError(CheckpointError, ValueError):
    """An argument or a setting cannot be used. Nothing was changed."""


class LayoutError(CheckpointError):
    """The ranks' tensors do not add up to whole, distinct global tensors."""


class CheckpointNotFoundError(CheckpointError):
    """The path holds no checkpoint."""


class CheckpointPrunedError(CheckpointNotFoundError):
    """The step was removed or replaced while it was being read. Nothing is damaged: open the root again."""


class DivergedError(CheckpointError):
    """Every step that the run could carry on from has weights or a loss that are not finite."""


class DamagedCheckpointError(CheckpointError):
    """Stored bytes are missing or wrong. The only error that makes `resume` try an older step."""


class UnsupportedFormatError(CheckpointError):
    """The files may be intact, but this release cannot read them."""


class MismatchError(CheckpointError):
    """The checkpoint is intact, but does not fit the model, the optimizer or the layout."""


class StorageError(CheckpointError):
    """The store refused an operation, or ranks do not see the same folder."""


class RootInUseError(CheckpointError):
    """Another job is writing to the root, or another run's checkpoints are in it."""


class SaveFailedError(CheckpointError):
    """A save did not commit. Earlier checkpoints are intact, and the next save may succeed."""


class CommunicationError(CheckpointError):
    """A collective failed, usually because a rank has died."""


def some_of(items: Sequence[object], limit: int = 8) -> str:
    """The first few items, for a message that must stay short when thousands are at fault."""
    shown = ", ".join(map(repr, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """A message that names the nearest valid spelling."""
    nearest = difflib.get_close_matches(str(name).lower(), list(known), n=1, cutoff=0)
    return f"unknown {kind} {name!r}" + (f"; the nearest valid one is {nearest[0]!r}" if nearest else "")
