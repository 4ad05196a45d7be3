"""Finding the base of a trainable-only step, and making sure that it stays there."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mindformers_ckpt.errors import CheckpointError, CheckpointNotFoundError, DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.native.manifest import Base, read_summary
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import FileSource
from mindformers_ckpt.root.base_copies import copy_name, keep_copy
from mindformers_ckpt.root.catalog import read_catalog
from mindformers_ckpt.root.dependents import note_dependent
from mindformers_ckpt.root.opening import find_step, open_folder
from mindformers_ckpt.store.filesystem import FileSystem, reading

logger = logging.getLogger("mindformers_ckpt")


class KeptBase(NamedTuple):
    folder: Path
    proof: Path  # the note that protects it, or the folder itself


def locate_base(fs: FileSystem, root: Path, record: Base, given: Path | None) -> Path:
    """Where to look for the base of a step in `root`. `given` is where the user says that it is now."""
    if fs.exists(copy := root / copy_name(record.digest)):
        return copy
    recorded = Path(record.path)
    if given is None:
        # A root that was moved as a whole takes a base that it holds along.
        is_moved = not fs.exists(recorded) and _holds(fs, root / recorded.name, record.digest, if_foreign=True)
        given = root / recorded.name if is_moved else recorded
    if paths.step_of(recorded.name) is None:
        return recorded if recorded.name == copy.name and fs.exists(recorded) else given
    # In a root, the step that was trained on may no longer be the latest, or may have been set aside.
    step = given / recorded.name if fs.exists(given / recorded.name) else given
    if step.name == recorded.name and not _holds(fs, step, record.digest, if_foreign=True):
        with reading(step.parent):
            listing = fs.list_folder(step.parent) if fs.is_folder(step.parent) else []
        aside = (step.parent / name for name in sorted(listing) if step.name in name and name[0] != ".")
        return next((folder for folder in aside if _holds(fs, folder, record.digest, if_foreign=False)), step)
    return step


def copied_base(fs: FileSystem, root: Path) -> Base | None:
    """The root's copy of the base of its newest step that has one."""
    for entry in read_catalog(fs, root).resume_order() if fs.is_folder(root) else ():
        base = entry.summary.progress.base if entry.summary else None
        if base and fs.exists(copy := root / copy_name(base.digest)):
            return Base(str(copy), base.digest)
    return None


def keep_base(fs: FileSystem, root: Path, record: Base, given: Path, *, is_checked: bool) -> KeptBase | None:
    """Put a base out of the reach of retention. Returns None if it has been removed or replaced already.

    `is_checked` says that the files at the recorded path have been hashed, which takes long for a foreign base.
    """
    folder = locate_base(fs, root, record, given)
    try:
        folder = find_step(fs, folder)
        base = open_folder(fs, folder)
        is_known = is_checked and str(folder) == record.path and not isinstance(base, NativeCheckpoint)
        if not is_known and base.weights_digest() != record.digest:
            return None
        return _protect(fs, root, base, record.digest)
    except (CheckpointNotFoundError, DamagedCheckpointError):
        if fs.exists(folder):
            raise
        return None


def is_in_place(fs: FileSystem, record: Base, proof: Path) -> bool:
    """A quick check that a base which `keep_base` has protected is still there."""
    return fs.exists(proof) and _holds(fs, Path(record.path), record.digest, if_foreign=True)


def _protect(fs: FileSystem, root: Path, base: FileSource, digest: str) -> KeptBase | None:
    folder = base.path
    is_step = paths.step_of(folder.name) is not None and not isinstance(base, HuggingFaceFolder)
    # This root's retention knows its own bases, and nothing prunes a folder that is not a step.
    if folder.parent.resolve() == root.resolve() or not (is_step or folder.name == copy_name(digest)):
        return KeptBase(folder, folder)
    if is_step and isinstance(base, NativeCheckpoint):  # stock MindFormers would prune a step with a note too
        with suppress(OSError):
            note = note_dependent(fs, folder, root)
            # The step may have been saved again between being opened and getting the note.
            return KeptBase(folder, note) if _holds(fs, folder, digest, if_foreign=False) else None
    logger.info("Nothing can keep %s from being removed, so its weights are kept in %s too", folder, root)
    copy = keep_copy(fs, root, base, digest)
    return KeptBase(copy, copy)


def _holds(fs: FileSystem, folder: Path, digest: str, *, if_foreign: bool) -> bool:
    """Only our own steps can tell without being read. For other folders, the answer is `if_foreign`."""
    if not fs.exists(folder / paths.MANIFEST):
        return if_foreign and fs.exists(folder)
    with suppress(CheckpointError):
        return read_summary(fs, folder).weights_digest == digest
    return False
