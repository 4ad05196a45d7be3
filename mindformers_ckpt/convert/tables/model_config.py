"""The sizes and flags that rules take from config.json."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import msgspec

from mindformers_ckpt.convert.rules import Size
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.store.location import Location

MAX_COUNT = 1 << 16  # of layers, or of experts
TEXT_CONFIG = "text_config"
_TIED = "tie_word_embeddings"

Defaults = Mapping[str, Callable[["ModelConfig"], Any]]


def text_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's keys. A model that also takes images or sound has them in its `text_config`."""
    if not is_nested(config):
        return dict(config)
    inner = {key: value for key, value in config[TEXT_CONFIG].items() if value is not None or key not in config}
    # Either level may tie the head, and the other is then left at its default.
    return {**config, **inner, **({_TIED: config[_TIED]} if config.get(_TIED) is True else {})}


def is_nested(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get(TEXT_CONFIG), dict)


def with_values(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The config with these keys of the language model replaced, at each level from which they are read."""
    if not is_nested(config):
        return {**config, **values}
    outer = {key: value for key, value in values.items() if key == _TIED or (key in config and key != "model_type")}
    return {**config, **outer, TEXT_CONFIG: {**config[TEXT_CONFIG], **values}}


class ModelConfig:
    """`defaults` works out the keys that the file may leave out or set to null."""

    def __init__(self, path: Location, values: Mapping[str, Any], defaults: Defaults) -> None:
        self.path = path
        self._values = values
        self._defaults = defaults

    def get(self, key: str) -> Any:
        value = self._values.get(key)
        return self._defaults[key](self) if value is None and key in self._defaults else value

    def states(self, key: str) -> bool:
        """Whether the file has the key, even if only as null."""
        return key in self._values

    def size(self, size: Size, least: int = 1) -> int:
        terms = [[factor.strip() for factor in term.split("*")] for term in str(size).split("+")]
        total = sum(prod(self._number(factor) for factor in term) for term in terms)
        if total < least:
            raise MismatchError(f"by {self.path}, {size} is {total}, but it must be at least {least}", file=self.path)
        return total

    def numbers(self, which: Size | Sequence[int]) -> Sequence[int]:
        """The numbers in a list, or those below a count."""
        if not isinstance(which, str | int):
            return which
        if isinstance(which, str) and isinstance(self.get(which), list | tuple):
            return list(self.read(which, list[int]))
        if (count := self.size(which, least=0)) > MAX_COUNT:
            raise MismatchError(
                f"by {self.path}, {which} is {count}, which is above the limit of {MAX_COUNT}", file=self.path
            )
        return range(count)

    def holds(self, condition: str | None) -> bool:
        if condition is None:
            return True
        key = condition.removeprefix("not ").strip()
        return bool(self.read(key, bool | int | None)) != condition.startswith("not ")

    def _number(self, factor: str) -> int:
        if factor.isdecimal():
            return int(factor)
        if self.get(factor) is None:
            raise MismatchError(f"the rules need {factor!r}, which {self.path} lacks", file=self.path)
        number: int = self.read(factor, int)
        return number

    def read(self, key: str, kind: Any) -> Any:
        try:
            return msgspec.convert(self.get(key), kind, strict=False)
        except msgspec.ValidationError as error:
            raise MismatchError(
                f"{key!r} in {self.path} cannot be {self.get(key)!r}: {error}", file=self.path
            ) from None
