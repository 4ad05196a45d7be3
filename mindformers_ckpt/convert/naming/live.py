"""Asking a live `transformers` or PEFT model for its record. Neither library is imported."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.adapters.live import adapter_configs, peft_note
from mindformers_ckpt.convert.naming.conversions import FolderForm, folder_forms
from mindformers_ckpt.convert.naming.record import RECORD_KEY, Architecture, ModelRecord, Weight, agreed_options
from mindformers_ckpt.convert.wrappers import adapter_of, plain_name, without_replicators
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.shard import MODEL, Shard

logger = logging.getLogger("mindformers_ckpt")

_OF_THE_HOST = {"base_model_name_or_path": None}  # which ranks need not agree on, and an export replaces


class ModelRecorder:
    """Gives the notes that a save stores about its model. The tensors are described again only after a change."""

    def __init__(self) -> None:
        self._key: object = None
        self._text = ""

    def notes(self, stages: Any, shards: Sequence[Shard]) -> dict[str, Any]:
        notes = peft_note(stages)
        if "transformers.modeling_utils" not in sys.modules:  # which PEFT imports too
            return notes
        given = stages if isinstance(stages, list | tuple) else [stages]
        excerpts = [stage.module for stage in given if isinstance(stage, Mapping) and hasattr(stage, "module")]
        modules = excerpts or [getattr(stage, "submod", getattr(stage, "submodule", stage)) for stage in given]
        if not modules or not all(hasattr(module, "named_modules") for module in modules):
            return notes
        try:
            text = self._describe(modules, shards, is_excerpt=bool(excerpts))
        except Exception as error:  # no release of transformers may cost a job its checkpoint
            if self._key != (key := repr(error)):
                logger.warning("The model cannot be described, so an export will go by its names alone: %s", key)
            self._key = key
            return notes
        return notes | {RECORD_KEY: text} if text else notes

    def _describe(self, modules: list[Any], shards: Sequence[Shard], *, is_excerpt: bool) -> str:
        found = [_transformers_model(module) for module in modules]
        is_one_model = len({(prefix, type(model)) for prefix, model in found}) == 1
        prefix, model = found[0] if is_one_model else ("", None)
        wrapped = [one for module in modules for one in _peft_model(module, prefix)]
        if model is None and not wrapped:
            return ""
        adapters, active = _adapters(wrapped)
        configs = [one.config.to_json_string(use_diff=False) for _, one in found if one is not None]
        key = shards, configs, adapters, active
        if key != self._key:
            if model is None or len(set(configs)) > 1 or "transformers.conversion_mapping" not in sys.modules:
                prefix, model = "", None
            record = ModelRecord((), model and _architecture(model), prefix, adapters, active)
            shapes = _shapes_in_modules(modules) if is_excerpt else {}
            shapes |= {shard.name: shard.plain_shape for shard in shards if shard.role == MODEL}
            weights = _weights(record, modules, model, shapes)
            self._key, self._text = key, replace(record, weights=tuple(weights)).as_text()
        return self._text


def _transformers_model(stage: Any) -> tuple[str, Any]:
    """The one model in a stage, and what comes before its names apart from PEFT's part. Only wrappers are searched."""
    kind = sys.modules["transformers.modeling_utils"].PreTrainedModel
    level = [("", stage)]
    for _ in range(6):
        if models := [(path, module) for path, module in level if isinstance(module, kind)]:
            path, model = models[0]
            prefix = without_replicators(path).removesuffix("base_model.model.")
            return (prefix, model) if len(models) == 1 else ("", None)
        level = [(f"{path}{key}.", child) for path, module in level for key, child in module.named_children()]
        if len(level) > 16:
            break
    return "", None


def _peft_model(stage: Any, prefix: str) -> Iterator[Any]:
    """The module that knows the adapters, if there is one."""
    module = getattr(stage, "module", stage)
    for key in prefix.split(".")[:-1]:
        if not adapter_configs(module):
            module = getattr(module, key, module)
    if adapter_configs(module):
        yield module


def _adapters(wrapped: list[Any]) -> tuple[dict[str, dict[str, Any]], tuple[str, ...]]:
    """Each adapter's config, and the names of the active ones."""
    configs = [{name: config | _OF_THE_HOST for name, config in adapter_configs(one).items()} for one in wrapped]
    names = dict.fromkeys(name for own in configs for name in own)
    agreed = {name: agreed_options(own[name] for own in configs if name in own) for name in names}
    active: list[str] = []
    for model, own in zip(wrapped, configs, strict=True):
        # The layers decide, however the adapters were put in and whichever call activated them.
        layer = next((one for one in model.modules() if hasattr(type(one), "adapter_layer_names")), None)
        active += own if layer is None else layer.active_adapters
    return {name: config for name, config in agreed.items() if config is not None}, tuple(dict.fromkeys(active))


def _architecture(model: Any) -> Architecture:
    config, whole = (json.loads(model.config.to_json_string(use_diff=use_diff)) for use_diff in (True, False))
    # Sharding gives a model a class of its own, and so may its user.
    published = (kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))
    name = next(published)
    name = type(model).__name__.removeprefix("FSDP") if name.endswith("PreTrainedModel") else name
    defaults = {key: value for key, value in whole.items() if key not in config and not key.startswith("_")}
    return Architecture(name, model.base_model_prefix, config, defaults)


def _shapes_in_modules(modules: list[Any]) -> dict[str, Shape]:
    """Those of all weights and stored buffers. A `state_dict` may be collective, and has a quantizer's scales too."""
    shapes = {}
    for module in modules:
        for path, layer in module.named_modules(remove_duplicate=False):
            for key, tensor in (layer._parameters | layer._buffers).items():
                if tensor is not None and key not in layer._non_persistent_buffers_set:
                    shapes[without_replicators(f"{path}.{key}" if path else key)] = tuple(tensor.shape)
    return shapes


def _weights(record: ModelRecord, modules: list[Any], model: Any, stored: dict[str, Shape]) -> Iterator[Weight]:
    holders = _adapter_holders(modules, {*record.adapters, *record.active}) if record.active else frozenset()
    names = {name: plain_name(name.removeprefix(record.prefix)) for name in stored}
    adapters = {name: adapter_of(name, holders) for name in names}
    shapes = {
        names[name]: shape for name, shape in stored.items() if name.startswith(record.prefix) and not adapters[name]
    }
    forms, ties = (folder_forms(model, shapes), _declared_ties(model)) if model else ({}, {})
    firsts = _first_names(modules, names)
    on_parameters = dict(_adapted_parameters(modules, record.prefix)) if record.active else {}
    for name, in_memory in names.items():
        is_own = adapters[name] is None and name.startswith(record.prefix)
        form = forms.get(in_memory, FolderForm()) if is_own else FolderForm()
        layer = name.rpartition(".lora_")[0] if adapters[name] else ""
        adapts, is_transposed = on_parameters.get(layer, (None, form.transposed))
        yield Weight(
            name,
            unwrapped=None if in_memory == name else in_memory,
            folder=form.folder,
            experts=form.experts,
            transposed=is_transposed,
            tied_to=ties.get(in_memory) if is_own else None,
            same_as=firsts.get(name),
            adapter=adapters[name],
            adapts=adapts,
        )


def _adapter_holders(modules: list[Any], adapters: set[str]) -> frozenset[str]:
    """The attributes in which PEFT's layers keep something for each adapter, such as `lora_A` and `ia3_l`."""
    layers = (layer for module in modules for layer in module.modules() if _is_from_peft(type(layer)))
    children = (pair for layer in layers for pair in layer.named_children())
    mappings = ((key, child) for key, child in children if type(child).__name__.endswith("Dict"))
    return frozenset(key for key, child in mappings if len(child) and adapters.issuperset(child.keys()))


def _is_from_peft(kind: type) -> bool:
    return any(base.__module__.startswith("peft.") for base in kind.__mro__)


def _adapted_parameters(modules: list[Any], prefix: str) -> Iterator[tuple[str, tuple[str, bool]]]:
    """For each layer that PEFT has made for `target_parameters`: its parameter, and whether that is (in, out)."""
    for module in modules:
        for path, layer in module.named_modules():
            if "parameter_name" in vars(layer) and hasattr(layer, "lora_A"):
                name = without_replicators(f"{path}.")
                parameter = plain_name(name.removeprefix(prefix) + layer.parameter_name)
                is_transposed = layer.num_experts > 1 and not getattr(layer, "_did_swap_in_out_features", False)
                yield name.removesuffix("."), (parameter, is_transposed)


def _declared_ties(model: Any) -> Mapping[str, str]:
    try:
        ties: Mapping[str, str] = model.get_expanded_tied_weights_keys(all_submodels=True)
    except ValueError:  # its patterns do not match within PEFT's layers, or in one stage of a pipeline
        ties = model.all_tied_weights_keys
    return {plain_name(name): plain_name(first) for name, first in ties.items()}


def _first_names(modules: list[Any], names: Mapping[str, str]) -> dict[str, str]:
    """For each further name of a tensor, its first."""
    seen: dict[int, str] = {}
    firsts = {}
    for module in modules:
        for path, tensor in module.named_parameters(remove_duplicate=False):
            name = without_replicators(path)
            if name in names and seen.setdefault(id(tensor), name) != name:
                firsts[name] = seen[id(tensor)]
    return firsts
