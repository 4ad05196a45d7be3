"""A trainable-only checkpoint on top of its base, read as one."""

from collections.abc import Callable, Iterable, Mapping

from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.store.location import PublicPath


class LayeredSource(Source):
    """`ties` maps each tensor of the base that only repeats another to that other one."""

    def __init__(self, adapter: Source, base: Source, ties: Mapping[str, str] | None = None) -> None:
        self.adapter = adapter
        self.base = base
        self.format, self.location, self.step, self.job = adapter.format, adapter.location, adapter.step, adapter.job
        self.consumed_samples, self.global_batch_size = adapter.consumed_samples, adapter.global_batch_size
        self.skipped_samples, self.divergence = adapter.skipped_samples, adapter.divergence
        self.runtime = adapter.runtime
        below = {n: info for n, info in base.tensors.items() if info.role == MODEL and n not in adapter.tensors}
        for name, original in (ties or {}).items():
            if original in adapter.tensors:  # it has been trained, so the base's repeat of it is out of date
                below.pop(name, None)
        self.tensors = {**below, **adapter.tensors}
        self.spare = frozenset(below)
        self.differing = adapter.differing | (base.differing & self.spare)
        self.differing_extra = adapter.differing_extra

    @property
    def path(self) -> PublicPath:
        return self.adapter.path

    @property
    def bytes_read(self) -> int:
        return self.adapter.bytes_read + self.base.bytes_read

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        requests = list(requests)
        self.base.fill((request for request in requests if request.name in self.spare), shared=shared)
        self.adapter.fill((request for request in requests if request.name not in self.spare), shared=shared)

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        self.base.check_files(optimizer=False, part=part, parts=parts)
        self.adapter.check_files(optimizer=optimizer, part=part, parts=parts)

    def fragments(self, name: str) -> Shape:
        return (self.base if name in self.spare else self.adapter).fragments(name)

    def weights_digest(self) -> str:
        return checksums.digest((self.base.weights_digest() + self.adapter.weights_digest()).encode())

    def extra_blobs(self, rank: int | None = None, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        return self.adapter.extra_blobs(rank, wanted)

    def random_state_blob(self, rank: int) -> bytes | None:
        return self.adapter.random_state_blob(rank)
