"""The rules for a model that has Hugging Face's own names, as one from `transformers` does.

Almost every tensor passes unchanged. But a folder stores a tied head once, and its experts one by one, whereas
`transformers` stacks them in memory.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.families import FAMILIES
from mindformers_ckpt.convert.families.common import HF_HEAD
from mindformers_ckpt.convert.rules import EXPERT, LAYER, Conversion, Rule
from mindformers_ckpt.convert.table import Table
from mindformers_ckpt.store.location import Location

UNCHANGED = Conversion(family="none", keep="*")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")
_EXPERT_GATE = re.compile(r"(.*?\.)(\d+)(\..*experts\.)(\d+)\.gate_proj\.weight")


def fitted_rules(
    given: Conversion,
    config_path: Location,
    config: Mapping[str, Any],
    folder_names: Collection[str],
    model_has: Callable[[str], bool],
) -> Conversion:
    """Return `given`, unless it chooses no table and the model has the folder's names but none of the family's."""
    if given.family or given.rules or given.keep or (folder_names and not any(map(model_has, folder_names))):
        return given
    values = {**config, **given.config}
    links = Table(given, config_path, config).links if values.get("model_type") in FAMILIES else []
    names = folder_names or [name for link in links for name in link.hf_names if model_has(name)]
    if not names or any(model_has(link.name) for link in links):
        return given
    rules = *_tie(names, values), *_stacked_experts(names, model_has)
    return replace(given, family=UNCHANGED.family, keep=UNCHANGED.keep, rules=rules)


def _tie(names: Collection[str], config: Mapping[str, Any]) -> Iterator[Rule]:
    embeddings = list(filter(_EMBEDDING.search, names))
    if len(embeddings) == 1 and config.get("tie_word_embeddings", HF_HEAD not in names):
        yield Rule(embeddings[0], embeddings[0])
        yield Rule(HF_HEAD, HF_HEAD, tied_to=embeddings[0])


def _stacked_experts(names: Collection[str], model_has: Callable[[str], bool]) -> Iterator[Rule]:
    gates = [found for name in names if (found := _EXPERT_GATE.fullmatch(name))]
    if not gates or any(model_has(gate[0]) for gate in gates):
        return
    prefix, layers = gates[0][1] + LAYER + gates[0][3], tuple(sorted({int(gate[2]) for gate in gates}))
    count = 1 + max(int(gate[4]) for gate in gates)
    for stacked, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        hf = tuple(f"{prefix}{EXPERT}.{part}_proj.weight" for part in parts)
        yield Rule(prefix + stacked, hf, layers=layers, experts=count)
