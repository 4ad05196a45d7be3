"""Which tensors of a checkpoint an operation takes, and under which names."""

from collections.abc import Iterable, Mapping

from mindformers_ckpt.arguments import as_list
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.extra_tensors import keys_by_tensor, prefix_of
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import FileSource, Source
from mindformers_ckpt.layout.names import weight_of
from mindformers_ckpt.layout.ownership import Holders
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.offline.hf_adapters import open_with_base
from mindformers_ckpt.root.opening import find_step, open_folder
from mindformers_ckpt.store.location import PathLike, locate


def open_stored(path: PathLike) -> FileSource:
    """A step, or a root's latest, with no base and no conversion."""
    return open_folder(find_step(locate(path)))


def as_model_sees(stored: FileSource, with_base: bool | PathLike, rules: Conversion | None) -> Source:
    """A Hugging Face folder under MindFormers' names; a trainable-only step on its base, if asked for."""
    if not isinstance(stored, HuggingFaceFolder) and with_base is False:
        return stored
    base = None if isinstance(with_base, bool) else stored.location.locate(with_base)
    return open_with_base(stored.location, base, checked_conversion(rules))


def tied_heads(source: Source) -> frozenset[str]:
    """Names that a Hugging Face model only repeats its embedding under."""
    return source.spare if source.format == HuggingFaceFolder.format else frozenset()


def select(source: Source, options: LoadOptions) -> dict[str, str]:
    """From new names to stored ones. As in a load, patterns are matched after renaming."""
    chosen: dict[str, str] = {}
    keys = keys_by_tensor(source)
    weights = {name for name, info in source.tensors.items() if info.role == MODEL}
    for stored, info in source.tensors.items():
        if options.weights_only and info.role != MODEL:
            continue
        if (key := keys.get(stored)) is None:
            is_wanted = options.selects(name := options.renamed(stored), info.role)
        else:  # it goes with its key in `extra`, and a weight that is excluded takes its average along
            name = prefix_of(key) + options.renamed(stored.removeprefix(prefix_of(key)))
            own_names, weight = (name, f"extra.{key}"), weight_of(stored, weights)
            is_excluded = any(map(options.excludes, (*own_names, *([options.renamed(weight)] if weight else []))))
            is_wanted = any(map(options.selects, own_names)) and not is_excluded
        if is_wanted and chosen.setdefault(name, stored) != stored:
            raise InvalidArgumentError(f"rename turns both {chosen[name]!r} and {stored!r} into {name!r}")
    return chosen


def refuse_idle_options(source: Source, options: LoadOptions, extra_keys: Iterable[str]) -> None:
    """A pattern or a renaming that matches nothing is a typo, and the result would not be what was meant."""
    for old in options.rename if isinstance(options.rename, Mapping) else ():
        removed = LoadOptions(rename={old: ""}).renamed
        if all(removed(name) == name for name in source.tensors):
            raise InvalidArgumentError(f"`rename` finds no dotted part {old!r} in {source.path}{_example(source)}")
    names = [(options.renamed(name), info.role) for name, info in source.tensors.items()]
    names += [(f"extra.{key}", MODEL) for key in extra_keys]
    for option, patterns in (("include", options.include or ()), ("exclude", options.exclude)):
        for pattern in as_list(option, patterns, str):
            matches = LoadOptions(include=pattern).selects
            if not any(matches(name, role) for name, role in names):
                raise InvalidArgumentError(
                    f"`{option}` {pattern!r} matches nothing in {source.path}. Patterns match whole names, after "
                    f"renaming{_example(source)}"
                )


def nothing_selected(source: Source) -> InvalidArgumentError:
    return InvalidArgumentError(f"no tensor of {source.path} is selected. Patterns match whole names{_example(source)}")


def _example(source: Source) -> str:
    return f"; its names look like {min(source.tensors)!r}" if source.tensors else ""


def differing_copies(source: Source) -> dict[str, list[int]]:
    """For each tensor whose copies differ, scratch aside, one rank of each copy."""
    if source.job is None:
        return {name: list(map(min, ranks)) for name, ranks in source.copy_holders.items() if name in source.differing}
    holders = Holders(source.job, isinstance(source, NativeCheckpoint) and source.manifest.assignment.write_all)
    return {
        tensor.name: [rank for layout in tensor.layouts for rank in holders.ranks(tensor, layout)[:, 0, 0].tolist()]
        for tensor in source.job.tensors
        if tensor.name in source.differing and not tensor.scratch
    }
