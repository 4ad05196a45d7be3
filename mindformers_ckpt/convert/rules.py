"""The rules that convert between a model's tensors and Hugging Face's, as data."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mindformers_ckpt.errors import InvalidArgumentError

LAYER, EXPERT = "{layer}", "{expert}"

Text = Annotated[str, Meta(min_length=1, max_length=1024)]
Size = int | Text  # a number, or a sum of products of numbers and keys of config.json


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """How one of the model's tensors is made from Hugging Face's. The same rule serves import and export.

    A rule fuses its parts along their first dim, transposes the result, and then stacks the experts. A *size* is a
    number, or a sum of products of numbers and keys of `config.json`, such as `num_key_value_heads * head_dim`.

    Attributes:
        name: The model's name for the tensor. It may hold `{layer}`.
        hf: One Hugging Face name, or the parts in order. With `{expert}`, the experts are stacked along a new first
            dim.
        rows: The size of each part's first dim, which is checked in both directions. By default the parts are equal.
        fuse: With "blocks", the parts follow one another. With "alternate", single rows take turns. With "kv_groups",
            each group holds its share of every part.
        groups: The number of those groups, as a size.
        transpose: Swap the last two dims.
        experts: The size that `{expert}` runs over.
        layers: What `{layer}` runs over. It is a size, a list, or a key of `config.json` that holds a list.
        hf_first_layer: A size that is added to `{layer}` in the Hugging Face names.
        when: Apply the rule only if this key of `config.json` is true or not zero. `not key` means the reverse.
        optional: The tensor may be absent.
        all_or_none: A label. The tensors of the rules that share it may be absent, but only together.
        tied_to: The model's tensor that this one equals. Only that one is exported. A port that ties `B` to `A` under
            the folder's own names says so with `Conversion(keep="*", rules=(Rule(A, A), Rule(B, B, tied_to=A)))`.
        copy: The rule gives a tensor a second Hugging Face name. An export writes it, and an import compares it with
            the first.
        vocabulary: `Conversion.pad_vocab_to` applies to the tensor.
        columns: The sizes of each part's other dims, which are checked like `rows`. `()` stands for a vector.
        rotary: This many last rows of each head are two halves in Hugging Face, and pairs in the model.
        rotary_heads: Each part's number of heads for `rotary`, or 0 to leave the part alone.

    Raises:
        InvalidArgumentError: The fields contradict each other.

    Example:
        >>> rule = Rule("blocks.{layer}.proj", hf="model.layers.{layer}.mlp.down_proj.weight", transpose=True)
    """

    name: Text
    hf: Text | tuple[Text, ...]
    rows: Size | tuple[Size, ...] = ()
    fuse: Literal["blocks", "alternate", "kv_groups"] = "blocks"
    groups: Size = "num_key_value_heads"
    transpose: bool = False
    experts: Size = "num_experts"
    layers: Size | tuple[int, ...] = "num_hidden_layers"
    hf_first_layer: Size = 0
    when: Text | None = None
    optional: bool = False
    all_or_none: Text | None = None
    tied_to: Text | None = None
    copy: bool = False
    vocabulary: bool = False
    columns: Size | tuple[Size, ...] | None = None
    rotary: Size = 0
    rotary_heads: Size | tuple[Size, ...] = ()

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
    """Changes to a family's table of Hugging Face names, or a table of your own.

    Pass it as `rules` to a load, a `Checkpointer`, the callback or an export. Every later save records the rules of an
    import in `extra["hf_conversion"]`, and an export uses them. NumPy arrays keep that record only within one
    `Checkpointer` or callback, and `mfckpt reshard --exclude extra.hf_conversion` drops it. Rules that are given to an
    export replace only the fields that they set to other than the default.

    An export sets aside what a `transformers` model has recorded about itself if `rules` name tensors, if `family` has
    a table, or if `keep` is "*". A table has at most 65,536 layers, as many experts, and 1,048,576 tensors.

    Attributes:
        family: The table to start from. By default it is that of the `model_type` in `config.json`. "none" means the
            folder's own names.
        rules: Further rules. Each replaces the family's rules for the same tensors.
        qkv: With "kv_groups", each KV group has its query heads, then K, then V. With "blocks", the rows are all of Q,
            then K, then V.
        gate_up: With "alternate", gate and up rows take turns. With "halves", the rows are all of the gate, then all of
            up. Routed experts always use halves.
        up_first: Up comes before the gate, in MLPs and in experts.
        pad_vocab_to: The model's vocabulary is padded to a multiple of this. An import fills the padding with zeros,
            and an export drops it.
        prefixes: A map from a prefix in the family's table to the one that the model uses.
        hf_aliases: A map from a prefix in the files to the one in the rules.
        skip: Shell patterns for tensors to leave out. They match Hugging Face's names on import, and the model's on
            export. A recorded `skip` never drops a weight that the exported model has a place for.
        keep: Shell patterns for tensors that no rule covers and that pass unchanged. With `family="none"`, "*" converts
            nothing.
        config: Values in place of those in `config.json`. An export's config gets them too. `{"tie_word_embeddings":
            False}` unties the head, which starts as a copy of the embedding if the folder has none.

    Example:
        >>> as_they_are = Conversion(family="none", keep="*")
    """

    family: Text | None = None
    rules: tuple[Rule, ...] = ()
    qkv: Literal["kv_groups", "blocks"] = "kv_groups"
    gate_up: Literal["alternate", "halves"] = "alternate"
    up_first: bool = False
    pad_vocab_to: Annotated[int, Meta(ge=1, le=1 << 24)] = 1
    prefixes: dict[str, str] = {}
    hf_aliases: dict[str, str] = {}
    skip: Text | tuple[Text, ...] = ()
    keep: Text | tuple[Text, ...] = ()
    config: dict[str, bool | int | str | tuple[int, ...]] = {}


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
