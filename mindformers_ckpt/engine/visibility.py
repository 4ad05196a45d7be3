"""Making sure that every rank sees one and the same folder."""

import secrets
from contextlib import closing, suppress

from msgspec import Struct

from mindformers_ckpt import interrupts
from mindformers_ckpt.engine.collectives import gather, together
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity
from mindformers_ckpt.root.catalog import read_latest
from mindformers_ckpt.root.writer import publisher_for
from mindformers_ckpt.store.interface import FullError, NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.waiting import once_visible, polls

_LONGEST_WAIT = 90.0  # NFS clients cache a folder's contents for up to a minute by default
_TOKEN = "token"


def preflight(root: Location, group: Group, timeout: float, file_bytes: int | None = None) -> None:
    """Rank 0 makes a folder with a fresh name, every rank writes a file into it, and rank 0 commits it.

    A full disk is an error only if `file_bytes`, the size of this rank's largest file, is given.
    """
    timeout = min(timeout, _LONGEST_WAIT if root.store.may_lag else 0)

    def folder_of(token: int) -> Location:
        return root / paths.WORK / f"preflight-{token:x}"

    def make() -> list[int]:
        token = secrets.randbits(64)
        try:
            if group.rank == 0:
                for path in (root / paths.WORK, folder_of(token)):
                    path.make_folder()
                (folder_of(token) / _TOKEN).put(b"1", durable=False)
        except StorageError as error:
            _raise_unless_tolerated(root, error, file_bytes)
            return [0]
        return [token]

    if not (token := int(gather(group, make, 1)[0, 0])):
        return
    folder, moved = folder_of(token), folder_of(token + 1)

    def write() -> None:
        try:
            once_visible(lambda: (folder / _TOKEN).get(1), timeout)
            once_visible(lambda: _rehearse_file(folder / str(group.rank), file_bytes or 0), timeout)
        except NotFoundError:
            raise StorageError(
                f"{root} is not the folder that rank 0 sees: what rank 0 put there did not show within {timeout:g} s. "
                "Every rank needs the same path on one shared file system, or the same URL and endpoint.",
                file=root,
            ) from None
        except StorageError as error:
            _raise_unless_tolerated(root, error, file_bytes)

    def move() -> None:
        try:
            if group.rank == 0:
                publisher_for(root).rehearse(folder / _TOKEN, 1, moved)
        except StorageError as error:
            _raise_unless_tolerated(root, error, file_bytes)

    try:
        together(group, write)
        together(group, move)
    finally:
        for path in (folder, moved) if group.rank == 0 else ():
            with suppress(StorageError):
                path.delete()


def _rehearse_file(path: Location, nbytes: int) -> None:
    """As a tensor file is made: sized first, and with its header last."""
    with closing(path.create(nbytes)):
        pass
    path.store.delete_files([path.key])
    with closing(path.create(1, 1)) as upload:
        upload.write(b"1", 0)
        upload.finish(b"0")
    if path.get(2) != b"01":
        raise StorageError(f"{path} does not hold what was written to it", file=path)


def _raise_unless_tolerated(root: Location, error: StorageError, file_bytes: int | None) -> None:
    if file_bytes is not None or not isinstance(error, FullError):
        sentences = f"cannot write to {root} as a save has to: {error}", publisher_for(root).advice
        raise StorageError(". ".join(filter(None, sentences)), file=error.file) from error


class SeenFiles(Struct, frozen=True):
    """What rank 0 saw of a step."""

    file_count: int = 0
    last_sequence: int = 0  # of the latest step in its root, or that step's number if MindFormers wrote it
    manifest_opening: bytes = b""  # an earlier step of the same number has as many files


def seen_files(folder: Location) -> SeenFiles:
    if not folder.store.may_lag:
        return SeenFiles()
    last_sequence = _last_sequence(folder.parent)  # first, so that it is from before any pruning of the step
    return SeenFiles(_count_files(folder), last_sequence, StepIdentity(folder).opening)


def await_files(folder: Location, seen: SeenFiles) -> None:
    """Until this rank sees what rank 0 did. Otherwise a lagging mount would pass for damage.

    A rank that sees a later commit than rank 0 did is not lagging: the step has been pruned.
    """
    for _ in polls(_LONGEST_WAIT) if seen.file_count else ():
        is_same = _count_files(folder) >= seen.file_count and not _is_another_step(folder, seen)
        if is_same or _last_sequence(folder.parent) > seen.last_sequence:
            return
        interrupts.allow()


def _is_another_step(folder: Location, seen: SeenFiles) -> bool:
    """A manifest that either rank could not read shows nothing, and the load will say why."""
    return bool(seen.manifest_opening) and StepIdentity(folder).opening not in (b"", seen.manifest_opening)


def _count_files(folder: Location) -> int:
    with suppress(NotFoundError):
        return len(folder.list())
    return 0


def _last_sequence(root: Location) -> int:
    with suppress(CheckpointError):
        return (latest.sequence or latest.step) if (latest := read_latest(root)) else 0
    return 0
