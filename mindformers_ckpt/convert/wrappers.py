"""The names that tensors have once training wrappers and PEFT are taken off, and what a model's names ask for."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

# PEFT's, DDP's, Lightning's and TRL's wrappers come first in a name. The others may come anywhere.
_WRAPPERS = re.compile(
    r"^(?:(?:base_model\.model|module|_forward_module|pretrained_model|_orig_mod|_fsdp_wrapped_module)\.)+"
    r"|(?<=\.)(?:_orig_mod|_\w+_wrapped_module|base_layer|original_module|modules_to_save\.[^.]+)\."
)
# PEFT puts the adapter's name after a factor in memory, and leaves it out in a file.
_PEFT_FACTOR = re.compile(r"\.lora_(embedding_)?([abAB])(?:\.(?!bias$)[^.]+)?(?:\.weight)?$")
_FACTOR = re.compile(r"(.+)(\.lora_|\.lora_embedding_|_lora_)[ab]")


def plain_name(name: str) -> str:
    """The name in the unwrapped model. The factors of `L.weight` are `L.lora_a` and `L.lora_b`, however spelled."""
    name = _WRAPPERS.sub("", name)
    if "lora_" not in name:
        return name
    return _PEFT_FACTOR.sub(lambda found: f".lora_{found[1] or ''}{found[2].lower()}", name)


def adapted_weight(name: str) -> str | None:
    """The weight that a factor with this plain name adapts, or None if it is not a factor."""
    found = _FACTOR.fullmatch(name) if "lora_" in name else None
    return found and (found[1] if found[2] == "_lora_" else f"{found[1]}.weight")


@dataclass(frozen=True)
class ModelNames:
    """The names of a model's weights, which decide how a checkpoint is shown to it."""

    names: Collection[str]
    renamed: Callable[[str], str] = str  # the caller's `rename`
    earlier: Mapping[str, str] = field(default_factory=dict)  # what a recorded renaming has replaced
    selects: Callable[[str], bool] = lambda _: True
    is_at_hand: bool = True  # if not, the names are only those that a step shows
    strict: bool = False  # the names are the whole job's, and each that is selected has to be filled

    def has(self, stored: str) -> bool:
        """Whether the model has a place for the tensor that is stored under this name."""
        return stored in self._origins or self.renamed(stored) in self._places

    def origin(self, name: str) -> str:
        """The name that one of the model's weights had before it was renamed or wrapped."""
        plain = plain_name(name)
        if known := self.earlier.get(name) or self.earlier.get(plain):
            return known
        if plain.endswith((".lora_a", ".lora_b")) and (weight := self.earlier.get(adapted_weight(plain) or "")):
            return weight.removesuffix(".weight") + plain[-len(".lora_a") :]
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
