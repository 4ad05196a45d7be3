"""Finding the prefix in which two sets of names differ."""

import heapq
from collections.abc import Collection

from mindformers_ckpt.layout.names import suffixes

_TRIED = 4  # each try goes through all names


def prefix_change(wanted: Collection[str], unused: Collection[str]) -> tuple[str, str] | None:
    """The old and the new prefix that turn names in `unused` into most of `wanted`, if only one pair does.

    Either may be empty. Neither holds a number, since two layers are not one tensor under two names.
    """
    sample, targets = max(wanted, key=len, default=""), set(wanted)  # a long name has the fewest look-alikes
    tails = {sample, *suffixes(sample)}
    shared = {name: next((tail for tail in (name, *suffixes(name)) if tail in tails), "") for name in unused}
    changes = []
    for name in heapq.nlargest(_TRIED, filter(shared.get, shared), key=lambda name: len(shared[name])):
        old, new = name.removesuffix(shared[name]), sample.removesuffix(shared[name])
        paired = sum(new + other.removeprefix(old) in targets for other in unused if other.startswith(old))
        if 2 * paired > len(targets) and not any(map(str.isdecimal, f"{old}{new}".split("."))):
            changes.append((old, new))
    return changes[0] if len(changes) == 1 else None
