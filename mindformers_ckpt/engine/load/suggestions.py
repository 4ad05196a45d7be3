"""Working out the `rename` that would pair the names which a load could not.

Wrong advice here would load wrong weights. So only tensors of one shape, role and layer number are paired, a choice
between equally likely names is never made, and a rename is tried on every name before it is offered.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from difflib import SequenceMatcher

from mindformers_ckpt.engine.load.options import LoadOptions, Rename
from mindformers_ckpt.layout.prefixes import prefix_change

Kinds = Mapping[str, Hashable]  # by name, what two tensors must share to be the same one

_MAX_TRIES = 32
_MAX_NAMES_TRIED = 400_000  # each try goes through all names
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def suggest_rename(stored: Kinds, job: Kinds, missing: list[str], rename: Rename | None) -> str | None:
    """The advice, if some rename finds more of `missing` among the `stored` names than the given one does."""
    if callable(rename):
        return None
    given = dict(rename or {})
    before = _Pairing(stored, job, _function_of(given))
    found: dict[str, int] = {}

    def note(text: str, function: Callable[[str], str]) -> None:
        after = _Pairing(stored, job, function)
        if after.improves_on(before):
            found[text] = sum(name in after.stored_as for name in missing)

    table = _search(_one_of_each(stored), _one_of_each(job), _one_of_each(dict.fromkeys(missing)), given)
    if table != given:
        note(repr(table), _function_of(table))
    if len(missing) not in found.values() and not given and (change := prefix_change(missing, before.unused)):
        old, new = change  # a mapping cannot say "only at the start"
        rest = f"name.removeprefix({old!r})" if old else "name"
        note(f"lambda name: {f'{new!r} + ' * bool(new)}{rest}", lambda name: new + name.removeprefix(old))
    if not any(found.values()):
        return None
    best = max(found, key=found.__getitem__)
    share = "they" if found[best] == len(missing) else f"{found[best]} of them"
    return f"if {share} are the same tensors under other names, pass rename={best}"


class _Pairing:
    """What a rename makes of the stored names."""

    def __init__(self, stored: Kinds, job: Kinds, renamed: Callable[[str], str]) -> None:
        new_names = {renamed(name): name for name in stored}
        self.has_clash = len(new_names) < len(stored)
        self.stored_as = {new: old for new, old in new_names.items() if new in job}
        self.unused = {new: old for new, old in new_names.items() if new not in job}
        self.misfits = sum(job[new] != stored[old] for new, old in self.stored_as.items())

    def improves_on(self, other: "_Pairing") -> bool:
        return not self.has_clash and self.misfits == other.misfits and self.stored_as.items() > other.stored_as.items()


def _function_of(table: Mapping[str, str]) -> Callable[[str], str]:
    return LoadOptions(rename=table).renamed


def _one_of_each(names: Kinds) -> Kinds:
    """One name for all the layers and experts that repeat it, which keeps the search quick."""
    return {_NUMBER.sub("0", name): kind for name, kind in names.items()}


def _search(stored: Kinds, job: Kinds, missing: Kinds, table: dict[str, str]) -> dict[str, str]:
    """Add to `table` for one missing name at a time."""
    pairing, tried = _Pairing(stored, job, _function_of(table)), set()
    for _ in range(min(_MAX_TRIES, 1 + _MAX_NAMES_TRIED // (1 + len(stored)))):
        name = next((name for name in missing if name not in pairing.stored_as and name not in tried), None)
        if name is None:
            break
        tried.add(name)
        candidates = [old for old in pairing.unused.values() if stored[old] == job[name]]
        rivals = [other for other in job if other not in pairing.stored_as and job[other] == job[name]]
        if (nearest := _nearest(name, candidates)) is None or _nearest(nearest, rivals) != name:
            continue
        spellings = _function_of(table)(nearest), nearest  # the table may have settled a part of the difference
        for changes in (changes for old in spellings for changes in _changes(old.split("."), name.split("."))):
            if (after := _Pairing(stored, job, _function_of(changes | table))).improves_on(pairing):
                table, pairing, tried = changes | table, after, set()
                break
    return table


def _nearest(name: str, others: list[str]) -> str | None:
    """The one that shares the most parts with `name`, unless two are level."""
    parts = set(name.split("."))
    shared = [len(parts.intersection(other.split("."))) for other in others]
    return others[shared.index(max(shared))] if shared and shared.count(max(shared)) == 1 else None


def _changes(old: list[str], new: list[str]) -> Iterator[dict[str, str]]:
    """Tables that turn one name into the other: of the parts that differ alone, and then with a part beside them."""
    differences = [span for tag, *span in SequenceMatcher(None, old, new, False).get_opcodes() if tag != "equal"]
    for left, right in ((0, 0), (0, 1), (1, 0)):
        table = {
            ".".join(old[max(start - left, 0) : end + right]): ".".join(new[max(first - left, 0) : last + right])
            for start, end, first, last in differences
        }
        if all(table) and not any(map(_NUMBER.search, [*table, *table.values()])):
            yield table
