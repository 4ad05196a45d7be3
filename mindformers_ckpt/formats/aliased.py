"""A checkpoint whose tensors go by other or further names, and which is otherwise as it is stored."""

from collections.abc import Callable, Iterable, Mapping

from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.reads import Request


class Aliased(Source):
    """`stored_as` maps each name to show to one of `inner`'s. `ties` maps each that only repeats another to that."""

    def __init__(self, inner: Source, stored_as: Mapping[str, str], ties: Mapping[str, str] | None = None) -> None:
        self.inner, self.stored_as = inner, stored_as
        self.ties = ties or {}
        self.format, self.location, self.step, self.job = inner.format, inner.location, inner.step, inner.job
        self.consumed_samples, self.global_batch_size = inner.consumed_samples, inner.global_batch_size
        self.skipped_samples, self.divergence = inner.skipped_samples, inner.divergence
        self.runtime, self.differing_extra = inner.runtime, inner.differing_extra
        self.tensors = {name: inner.tensors[stored] for name, stored in stored_as.items()}
        self.differing = frozenset(name for name, stored in stored_as.items() if stored in inner.differing)
        self.spare = frozenset(name for name, stored in stored_as.items() if stored in inner.spare).union(self.ties)

    @property
    def bytes_read(self) -> int:
        return self.inner.bytes_read

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        restated = (Request(self.stored_as[one.name], one.box, one.out, one.rank) for one in requests)
        self.inner.fill(restated, shared=shared)

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        self.inner.check_files(optimizer=optimizer, part=part, parts=parts)

    def fragments(self, name: str) -> Shape:
        return self.inner.fragments(self.stored_as[name])

    def weights_digest(self) -> str:
        return self.inner.weights_digest()

    def extra_blobs(self, rank: int | None = None, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        return self.inner.extra_blobs(rank, wanted)

    def random_state_blob(self, rank: int) -> bytes | None:
        return self.inner.random_state_blob(rank)


def unaliased(source: Source) -> Source:
    return unaliased(source.inner) if isinstance(source, Aliased) else source
