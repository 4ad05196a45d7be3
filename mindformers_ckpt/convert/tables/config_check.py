"""Checking the export of a model with Hugging Face's own names, where only a config describes that model."""

from collections.abc import Iterator, Mapping
from typing import Any

from mindformers_ckpt.convert.families.common import HF_HEAD
from mindformers_ckpt.convert.folders.leftovers import is_leftover, other_heads
from mindformers_ckpt.convert.naming.ties import predicts_tokens
from mindformers_ckpt.convert.tables.links import Link
from mindformers_ckpt.convert.tables.table import Table, matches
from mindformers_ckpt.errors import some_of
from mindformers_ckpt.layout.box import Shape


def misfits(
    family: Table, config: Mapping[str, Any], shapes: Mapping[str, Shape], keep: str | tuple[str, ...]
) -> Iterator[str]:
    """How tensors with these `shapes` differ from those of the family's table. `keep` allows further ones."""
    expected = {name: (link, part) for link in family.links for parts in link.hf for part, name in enumerate(parts)}
    further = [name for name in shapes if name not in expected and not family.is_in_tower(name)]
    heads = set(other_heads(shapes, expected)).intersection(further)

    def is_needed(name: str, link: Link) -> bool:
        if name == HF_HEAD:
            return predicts_tokens(config) and not (heads or link.tied_to)
        is_spare = link.rule.optional or link.rule.copy or link.rule.all_or_none
        return not (is_spare or is_leftover(name, (), config) or family.is_skipped(name))

    for name, (link, part) in expected.items():
        shape = (link.rows[part], *link.columns) if link.rows and link.columns is not None else None
        if shape and shapes.get(name, shape) != shape:
            yield f"{name!r} has shape {shapes[name]}, not {shape}"
    if unknown := [n for n in further if not (n in heads or is_leftover(n, shapes[n], config) or matches(n, keep))]:
        yield f"the model has no {some_of(unknown)}"
    if lacking := [name for name, (link, _) in expected.items() if name not in shapes and is_needed(name, link)]:
        yield f"the export would lack {some_of(lacking)}"
