"""Making stored values follow a renaming of the step's tensors. This works on the encoded values, with no framework."""

from collections.abc import Callable, Mapping, Set
from typing import Any

import msgspec

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE
from mindformers_ckpt.formats.merged_values import HEADS, POSITIONAL
from mindformers_ckpt.layout.names import weight_of


def renamed_blob(
    blob: bytes, key: str, new_names: Mapping[str, str], weights: Set[str], renamed: Callable[[str], str]
) -> bytes:
    """The value of a key of `extra`, with the `new_names` of the tensors that it names.

    A mapping's key changes only if it is the name of a module's extra state, or that of a weight and leads to such a
    tensor. Any other may be an object's own word.
    """
    references, modules = 0, {name.rpartition(".")[0] for name in weights}

    def names_weight(text: str) -> bool:
        """Or a parameter of a module that stores other tensors in its place."""
        return bool(weight_of(f".{text}", weights) or weight_of(f".{text}".rpartition(".")[0], modules))

    def followed(item: Any, *, are_keys_names: bool = False) -> Any:
        nonlocal references
        match item:
            case ["named", str(name)]:
                references += 1
                return ["named", new_names.get(name, name)]
            case ["merged", mapping, list(partial)]:
                whole, head = followed(mapping, are_keys_names=are_keys_names), HEADS[mapping[0]]
                both = zip(mapping[head:], whole[head:], strict=True)
                keys = {old[0]: new[0] for old, new in both if _is_text(old[0])}
                return ["merged", whole, [keys[one] if _is_text(one) else one for one in partial]]
            case [str(tag), *_] if tag in HEADS:
                pairs = [followed_pair(*pair, is_name=are_keys_names) for pair in item[HEADS[tag] :]]
                if len({msgspec.msgpack.encode(one) for one, _ in pairs}) < len(pairs):
                    raise InvalidArgumentError(f"rename turns two keys within the stored value of {key!r} into one")
                return item[: HEADS[tag]] + pairs
            case [str(tag), *members] if tag in (*POSITIONAL, "deque", "conflict"):
                return [tag, *map(followed, members)]
        return item

    def followed_pair(own_key: Any, member: Any, *, is_name: bool) -> list[Any]:
        before, member = references, followed(member)
        is_renamed = _is_text(own_key) and (is_name or (references > before and names_weight(own_key)))
        return [renamed(own_key) if is_renamed else own_key, member]

    try:
        value = followed(msgspec.msgpack.decode(blob), are_keys_names=key == MODULE_STATE)
    except InvalidArgumentError:
        raise
    except (msgspec.DecodeError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedCheckpointError(f"the stored value of {key!r} cannot be read: {error}", tensor=key) from None
    return msgspec.msgpack.encode(value)


def _is_text(key: Any) -> bool:
    return isinstance(key, str)
