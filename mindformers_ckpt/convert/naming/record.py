"""What a `transformers` or PEFT model has said about itself. A step stores it, so that an export need not guess."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mindformers_ckpt.convert.rules import Rule
from mindformers_ckpt.errors import UnsupportedFormatError
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.values import decode_value

RECORD_KEY = "hf_model"  # in `extra`, as JSON text
# The options of an adapter that list its layers. Each stage of a pipeline may list only its own.
LAYER_LISTS = ("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern")


class Weight(Struct, frozen=True, omit_defaults=True):
    """One of the model's tensors.

    Attributes:
        name: Its name in the step.
        unwrapped: Its name in the `transformers` model, if a wrapper such as PEFT's has made that another.
        folder: The tensors that a folder has for it, as the `hf` of a rule. None if it keeps its name there, and
            empty if `transformers` converts it in a way that no rule can express.
        experts: How many experts those names run over.
        transposed: Its last two dims are swapped in a folder.
            For a factor, those of the parameter that it `adapts` are (in, out).
        tied_to: The tensor that `transformers` would fill it from, by its name in memory.
        same_as: The first name in the step of the very same tensor.
        adapter: The PEFT adapter that it is a part of.
        adapts: For a factor that PEFT has put on a bare parameter, that parameter, which its name does not show.
    """

    name: str
    unwrapped: str | None = None
    folder: tuple[str, ...] | None = None
    experts: int = 0
    transposed: bool = False
    tied_to: str | None = None
    same_as: str | None = None
    adapter: str | None = None
    adapts: str | None = None

    @property
    def in_memory(self) -> str:
        return self.unwrapped or self.name

    def rule(self) -> Rule:
        parts = self.folder or (self.in_memory,)
        return Rule(self.in_memory, parts, experts=self.experts, transpose=self.transposed, optional=True)


class Architecture(Struct, frozen=True):
    """A `transformers` model, apart from its tensors.

    Attributes:
        name: That of its class.
        backbone: What a model of its kind with a head calls the rest.
        config: What `save_pretrained` would write to config.json.
        defaults: The keys that it would leave out.
    """

    name: str
    backbone: str
    config: dict[str, Any]
    defaults: dict[str, Any]


class ModelRecord(Struct, frozen=True, omit_defaults=True, dict=True):
    """The model that a step was saved from, with the frozen weights that the step may leave to its base.

    Attributes:
        architecture: None if PEFT has wrapped some other kind of model.
        prefix: What the names start with, if the model is a part of a larger module.
        adapters: The config of each of PEFT's adapters, by its name.
        active: The adapters that the model computed with, in the order in which it applied them.
    """

    weights: tuple[Weight, ...]
    architecture: Architecture | None = None
    prefix: str = ""
    adapters: dict[str, dict[str, Any]] = {}
    active: tuple[str, ...] = ()

    @cached_property
    def by_name(self) -> dict[str, Weight]:
        return {weight.name: weight for weight in self.weights}

    @cached_property
    def in_memory(self) -> dict[str, Weight]:
        """The weights of the model without its adapters, by their names in it."""
        own = (weight for weight in self.weights if weight.adapter is None and weight.name.startswith(self.prefix))
        return {weight.in_memory: weight for weight in own}

    @cached_property
    def ties(self) -> dict[str, str]:
        """For each weight that a folder need not store, the one that it repeats. The names are those in memory."""
        return {name: weight.tied_to for name, weight in self.in_memory.items() if weight.tied_to}

    @cached_property
    def twins(self) -> dict[str, list[str]]:
        """For each name of a tensor that has several, all of them."""
        groups: dict[str, list[str]] = {}
        for weight in self.weights:
            if weight.same_as:
                groups[weight.name] = groups.setdefault(weight.same_as, [weight.same_as])
                groups[weight.name].append(weight.name)
        return groups

    def selected_adapters(self, selects: Callable[[str], bool]) -> dict[str, dict[str, Any]]:
        """The configs of the adapters that a load fills, given the names that it `selects`."""
        filled = {weight.adapter for weight in self.weights if weight.adapter and selects(weight.name)}
        return {name: config for name, config in self.adapters.items() if name in filled}

    def as_loaded(self) -> "ModelRecord":
        """The record for a folder that has each tensor as it is in memory."""
        weights = (replace(weight, folder=None, experts=0, transposed=False) for weight in self.weights)
        return replace(self, weights=tuple(weights))

    def as_text(self) -> str:
        return msgspec.json.encode(self).decode()


def noted_record(notes: Mapping[str, Any]) -> ModelRecord | None:
    """The record among the notes that a rank is about to save."""
    return _parsed(notes[RECORD_KEY]) if RECORD_KEY in notes else None


def stored_record(source: Source) -> ModelRecord | None:
    """The record of a step's whole model. The stages of a pipeline have each recorded their own part."""
    ranks = range(source.job.world_size) if source.job and RECORD_KEY in source.differing_extra else [None]
    blobs = dict.fromkeys(source.extra_blobs(rank, lambda key: key == RECORD_KEY).get(RECORD_KEY) for rank in ranks)
    try:
        parts = [_parsed(decode_value(blob, RECORD_KEY)) for blob in blobs if blob is not None]
    except (msgspec.DecodeError, TypeError) as error:
        raise UnsupportedFormatError(
            f"extra[{RECORD_KEY!r}] of {source.path} does not describe a model: {error}", file=source.path
        ) from None
    return joined(parts) if parts else None


def record_note(source: Source) -> dict[str, str]:
    """The entry of `extra` for a step that is rewritten, whose ranks need not be the same stages."""
    record = stored_record(source)
    return {RECORD_KEY: record.as_text()} if record else {}


def joined(parts: list[ModelRecord]) -> ModelRecord:
    """One record for a pipeline's stages."""
    if len(parts) == 1:
        return parts[0]
    weights = {weight.name: weight for part in parts for weight in part.weights}
    names = dict.fromkeys(name for part in parts for name in part.adapters)
    adapters = {name: agreed_options(part.adapters[name] for part in parts if name in part.adapters) for name in names}
    first = parts[0].architecture
    # Stages that were each built from a config of their own, with only their layers, do not describe the whole.
    is_one_model = all(part.architecture == first for part in parts)
    return replace(
        parts[0],
        weights=tuple(weights.values()),
        architecture=first if is_one_model else None,
        adapters={name: options for name, options in adapters.items() if options is not None},
        active=tuple(dict.fromkeys(name for part in parts for name in part.active)),
    )


def agreed_options(configs: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """The config of an adapter that lies in several stages, or None if they differ in more than their layers."""
    first, *others = configs
    whole = dict(first)
    for other in others:
        for key, value in other.items():
            if value == whole.get(key):
                continue
            if key not in LAYER_LISTS or not all(isinstance(one, list | None) for one in (value, whole.get(key))):
                return None
            whole[key] = sorted({*(whole.get(key) or ()), *(value or ())})
    return whole


@lru_cache(maxsize=4)
def _parsed(text: str) -> ModelRecord:
    return msgspec.json.decode(text, type=ModelRecord)
