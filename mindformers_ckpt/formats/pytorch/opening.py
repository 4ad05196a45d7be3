"""Recognising the checkpoints of PyTorch, its trainers and hyper-parallel, and the folders that hold their steps."""

from collections.abc import Sequence
from contextlib import closing, suppress

from mindformers_ckpt.errors import CheckpointNotFoundError
from mindformers_ckpt.formats import huggingface
from mindformers_ckpt.formats.pytorch import dcp, pickled_model, trainer
from mindformers_ckpt.formats.pytorch.archive import OPENING_BYTES, is_archive
from mindformers_ckpt.formats.pytorch.extra import step_in_name
from mindformers_ckpt.formats.pytorch.files import PyTorchFiles
from mindformers_ckpt.formats.pytorch.reader import PyTorchCheckpoint, SavedState
from mindformers_ckpt.formats.pytorch.source import ChunkedSource
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location

SUFFIXES = (".pt", ".pth", ".bin")

_SAFETENSORS = (huggingface.WEIGHTS, huggingface.INDEX, huggingface.ADAPTER_WEIGHTS)
_TRACKER = "latest_checkpoint_iteration.txt"  # of hyper-parallel's trainer


def is_saved_file(path: Location) -> bool:
    """Whether this is a file of `torch.save`. Its name may be anything: Lightning's end in `.ckpt`."""
    if not (info := path.stat()) or info.is_folder:
        return False
    with closing(path.open()) as file:
        return path.name.lower().endswith(SUFFIXES) or is_archive(file.read(0, OPENING_BYTES))


def is_pytorch(path: Location, listing: Sequence[str]) -> bool:
    """Whether `open_pytorch` is the one to open a path. A file lists itself."""
    if listing == [path.name] and is_saved_file(path):
        return True
    if any(name in listing for name in _SAFETENSORS):
        return False
    entries = (*pickled_model.ENTRIES, *trainer.FSDP_WEIGHTS)
    return bool(dcp.index_files(listing) or dcp.shard_files(listing)) or any(
        name in entries or _is_data(name) for name in listing
    )


def open_pytorch(path: Location, listing: Sequence[str]) -> ChunkedSource:
    if listing == [path.name] and is_saved_file(path):
        files = PyTorchFiles(path.parent)
        return PyTorchCheckpoint(SavedState(path, files, files.tree_of(path.name)))
    if any(name in listing for name in pickled_model.ENTRIES):
        return pickled_model.PickledModel(path, listing)
    if any(name in listing for name in trainer.FSDP_WEIGHTS):
        return PyTorchCheckpoint(trainer.read_state(path, listing, with_weights=True))
    files = PyTorchFiles(path)
    if names := dcp.index_files(listing):
        index = dcp.read_index(files, names)
    elif names := dcp.shard_files(listing):
        index = dcp.read_shards(files, names)
    else:
        raise CheckpointNotFoundError(
            f"{path} is an unfinished save: it has the ranks' files, but no {dcp.METADATA}. If it was copied, copy "
            "that hidden file too.",
            file=path,
        )
    saved = SavedState(
        path,
        files,
        index.tree,
        format="hyper-parallel" if index.is_hyper_parallel else "pytorch",
        runtime="mindspore" if index.is_mindspore else "pytorch",
        index_files=index.files,
        is_flattened=True,
        is_ordered=index.is_ordered,
    )
    return PyTorchCheckpoint(saved)


def checkpoint_of(file: Location) -> Location | None:
    """Return the path to load, if this file is one of PyTorch's checkpoints or a part of one."""
    if is_pytorch(file.parent, listing := file.parent.list()) or trainer.STATE in listing:
        return file.parent
    return file if is_saved_file(file) else None


def finished_steps(folder: Location, listing: Sequence[str]) -> list[str]:
    """Return the steps that torchtitan, a Trainer or hyper-parallel has finished here, by name, the latest first."""
    steps = {name: step for name in listing if (step := step_in_name(name)) is not None and "." not in name}
    if _TRACKER in listing and (tracked := (folder / _TRACKER).get(64).strip()).isdigit():
        steps = {name: step for name, step in steps.items() if step <= int(tracked)}
    are_finished = folder.store.each(lambda name: _is_finished(folder / name), steps)
    finished = [name for name, is_finished in zip(steps, are_finished, strict=True) if is_finished]
    return sorted(finished, key=steps.__getitem__, reverse=True)


def _is_finished(step: Location) -> bool:
    with suppress(NotFoundError):
        listing = step.list() if step.is_folder() else []
        return bool(dcp.index_files(listing)) or trainer.STATE in listing
    return False


def _is_data(name: str) -> bool:
    return name.endswith(dcp.DATA_SUFFIX) or (name.startswith("_rank") and name.endswith("_.safetensors"))
