"""A family's table and the user's changes, spelled out for the model that a config.json describes."""

import fnmatch
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.families import FAMILIES, family_named
from mindformers_ckpt.convert.families.common import DEFAULTS, DERIVED, Family
from mindformers_ckpt.convert.rules import EXPERT, LAYER, Conversion, Rule, listed
from mindformers_ckpt.convert.tables.links import Link
from mindformers_ckpt.convert.tables.model_config import ModelConfig, is_nested, text_values, with_values
from mindformers_ckpt.errors import (
    InvalidArgumentError,
    MismatchError,
    UnsupportedFormatError,
    some_of,
    unknown_name,
)
from mindformers_ckpt.layout.names import OPTIONAL_SCRATCH, leaf
from mindformers_ckpt.layout.prefixes import prefix_change
from mindformers_ckpt.store.location import Location

logger = logging.getLogger("mindformers_ckpt")

MAX_TENSORS = 1 << 20
NOT_WEIGHTS = OPTIONAL_SCRATCH | {"inv_freq"}  # counters, and values that a model works out from its config
_NO_FAMILY = Family([], DEFAULTS)
# What lies beside the language model in a model that has a `text_config`: its encoders and their projections.
_ENCODERS = ("vision_*", "visual.*", "audio_*", "multi_modal_projector.*", "mm_projector.*", "image_newline")
_TOWERS = tuple(prefix + pattern for prefix in ("", "model.") for pattern in _ENCODERS)


class Table:
    def __init__(self, conversion: Conversion, config_path: Location, config: Mapping[str, Any]) -> None:
        self.conversion = conversion
        values = text_values(with_values(config, conversion.config))
        family = _family(conversion, values.get("model_type"), config_path)
        self.config = ModelConfig(config_path, values, family.defaults)
        self.has_family = family is not _NO_FAMILY
        self.family = family if self.has_family else family_named(values.get("model_type")) or family
        self.has_towers = self.has_family and is_nested(config)
        self._tensor_count = 0
        own = [link for rule in conversion.rules for link in self._spell_out(rule)]
        self._own_names = {link.name for link in own if not link.rule.copy}
        hf_names = {name for link in own for name in link.hf_names}
        self.links = own + [
            link
            for rule in family.rules
            for link in self._spell_out(_restyled(rule, conversion))
            if (link.rule.copy or link.name not in self._own_names) and hf_names.isdisjoint(link.hf_names)
        ]
        _refuse_repeats(link.name for link in self.links if not link.rule.copy)
        _refuse_repeats(name for link in self.links for name in link.hf_names)

    def is_skipped(self, name: str) -> bool:
        return matches(name.partition(DERIVED)[0], self.conversion.skip)

    def is_in_tower(self, name: str) -> bool:
        """Whether the tensor belongs to an encoder beside the language model. Such a tensor keeps its name."""
        return self.has_towers and matches(name, _TOWERS)

    def name_in_memory(self, hf_name: str) -> str:
        """What transformers calls one of the table's tensors once it is loaded. PEFT's adapters go by these names."""
        name = self.family.name_in_memory(hf_name) if self.has_family else hf_name
        if self.is_in_tower(name):
            return f"model.{name.removeprefix('model.')}"
        return next(respellings(name, {"model.": "model.language_model."}), name) if self.has_towers else name

    def mentions(self, name: str) -> bool:
        """Whether the caller's rules name, skip or keep this tensor of the model."""
        return name in self._own_names or self.is_skipped(name) or self._keeps(name)

    def select(
        self, path: Location, stored: Iterable[str], needs: Callable[[Link], list[str]], copies: Container[str] = ()
    ) -> list[Link]:
        """The links that the tensors at `path` can feed. Every tensor must be used, or be skipped on purpose."""
        stored = list(stored)
        available = {name for name in stored if not self.is_skipped(name)}
        wanted = [link for link in self.links if not all(map(self.is_skipped, needs(link)))]
        found = [link for link in wanted if not link.rule.copy and not available.isdisjoint(needs(link))]
        labels = {None} | {link.rule.all_or_none for link in found}
        chosen = [
            link
            for link in wanted
            if link.rule.all_or_none in labels
            and not ((link.rule.optional or link.rule.copy or link.tied_to) and available.isdisjoint(needs(link)))
        ]
        used = {name for link in chosen for name in needs(link)}
        left = [name for name in stored if name in available and name not in used and name not in copies]
        kept = [name for name in left if self._keeps(name)]
        uncovered = [name for name in left if not self._keeps(name) and leaf(name) not in NOT_WEIGHTS]
        problems = []
        if lacking := sorted(used - available):
            problems.append(f"it lacks {some_of(lacking)}")
        if uncovered:
            problems.append(f"no rule covers {some_of(uncovered)} (see `rules`, with its `keep` and `skip`)")
        if change := prefix_change(lacking, uncovered):
            problems.append(self._prefix_advice(lacking, *change))
        if problems:
            raise MismatchError(
                f"{path} does not fit the model in {self.config.path}: {'; '.join(problems)}", file=path
            )
        chosen += [Link(name, ((name,),), (), 1, 1, None, Rule("kept", "kept")) for name in kept]
        if skipped := sorted(set(stored) - used - set(kept)):
            logger.info("The rules leave out %s of %s", some_of(skipped), path)
        _refuse_repeats(link.name for link in chosen if not link.rule.copy)
        _refuse_repeats(name for link in chosen for name in link.hf_names)
        return chosen

    def _prefix_advice(self, lacking: list[str], stored: str, in_table: str) -> str:
        if {link.name for link in self.links}.isdisjoint(lacking):
            option = f"hf_aliases={self.conversion.hf_aliases | {stored: in_table}!r}"
        else:
            # Each prefix of the family's table is respelled once, so those that are already changed need it too.
            changed = self.conversion.prefixes.items()
            earlier = {old: next(respellings(new, {in_table: stored}), new) for old, new in changed}
            option = f"prefixes={ ({in_table: stored} | earlier)!r}"
        return f"if they are the same tensors under another prefix, pass `rules` with {option}"

    def _keeps(self, name: str) -> bool:
        return matches(name, self.conversion.keep) or self.is_in_tower(name)

    def _spell_out(self, rule: Rule) -> Iterator[Link]:
        config, parts = self.config, listed(rule.hf)
        layers = config.numbers(rule.layers) if LAYER in parts[0] else [0]
        if not layers or not config.holds(rule.when):
            return
        experts = config.numbers(rule.experts) if EXPERT in parts[0] else [0]
        self._tensor_count += len(layers) * len(experts) * len(parts)
        if not experts or self._tensor_count > MAX_TENSORS:
            raise MismatchError(
                f"{config.path} describes no experts, or more than the limit of {MAX_TENSORS} tensors", file=config.path
            )
        rows = tuple(map(config.size, listed(rule.rows)))
        groups = config.size(rule.groups) if rule.fuse == "kv_groups" else 1 if rule.fuse == "blocks" else None
        pad_to = self.conversion.pad_vocab_to if rule.vocabulary else 1
        first = config.size(rule.hf_first_layer, least=0)
        columns = None if rule.columns is None else tuple(map(config.size, listed(rule.columns)))
        rotary = config.size(rule.rotary, least=0)
        heads = tuple(config.size(count, least=0) for count in listed(rule.rotary_heads)) if rotary else ()
        for layer in layers:
            names = [name.replace(LAYER, str(first + layer)) for name in parts]
            hf = tuple(tuple(name.replace(EXPERT, str(expert)) for name in names) for expert in experts)
            tied_to = rule.tied_to and rule.tied_to.replace(LAYER, str(layer))
            name = rule.name.replace(LAYER, str(layer))
            yield Link(name, hf, rows, groups, pad_to, tied_to, rule, columns, rotary, heads)


def respellings(name: str, prefixes: Mapping[str, str]) -> Iterator[str]:
    """Yield the name with each matching prefix replaced, the longest prefix first."""
    for old in sorted(prefixes, key=len, reverse=True):
        if name.startswith(old):
            yield prefixes[old] + name.removeprefix(old)


def _family(conversion: Conversion, model_type: object, config_path: Location) -> Family:
    if family := family_named(conversion.family or model_type):
        return family
    if conversion.family is None and not conversion.rules and not conversion.keep:
        problem = f"has the unknown model_type {model_type!r}" if model_type else "is missing, or has no model_type"
        raise UnsupportedFormatError(
            f"{config_path} {problem}. There are tables for {', '.join(FAMILIES)}; pass `rules` that name one as their "
            "`family`, or that list your own.",
            file=config_path,
        )
    if conversion.family and conversion.family.strip().lower() != "none":
        raise InvalidArgumentError(unknown_name("family", conversion.family, [*FAMILIES, "none"]))
    return _NO_FAMILY


def _restyled(rule: Rule, conversion: Conversion) -> Rule:
    """One of a family's rules, for a model that names or fuses its tensors in another way."""
    in_blocks = {"kv_groups": conversion.qkv == "blocks", "alternate": conversion.gate_up == "halves"}
    parts = listed(rule.hf)
    return replace(
        rule,
        name=next(respellings(rule.name, conversion.prefixes), rule.name),
        tied_to=rule.tied_to and next(respellings(rule.tied_to, conversion.prefixes), rule.tied_to),
        hf=parts[::-1] if conversion.up_first and (".gate_proj." in parts[0] or ".w1." in parts[0]) else parts,
        fuse="blocks" if in_blocks.get(rule.fuse) else rule.fuse,
    )


def matches(name: str, patterns: str | tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in listed(patterns))


def _refuse_repeats(names: Iterable[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise InvalidArgumentError(f"two rules name {name!r}")
        seen.add(name)
