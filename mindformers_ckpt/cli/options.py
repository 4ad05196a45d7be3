"""The arguments that several commands share, and their way from text to values."""

import re
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from mindformers_ckpt.errors import InvalidArgumentError

if TYPE_CHECKING:
    from mindformers_ckpt.convert.rules import Conversion
    from mindformers_ckpt.offline import TargetLayout


class ExitCode(IntEnum):
    OK = 0
    NO = 1  # the command ran, and found damage, a difference or a misfit
    USAGE = 2
    FAILED = 3
    IN_USE = 4


def _count(flag: str, meaning: str) -> object:
    return Option(flag, metavar="N", help=meaning)


# Paths stay text, as pathlib would turn an unset shell variable into the current folder.
Checkpoint = Annotated[str, Argument(metavar="CKPT", help="A checkpoint, or a directory of them, by path or URL.")]
Root = Annotated[str, Argument(metavar="ROOT", help="The checkpoint directory.")]
Out = Annotated[str, Argument(metavar="OUT", help="A folder that is new or empty.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Quick = Annotated[bool, Option("--quick", help="Check headers and sizes, but read no tensor data.")]
Include = Annotated[
    list[str] | None,
    Option("--include", "-i", metavar="PATTERN", help="Only these tensors, such as '*.layers.3.*'. Repeatable."),
]
Exclude = Annotated[
    list[str] | None, Option("--exclude", "-x", metavar="PATTERN", help="Not these tensors. Repeatable.")
]
Renames = Annotated[
    list[str] | None, Option("--rename", metavar="OLD=NEW", help="Replace dotted parts of names. Repeatable.")
]
WeightsOnly = Annotated[bool, Option("--weights-only", help="Leave the optimizer's state out.")]
WithBase = Annotated[bool, Option("--with-base", help="Add the base weights to a trainable-only checkpoint.")]
Base = Annotated[str | None, Option("--base", metavar="DIR", help="Where the base weights are now.")]
LoraAlpha = Annotated[float | None, Option(metavar="X", help="LoRA's alpha, in place of the recorded one.")]
Dtype = Annotated[str | None, Option("--dtype", metavar="DTYPE", help="Cast the weights: bf16, fp16 or fp32.")]
Rules = Annotated[str | None, Option("--rules", metavar="YAML", help="Your own Hugging Face conversion rules.")]
DifferingCopies = Annotated[
    Literal["refuse", "first"], Option(help="With 'first', take the lowest rank's copy where saved copies differ.")
]
LayoutFile = Annotated[
    str | None, Option("--layout", metavar="YAML", help="A target layout. --pp and the like override it.")
]
Pp = Annotated[int | None, _count("--pp", "Pipeline stages.")]
Tp = Annotated[int | None, _count("--tp", "Tensor-parallel ranks.")]
Fsdp = Annotated[int | None, _count("--fsdp", "FSDP ranks.")]
Ep = Annotated[int | None, _count("--ep", "Expert-parallel ranks; must divide fsdp x tp.")]
Interleave = Annotated[int | None, _count("--interleave", "Chunks of layers on each stage.")]

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_AGE = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?(s|m|min|h|d)", re.IGNORECASE)
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def read_layout(path: str | None, **flags: int | None) -> "TargetLayout":
    from msgspec.structs import asdict

    from mindformers_ckpt.config.target_layout import TargetLayout, load_target_layout

    stated: dict[str, Any] = {} if path is None else asdict(load_target_layout(path))
    stated.update((name, value) for name, value in flags.items() if value is not None)
    return TargetLayout(**stated)


def read_rules(path: str | None) -> "Conversion | None":
    from mindformers_ckpt.config.conversion import load_rules

    return None if path is None else load_rules(path)


def read_renames(pairs: list[str] | None) -> dict[str, str] | None:
    table: dict[str, str] = {}
    for pair in pairs or ():
        old, equals, new = pair.partition("=")
        if not equals or table.setdefault(old, new) != new:
            raise InvalidArgumentError(f"--rename takes OLD=NEW, and each OLD once, not {pair!r}")
    return table or None


def read_age(words: str) -> float:
    """In seconds. A bare number is refused, since an alert in the wrong unit would stay silent or never stop."""
    if (found := _AGE.fullmatch(words.strip())) is None:
        raise InvalidArgumentError(f"{words!r} is not an age such as 90s, 30m, 1.5h or 2d")
    return float(found[1]) * _SECONDS[found[2].lower()]


def read_size(words: str) -> int:
    if (found := _SIZE.fullmatch(words.strip())) is None:
        raise InvalidArgumentError(f"{words!r} is not a size such as 5GB or 512MiB")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
