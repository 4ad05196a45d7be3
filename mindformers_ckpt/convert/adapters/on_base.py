"""A PEFT adapter's folder on top of its base's, seen as one folder.

Beside the adapter itself, its folder may hold weights of two kinds. A trained copy, from `modules_to_save`, stands for
one name only. Any other weight, such as a resized embedding, replaces the base's tensor under all of its names.
"""

from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.convert.adapters.lora import MergedLora, adapters
from mindformers_ckpt.convert.adapters.peft_folder import PeftAdapter
from mindformers_ckpt.convert.adapters.tokens import ResizedBias, with_trained_tokens
from mindformers_ckpt.convert.naming.respelling import in_memory, respelled
from mindformers_ckpt.convert.naming.ties import tied_groups, usual_members
from mindformers_ckpt.convert.wrappers import TOKENS, ModelNames, plain_name
from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import Source

_LOGITS_BIAS = "final_logits_bias"  # a buffer of BART and its kin, which PEFT never stores

Groups = list[list[str]]  # each has the names of one tensor, the first of which the base stores


def on_top_of(adapter: PeftAdapter, base: Source, config: Mapping[str, Any], model: ModelNames | None) -> Source:
    """The result has the base's spelling of each name. The adapter is merged if it says so."""
    groups = list(tied_groups(base.tensors, config, base.location, base, by_default=True))
    repeats = [name for group in groups for name in group if name not in base.tensors]
    known_as = _names_in_adapter(adapter, base, repeats, config)
    in_base = ModelNames((), earlier={new: old for old, new in known_as.items()}).origin
    # A name that is the model's own stays as it is.
    spelled = {(in_base(name) if name == plain_name(name) else name): name for name in adapter.tensors}
    adapted = adapters(Aliased(adapter, spelled))
    held = {*base.tensors, *repeats, *spelled}
    if strangers := [name for name in adapted if name not in held]:
        raise MismatchError(
            f"{adapter.path} has adapters for {some_of(strangers, 3)}, which {base.path} lacks: its names look like "
            f"{min(base.tensors, default='')!r}. Pass the folder of the model that was trained as `base`.",
            file=adapter.path,
            tensor=strangers[0],
        )

    copies = {name: shown for name, shown in spelled.items() if adapter.is_trained_copy(shown)}
    replacements = {name: shown for name, shown in spelled.items() if name not in copies}
    originals = {in_base(plain_name(shown)): shown for shown in copies.values()}
    resized = _resized(adapter, base, groups, originals)
    below = _base_as_trained(adapter, base, groups + _ties_in(model), replacements, resized)

    # PEFT changes one of two tied tensors and leaves the other, so each has to be there for itself.
    changed = {*copies, *(adapted if adapter.is_merged else ())}
    stored_as = {name: name for name in below.tensors}
    for group in (group for group in groups if not changed.isdisjoint(group)):
        if model and model.is_at_hand:
            wanted = [name for name in group if model.has(known_as.get(name, name))]
        else:
            wanted = usual_members(group, base.tensors, config)
        for name in (*wanted, *(name for name in group if name in changed)):
            stored_as.setdefault(name, group[0])
    both = LayeredSource(Aliased(adapter, copies), Aliased(below, stored_as))
    return MergedLora(both, adapter.options, config, known_as) if adapter.is_merged else both


def _names_in_adapter(
    adapter: PeftAdapter, base: Source, repeats: list[str], config: Mapping[str, Any]
) -> dict[str, str]:
    """For the base's names that the adapter spells in another way, that spelling."""
    ours = ModelNames([plain_name(name).replace(TOKENS, ".weight") for name in adapter.tensors])
    known_as = respelled([*base.tensors, *repeats], config, ours.has)
    # An adapter has few layers, so a name that takes several respellings may fit after none of them alone.
    renamed = in_memory([name for name in base.tensors if not ours.has(name)], base.tensors, config)
    return known_as | {old: new for old, new in renamed.items() if ours.has(new)}


def _ties_in(model: ModelNames | None) -> Groups:
    """The names that are one tensor in the model, whatever its config says."""
    if not (model and model.record):
        return []
    groups = ([model.record.by_name[name] for name in twins] for twins in model.record.twins.values())
    return [[one.in_memory for one in group] for group in groups if not any(one.adapter for one in group)]


def _resized(adapter: PeftAdapter, base: Source, groups: Groups, originals: Mapping[str, str]) -> dict[str, str]:
    """The base's tensors that have another shape than their trained copies, each with its copy.

    The model was then resized before PEFT wrapped it. Nothing computes with the original, so the copy stands in for it.
    """
    firsts = {name: group[0] for group in groups for name in group if name not in base.tensors}
    stored = {firsts.get(name, name): copy for name, copy in originals.items()}
    return {
        name: copy
        for name, copy in stored.items()
        if name in base.tensors and base.tensors[name].shape != adapter.tensors[copy].shape
    }


def _base_as_trained(
    adapter: PeftAdapter, base: Source, groups: Groups, replacements: dict[str, str], resized: dict[str, str]
) -> Source:
    """The base with the adapter's own tensors, and with those that its folder replaces."""
    if adapter.vocabulary_size and _LOGITS_BIAS in base.tensors:
        base = ResizedBias(base, _LOGITS_BIAS, adapter.vocabulary_size)
    stored_as = resized | replacements
    for group in groups:
        given = [side[name] for side in (replacements, resized) for name in group if name in side]
        if given:
            stored_as |= {name: given[0] for name in group if name in base.tensors and name not in replacements}
    if not adapter.is_merged:
        return LayeredSource(Aliased(adapter, stored_as), base)
    for group in groups:  # the folder has a tensor's trained rows once, for all of its names
        trained = [stored_as.pop(_trained_rows(name)) for name in group if _trained_rows(name) in stored_as]
        if trained:
            stored_as |= {
                _trained_rows(name): trained[0] for name in group if name in base.tensors or name in stored_as
            }
    return with_trained_tokens(LayeredSource(Aliased(adapter, stored_as), base), adapter.options)


def _trained_rows(weight: str) -> str:
    return weight.removesuffix(".weight") + TOKENS
