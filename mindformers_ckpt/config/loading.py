"""From YAML to typed Structs, with errors that name the file, the key and the nearest valid spelling."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError, StorageError, unknown_name
from mindformers_ckpt.store.location import PathLike, locate

_T = TypeVar("_T")
_S = TypeVar("_S", bound=msgspec.Struct)

MAX_BYTES = 1 << 18
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded

_SECTIONS = ("checkpoint", "callbacks", "target_layout", "conversion")
_SCALARS: dict[type, tuple[type, str]] = {
    inspect.IntType: (int, "a whole number"),
    inspect.FloatType: (float, "a number"),
    inspect.BoolType: (bool, "true or false"),
    inspect.StrType: (str, "text (put it in quotes)"),
}
_NOT_DECIMAL = re.compile(r"^[-+]?0[0-9_]|:")  # YAML 1.1 reads 010 as 8, and 1:30 as 90


def load_section(path: PathLike, section: str, kind: type[_S]) -> _S:
    """That section of a job's file, or a file that holds only the section's keys."""
    data, source = read_yaml(path), str(path)
    if isinstance(data, Mapping) and section in data:
        # A key that has lost its indent would otherwise pass for another section.
        for key in data.keys() & kind.__struct_fields__:
            raise InvalidArgumentError(f"{path}: `{key}` belongs under `{section}:`; indent it")
        data, source = data[section], f"{path}, {section}"
    elif isinstance(data, Mapping) and data.keys() & _SECTIONS:
        raise InvalidArgumentError(f"{path} has no `{section}:` section")
    if not data:
        raise InvalidArgumentError(
            f"{path} states no {section.removeprefix('target_')}; write at least one key, such as "
            f"`{kind.__struct_fields__[0]}`"
        )
    return convert(data, kind, source)


def read_yaml(path: PathLike) -> Any:
    """Plain data. An empty file is an empty mapping."""
    try:
        text = bytes(locate(path).get(MAX_BYTES))
        data = yaml.load(text, _Loader)
    except (StorageError, DamagedCheckpointError) as error:
        raise InvalidArgumentError(str(error).replace(error.file or "", str(path), 1), file=error.file) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InvalidArgumentError(f"{path}{line}: {problem}{_likely_cause(text)}") from None
    except yaml.reader.ReaderError as error:
        raise InvalidArgumentError(f"{path} is not UTF-8 text: {error.reason} at position {error.position}") from None
    except (ValueError, LookupError) as error:  # a scalar that does not fit its tag
        raise InvalidArgumentError(f"{path} holds a value that is not valid YAML: {error}") from None
    return {} if data is None else data


def _likely_cause(text: bytes) -> str:
    """Characters that look like spaces, but that YAML does not take for them."""
    for pattern, name in ((rb"\xc2\xa0", "no-break space"), (rb"\t", "tab")):
        if found := re.search(pattern, text):
            return f". Line {len(text[: found.end()].splitlines())} has a {name}; use plain spaces"
    return ""


def convert(data: Any, kind: type[_T], source: str) -> _T:
    """Quoted numbers and booleans are fine. A key that a Struct lacks is always an error."""
    try:
        return msgspec.convert(_checked(data, inspect.type_info(kind), ""), kind, strict=False)
    except (msgspec.ValidationError, InvalidArgumentError) as error:
        raise InvalidArgumentError(f"{source}: {str(error).replace('`$.', '`')}") from None


def _checked(data: Any, kind: inspect.Type, key: str) -> Any:
    """Raises the errors that msgspec would word less helpfully, and leaves the rest to it."""
    at = f" at `{key}`" if key else ""
    if isinstance(kind, inspect.Metadata):
        return _checked(data, kind.type, key)
    if isinstance(kind, inspect.UnionType):
        member = _member(data, kind, at)
        return _checked(data, member, key) if member else data
    if isinstance(kind, inspect.StructType) and isinstance(data, Mapping):
        fields = {field.encode_name: field.type for field in kind.fields}
        for name in data:
            if name not in fields and name != kind.tag_field:
                raise InvalidArgumentError(unknown_name("key", name, fields) + (f" (in `{key}`)" if key else ""))
        return {n: _checked(value, fields.get(n, inspect.AnyType()), _below(key, n)) for n, value in data.items()}
    if isinstance(kind, inspect.DictType) and isinstance(data, Mapping):
        return {name: _checked(value, kind.value_type, _below(key, name)) for name, value in data.items()}
    if isinstance(kind, inspect.CollectionType) and isinstance(data, list | tuple):
        return [_checked(item, kind.item_type, f"{key}[{index}]") for index, item in enumerate(data)]
    if isinstance(kind, inspect.LiteralType) and isinstance(data, str):
        words = [value for value in kind.values if isinstance(value, str)]
        if words and data not in words:
            raise InvalidArgumentError(unknown_name("value", data, words) + f" (at `{key}`)")
    if type(kind) in _SCALARS:
        scalar, wanted = _SCALARS[type(kind)]
        try:
            return msgspec.convert(data, scalar, strict=False)
        except msgspec.ValidationError:
            raise InvalidArgumentError(f"expected {wanted}{at}, not {data!r:.80}") from None
    return data


def _member(data: Any, union: inspect.UnionType, at: str) -> inspect.Type | None:
    """The one member of a union that `data` can be meant as, if that is clear."""
    members = [member for member in union.types if not isinstance(member, inspect.NoneType)]
    if isinstance(data, Mapping):
        members = [member for member in members if isinstance(member, inspect.StructType | inspect.DictType)]
        tagged = {str(m.tag): m for m in members if isinstance(m, inspect.StructType) and m.tag_field in data}
        if tagged:
            tag = data[next(iter(tagged.values())).tag_field]
            if str(tag) not in tagged:
                raise InvalidArgumentError(unknown_name("type", tag, tagged) + at)
            return tagged[str(tag)]
    elif isinstance(data, list | tuple):
        members = [member for member in members if isinstance(member, inspect.CollectionType)]
    return members[0] if len(members) == 1 and data is not None else None


def _below(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


class _Loader(yaml.SafeLoader):
    """Measures each node as it is composed, so that aliases cannot multiply a small file."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}  # by node: its values, and its levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.get_mark()
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _refusal(f"values are nested more than {MAX_DEPTH} deep", mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._measure(node)
        elif id(node) not in self._extents:
            raise _refusal("an alias refers to the value that contains it", mark)
        return node

    def _measure(self, node: yaml.Node) -> None:
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            children = [part for pair in node.value for part in pair]
        extents = [self._extents[id(child)] for child in children]
        values, levels = 1 + sum(e[0] for e in extents), 1 + max((e[1] for e in extents), default=0)
        if values > MAX_VALUES:
            raise _refusal(f"there are more than {MAX_VALUES} values, once aliases are expanded", node.start_mark)
        if levels > MAX_DEPTH:
            raise _refusal(f"values are nested more than {MAX_DEPTH} deep", node.start_mark)
        self._extents[id(node)] = values, levels

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        text = self.construct_text(node)
        return text if _NOT_DECIMAL.search(text) else int(self.construct_yaml_int(node))


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)


def _refuse_repeats(keys: list[yaml.ScalarNode]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        if key.value in lines:
            raise _refusal(f"the key {key.value!r} is already on line {lines[key.value]}", key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
