"""The names that tensors have once training wrappers and PEFT are taken off, and what a model's names ask for."""

import re
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from mindformers_ckpt.convert.naming.record import ModelRecord

PEFT_PREFIX = "base_model.model."
MAGNITUDE = ".lora_magnitude"  # of a DoRA layer
TOKENS = ".trainable_tokens_delta"  # the rows of an embedding that PEFT trains in place of the stored ones

# PEFT's, DDP's, Lightning's and TRL's wrappers come first in a name. The others may come anywhere.
_WRAPPERS = re.compile(
    r"^(?:(?:base_model\.model|module|_forward_module|pretrained_model|_orig_mod|_fsdp_wrapped_module)\.)+"
    r"|(?<=\.)(?:_orig_mod|_\w+_wrapped_module|base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\."
)
_REPLICATORS = re.compile(r"^(?:(?:module|_orig_mod)\.)+|(?<![^.])(?:_orig_mod|_\w+_wrapped_module)\.")
# PEFT puts the adapter's name after each of these in memory, and leaves it out in a file.
_PEFT_FACTOR = re.compile(r"\.lora_(embedding_)?([abAB])(?:\.(?!bias$)[^.]+)?(?:\.weight)?$")
_PEFT_OTHER = re.compile(r"(\.lora_magnitude(?=_vector)|\.trainable_tokens_delta)\w*(?:\.[^.]+)?(?:\.weight)?$")
_HOLDERS = frozenset(
    {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"}
    | {"modules_to_save", "trainable_tokens_delta"}
)
_OF_A_LAYER = (".lora_a", ".lora_b", ".lora_embedding_a", ".lora_embedding_b", MAGNITUDE, TOKENS)
_FACTOR = re.compile(r"(.+)(\.lora_|\.lora_embedding_|_lora_)[ab]")


def plain_name(name: str) -> str:
    """The name in the unwrapped model. The factors of `L.weight` are `L.lora_a` and `L.lora_b`, however spelled."""
    name = _WRAPPERS.sub("", name)
    if "lora_" not in name and TOKENS not in name:
        return name
    name = _PEFT_OTHER.sub(r"\1", name)
    return _PEFT_FACTOR.sub(lambda found: f".lora_{found[1] or ''}{found[2].lower()}", name)


def without_replicators(name: str) -> str:
    """The name as a step has it: without the parts that DDP, compiling and activation checkpointing add."""
    return _REPLICATORS.sub("", name)


def adapted_weight(name: str) -> str | None:
    """The weight that a factor or a magnitude with this plain name adapts, or None if it is neither."""
    if name.endswith(MAGNITUDE):
        return f"{name.removesuffix(MAGNITUDE)}.weight"
    found = _FACTOR.fullmatch(name) if "lora_" in name else None
    return found and (found[1] if found[2] == "_lora_" else f"{found[1]}.weight")


def is_adapter(name: str) -> bool:
    return adapted_weight(plain_name(name)) is not None


def adapter_of(name: str, holders: Container[str] = _HOLDERS) -> str | None:
    """The PEFT adapter that a tensor is a part of. Its name follows that of one of the `holders`."""
    pairs = pairwise(name.split("."))
    return next((key for holder, key in pairs if holder in holders and key not in ("weight", "bias")), None)


def is_trained_copy(name: str) -> bool:
    """Whether PEFT trains this tensor in place of the one with the same plain name, which it leaves as it is."""
    return ".modules_to_save." in name


@dataclass(frozen=True)
class ModelNames:
    """The names of a model's weights, which decide how a checkpoint is shown to it."""

    names: Collection[str]
    renamed: Callable[[str], str] = str  # the caller's `rename`
    earlier: Mapping[str, str] = field(default_factory=dict)  # what a recorded renaming has replaced
    selects: Callable[[str], bool] = lambda _: True
    is_at_hand: bool = True  # if not, the names are only those that a step shows
    strict: bool = False  # the names are the whole job's, and each that is selected has to be filled
    record: ModelRecord | None = None  # what the model itself has said

    def has(self, stored: str) -> bool:
        """Whether the model has a place for the tensor that is stored under this name."""
        return stored in self._origins or self.renamed(stored) in self._places

    def origin(self, name: str) -> str:
        """The name that one of the model's weights had before it was renamed or wrapped."""
        plain = plain_name(name)
        if known := self.earlier.get(name) or self.earlier.get(plain):
            return known
        layer, dot, ending = plain.rpartition(".")
        if dot + ending in _OF_A_LAYER and (weight := self.earlier.get(f"{layer}.weight")):
            return weight.removesuffix(".weight") + dot + ending
        return plain

    @cached_property
    def has_adapters(self) -> bool:
        return any(map(adapted_weight, self._places))

    @cached_property
    def _places(self) -> set[str]:
        return _with_adapted_weights({*self.names, *map(plain_name, self.names)})

    @cached_property
    def _origins(self) -> set[str]:
        origins = {self.origin(name) for name in self.names if self.earlier}
        return _with_adapted_weights(origins - self._places)


def _with_adapted_weights(names: set[str]) -> set[str]:
    """A step that holds only an adapter still shows which names its model has."""
    return names.union(filter(None, map(adapted_weight, names)))
