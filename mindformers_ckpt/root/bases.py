"""Finding the base of a trainable-only step, and keeping it there: by a note in it, or else by a copy in the root."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mindformers_ckpt.errors import CheckpointError, CheckpointNotFoundError, DamagedCheckpointError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.identity import is_unfinished
from mindformers_ckpt.formats.mindspore.reader import MindSporeCheckpoint
from mindformers_ckpt.formats.native.manifest import Base, read_summary
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import FileSource
from mindformers_ckpt.root.catalog import read_catalog
from mindformers_ckpt.root.dependents import note_dependent
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.opening import find_step, open_folder
from mindformers_ckpt.root.receiving import weights_of
from mindformers_ckpt.root.work_folder import being_removed
from mindformers_ckpt.root.writer import RootWriter
from mindformers_ckpt.store.interface import (
    reading,
)
from mindformers_ckpt.store.location import Location

logger = logging.getLogger("mindformers_ckpt")


class KeptBase(NamedTuple):
    folder: Location
    proof: Location  # the note that protects it, or the folder itself


def locate_base(root: Location, record: Base, given: Location | None) -> Location:
    """Where to look for the base of a step in `root`. `given` is where the user says that it is now."""
    if (copy := root / copy_name(record.digest)).exists():
        return copy
    recorded = root.locate(record.path)
    if given is None:
        # A root that was moved as a whole takes a base that it holds along.
        is_moved = not recorded.exists() and _holds(root / recorded.name, record.digest, if_foreign=True)
        given = root / recorded.name if is_moved else recorded
    if paths.any_step_of(recorded.name) is None:
        return recorded if recorded.name == copy.name and recorded.exists() else given
    # In a root, the step that was trained on may no longer be the latest, or may have been set aside.
    step = given / recorded.name if (given / recorded.name).exists() else given
    if _holds(step, record.digest, if_foreign=step.name == recorded.name):
        return step
    within = step.parent if paths.any_step_of(step.name) is not None else step
    with reading():
        listing = within.list() if within.is_folder() else []
    aside = (within / name for name in sorted(listing) if name.endswith(recorded.name))
    return next((folder for folder in aside if _holds(folder, record.digest, if_foreign=False)), step)


def recorded_base(root: Location, given: Location) -> Base | None:
    """The base of the root's newest step that has one, if it has been copied into the root or set aside in its own."""
    for entry in run_history(read_catalog(root)).resumable if root.is_folder() else ():
        if base := entry.summary.progress.base if entry.summary else None:
            folder = locate_base(root, base, given)
            if _holds(folder, base.digest, if_foreign=folder.name == copy_name(base.digest)):
                return Base(str(folder), base.digest)
    # So far the run may have only local steps. The root's one copy of a base is then theirs.
    names = root.list() if (root / paths.LOCAL_RECORD).exists() else ()
    copies = [name for name in names if name.startswith(copy_name(""))]
    return Base(str(root / copies[0]), copies[0].removeprefix(copy_name(""))) if len(copies) == 1 else None


def keep_base(writer: RootWriter, record: Base, given: Location, *, is_checked: bool) -> KeptBase | None:
    """Put a base out of the reach of retention. Returns None if it has been removed or replaced already.

    `is_checked` says that the files at the recorded path have been hashed, which takes long for a foreign base.
    """
    folder = locate_base(writer.root, record, given)
    try:
        folder = find_step(folder)
        base = open_folder(folder)
        is_known = is_checked and str(folder) == record.path and not isinstance(base, NativeCheckpoint)
        if not is_known and base.weights_digest() != record.digest:
            return None
        return _protect(writer, base, record.digest)
    except (CheckpointNotFoundError, DamagedCheckpointError):
        if folder.exists():
            raise
        return None


def is_in_place(record: Base, proof: Location) -> bool:
    """A quick check that a base which `keep_base` has protected is still there."""
    return proof.exists() and _holds(proof.locate(record.path), record.digest, if_foreign=True)


def _protect(writer: RootWriter, base: FileSource, digest: str) -> KeptBase | None:
    root, folder = writer.root, base.location
    if isinstance(base, MindSporeCheckpoint) and base.files.folder.name == copy_name(digest):
        folder = base.files.folder  # its location is one of its files
    if (real := folder.resolve()).name != folder.name:  # a link such as `best` protects nothing that it points to
        folder = real
    is_step = paths.any_step_of(folder.name) is not None and not isinstance(base, HuggingFaceFolder)
    # This root's retention knows its own bases, and nothing prunes a folder that is not a step.
    if folder.parent.resolve() == root.resolve() or not (is_step or folder.name == copy_name(digest)):
        return KeptBase(folder, folder)
    if is_step and isinstance(base, NativeCheckpoint):  # stock MindFormers would prune a step with a note too
        with suppress(StorageError):
            note = note_dependent(folder, root)
            # The step may have been saved again between being opened and getting the note.
            is_safe = folder not in being_removed(folder.parent) and not is_unfinished(folder)
            if is_safe and _holds(folder, digest, if_foreign=False):
                return KeptBase(folder, note)
            if is_unfinished(folder):
                note.delete()
            return None
    logger.info("Nothing can keep %s from being removed, so its weights are kept in %s too", folder, root)
    copy = keep_copy(writer, base, digest)
    return KeptBase(copy, copy)


def _holds(folder: Location, digest: str, *, if_foreign: bool) -> bool:
    """Only our own steps can tell without being read. For other folders, the answer is `if_foreign`."""
    if not (folder / paths.MANIFEST).exists():
        return if_foreign and folder.exists()
    with suppress(CheckpointError):
        return read_summary(folder).weights_digest == digest
    return False


def copy_name(digest: str) -> str:
    """The name of the copy's folder within the root."""
    return f"base_{digest}"


def keep_copy(writer: RootWriter, base: FileSource, digest: str) -> Location:
    """Copy the base's files, without its optimizer's, unless the root has them already.

    The folder appears only once it is durable and has been read back.
    """
    root = writer.root
    folder = root / copy_name(digest)
    with suppress(DamagedCheckpointError, CheckpointNotFoundError):
        if not is_unfinished(folder):
            check_copy(folder, digest)
            root.sync()  # an earlier attempt may have failed just before this
            return folder
    staging = root / paths.WORK / f"base-{secrets.token_hex(8)}"
    copies = {staging / name: origin for name, origin in weights_of(base).origins.items()}
    folders = {staging, *(copy.parent for copy in copies)}
    try:
        for made in folders:
            made.make_folder(durable=True)
        for copy, origin in copies.items():
            copy.write(_chunks(origin))
        for made in folders:
            made.sync()
        check_copy(staging, digest)
        writer.add_folder(staging, folder)
    finally:
        with suppress(StorageError):  # the next save clears what is left
            staging.delete()
    return folder


def check_copy(folder: Location, digest: str) -> None:
    """Read every weight in the folder, and raise unless they are the ones that `digest` identifies."""
    copy = open_folder(folder)
    if isinstance(copy, NativeCheckpoint):  # its digest comes from the manifest, and reads no data
        for name in copy.file_names(optimizer=False):
            copy.files.check(name, copy.files.header(name).entries)
    if copy.weights_digest() != digest:
        raise DamagedCheckpointError(
            f"{folder} does not hold the weights of the base that it was copied from", file=folder
        )


def _chunks(origin: Location) -> Iterator[bytearray]:
    with reading():
        yield from origin.chunks()
