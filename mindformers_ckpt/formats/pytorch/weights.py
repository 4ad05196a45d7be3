"""Finding the model among the tensors of a saved state, whatever keys it is nested under."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from mindformers_ckpt.errors import MismatchError, some_of
from mindformers_ckpt.formats.pytorch.job import Job
from mindformers_ckpt.formats.pytorch.tree import Keys, StoredTensor, dotted
from mindformers_ckpt.store.location import Location

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights")
_COMPILED = "_orig_mod."
_REPLICATED = "module."
_EXTRA_STATE = "_extra_state"


def unwrapped(name: str) -> str:
    """Return a name without what `torch.compile` has added."""
    return name.replace(_COMPILED, "")


def splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a name into a prefix, which is empty or ends in a dot, and the rest."""
    yield "", name
    cut = 0
    while cut := name.find(".", cut) + 1:
        yield name[:cut], name[cut:]


def prefixes_that_fit(names: Collection[str], fits: Callable[[str, str], bool]) -> dict[str, set[str]]:
    """Return the prefixes that compete for the model, the best first, each with the names that fit under it.

    `fits` is given a name, and what is left of it without a prefix.
    """
    found: dict[str, set[str]] = defaultdict(set)
    for name in names:
        for prefix, rest in splits(name):
            if fits(name, rest):
                found[prefix].add(name)
    ranked = sorted(found, key=lambda prefix: (-len(found[prefix]), len(prefix), prefix))
    # A moving average may lack the buffers, and a model its tied head, so the larger one need not be the model.
    return {prefix: found[prefix] for prefix in ranked if 2 * len(found[prefix]) > len(found[ranked[0]])}


def find_weights(
    tensors: Mapping[Keys, StoredTensor], trained: Collection[str], job: Job | None, path: Location
) -> dict[str, Keys]:
    """Return the model's tensors, by their names in it. `trained` are the names that an optimizer has for them."""
    keys_of = {unwrapped(dotted(keys)): keys for keys in tensors}

    def fits_job(name: str, rest: str) -> bool:
        shape = tensors[keys_of[name]].shape
        return job is not None and job.has(rest) and job.weights.get(job.renamed(rest), shape) == shape

    rivals = prefixes_that_fit(keys_of, fits_job) if job else {}
    if rivals:
        prefix = "" if "" in rivals else next(iter(rivals))
        others = [other for other, names in rivals.items() if names.isdisjoint(rivals[prefix])]
        if prefix and others:
            raise _ambiguous({one: rivals[one] for one in (prefix, *others)}, path)
    else:
        rivals = prefixes_that_fit(keys_of, lambda _, rest: rest in trained)
        if len(rivals) != 1:
            return _by_nesting(keys_of)
        prefix, others = next(iter(rivals)), []
    # What lies beside the tensors that fit is the model's too, although the job may have no place for it.
    holders = {keys_of[name][:-1] for name in rivals[prefix]}
    return {
        name.removeprefix(prefix): keys
        for name, keys in keys_of.items()
        if name.startswith(prefix) and keys[:-1] in holders and not name.startswith(tuple(others))
    }


def module_states(tree: Any, weights: Mapping[str, Keys]) -> dict[str, tuple[Keys, Any]]:
    """Return what each Module's `get_extra_state` has put beside the `weights`, and where it is in the tree."""
    states = {}
    for holder, name in {keys[:-1]: name for name, keys in weights.items()}.items():
        prefix, members = unwrapped(dotted(weights[name])).removesuffix(name), reduce(getitem, holder, tree)
        for key in members if isinstance(members, Mapping) else ():
            full_name = unwrapped(dotted((*holder, key)))
            if is_module_state((key,)) and full_name.startswith(prefix):
                states[full_name.removeprefix(prefix)] = (*holder, key), members[key]
    return states


def is_module_state(keys: Keys) -> bool:
    return any(str(key).endswith(_EXTRA_STATE) for key in keys)


def _by_nesting(keys_of: dict[str, Keys]) -> dict[str, Keys]:
    """Choose with no names to go by. If nothing marks one dict as the model, all tensors keep their full names."""
    holders: dict[Keys, list[Keys]] = defaultdict(list)
    for keys in keys_of.values():
        holders[keys[:-1]].append(keys)
    chosen = [holder for holder in holders if holder and holder[-1] in _USUAL_KEYS]
    if not chosen:
        chosen = [()] if any("." in str(keys[0]) for keys in holders.get((), ())) else list(holders)
    if len(chosen) != 1:
        return keys_of
    names = {unwrapped(str(keys[-1])): keys for keys in holders[chosen[0]]}
    if all(name.startswith(_REPLICATED) for name in names):
        return {name.removeprefix(_REPLICATED): keys for name, keys in names.items()}
    return names


def _ambiguous(rivals: dict[str, set[str]], path: Location) -> MismatchError:
    def rename(prefix: str) -> dict[str, str]:
        """A key of `rename` matches anywhere in a name, so one that comes again has to take in the next part."""
        key, rests = prefix.removesuffix("."), sorted(name.removeprefix(prefix) for name in rivals[prefix])
        if not any(f".{prefix}" in f".{rest}." for rest in rests):
            return {key: ""}
        return {prefix + first: first for first in (rest.partition(".")[0] for rest in rests)}

    prefixes = sorted(rivals, key=lambda prefix: prefix.removesuffix(".") not in _USUAL_KEYS)
    choices = " or ".join(f"rename={rename(prefix)!r}" for prefix in prefixes[:3])
    places = some_of([prefix.removesuffix(".") for prefix in prefixes])
    return MismatchError(
        f"{path} is ambiguous: the model's names fit the tensors under each of {places}. Choose with {choices}.",
        file=path,
    )
