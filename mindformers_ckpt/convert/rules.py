"""The rules, as data. One rule serves both directions; `docs/huggingface.md` describes each field."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mindformers_ckpt.errors import InvalidArgumentError

LAYER, EXPERT = "{layer}", "{expert}"

Text = Annotated[str, Meta(min_length=1, max_length=1024)]
Size = int | Text  # a number, or a sum of products of numbers and keys of config.json


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """One of the model's tensors, and the Hugging Face tensors that it is made of: fused, transposed, then stacked.

    Raises:
        InvalidArgumentError: The fields contradict each other.

    Example:
        >>> rule = Rule("blocks.{layer}.proj", hf="model.layers.{layer}.mlp.down_proj.weight", transpose=True)
    """

    name: Text
    hf: Text | tuple[Text, ...]
    rows: Size | tuple[Size, ...] = ()  # of each Hugging Face tensor; without it, parts must be equal
    fuse: Literal["blocks", "alternate", "kv_groups"] = "blocks"
    groups: Size = "num_key_value_heads"  # for kv_groups
    transpose: bool = False  # the last two dims
    experts: Size = "num_experts"  # what {expert} runs over
    layers: Size | tuple[int, ...] = "num_hidden_layers"  # what {layer} runs over
    hf_first_layer: Size = 0  # added to {layer} in Hugging Face's names
    when: Text | None = None  # a key of config.json, or "not" and a key
    optional: bool = False
    all_or_none: Text | None = None  # rules with one label may be absent, but only together
    tied_to: Text | None = None  # the model's tensor that this one equals; Hugging Face stores only that one
    copy: bool = False  # Hugging Face stores the tensor once more, under this name
    vocabulary: bool = False  # its rows are padded as `pad_vocab_to` says
    columns: Size | tuple[Size, ...] | None = None  # the dims after the first in Hugging Face; () for a vector
    rotary: Size = 0  # the last rows of each head: two halves in Hugging Face, and pairs in the model
    rotary_heads: Size | tuple[Size, ...] = ()  # in each part; 0 for a part that has no such rows

    def __post_init__(self) -> None:
        parts, rows = listed(self.hf), listed(self.rows)
        if not parts or not all(isinstance(name, str) for name in (self.name, *parts)):
            raise InvalidArgumentError(f"a rule needs a name and at least one `hf` name, all text, not {self!r}")
        stacked = {EXPERT in name for name in parts}
        for is_wrong, problem in [
            (rows and len(rows) != len(parts), "needs one entry in `rows` for each `hf` name"),
            (self.fuse == "kv_groups" and not rows, "needs `rows` to be fused by KV group"),
            (
                self.vocabulary and (len(rows) != 1 or self.transpose),
                "needs one `rows`, and no transpose, to be padded",
            ),
            (
                self.rotary
                and (self.fuse != "blocks" or not len(rows) == len(listed(self.rotary_heads)) == len(parts)),
                "needs `rows` and `rotary_heads` for each `hf` name, and fusing in blocks, to have `rotary` rows",
            ),
            (self.tied_to and len(parts) > 1, "cannot be both tied and fused"),
            (len(stacked) > 1 or EXPERT in self.name, f"may have {EXPERT} only in its `hf` names, and then in all"),
            (
                not self.copy and any((LAYER in name) != (LAYER in self.name) for name in parts),
                f"needs {LAYER} in all of its names, or in none",
            ),
        ]:
            if is_wrong:
                raise InvalidArgumentError(f"the rule for {self.name!r} {problem}")


class Conversion(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What to change in a family's table of Hugging Face names, or a table of one's own.

    Example:
        >>> as_they_are = Conversion(family="none", keep="*")
    """

    family: Text | None = None  # by default config.json's model_type; "none" for no table
    rules: tuple[Rule, ...] = ()  # replace the family's rules for the same tensors
    qkv: Literal["kv_groups", "blocks"] = "kv_groups"
    gate_up: Literal["alternate", "halves"] = "alternate"
    up_first: bool = False
    pad_vocab_to: Annotated[int, Meta(ge=1, le=1 << 24)] = 1  # a multiple of this
    prefixes: dict[str, str] = {}  # in the family's table, and in the model instead
    hf_aliases: dict[str, str] = {}  # a prefix in the files, and in the rules instead
    skip: Text | tuple[Text, ...] = ()  # shell patterns, over the names of the side that is read
    keep: Text | tuple[Text, ...] = ()  # the same on both sides
    config: dict[str, bool | int | str | tuple[int, ...]] = {}  # in place of config.json's values


def listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def checked_conversion(rules: object) -> Conversion:
    """A Struct that is built in Python checks no types, so do what reading it from a file would."""
    if rules is None:
        return Conversion()
    if not isinstance(rules, Conversion):
        raise InvalidArgumentError(f"rules must be a Conversion, not {rules!r}; load_rules reads one from a YAML file")
    try:
        return msgspec.convert(msgspec.to_builtins(rules), Conversion)
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidArgumentError(f"the rules are not valid: {error}") from None
