"""Every failure of a save or a load is one of these, so that callers can catch them as one."""

import difflib
from collections.abc import Iterable, Sequence


class CheckpointError(Exception):
    """The base of all errors that this library raises. Each field is None where it is unknown or does not apply.

    Args:
        message: What went wrong, and what to do about it.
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
    """The ranks' tensors do not add up to whole, distinct global tensors.

    That covers missing or overlapping shards, a shard whose shape is not the one that its layout gives, ranks that
    disagree on a shape or a dtype, `Partial` placements, meta tensors, and graph-mode auto-parallel. Only optimizer
    state may be absent from some replicas.
    """


class CheckpointNotFoundError(CheckpointError):
    """The path holds no checkpoint."""


class CheckpointPrunedError(CheckpointNotFoundError):
    """The checkpoint was removed or replaced while it was being read.

    Nothing is damaged: open the directory again, or use `hold` to keep a checkpoint while you read it. A load, `verify`
    or `list` of a whole directory moves on to the latest checkpoint by itself.
    """


class DivergedError(CheckpointError):
    """Every checkpoint that the run could resume from has weights, optimizer state or a loss that are not finite."""


class DamagedCheckpointError(CheckpointError):
    """Stored bytes are missing or wrong. This is the only error that makes `resume` try an older checkpoint.

    Damage in a tensor's data shows only while it is read. `resume` then loads the older checkpoint in full. After any
    other load the parameters are undefined, and a save of them is refused until they have been loaded again.
    """


class UnsupportedFormatError(CheckpointError):
    """The files may be intact, but they need a newer release, or are of a kind that cannot be read."""


class MismatchError(CheckpointError):
    """The checkpoint is intact, but does not fit the model, the optimizer or the layout."""


class StorageError(CheckpointError):
    """The file system or the bucket refused an operation, or the ranks do not see the same folder.

    A read that fails with an I/O error or a time-out is tried again for a while before this is raised.
    """


class RootInUseError(CheckpointError):
    """Another job is writing to the checkpoint directory, or another run's checkpoints are in it."""


class SaveFailedError(CheckpointError):
    """A save did not commit. Earlier checkpoints are intact, and the next save may succeed."""


class CommunicationError(CheckpointError):
    """A collective failed or a rank has fallen silent, usually because it has died. The job has to be restarted."""


def some_of(items: Sequence[object], limit: int = 8) -> str:
    """The first few items, for a message that must stay short when thousands are at fault."""
    shown = ", ".join(map(repr, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """A message that names the nearest valid spelling."""
    nearest = difflib.get_close_matches(str(name).lower(), list(known), n=1, cutoff=0)
    return f"unknown {kind} {name!r}" + (f"; the nearest valid one is {nearest[0]!r}" if nearest else "")
