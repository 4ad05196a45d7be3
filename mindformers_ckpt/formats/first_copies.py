"""A checkpoint with one copy of each tensor, for commands that make one model of it."""

from collections.abc import Iterable

from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.source import FIRST_COPY, Source
from mindformers_ckpt.layout.reads import Request


class FirstCopies(Aliased):
    """Shows the lowest rank's copy of each tensor whose copies differ."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner, {name: name for name in inner.tensors})
        self.differing = frozenset()

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        self.inner.fill((Request(one.name, one.box, one.out, FIRST_COPY) for one in requests), shared=shared)
