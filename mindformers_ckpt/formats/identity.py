"""Telling a step that was pruned or replaced under its reader from one that is damaged."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DamagedCheckpointError,
    StorageError,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location

_T = TypeVar("_T")
_OPENING_BYTES = 128  # of a manifest, which take in its digest
MOST_TRIES_IF_PRUNED = 20

# The `metadata.json` of a folder that is being made or removed in place. MindFormers quotes the "file" that it lacks.
UNFINISHED = b'{"state_dict_metadata": null, "storage_data": {"all": [{"file_name": "This step is unfinished"}]}}'
# That of a whole step whose index is being replaced, which only MindFormers cannot read meanwhile.
SWITCHING = b'{"state_dict_metadata": null, "storage_data": {"all": [{"file_name": "This step is being saved again"}]}}'


def is_switching(folder: Location) -> bool:
    with suppress(NotFoundError), closing((folder / paths.METADATA).open()) as file:
        return file.read(0, len(SWITCHING) + 1) == SWITCHING
    return False


def is_unfinished(folder: Location) -> bool:
    """Whether a folder has that marker, or holds only what came too late for a save or a step that is gone."""
    with suppress(NotFoundError), closing((folder / paths.METADATA).open()) as file:
        return file.read(0, len(UNFINISHED) + 1) == UNFINISHED
    with suppress(NotFoundError):
        names = folder.list()
        return bool(names) and all(name == paths.USED_BY or paths.has_tag(name) for name in names)
    return False


def spare_manifest_in(folder: Location) -> Location | None:
    """Find the copy that stands in for a finished step's missing manifest.

    A bucket may carry out the deletion of a pruned step's manifest after a later step has taken that name.
    """
    with suppress(NotFoundError):
        spares = [name for name in folder.list() if paths.is_spare_manifest(name)]
        if len(spares) == 1 and not is_unfinished(folder):
            return folder / spares[0]
    return None


def read_manifest_text(path: Location, limit: int) -> bytes | bytearray:
    """Read the manifest at `path`, or else its spare."""
    try:
        return path.get(limit)
    except NotFoundError:
        if (spare := spare_manifest_in(path.parent)) is None:
            raise
    return spare.get(limit)


class StepIdentity:
    """Which step a folder holds now. Note it before reading anything else there."""

    def __init__(self, folder: Location, manifest: bytes | bytearray | None = None) -> None:
        """`manifest` is the text of the folder's manifest, if that has just been read."""
        self._folder = folder
        self.opening = self._manifest_opening() if manifest is None else bytes(manifest[:_OPENING_BYTES])
        self.has_manifest = bool(self.opening)

    @contextmanager
    def unless_pruned(self) -> Iterator[None]:
        """Turn a failed read into `CheckpointPrunedError` if the step has gone, or another has taken its place."""
        try:
            yield
        except (DamagedCheckpointError, CheckpointNotFoundError, StorageError) as error:
            if not isinstance(error, CheckpointPrunedError) and self.has_gone():
                raise self.pruned() from None
            error.step = paths.step_of(self._folder.name) if error.step is None else error.step
            raise

    def is_same(self, other: "StepIdentity") -> bool:
        return self.has_manifest and self.opening == other.opening

    def pruned(self) -> CheckpointPrunedError:
        return CheckpointPrunedError(
            f"{self._folder} was pruned or replaced while it was being read; open its root again for the latest step",
            file=self._folder,
            step=paths.step_of(self._folder.name),
        )

    def has_gone(self) -> bool:
        with suppress(StorageError):
            # While a step is replaced its folder is away for a moment, so the manifest gets a second look.
            if not (opening := self._manifest_opening()) and (is_unfinished(self._folder) or not self._folder.exists()):
                return True
            return (opening or self._manifest_opening()) not in (b"", self.opening)
        return False

    def _manifest_opening(self) -> bytes:
        with suppress(StorageError), closing((self._folder / paths.MANIFEST).open()) as file:
            return bytes(file.read(0, _OPENING_BYTES))
        return b""


def retry_if_pruned(read_latest: Callable[[], _T]) -> _T:
    """Read a root's latest step, and start again if that step is pruned meanwhile."""
    for _ in range(MOST_TRIES_IF_PRUNED - 1):
        with suppress(CheckpointPrunedError):
            return read_latest()
    return read_latest()
