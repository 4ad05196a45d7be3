"""A PEFT adapter folder, seen alone or on top of the folder of its base."""

from collections.abc import Iterator, Mapping
from typing import Any

from mindformers_ckpt.convert.adapters.lora import MergedLora, adapters, refuse_lost_adapters, refuse_other_adapters
from mindformers_ckpt.convert.adapters.options import changes_the_base, read_lora_options, why_not_lora
from mindformers_ckpt.convert.adapters.tokens import ResizedBias, with_trained_tokens
from mindformers_ckpt.convert.naming.respelling import in_memory, respelled
from mindformers_ckpt.convert.naming.ties import has_a_row_per_token, tied_groups, usual_members
from mindformers_ckpt.convert.wrappers import (
    PEFT_PREFIX,
    TOKENS,
    ModelNames,
    adapted_weight,
    is_trained_copy,
    plain_name,
)
from mindformers_ckpt.errors import DamagedCheckpointError, MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import ADAPTER_CONFIG, HuggingFaceFolder, read_config
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import Source

_MERGE_IN_PEFT = "Merge it with PEFT's merge_and_unload, and load the folder that save_pretrained then writes."
_LOGITS_BIAS = "final_logits_bias"  # a buffer of BART and its kin, which PEFT never stores
# No tensor shows these, and they change what an adapter computes. LoRA's scale is checked with every load.
_MUST_AGREE = ("peft_type", "alpha", "scaling", "alpha_pattern", "trainable_token_indices", "token_indices")


class PeftAdapter(Aliased):
    """The adapter's tensors under their plain names, or under the model's own where those would be ambiguous.

    Beside the adapter itself, a folder may hold weights of two kinds. A trained copy, from `modules_to_save`, stands
    for one name only. Any other, such as a resized embedding, replaces the base's tensor under all of its names.

    Attributes:
        config: The contents of `adapter_config.json`.
        is_merged: The model has no place for the adapter, so it goes into the weights.
        copies: The plain names of the trained copies.
    """

    def __init__(self, folder: HuggingFaceFolder, model: ModelNames | None) -> None:
        path = folder.location / ADAPTER_CONFIG
        self.config = read_config(folder.location, ADAPTER_CONFIG)
        if not self.config:
            raise DamagedCheckpointError(f"{folder.path} holds a PEFT adapter, but not its {ADAPTER_CONFIG}", file=path)
        if changes_the_base(self.config):
            raise UnsupportedFormatError(
                f"{path} has init_lora_weights={self.config['init_lora_weights']!r}, so the adapter does not fit its "
                f"base as that was published. {_MERGE_IN_PEFT}",
                file=path,
            )
        self._model, self._model_copies = model, _trained_copies(model) if model else {}
        # With an embedding, PEFT writes the trained copy of it twice.
        keys = [key for key in folder.tensors if not is_trained_copy(key)]
        self.copies = {plain_name(key) for key in keys if self._is_copy(key)}
        other_kind = why_not_lora(self.config)
        places = _places(keys, model) if other_kind and model else {}
        if other_kind and not places:
            raise UnsupportedFormatError(
                f"{path} has {some_of(other_kind)}, so only a model with that adapter can take it. {_MERGE_IN_PEFT}",
                file=path,
            )
        self.is_merged = not other_kind and not (model and model.has_adapters)
        super().__init__(folder, self._shown_names(folder, keys, places))
        if not other_kind:
            self._options = read_lora_options(folder.location, self.config, None, advice="remove it from that file")
            refuse_other_adapters(self)
        elif model and (lost := [name for name in self.tensors if not model.has(name)]):
            raise MismatchError(
                f"{folder.path} has {some_of(lost, 3)}, for which the model has no place. Give it the same adapter.",
                file=folder.path,
                tensor=lost[0],
            )
        if not self.is_merged:
            self._check_options()

    @property
    def vocabulary_size(self) -> int | None:
        """That of the embedding or the head in the folder, if it has one."""
        shapes = (info.shape for name, info in self.tensors.items() if has_a_row_per_token(plain_name(name)))
        sizes = {shape[0] for shape in shapes if shape}
        return sizes.pop() if len(sizes) == 1 else None

    def refuse_without_base(self, model: ModelNames | None) -> None:
        """A model whose other weights were never loaded would otherwise train from random ones."""
        given = {name for stored in self.tensors for name in (stored, model.renamed(stored))} if model else set()
        if model and all(
            not (model.strict and model.selects(name)) or name in given or plain_name(name) in given
            for name in model.names
        ):
            refuse_lost_adapters(self, model, can_merge=False)
            if any(map(model.has, self.tensors)):
                return
        trained_on = self.config.get("base_model_name_or_path")
        raise MismatchError(
            f"{self.path} holds only a PEFT adapter. Pass the folder of the model that it was trained on"
            + f" ({trained_on})" * bool(trained_on)
            + " as `base`"
            + ", or strict=False if the model has its other weights already" * (not self.is_merged),
            file=self.path,
        )

    def on_top_of(self, base: Source, config: Mapping[str, Any]) -> Source:
        """The base and the adapter as one folder, with the base's spelling of each name."""
        groups = list(tied_groups(base.tensors, config, base.location, base, by_default=True))
        repeats = [name for group in groups for name in group if name not in base.tensors]
        ours = ModelNames([plain for name in self.tensors for plain in _weights_named_by(name)])
        known_as = respelled([*base.tensors, *repeats], config, ours.has)
        # An adapter has few layers, so a name that takes several respellings may fit after none of them alone.
        renamed = in_memory([name for name in base.tensors if not ours.has(name)], base.tensors, config)
        known_as |= {old: new for old, new in renamed.items() if ours.has(new)}
        in_base = ModelNames((), earlier={new: old for old, new in known_as.items()}).origin
        adapter = Aliased(self, {(in_base(n) if n == plain_name(n) else n): n for n in self.tensors})
        held = {*base.tensors, *repeats, *adapter.tensors}
        if strangers := [name for name in adapters(adapter) if name not in held]:
            raise MismatchError(
                f"{self.path} has adapters for {some_of(strangers, 3)}, which {base.path} lacks: its names look like "
                f"{min(base.tensors, default='')!r}. Pass the folder of the model that was trained as `base`.",
                file=self.path,
                tensor=strangers[0],
            )
        copies = {in_base(plain_name(name)): name for name in self.tensors if plain_name(name) in self.copies}
        replaced = {name: shown for name, shown in adapter.stored_as.items() if plain_name(shown) not in self.copies}
        replaced |= {name: shown for name, shown in adapter.stored_as.items() if self._is_original(shown)}
        below = self._base_as_trained(base, groups + self._ties_in_model(), replaced, copies)
        # PEFT changes one of two tied tensors and leaves the other, so each has to be there for itself.
        changed = {*adapter.tensors, *(adapters(adapter) if self.is_merged else ())}.difference(replaced)
        apart: dict[str, str] = {}
        for group in (group for group in groups if not changed.isdisjoint(group)):
            usual = usual_members(group, base.tensors, config)
            wanted = (name for name in group if name in changed or self._model_has(known_as.get(name, name), usual))
            apart |= {name: group[0] for name in wanted if name not in below.tensors}
        top = Aliased(adapter, {name: name for name in adapter.tensors if name not in replaced})
        both = LayeredSource(top, Aliased(below, {name: name for name in below.tensors} | apart))
        return MergedLora(both, self._options, config, known_as) if self.is_merged else both

    def _base_as_trained(
        self, base: Source, groups: list[list[str]], replaced: Mapping[str, str], copies: Mapping[str, str]
    ) -> Source:
        """The base with the tensors that the adapter's folder replaces, and the adapter's own.

        Where a trained copy has another shape than the base's tensor, the model was resized before PEFT wrapped it.
        Nothing computes with the original then, so the copy can stand in for it.
        """
        firsts = {name: group[0] for group in groups for name in group if name not in base.tensors}
        resized = {
            firsts.get(name, name): shown
            for name, shown in copies.items()
            if (own := base.tensors.get(firsts.get(name, name))) and own.shape != self.tensors[shown].shape
        }
        stored_as = resized | dict(replaced)
        for group in groups:
            given = [side[name] for side in (replaced, resized) for name in group if name in side]
            if given:
                stored_as |= {name: given[0] for name in group if name in base.tensors and name not in replaced}
        if (size := self.vocabulary_size) and _LOGITS_BIAS in base.tensors:
            base = ResizedBias(base, _LOGITS_BIAS, size)
        below: Source = LayeredSource(Aliased(self, stored_as), base)
        if not self.is_merged or not any(name.endswith(TOKENS) for name in below.tensors):
            return below
        for group in groups:  # the folder has the rows once, for all of the names
            held = [name.removesuffix(".weight") + TOKENS for name in group if name in below.tensors]
            trained = (name.removesuffix(".weight") + TOKENS for name in group)
            if rows := next((stored_as[name] for name in trained if name in stored_as), None):
                stored_as = {name: shown for name, shown in stored_as.items() if shown != rows}
                stored_as |= dict.fromkeys(held, rows)
        return with_trained_tokens(LayeredSource(Aliased(self, stored_as), base), self._options)

    def _ties_in_model(self) -> list[list[str]]:
        """The names that are one tensor in the model, whatever its config says."""
        if not (self._model and self._model.record):
            return []
        record = self._model.record
        groups = ([record.by_name[name] for name in twins] for twins in record.twins.values())
        return [[one.in_memory for one in group] for group in groups if not any(one.adapter for one in group)]

    def _model_has(self, name: str, usual: list[str]) -> bool:
        return self._model.has(name) if self._model and self._model.is_at_hand else name in usual

    def _is_copy(self, key: str) -> bool:
        modules = self.config.get("modules_to_save") or ()
        path = f".{plain_name(key)}"
        is_own = adapted_weight(path) is None and ".original_module." not in key and ".base_layer." not in key
        is_listed = any(f".{module}." in path for module in modules)
        return is_own and (is_listed or plain_name(key) in self._model_copies)

    def _is_original(self, shown: str) -> bool:
        return ".original_module." in self.stored_as[shown]

    def _shown_names(self, folder: Source, keys: list[str], places: Mapping[str, str]) -> dict[str, str]:
        shown: dict[str, str] = {}
        for key in sorted(keys, key=lambda key: ".original_module." in key):
            plain, is_original = plain_name(key), ".original_module." in key
            name = places.get(key) or (plain if is_original else self._model_copies.get(plain, plain))
            if shown.setdefault(name, key) != key and not is_original:
                raise MismatchError(f"{folder.path} holds several adapters for one layer", file=folder.path)
        # Where tied layers share a tensor of the adapter, the folder may have it under only one of its names.
        record = self._model.record if self._model else None
        for name, twins in record.twins.items() if record else ():
            held = [shown[one] for twin in twins for one in (twin, plain_name(twin)) if one in shown]
            is_absent = name not in shown and plain_name(name) not in shown
            if held and is_absent and record and record.by_name[name].adapter:
                shown[name if places or is_trained_copy(name) else plain_name(name)] = held[0]
        return shown

    def _check_options(self) -> None:
        record = self._model.record if self._model else None
        if not (record and self._model):
            return
        filled = {one.adapter for one in record.weights if one.adapter and self._model.selects(one.name)}
        for own in (record.adapters[name] for name in sorted(filled & record.adapters.keys())):
            keys = [key for key in _MUST_AGREE if key in self.config and (key != "alpha_pattern" or "alpha" in own)]
            if differing := [key for key in keys if (self.config[key] or None) != (own.get(key) or None)]:
                wanted = ", ".join(f"{key}={self.config[key]!r}" for key in differing)
                raise MismatchError(
                    f"the adapter in {self.path} was trained with {wanted}; give the model's adapter the same",
                    file=self.path,
                )


def _trained_copies(model: ModelNames) -> dict[str, str]:
    """A model that PEFT has wrapped holds both the base's module and a copy of it. One that is selected counts."""
    names = sorted(filter(is_trained_copy, model.names), key=lambda name: (model.selects(name), name))
    return {plain_name(name): name for name in names}


def _weights_named_by(name: str) -> list[str]:
    """The names in the base that one of the adapter's tensors stands for or belongs to."""
    plain = plain_name(name)
    return [plain.removesuffix(TOKENS) + ".weight"] if plain.endswith(TOKENS) else [plain]


def _places(keys: list[str], model: ModelNames) -> dict[str, str]:
    """For the keys that are an adapter's own, the model's names. Those have the adapter's name as one more part."""
    known = {key.removeprefix(PEFT_PREFIX): key for key in keys}
    names = sorted(name for name in model.names if model.selects(name) and not is_trained_copy(name))
    places: dict[str, str] = {}
    for name in names:
        for key in (known[short] for short in _without_adapter(name.removeprefix(PEFT_PREFIX)) if short in known):
            if places.setdefault(key, name) != name:
                raise MismatchError(
                    f"the model has both {places[key]!r} and {name!r} for one tensor of the adapter; leave the other "
                    "adapters out with `exclude`",
                    tensor=name,
                )
    return places


def _without_adapter(name: str) -> Iterator[str]:
    """The name without its last part, or without the one before that."""
    *module, before, last = ["", "", *name.split(".")]
    module = module[2:]
    if before in ("base_layer", "original_module"):
        return
    yield ".".join([*module, before])
    yield ".".join([*module, last])
    if module[-1:] == ["lora_magnitude_vector"]:
        yield ".".join(module)
