"""Finding what an export needs beside a LoRA checkpoint: its base, and the adapters' scale."""

from typing import Any

from mindformers_ckpt.convert.adapters.lora import adapters
from mindformers_ckpt.convert.adapters.options import LoraOptions, changes_the_base, read_lora_options
from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.naming.record import ModelRecord, stored_record
from mindformers_ckpt.convert.naming.ties import has_a_row_per_token
from mindformers_ckpt.convert.recorded import LORA_KEY, ties_of
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.wrappers import PEFT_PREFIX, ModelNames, adapted_weight, is_trained_copy, plain_name
from mindformers_ckpt.engine.load.sources import names_of, open_source
from mindformers_ckpt.errors import InvalidArgumentError, UnsupportedFormatError
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.mindformers.adapter_record import read_adapter_record
from mindformers_ckpt.formats.mindformers.reader import MindFormersCheckpoint
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.root.opening import find_step, open_folder
from mindformers_ckpt.store.location import Location


def open_with_base(path: Location, base: Location | None, rules: Conversion) -> Source:
    top = open_folder(find_step(path))
    factors = adapters(top)

    def packing_of(name: str) -> Packing | None:
        """A frozen weight was marked as its adapter was."""
        marks = (top.tensors[factor].packing for factor in factors.get(name, ()) if factor in top.tensors)
        return next(filter(None, marks), None)

    if not isinstance(top, MindFormersCheckpoint):
        return open_source(top.location, base, rules=rules, packing_of=packing_of)
    if base is None and (record := read_adapter_record(top.location)).base_load_path:
        base = record.find_base(top.location)
    return top if base is None else on_unrecorded_base(top, base, rules)


def is_peft_without_base(source: Source) -> bool:
    """Whether a PEFT model's checkpoint holds adapters and not their base, as in Transformers' Trainer."""
    if isinstance(source, LayeredSource):
        return False
    if (record := stored_record(source)) and record.adapters:
        return _lacks_frozen_weights(source, record)
    stored = [name for name in source.tensors if name.startswith(PEFT_PREFIX)]
    names = {plain_name(name) for name in stored if not is_trained_copy(name)}
    adapted = set(filter(None, map(adapted_weight, names)))
    # PEFT saves an embedding or a head along with its adapter, so those do not show that the base is there.
    has_layers = any(not adapted_weight(name) and not has_a_row_per_token(name) for name in names)
    return bool(adapted) and not (has_layers and adapted <= names)


def _lacks_frozen_weights(source: Source, record: ModelRecord) -> bool:
    """If the weight under every adapter is there, the rest was dropped by a rewrite, and no base may replace it."""
    own = [weight for weight in record.in_memory.values() if not (weight.same_as or weight.tied_to)]
    layers = [one for one in own if one.name.endswith(".base_layer.weight") and not has_a_row_per_token(one.in_memory)]
    has_adapters = any(weight.adapter and weight.name in source.tensors for weight in record.weights)
    return has_adapters and any(weight.name not in source.tensors for weight in layers or own)


def on_unrecorded_base(top: Source, base: Location, rules: Conversion) -> Source:
    if (record := stored_record(top)) is None:
        return LayeredSource(top, open_source(base, rules=rules, model=names_of(top, {})))
    below = open_source(base, rules=rules, model=ModelNames(record.by_name, record=record))
    return LayeredSource(top, below, ties_of(below))


def refuse_changed_base(source: Source) -> None:
    """For a checkpoint without its base: the weights that PiSSA and its like have changed are then stored nowhere."""
    if changes_the_base(config := recorded_lora_config(source)):
        raise UnsupportedFormatError(
            f"{source.path} holds only adapters, and their init_lora_weights={config['init_lora_weights']!r} has "
            "changed the weights under them, so they do not fit the published base. Resume the job, and call the "
            "model's save_pretrained or merge_and_unload.",
            file=source.path,
        )


def check_base_is_used(source: Source) -> None:
    """A base that adds nothing means that another checkpoint was meant."""
    if isinstance(source, FromHuggingFace) and source.adapter:
        return
    if not isinstance(source, LayeredSource) or (source.job is None and source.spare <= source.base.spare):
        raise InvalidArgumentError(f"{source.path} holds all of its weights, so `base` would have no effect")


def mindformers_lora_note(source: Source) -> dict[str, Any]:
    """What MindFormers keeps in a file beside an adapter, as we keep it in `extra`."""
    config = read_adapter_record(source.location).lora_config
    return {LORA_KEY: config} if config else {}


def recorded_lora_config(source: Source) -> Any:
    return (mindformers_lora_note(source) or source.extra).get(LORA_KEY) or {}


def find_lora_options(source: Source, alpha: float | None) -> LoraOptions:
    """The tensors give the rank of an adapter, but not its scale. `alpha` replaces the recorded `lora_alpha`."""
    if LORA_KEY in source.differing_extra and alpha is None:
        raise InvalidArgumentError(
            f"the ranks that saved {source.path} recorded different values of {LORA_KEY}. If all of its adapters have "
            "one scale, pass lora_alpha."
        )
    return read_lora_options(source.location, recorded_lora_config(source), alpha)
