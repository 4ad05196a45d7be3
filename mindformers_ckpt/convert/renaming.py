"""A checkpoint whose weights were renamed on import, seen under the names that the rules know."""

from collections.abc import Container, Iterator, Mapping

from mindformers_ckpt.convert.lora import as_plain
from mindformers_ckpt.convert.view import View
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.reads import Request


class Renamed(View):
    """`names` maps stored names to those shown. A tensor in `from_base` gives way to one that takes its name."""

    def __init__(self, inner: Source, names: Mapping[str, str], from_base: Container[str]) -> None:
        super().__init__(inner)
        self._stored_as: dict[str, str] = {}
        for stored in inner.tensors:
            name = names.get(stored, stored)
            other = self._stored_as.setdefault(name, stored)
            if other in from_base:
                self._stored_as[name] = stored
            elif other != stored and stored not in from_base:
                raise MismatchError(
                    f"{other!r} and {stored!r} in {self.path} would both be exported for {name!r}",
                    file=self.path,
                    tensor=name,
                )
        self.tensors = {name: as_plain(inner.tensors[stored]) for name, stored in self._stored_as.items()}
        self.differing = frozenset(name for name, stored in self._stored_as.items() if stored in inner.differing)

    def restate(self, request: Request) -> Iterator[Request]:
        yield Request(self._stored_as[request.name], request.box, request.out)
