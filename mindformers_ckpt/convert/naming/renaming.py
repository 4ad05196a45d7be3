"""From the names that a checkpoint has to those of a model that was wrapped or renamed, and back for an export."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from mindformers_ckpt.convert.view import View, as_plain
from mindformers_ckpt.convert.wrappers import ModelNames, adapted_weight, is_trained_copy, plain_name
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.reads import Request


class Renamed(View):
    """`names` maps stored names to those shown. A tensor in `from_base` gives way to one that takes its name."""

    def __init__(self, inner: Source, names: Mapping[str, str], from_base: Container[str]) -> None:
        super().__init__(inner)
        self.stored_as: dict[str, str] = {}
        for stored in inner.tensors:
            name = names.get(stored, stored)
            other = self.stored_as.setdefault(name, stored)
            if other in from_base:
                self.stored_as[name] = stored
            elif other != stored and stored not in from_base:
                raise MismatchError(
                    f"{other!r} and {stored!r} in {self.path} would both be exported for {name!r}; "
                    "name one in the `skip` of `rules`",
                    file=self.path,
                    tensor=name,
                )
        self.tensors: dict[str, TensorInfo] = {
            name: as_plain(inner.tensors[stored]) for name, stored in self.stored_as.items()
        }
        self.differing = frozenset(name for name, stored in self.stored_as.items() if stored in inner.differing)

    def show_also(self, repeats: Mapping[str, str]) -> None:
        """Add further names for tensors that are shown already."""
        for name, first in repeats.items():
            self.stored_as[name], self.tensors[name] = self.stored_as[first], self.tensors[first]

    def restate(self, request: Request) -> Iterator[Request]:
        yield Request(self.stored_as[request.name], request.box, request.out)


def as_model_names_it(source: Source, model: ModelNames, ties: Mapping[str, str]) -> Source:
    """Show a tensor under the name that it has in a model which PEFT has wrapped, or which was renamed on import.

    `ties` maps tensors that only repeat another to that one. Those that `source` lacks are offered too.
    """
    if not ties and model.renamed is str and all(map(source.tensors.__contains__, model.names)):
        return source
    held = {name: name for name in source.tensors}
    held |= {name: first for name, first in ties.items() if name not in held and first in held}
    offered = {model.renamed(name): name for name in held}
    copies = {plain_name(name): name for name in held if is_trained_copy(name)}
    spellings: dict[str, list[str]] = defaultdict(list)
    # A tie holds for the original of a module, which thus comes last, and never for PEFT's trained copy of it.
    for name in sorted(model.names, key=lambda name: (not is_trained_copy(name), name)):
        if name not in offered and model.renamed(name) == name and model.selects(name):
            # A step shows only some of its model's wrapped names, so those do not replace the base's.
            origin = model.origin(name) if model.is_at_hand else model.earlier.get(name, name)
            stored = origin if origin in held and model.earlier else offered.get(origin)
            # A new head that PEFT has wrapped is stored only as the copy that was trained.
            if stored := stored or (copies.get(origin) if ".original_module." in name else None):
                spellings[stored].append(name)
    if not spellings and len(held) == len(source.tensors):
        return source
    for stored, names in spellings.items():
        if len(names) > 1 and adapted_weight(stored):
            raise MismatchError(
                f"{source.path} has one adapter, and the model has {some_of(sorted(names))} for it; leave the other "
                "adapters out with `exclude`",
                file=source.path,
                tensor=names[0],
            )
    for stored in held:
        if stored not in spellings or model.renamed(stored) in model.names:
            spellings[stored].append(stored)
    repeats = {
        name: spellings[first][-1]
        for one, first in ties.items()
        if first in held and not is_trained_copy(spellings[first][-1])
        for name in spellings[one]
        if not is_trained_copy(name)
    }
    return Aliased(source, {name: held[stored] for stored in held for name in spellings[stored]}, repeats)
