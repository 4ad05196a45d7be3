"""From a path to the reader of its format."""

from pathlib import Path

from mindformers_ckpt.errors import CheckpointNotFoundError, DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder, is_huggingface
from mindformers_ckpt.formats.identity import StepIdentity, moving_on
from mindformers_ckpt.formats.mindformers.reader import MindFormersCheckpoint
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import FileSource
from mindformers_ckpt.root.catalog import is_native, is_root, read_catalog, read_latest
from mindformers_ckpt.store.filesystem import FileSystem, reading
from mindformers_ckpt.store.retrying import retried


def list_existing(fs: FileSystem, path: Path) -> list[str]:
    with reading(path):
        if not fs.is_folder(path):
            problem = "is not a folder" if fs.exists(path) else "does not exist"
            raise CheckpointNotFoundError(f"{path} {problem}; give a checkpoint root or one of its steps")
        return retried(fs.list_folder, path)


def find_step(fs: FileSystem, path: Path) -> Path:
    """The latest healthy step of a root, or `path` itself if it is not a root. Damage is never passed over."""
    if latest := read_latest(fs, path):
        return latest.folder
    if not is_root(list_existing(fs, path)):
        return path
    catalog = read_catalog(fs, path)
    if catalog.has_tracker and (problem := catalog.tracker_problem()):
        raise DamagedCheckpointError(f"{problem}. Give the folder of a step, or mend it with `mfckpt rollback`.")
    latest = (catalog.resume_order() or catalog.line())[0]
    if latest.problem:
        raise latest.problem
    return latest.folder


def open_step(fs: FileSystem, path: Path) -> FileSource:
    """A step, or a root's latest, as it is stored."""

    def attempt() -> FileSource:
        folder = find_step(fs, path)
        identity = StepIdentity(fs, folder)
        if folder == path:
            list_existing(fs, folder)  # a path that never was is not a pruned step
        with identity.unless_pruned():
            return open_folder(fs, folder)

    return moving_on(attempt)


def open_folder(fs: FileSystem, folder: Path) -> FileSource:
    """One step, as it is stored."""
    listing = list_existing(fs, folder)
    if is_native(listing):
        return NativeCheckpoint(fs, folder)
    if is_huggingface(listing):
        return HuggingFaceFolder(fs, folder, listing)
    if paths.METADATA in listing or any(name.endswith(".safetensors") for name in listing):
        return MindFormersCheckpoint(fs, folder, listing)
    if paths.step_of(folder.name) is not None:
        raise DamagedCheckpointError(f"{folder} holds no tensor files")
    if "snapshots" in listing and "blobs" in listing:
        raise CheckpointNotFoundError(f"{folder} is a Hugging Face cache; give one of the folders in its `snapshots`")
    raise CheckpointNotFoundError(f"{folder} holds no checkpoint: no steps and no safetensors files")
