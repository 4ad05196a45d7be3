"""The rules for a weight, carried over to the two factors of its adapter."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from mindformers_ckpt.convert.naming.ties import EMBEDDING
from mindformers_ckpt.convert.rules import Rule
from mindformers_ckpt.convert.tables.links import Link

_COPY = Rule("factor", "factor", copy=True)


def factor_links(links: Iterable[Link], is_adapted: Callable[[Link], bool]) -> Iterator[Link]:
    """The rows of `lora_b` are fused as the weight's are. The parts of a fused weight all have the same `lora_a`."""
    for link in links:
        if can_carry_adapter(link) and is_adapted(link):
            first, *others = (factor(name, "a") for name in link.hf[0])
            parts = tuple(factor(name, "b") for name in link.hf[0])
            yield replace(link, name=factor(link.name, "b"), hf=(parts,), columns=None, tied_to=None)
            yield (shared := unchanged(factor(link.name, "a"), first))
            yield from (replace(shared, hf=((name,),), rule=_COPY) for name in others)


def can_carry_adapter(link: Link) -> bool:
    is_linear = all(name.endswith(".weight") and not EMBEDDING.search(name) for name in (link.name, *link.hf[0]))
    return is_linear and not (link.is_stacked or link.rule.transpose or link.rule.copy)


def factor(weight: str, which: str) -> str:
    return f"{weight.removesuffix('.weight')}.lora_{which}"


def unchanged(name: str, hf: str) -> Link:
    """The link of a tensor that keeps its shape and its order."""
    return Link(name, ((hf,),), (), 1, 1, None, Rule("kept", "kept"))
