"""Two checkpoints by value, whatever their layouts and formats."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from msgspec import Struct

from mindformers_ckpt.convert.recorded import laid_over, recorded_names, recorded_rules
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.engine.load.options import LoadOptions, Patterns, Rename
from mindformers_ckpt.engine.load.sources import names_of, open_source
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.source import FileSource, Source
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import Array, as_bytes, count_bytes
from mindformers_ckpt.offline import arrays
from mindformers_ckpt.offline.selection import (
    as_model_sees,
    differing_copies,
    nothing_selected,
    open_stored,
    select,
    tied_heads,
)
from mindformers_ckpt.offline.streaming import Meter, OnProgress, Origin, stream
from mindformers_ckpt.store.location import PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions


class Change(Struct):
    name: str
    elements: int = 0  # compared
    differing: int = 0  # by more than the tolerance
    largest: float = 0.0  # of the differences between finite values
    not_finite: int = 0  # of the differing, those with NaN or Inf on a side


class Comparison(Struct, frozen=True):
    """The result of `diff`. The command's `--json` prints these fields.

    Attributes:
        same: Whether both have the same names and shapes, and values within the tolerance.
        paths: The two checkpoints.
        steps: Their training steps.
        compared: The number of tensors whose values were compared.
        only_in_first: The names that the second lacks.
        only_in_second: The names that the first lacks.
        shapes: Both shapes, for the tensors where they differ.
        changed: The tensors that differ by more than the tolerance, worst first, each with its `name` and its `largest`
            difference.
        largest: The largest absolute difference over all tensors, even within the tolerance.
        dtypes: Both dtypes, for the tensors where they differ. This does not affect `same`.
        extra_keys: The keys of `extra` whose values differ, or that one side lacks. This does not affect `same`.
    """

    same: bool
    paths: tuple[PublicPath, PublicPath]
    steps: tuple[int | None, int | None]
    compared: int
    only_in_first: list[str]
    only_in_second: list[str]
    shapes: dict[str, tuple[Shape, Shape]]
    changed: list[Change]
    largest: float
    dtypes: dict[str, tuple[str, str]]
    extra_keys: list[str]


def diff(
    first: PathLike,
    second: PathLike,
    *,
    tolerance: float = 0.0,
    weights_only: bool = False,
    include: Patterns | None = None,
    exclude: Patterns = (),
    rename: Rename | None = None,
    with_base: bool = False,
    rules: Conversion | None = None,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
) -> Comparison:
    """Compare two checkpoints by value, on any layouts. NaN equals NaN.

    A Hugging Face folder is compared with a checkpoint under the checkpoint's names, by the rules and the renaming that
    its model was loaded with.

    Args:
        first: A checkpoint, a checkpoint directory or a Hugging Face folder.
        second: The one to compare it with.
        tolerance: The largest absolute difference that is taken as equal.
        weights_only: Leave out the optimizer's state and any moving average in `extra`.
        include: Take only the tensors whose whole names match these shell patterns. A weight's pattern also selects its
            optimizer state.
        exclude: Leave out the tensors that match these patterns. `extra.KEY` names a value of `extra`.
        rename: New names for the first checkpoint's tensors, as in a load.
        with_base: Add the frozen weights of a trainable-only checkpoint.
        rules: How to convert a Hugging Face folder, in place of the recorded rules.
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.

    Example:
        >>> offline.diff("saved", "saved/iteration_00000002").same
        True
    """
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise InvalidArgumentError(f"tolerance must be a number of at least 0, not {tolerance!r}")
    first = locate(first, storage_options=storage_options)
    a, b = _under_like_names(open_stored(first), open_stored(first.locate(second)), with_base, rules, rename)
    in_a, in_b = (
        select(source, LoadOptions(include=include, exclude=exclude, rename=renaming, weights_only=weights_only))
        for source, renaming in ((a, rename), (b, None))
    )
    if not in_a and not in_b:
        raise nothing_selected(a)
    infos = {name: (a.tensors[in_a[name]], b.tensors[name]) for name in in_a if name in in_b}
    shapes = {n: (x.plain_shape, y.plain_shape) for n, (x, y) in infos.items() if x.plain_shape != y.plain_shape}
    changes = _compare(a, b, {name: in_a[name] for name in infos if name not in shapes}, tolerance, progress)
    changed = sorted((c for c in changes if c.differing), key=lambda c: (not c.not_finite, -c.largest, c.name))
    only_a, only_b = (
        sorted(in_a.keys() - in_b.keys() - tied_heads(a)),
        sorted(in_b.keys() - in_a.keys() - tied_heads(b)),
    )
    extra_a, extra_b = ({} if weights_only else source.extra_blobs() for source in (a, b))
    return Comparison(
        not (only_a or only_b or shapes or changed),
        (a.path, b.path),
        (a.step, b.step),
        len(changes),
        only_a,
        only_b,
        shapes,
        changed,
        max((change.largest for change in changes), default=0.0),
        {name: (x.dtype, y.dtype) for name, (x, y) in infos.items() if x.dtype != y.dtype},
        sorted(key for key in extra_a.keys() | extra_b.keys() if extra_a.get(key) != extra_b.get(key)),
    )


def _under_like_names(
    first: FileSource, second: FileSource, with_base: bool, rules: Conversion | None, rename: Rename | None
) -> tuple[Source, Source]:
    """Beside a step, a Hugging Face model gets the names that a load would have given it for that step's model."""
    if first.format == second.format and not with_base:
        return first, second
    folders = [one for one in (first, second) if isinstance(one, HuggingFaceFolder)]
    if len(folders) != 1 or (folder := folders[0]).is_adapter:
        return as_model_sees(first, with_base, rules), as_model_sees(second, with_base, rules)
    step = as_model_sees(second if folder is first else first, with_base, rules)
    model, renamed = names_of(step, {} if rename else recorded_names(step)), LoadOptions(rename=rename).renamed
    model = replace(model, renamed=renamed) if folder is first else replace(model, names={*map(renamed, model.names)})
    converted = open_source(folder.location, rules=laid_over(recorded_rules(step), rules), model=model)
    return (converted, step) if folder is first else (step, converted)


def _compare(
    a: Source, b: Source, names: dict[str, str], tolerance: float, progress: OnProgress | None
) -> list[Change]:
    copies_a, copies_b = differing_copies(a), differing_copies(b)
    changes = [Change(name) for name in names]
    wanted = [
        (change, Box.whole(b.tensors[name].plain_shape), (Origin(a, stored, rank_a), Origin(b, name, rank_b)))
        for change, (name, stored) in zip(changes, names.items(), strict=True)
        for rank_a, rank_b in _pairs(copies_a.get(stored, [None]), copies_b.get(name, [None]))
    ]
    meter = Meter(
        progress, sum(count_bytes(origin.dtype, box.shape) for _, box, origins in wanted for origin in origins)
    )
    for change, (x, y) in stream(wanted):
        change.elements += x.size
        for x_chunk, y_chunk in zip(arrays.chunks(x), arrays.chunks(y), strict=True):
            if x.dtype != y.dtype or not np.array_equal(as_bytes(x_chunk), as_bytes(y_chunk)):
                _count(change, x_chunk, y_chunk, tolerance)
        meter.add(x.nbytes + y.nbytes)
    return changes


def _pairs(a: Sequence[int | None], b: Sequence[int | None]) -> list[tuple[int | None, int | None]]:
    """Copies that differ go rank by rank, or else each against the other side's first."""
    return list(zip(a, b, strict=True) if a == b else [*product(a, b[:1]), *product(a[:1], b[1:])])


def _count(change: Change, x: Array, y: Array, tolerance: float) -> None:
    if x.dtype.kind in "iu" and np.result_type(x, y).kind in "iu":
        # Exact, where 64-bit integers that differ could round to the same float.
        gaps = (np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)).astype(np.float64)
    else:
        x, y = arrays.widened(x), arrays.widened(y)
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.abs(x - y)
    if not np.isfinite(largest := gaps.max()):
        is_wild = ~np.isfinite(gaps)
        wild = int(np.count_nonzero(is_wild & (x != y) & ~(np.isnan(x) & np.isnan(y))))
        change.not_finite += wild
        change.differing += wild
        gaps[is_wild] = 0
        largest = gaps.max()
    change.differing += int(np.count_nonzero(gaps > tolerance))
    change.largest = max(change.largest, float(largest))
