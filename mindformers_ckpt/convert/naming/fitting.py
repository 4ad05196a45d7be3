"""The rules for a model that has Hugging Face's own names, whatever its `model_type`.

Almost every tensor passes unchanged. But a folder stores tied tensors once, and its experts one by one, whereas
`transformers` stacks them in memory. The rules are worked out anew each time, in both directions.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.families import family_of
from mindformers_ckpt.convert.families.common import DERIVED
from mindformers_ckpt.convert.folders.unwrapping import unties
from mindformers_ckpt.convert.naming.respelling import in_memory, respelled
from mindformers_ckpt.convert.naming.ties import HEADS, TIE_KEY, tied_groups, usual_members
from mindformers_ckpt.convert.rules import EXPERT, Conversion, Rule, listed
from mindformers_ckpt.convert.tables.model_config import MAX_COUNT, with_values
from mindformers_ckpt.convert.tables.table import Table, matches, respellings
from mindformers_ckpt.convert.wrappers import ModelNames, plain_name
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError
from mindformers_ckpt.formats.huggingface import CONFIG
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.store.location import Location

OWN_NAMES = "none"  # as a `family`
_EXPERT = re.compile(r"(.*experts\.)(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)\.weight")
_MINDFORMERS = re.compile(r"^embedding\.word_embeddings\.|^decoder\.layers\.\d+\.(self_attention|mlp)\.linear_")
_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")
_STACKS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}


class Fitting:
    """Fits the given rules to a folder and a model. `weights` is None for a folder that has only a config.

    Attributes:
        is_own: The model has the folder's own names, not those of a table.
        recorded: The rules that lead to the same choice again.
        rules: The rules to convert by.
        family_table: The table for the folder's `model_type`, if there is one and the rules leave the choice open.
    """

    def __init__(
        self,
        given: Conversion,
        folder: Location,
        config: Mapping[str, Any],
        weights: Source | None,
        model: ModelNames | None,
        *,
        exporting: bool = False,
    ) -> None:
        self._given, self._folder, self._weights, self._exporting = given, folder, weights, exporting
        self._config, self._model = with_values(config, given.config), model or ModelNames((), is_at_hand=False)
        stored = weights.tensors if weights else map(self._model.origin, self._model.names)
        self._names = dict.fromkeys(name for name in stored if exporting or not matches(name, given.skip))
        self._renamed: dict[str, str] = {}  # by the model's record
        self.family_table: Table | None = None
        self.recorded = self.rules = given
        self.is_own = False
        if given.rules or "*" in listed(given.keep) or str(given.family or OWN_NAMES).lower() != OWN_NAMES:
            return
        with suppress(UnsupportedFormatError, MismatchError):  # raised again if the table is chosen
            self.family_table = Table(replace(given, family=None, keep=()), folder / CONFIG, config)
        if given.family is None and self._has_names_of_table():
            return
        rules = list(self._own_rules())
        if given.family or self._has_own_names(rules):
            self.is_own, self.recorded = True, replace(given, family=OWN_NAMES)
            self.rules = replace(self.recorded, keep=("*", *listed(given.keep)), rules=tuple(rules), hf_aliases={})

    def _has_names_of_table(self) -> bool:
        if self.family_table is None:  # the config is at fault, or the model_type has no table
            ours = (self._model.origin(name) for name in self._model.names)
            is_mindformers = any(_MINDFORMERS.search(name) for name in ours)
            return is_mindformers and not (self._weights and any(map(_MINDFORMERS.search, self._names)))
        return any(self._model.has(link.name) and link.name not in link.hf_names for link in self.family_table.links)

    def _has_own_names(self, rules: list[Rule]) -> bool:
        if not self._model.names:
            return family_of(self._config) is None and bool(self._config or self._given.keep)
        if any(map(self._model.has, [*self._names, *(rule.name for rule in rules)])):
            return True
        # With a prefix of its own, the model is best shown these names, so that the error can suggest a `rename`.
        ours, theirs = ({_ending(name) for name in side} for side in (map(plain_name, self._model.names), self._names))
        return 2 * len(ours & theirs) > len(ours) or (self.family_table is None and bool(self._given.keep))

    def _own_rules(self) -> Iterator[Rule]:
        """What the model has recorded comes first. The rest is inferred from the names."""
        has = self._model.has
        recorded = list(self._recorded_rules())
        converted = [rule for rule in recorded if not _only_renames(rule)]
        self._renamed = {rule.hf[0]: rule.name for rule in recorded if _only_renames(rule)}
        yield from converted
        taken = {name.partition(DERIVED)[0] for rule in converted for name in _parts_of(rule)}
        groups = list(tied_groups(self._names, self._config, self._folder, self._weights, by_default=self._ties()))
        groups += self._recorded_groups({name for group in groups for name in group})
        stacks = _stacks([name for name in self._names if not has(name) and name not in taken])
        taken.update(name for rule in stacks.values() for name in _parts_of(rule))
        loose = [name for name in self._names if name not in taken]
        absent = [name for group in groups for name in group if name not in self._names and name not in HEADS]
        spelling = self._spellings([*loose, *stacks, *absent])
        apart = [name for key, rule in stacks.items() if not has(spelling.get(key, key)) for name in _parts_of(rule)]
        if apart:  # the model keeps them apart too
            spelling |= self._spellings([*loose, *apart, *absent])
        for key, rule in stacks.items():
            if has(name := spelling.get(key, key)):
                yield replace(rule, name=name)
        for group in groups:
            yield from self._tie(group, spelling)
        for stack in (name for name in loose if _STACK.fullmatch(name) and not has(spelling.get(name, name))):
            if experts := list(self._experts_within(stack, spelling.get(stack, stack))):
                spelling.pop(stack, None)
                yield from experts
        tied = {name for group in groups for name in group}
        for name in (*loose, *apart):
            if name in spelling and name not in tied:
                yield Rule(spelling[name], name, optional=True)

    def _recorded_rules(self) -> Iterator[Rule]:
        """The model's rules for the tensors that the folder has in their converted form, with or without a head."""
        record = self._model.record
        if not (record and record.architecture):
            return
        backbone = f"{record.architecture.backbone}."
        for weight in record.in_memory.values():
            if not weight.folder or not self._model.has(weight.in_memory):
                continue
            bare = tuple(name.removeprefix(backbone) for name in weight.folder)
            for parts in (weight.folder, bare, tuple(backbone + name for name in bare)):
                rule = replace(weight.rule(), hf=parts)
                if all(name.partition(DERIVED)[0] in self._names for name in _parts_of(rule)):
                    yield rule
                    break

    def _recorded_groups(self, grouped: set[str]) -> list[list[str]]:
        """The model's ties that its config alone does not show. The first of each group is among the folder's names."""
        record, groups = self._model.record, defaultdict(list)
        stored_as = {name: stored for stored, name in self._renamed.items()}
        for name, first in record.ties.items() if record else ():
            stored = stored_as.get(first, first)
            if stored in self._names and stored_as.get(name, name) not in self._names and name not in grouped:
                groups[stored].append(name)
        return [[stored, *others] for stored, others in groups.items() if stored not in grouped]

    def _experts_within(self, stack: str, spelling: str) -> Iterator[Rule]:
        """Yield rules for a model that keeps apart the experts of one stored tensor. `forms.py` cuts them out."""
        shape = self._weights.tensors[stack].shape if self._weights else ()
        (stored, _, kind), prefix = stack.rpartition("."), spelling.rpartition(".")[0]
        parts = _STACKS[kind][0]
        if len(shape) == 3 and shape[0] <= MAX_COUNT and self._model.has(f"{prefix}.0.{parts[0]}.weight"):
            endings = (f".{expert}.{part}.weight" for expert in range(shape[0]) for part in parts)
            yield from (Rule(prefix + ending, stored + ending) for ending in endings)

    def _spellings(self, names: list[str]) -> dict[str, str]:
        aliases = self._given.hf_aliases
        aliased = {name: next(respellings(name, aliases), self._renamed.get(name, name)) for name in names}
        if not self._model.is_at_hand:  # a step that shows few names may fit after no one respelling, but after all
            usual = in_memory([name for name in aliased.values() if not self._model.has(name)], names, self._config)
            if any(map(self._model.has, usual.values())):
                aliased = {name: usual.get(alias, alias) for name, alias in aliased.items()}
        further = respelled(list(aliased.values()), self._config, self._model.has)
        return {name: new for name, alias in aliased.items() if (new := further.get(alias, alias)) != name}

    def _ties(self) -> bool:
        """transformers 4 leaves the key out where it is true, but a config written by hand means the family's value."""
        return self.family_table.config.holds(TIE_KEY) if self.family_table else True

    def _tie(self, group: list[str], spelling: Mapping[str, str]) -> Iterator[Rule]:
        has, first = self._model.has, group[0]
        names = {hf: spelling.get(hf, hf) for hf in group}
        # With no model at hand, nothing shows that the usual ones are absent.
        offered = () if self._model.is_at_hand else usual_members(group, self._names, self._config)
        others = [hf for hf in group[1:] if hf in self._names or has(names[hf]) or hf in offered]
        stored = {names[hf] for hf in group if hf in self._names}
        others = [hf for hf in others if hf in self._names or names[hf] not in stored]
        if self._exporting and not has(names[first]) and (held := [hf for hf in others if has(names[hf])]):
            # A MindSpore Parameter that two layers share has only one name, which may be the head's.
            names[first], names[held[0]] = names[held[0]], names[first]
        yield Rule(names[first], first, optional=True)
        for hf in others:
            is_apart = self._is_apart(names[hf], is_stored=hf in self._names)
            yield Rule(names[hf], hf, tied_to=None if is_apart else names[first], optional=is_apart)

    def _is_apart(self, name: str, *, is_stored: bool) -> bool:
        """Whether a tensor that the folder's config ties to another stands for itself all the same."""
        if self._exporting:
            return unties(self._given)
        record = self._model.record
        weight = record.in_memory.get(name) if record and record.architecture else None
        return bool(is_stored and record and weight and not weight.tied_to and name not in record.ties.values())


def _ending(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def _stacks(names: Collection[str]) -> dict[str, Rule]:
    """The rules that would stack the folder's experts, by the name that each stack would have."""
    experts: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for found in filter(None, map(_EXPERT.fullmatch, names)):
        experts[found[1]][found[3]].add(int(found[2]))
    stacks = {}
    for prefix, numbers in experts.items():
        count = max(map(len, numbers.values()))
        for stack, choices in _STACKS.items():
            for parts in choices:
                if all(numbers.get(part) == set(range(count)) for part in parts):
                    hf = tuple(f"{prefix}{EXPERT}.{part}.weight" for part in parts)
                    stacks[prefix + stack] = Rule(prefix + stack, hf, experts=count)
    return stacks


def _parts_of(rule: Rule) -> list[str]:
    experts = range(int(rule.experts) or 1)
    return [name.replace(EXPERT, str(expert)) for expert in experts for name in listed(rule.hf)]


def _only_renames(rule: Rule) -> bool:
    return len(rule.hf) == 1 and not rule.experts and not rule.transpose and DERIVED not in rule.hf[0]
