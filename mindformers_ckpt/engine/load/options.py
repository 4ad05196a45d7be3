"""What a caller may ask of a load."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, get_args

from mindformers_ckpt.arguments import as_list, check_flags, whole_number
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.source import FIRST_COPY, DifferingCopies
from mindformers_ckpt.layout.names import suffixes
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Role

DEFAULT_MEMORY_BUDGET = 256 << 20

Patterns = str | Sequence[str]
Rename = Mapping[str, str] | Callable[[str], str]


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True  # False leaves what the checkpoint lacks as it is, and ignores what the model lacks
    include: Patterns | None = None  # shell patterns over the model's names
    exclude: Patterns = ()
    rename: Rename | None = None  # from stored names to the model's
    cast: bool = False  # between float dtypes, where that may round
    weights_only: bool = False
    weights: str | None = None  # a key of `extra`, whose copy of the weights is loaded in their place
    differing_copies: DifferingCopies = "refuse"
    balanced: bool = False  # one replica reads, and the others receive
    memory_budget: int = DEFAULT_MEMORY_BUDGET
    rules: Conversion | None = None  # for a Hugging Face folder
    threads: int | None = None  # by default, they follow from the cores and the store

    def __post_init__(self) -> None:
        check_flags(strict=self.strict, cast=self.cast, weights_only=self.weights_only, balanced=self.balanced)
        whole_number("memory_budget", self.memory_budget, least=1)
        if self.threads is not None:
            whole_number("threads", self.threads, least=1)
        if self.weights is not None and not (isinstance(self.weights, str) and self.weights):
            raise InvalidArgumentError(f"weights must be a key of `extra`, such as 'ema', not {self.weights!r}")
        if self.differing_copies not in get_args(DifferingCopies):
            raise InvalidArgumentError(f'differing_copies must be "refuse" or "first", not {self.differing_copies!r}')
        checked_conversion(self.rules)
        _ = self._included, self._excluded, self.renamed

    @property
    def selects_all(self) -> bool:
        return self.include is None and not self.exclude

    @property
    def copy_rank(self) -> int | None:
        """Whose copy a command with no ranks of its own reads."""
        return FIRST_COPY if self.differing_copies == "first" else None

    def selects(self, name: str, role: Role = MODEL) -> bool:
        """A pattern for a weight also takes in that weight's optimizer state."""
        names = [name, *suffixes(name)][:2] if role == OPTIMIZER else [name]
        is_included = self.include is None or any(map(self._included.match, names))
        return is_included and not any(map(self.excludes, names))

    def excludes(self, name: str) -> bool:
        return self._excluded.match(name) is not None

    @cached_property
    def renamed(self) -> Callable[[str], str]:
        """A mapping's keys match whole dotted parts anywhere in a name, so optimizer state follows."""
        if callable(self.rename):
            return self.rename
        if not self.rename:
            return str
        if not isinstance(self.rename, Mapping) or not _are_text([*self.rename, *self.rename.values()]):
            raise InvalidArgumentError(f"rename must be a function, or map text to text, not {self.rename!r}")
        table = {old.strip("."): new.strip(".") for old, new in self.rename.items()}
        if "" in table:
            raise InvalidArgumentError("rename cannot have an empty key; use a function to add a prefix")
        longest_first = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
        pattern = re.compile(rf"(?<![^.])({longest_first})(\.|$)")
        return lambda name: pattern.sub(lambda found: table[found[1]] and table[found[1]] + found[2], name)

    @cached_property
    def _included(self) -> re.Pattern[str]:
        return _compile("include", self.include or ())

    @cached_property
    def _excluded(self) -> re.Pattern[str]:
        return _compile("exclude", self.exclude)


def load_options_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the load options out of a public call's `locals()`, so that each call only has to declare them."""
    return {option.name: arguments[option.name] for option in fields(LoadOptions) if option.name in arguments}


def _are_text(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)


def _compile(name: str, patterns: Patterns) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, as_list(name, patterns, str))) or "(?!)")
