"""Joining the values that several ranks have stored under one key, by their paths.

This works on the encoded values, so it needs no framework. `decode_value` reads the result.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.msgpack import encode

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.formats.values import MAPPINGS, NAMESPACES

HEADS = {**dict.fromkeys(MAPPINGS, 1), "defaultdict": 2}  # how many items come before a mapping's pairs
POSITIONAL = ("list", "tuple", "object", *NAMESPACES)


def joined_blob(source: Source, key: str) -> tuple[bytes, bool]:
    """The value of a key of `extra` as all the ranks that saved it had it together, and whether theirs conflict."""
    ranks = range(source.job.world_size if source.job else 1)
    return _merged(list(dict.fromkeys(source.extra_blobs(rank, key.__eq__)[key] for rank in ranks)), key)


def _merged(blobs: Sequence[bytes], name: str) -> tuple[bytes, bool]:
    conflicts = []

    def merged(items: list[Any]) -> Any:
        items = list({encode(item): item for item in items}.values())
        first = items[0]
        if len(items) == 1:
            return first
        tag = first[0] if all(type(item) is list and item[0] == first[0] for item in items) else None
        if tag in HEADS:
            return merged_mappings(items, HEADS[tag])
        if tag in POSITIONAL and all(len(item) == len(first) for item in items):
            return [merged(list(column)) for column in zip(*items, strict=True)]
        conflicts.append(first)
        return ["conflict", first]

    def merged_mappings(mappings: list[Any], head: int) -> Any:
        by_key: dict[bytes, tuple[Any, list[Any]]] = {}
        for key, member in (pair for mapping in mappings for pair in mapping[head:]):
            by_key.setdefault(encode(key), (key, []))[1].append(member)
        whole = [*mappings[0][:head], *([key, merged(members)] for key, members in by_key.values())]
        partial = [key for key, members in by_key.values() if len(members) < len(mappings)]
        return ["merged", whole, partial] if partial else whole

    try:
        return encode(merged([msgspec.msgpack.decode(blob) for blob in blobs])), bool(conflicts)
    except (msgspec.DecodeError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedCheckpointError(f"the stored value of {name!r} cannot be read: {error}", tensor=name) from None
