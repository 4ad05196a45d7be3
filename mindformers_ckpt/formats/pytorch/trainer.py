"""A `checkpoint-N` folder of Transformers' Trainer.

Its weights are usually a Hugging Face model or a PEFT adapter, and the rest of the state lies in files beside them.
Under FSDP, the weights and the optimizer may instead be `torch.save` files or DCP folders.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.pytorch import dcp
from mindformers_ckpt.formats.pytorch.files import PyTorchFiles
from mindformers_ckpt.formats.pytorch.job import Job
from mindformers_ckpt.formats.pytorch.reader import PyTorchCheckpoint, SavedState
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.values import MAX_VALUE_BYTES
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

STATE = "trainer_state.json"  # the last file that a save writes
FSDP_WEIGHTS = ("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0")

_PARTS = {
    "optimizer": ("optimizer.pt", "optimizer.bin", "optimizer_0"),
    "scheduler": ("scheduler.pt",),
    "scaler": ("scaler.pt",),
}


def read_state(folder: Location, listing: Sequence[str], *, with_weights: bool) -> SavedState:
    """Return all but the random generators, which belong to one layout."""
    files = PyTorchFiles(folder)
    tree: dict[str, Any] = {"trainer": _read_json(folder / STATE)} if STATE in listing else {}
    indexes = [STATE] * (STATE in listing)
    parts = {"model": FSDP_WEIGHTS, **_PARTS} if with_weights else _PARTS
    for key, names in parts.items():
        name = next((name for name in names if name in listing), None)
        if name and "." in name:
            tree[key] = files.tree_of(name)
        elif name:
            index = dcp.read_index(files, [dcp.METADATA], f"{name}/")
            tree[key] = index.tree.get(key, index.tree)
            indexes += index.files
    return SavedState(folder, files, tree, index_files=indexes)


def _read_json(path: Location) -> Any:
    with reading():
        text = path.get(MAX_VALUE_BYTES)
    try:
        return json.loads(text)  # a log may hold NaN, which msgspec refuses
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is not valid: {error}", file=path) from None


class TrainerCheckpoint(Aliased):
    """The weights of a Hugging Face folder, as they are stored or converted, with the Trainer's state beside them."""

    def __init__(self, weights: Source, listing: Sequence[str], job: Job | None) -> None:
        super().__init__(weights, {name: name for name in weights.tensors})
        shapes = {name: info.plain_shape for name, info in weights.tensors.items()}
        self.state = PyTorchCheckpoint(read_state(weights.location, listing, with_weights=False), job, shapes)
        self.tensors = {**self.tensors, **self.state.tensors}
        self.step, self.runtime = self.state.step, self.state.runtime

    @property
    def bytes_read(self) -> int:
        return self.inner.bytes_read + self.state.bytes_read

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        requests = list(requests)
        self.inner.fill((request for request in requests if request.name in self.stored_as), shared=shared)
        self.state.fill((request for request in requests if request.name not in self.stored_as), shared=shared)

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        self.inner.check_files(optimizer=False, part=part, parts=parts)
        self.state.check_files(optimizer=optimizer, part=part, parts=parts)

    def fragments(self, name: str) -> Shape:
        return (self.inner if name in self.stored_as else self.state).fragments(name)

    def extra_blobs(self, rank: int | None = None, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        return self.inner.extra_blobs(rank, wanted) | self.state.extra_blobs(rank, wanted)


def with_trainer_state(weights: Source, job: Job | None = None) -> Source:
    """Add the state that a Trainer has saved beside these weights, if there is any and the job has a use for it."""
    is_wanted = job is None or job.wants_optimizer or job.extra is not None
    if weights.format != HuggingFaceFolder.format or not is_wanted or not (weights.location / STATE).exists():
        return weights
    try:
        return TrainerCheckpoint(weights, weights.location.list(), job)
    except UnsupportedFormatError:
        if job:
            raise
        return weights  # which can still be looked at
