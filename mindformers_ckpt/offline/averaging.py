"""Writing the mean of several steps' weights as a step of its own."""

import math
from collections.abc import Container, Sequence
from contextlib import ExitStack
from numbers import Real

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from mindformers_ckpt.arguments import check_flags, checks_keywords, whole_number
from mindformers_ckpt.convert.casting import float_dtype
from mindformers_ckpt.convert.recorded import LORA_KEY, ROTARY_KEY, RULES_KEY
from mindformers_ckpt.engine.load.options import LoadOptions, Patterns
from mindformers_ckpt.engine.load.sources import native_part
from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DivergedError,
    InvalidArgumentError,
    MismatchError,
    some_of,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import retry_if_pruned
from mindformers_ckpt.formats.mindspore.opening import saves_of_run
from mindformers_ckpt.formats.native.manifest import Base
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import DifferingCopies, FileSource, Source
from mindformers_ckpt.formats.values import decode_value, encode_value
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.merge import GlobalTensor
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER
from mindformers_ckpt.offline import holding, selection
from mindformers_ckpt.offline.factor_mean import check_factors
from mindformers_ckpt.offline.hf_adapters import check_base_is_used
from mindformers_ckpt.offline.maintenance import existing_root, lasting_catalog, protect_base
from mindformers_ckpt.offline.mean import Mean, Term, can_be_averaged
from mindformers_ckpt.offline.output import check_output, folders_of, new_folder
from mindformers_ckpt.offline.resharding import plan_rewrite
from mindformers_ckpt.offline.streaming import OnProgress, Origin
from mindformers_ckpt.offline.target import TargetLayout
from mindformers_ckpt.offline.writing import Contents, write_root
from mindformers_ckpt.root.bases import locate_base
from mindformers_ckpt.root.catalog import is_root, read_catalog
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.opening import is_mindspore, list_existing, open_folder, other_trainers_steps
from mindformers_ckpt.runtimes.conventions import CONVENTIONS
from mindformers_ckpt.store.location import Location, PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions

AVERAGE_KEY = "averaged_from"  # in the result's `extra`
_COMPARED_ELEMENTS = 1 << 22
_RELATIVE_ROUNDING, _LEAST_ROUNDING = 2**-6, 2**-23  # two of bf16's steps, and two of fp16's near zero


class Averaging(Struct, frozen=True):
    """The result of `average`. The command's `--json` prints these fields.

    Attributes:
        out: The new checkpoint directory.
        step: The step of the result, which is that of the newest source.
        sources: The checkpoints that were averaged.
        weights: The weight of each source. They add up to 1.
        tensors: The number of tensors in the result.
        notes: Remarks for the user, such as the integer tensors that differed.
    """

    out: PublicPath
    step: int
    sources: list[PublicPath]
    weights: list[float]
    tensors: int
    notes: list[str]


@checks_keywords
def average(
    root: PathLike,
    out: PathLike,
    *,
    last: int | None = None,
    steps: Sequence[int | PathLike] | None = None,
    weights: Sequence[float] | None = None,
    layout: TargetLayout | None = None,
    dtype: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns = (),
    with_optimizer: bool = False,
    with_base: bool | PathLike = False,
    differing_copies: DifferingCopies = "refuse",
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
) -> Averaging:
    """Write the mean of several checkpoints' weights as a new checkpoint directory, whatever their layouts.

    A job may be saving to `root` meanwhile. The mean is taken in fp32, or in fp64 for fp64 weights. It uses a weight's
    fp32 master where there is one; under PyTorch, only if the master rounds to the stored weight. A weight that is the
    same in every checkpoint keeps its bits, and so does an infinity that all share, as in a mask. Weights that are
    fused or padded for different TP sizes are averaged by their real rows.

    Integers, bools, the step, the sample count and `extra` are the newest checkpoint's, and `extra["averaged_from"]`
    lists the sources. Metrics and pins are dropped. Trainable-only checkpoints give a trainable-only result, unless
    they differ in their base or in what they store.

    Each LoRA factor is averaged by itself, since the mean of the products has a higher rank than the model can hold.
    That is exact if the checkpoints share one factor, and is refused if any layer's product would be more than 5% off.
    For the exact mean, export each checkpoint with `merge_lora=True`, and give those folders as `steps`.

    PyTorch checkpoints of format 2 are averaged only with each other, since later ones hold what `state_dict` gives,
    which a hook may have transformed. To include one, load it into the model and save it again.

    Args:
        root: The checkpoint directory.
        out: A folder that is new or empty.
        last: Take this many of the newest healthy checkpoints, apart from those that a rollback has abandoned.
        steps: Take these instead. Each is a step in `root`, or the path of any checkpoint that the library reads.
        weights: A positive number for each checkpoint, in the order of `steps`, or with `last` from the oldest to the
            newest. They are scaled to add up to 1.
        layout: Cut the result for this layout. By default it holds whole tensors.
        dtype: Store the weights as "bf16", "fp16" or "fp32". By default each has its dtype in the newest checkpoint.
        include: Take only the tensors whose whole names match these shell patterns. A weight's pattern also selects its
            optimizer state.
        exclude: Leave out the tensors that match these patterns. `extra.KEY` names a value of `extra`.
        with_optimizer: Add the newest checkpoint's optimizer state, with the mean as its masters, and its moving
            averages, so that a job can resume from the result.
        with_base: Add the frozen weights of a trainable-only checkpoint. A path says where its base is now.
        differing_copies: With "first", take the lowest rank's copy of a tensor whose saved copies differ between ranks.
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.

    Raises:
        CheckpointNotFoundError: A checkpoint is not there, or there are fewer than `last` healthy ones.
        DivergedError: A checkpoint is marked as diverged, or one of its weights is not finite.
        MismatchError: The checkpoints do not hold the same weights in the same shapes, a matrix of 8-bit values
            differs between them, or their LoRA factors are too far apart.

    Example:
        >>> done = offline.average("saved", "mean", last=2, weights=[1, 3])
        >>> done.step, done.weights
        (2, [0.25, 0.75])
    """
    check_flags(with_optimizer=with_optimizer)
    if (last is None) == (steps is None):
        raise InvalidArgumentError("say which steps to average, with either `last` or `steps`")
    if steps is not None and (not isinstance(steps, list | tuple | range) or not steps):
        raise InvalidArgumentError(f"`steps` takes a list of step numbers or folders, not {steps!r}")
    if not isinstance(target := TargetLayout() if layout is None else layout, TargetLayout):
        raise InvalidArgumentError(f"layout must be a TargetLayout, not {layout!r}")
    count = len(steps) if steps else whole_number("last", last, least=1)
    shares = None if weights is None else _shares(weights, count)
    options = LoadOptions(
        include=include, exclude=exclude, weights_only=not with_optimizer, differing_copies=differing_copies
    )
    cast = float_dtype(dtype)
    path = locate(root, storage_options=storage_options)
    folder = locate(out, storage_options=path.storage_options)

    def attempt() -> Averaging:
        with ExitStack() as holds:
            chosen = _chosen(path, steps) if steps else _newest(path, count)
            try:
                stored = [holds.enter_context(holding.hold(step, required=False)) for step in chosen]
            except CheckpointNotFoundError as error:
                raise error if steps else CheckpointPrunedError(str(error), file=error.file) from None
            sources = _comparable(stored, with_base)
            check_output(folder, [place for source in sources for place in folders_of(source)])
            notes = _abandoned(chosen) if steps else []
            done = _write(folder, sources, shares or [1 / count] * count, target, options, cast, progress)
            return replace(done, notes=notes + done.notes)

    return attempt() if steps else retry_if_pruned(attempt)


def _shares(weights: Sequence[float], count: int) -> list[float]:
    given: list[object] = list(weights) if isinstance(weights, list | tuple | range | np.ndarray) else []
    numbers = [float(w) for w in given if isinstance(w, Real) and not isinstance(w, bool) and 0 < float(w) < math.inf]
    if len(numbers) != len(given) or len(given) != count:
        raise InvalidArgumentError(
            f"`weights` takes one positive number for each of the {count} steps, not {weights!r}"
        )
    total = sum(number / max(numbers) for number in numbers)
    return [max(number / max(numbers) / total, math.ulp(0)) for number in numbers]


def _newest(root: Location, count: int) -> list[Location]:
    """Return the newest healthy steps, oldest first. One among them whose manifest is damaged is an error."""
    if saves := _other_saves(root):
        if len(saves) < count:
            raise CheckpointNotFoundError(f"{root} has only {len(saves)} saves of its latest run", file=root)
        return saves[-count:]
    catalog = lasting_catalog(existing_root(root))
    entries = run_history(catalog).resumable[:count]
    span = range(min(e.step for e in entries) if len(entries) == count else 0, entries[0].step + 1 if entries else 0)
    for entry in catalog.entries.values():
        if entry.problem and (entry.step in span or entry in entries):
            raise entry.problem
    if len(entries) < count:
        found = some_of([entry.step for entry in reversed(entries)]) or "none"
        raise CheckpointNotFoundError(f"{root} has fewer than {count} healthy steps: {found}", file=root)
    return [entry.folder for entry in reversed(entries)]


def _chosen(root: Location, steps: Sequence[int | PathLike]) -> list[Location]:
    by_number: dict[int | None, Location] = {open_folder(save).step: save for save in _other_saves(root)}
    by_number = by_number or {e.step: e.folder for e in lasting_catalog(existing_root(root)).entries.values()}
    folders = []
    for step in steps:
        if isinstance(step, str | Location) or hasattr(step, "__fspath__"):
            folders.append(root.locate(step))
        elif (number := whole_number("each of `steps`", step)) in by_number:
            folders.append(by_number[number])
        else:
            raise CheckpointNotFoundError(f"{root} has no step {number}, only {some_of(list(by_number))}", file=root)
    return folders


def _abandoned(folders: list[Location]) -> list[str]:
    """Return a note for each step that is not in the history of its root's latest, which no number shows."""
    in_roots = [folder for folder in folders if paths.any_step_of(folder.name) is not None]
    lines = {root: run_history(read_catalog(root)).line for root in {folder.parent for folder in in_roots}}
    return [
        f"{folder} does not lead to its root's latest step; a rollback or another run has left it behind"
        for folder in in_roots
        if (line := lines[folder.parent]) and all(entry.folder != folder for entry in line)
    ]


def _other_saves(path: Location) -> list[Location]:
    """Return the saves of MindSpore's or a PyTorch trainer's latest run, oldest first. A root has none."""
    if is_root(listing := list_existing(path)):
        return []
    if is_mindspore(path, listing):
        return saves_of_run(open_folder(path).location)
    return [path / name for name in reversed(other_trainers_steps(path, listing))]


def _comparable(stored: list[Source], with_base: bool | PathLike) -> list[Source]:
    """Trainable-only steps stay so if they have the same weights over the same base. Otherwise each gets its base."""
    for step in stored:
        if step.divergence:
            raise DivergedError(
                f"in {step.path}, {step.divergence}; choose other steps", step=step.step, file=step.path
            )
        if sum(other.location.resolve() == step.location.resolve() for other in stored) > 1:
            raise InvalidArgumentError(f"{step.path} is named twice; `weights` can make it count more")
    bases = [_base_of(step) for step in stored]
    kinds = {
        (base.digest, frozenset(_weights(step, LoadOptions())), *step.extra_blobs(wanted=ROTARY_KEY.__eq__))
        if base
        else None
        for step, base in zip(stored, bases, strict=True)
    }
    has_base = [bool(b) or (s.location / paths.ADAPTER_CONFIG).exists() for s, b in zip(stored, bases, strict=True)]
    if with_base is False and len(kinds) == 1 and has_base == list(map(bool, bases)):
        with_base_of = [False] * len(stored)
    else:
        with_base_of = has_base
    sources = []
    for step, needs_base in zip(stored, with_base_of, strict=True):
        assert isinstance(step, FileSource)
        sources.append(selection.as_model_sees(step, needs_base and (with_base or True), None))
    if not isinstance(with_base, bool) and not any(has_base):
        check_base_is_used(sources[0])
    return sources


def _base_of(step: Source) -> Base | None:
    return step.manifest.summary.progress.base if isinstance(step, NativeCheckpoint) else None


def _weights(source: Source, options: LoadOptions) -> set[str]:
    return {name for name, info in source.tensors.items() if info.role == MODEL and options.selects(name, MODEL)}


def _write(
    out: Location,
    sources: list[Source],
    shares: list[float],
    target: TargetLayout,
    options: LoadOptions,
    dtype: str | None,
    progress: OnProgress | None,
) -> Averaging:
    ranked = sorted(zip(sources, shares, strict=True), key=lambda pair: pair[0].step or 0)[::-1]
    newest = ranked[0][0]
    if not options.weights_only and not newest.has_optimizer:
        raise MismatchError(f"{newest.path} has no optimizer state for `with_optimizer` to add", file=newest.path)
    contents, problems, notes = plan_rewrite(newest, target, options, dtype)
    if problems:
        raise MismatchError(f"{newest.path} cannot be averaged that way: " + "; ".join(problems[:3]), file=newest.path)
    for source, _ in ranked[1:]:
        _check_same_model(source, newest, options)
    _check_same_form(sources)
    tensors = contents.assignment.job.tensors
    factor_error = check_factors(ranked, {t.name for t in tensors if t.role == MODEL}, options.copy_rank)
    mean = Mean(_terms(tensors, ranked, options.copy_rank))
    record = {"steps": [source.step for source in sources], "weights": shares}
    contents = _as_new_step(contents, newest, encode_value(record, AVERAGE_KEY))
    with new_folder(out, ()) as staging:
        write_root(staging, contents, progress, mean.slabs)
    if (base := contents.progress.base) and not protect_base(out, base):
        notes.append(f"the base is no longer at {base.path}, so a load has to say where it is")
    if mean.unequal:
        notes.append(f"{some_of(sorted(mean.unequal), 4)} cannot be averaged, so the result has step {newest.step}'s")
    if any(names.add_on_of(tensor.name) == "lora" for tensor in tensors):
        notes.append(f"each LoRA factor is averaged by itself, up to {factor_error:.1%} off the mean of the products")
    return Averaging(out.public, contents.progress.step, [s.path for s in sources], shares, len(tensors), notes)


def _as_new_step(contents: Contents, newest: Source, record: bytes) -> Contents:
    """The newest step's metrics and pin say nothing about the mean. Its base may have moved since it was saved."""
    if base := contents.progress.base:
        base = Base(str(locate_base(newest.location.parent, base, None)), base.digest)
    progress = replace(contents.progress, metrics={}, pinned=False, base=base)
    return contents._replace(progress=progress, extra={**contents.extra, AVERAGE_KEY: record})


def _check_same_model(source: Source, newest: Source, options: LoadOptions) -> None:
    def refuse(name: str, problem: str) -> MismatchError:
        return MismatchError(f"{problem}; choose other steps, or use `exclude`", file=source.path, tensor=name)

    own, wanted = _weights(source, options), _weights(newest, options)
    for has, lacks, only in ((newest, source, wanted - own), (source, newest, own - wanted)):
        if odd := sorted(n for n in only - selection.tied_heads(has) if names.leaf(n) not in names.OPTIONAL_SCRATCH):
            raise refuse(odd[0], f"{has.path} has {some_of(odd, 4)}, which {lacks.path} lacks")
    if options.differing_copies != "first" and (differing := selection.differing_copies(source).keys() & own):
        name = min(differing)
        raise MismatchError(f"{source.path}: {source.why_copies_differ(name)}", file=source.path, tensor=name)
    for name in sorted(own & wanted):
        if not _are_alike(source, newest, name) and names.leaf(name) not in names.OPTIONAL_SCRATCH:
            one, other = source.tensors[name], newest.tensors[name]
            raise refuse(
                name,
                f"{name!r} is {one.dtype} {one.plain_shape} in {source.path}, but {other.dtype} {other.plain_shape} in "
                f"{newest.path}",
            )
    ours, theirs = (step.extra_blobs(wanted=(RULES_KEY, LORA_KEY).__contains__) for step in (source, newest))
    for key in sorted(ours.keys() & theirs.keys()):
        if decode_value(ours[key], key) != decode_value(theirs[key], key):
            raise MismatchError(
                f"{source.path} and {newest.path} differ in extra[{key!r}], so their weights do not mean the same",
                file=source.path,
            )


def _check_same_form(sources: list[Source]) -> None:
    """No step shows whether its model's `state_dict` transforms a weight, so the two forms are never mixed."""
    by_form: dict[bool, Source] = {}
    for source in sources:
        if source.runtime == "pytorch":
            native = native_part(source)
            by_form[native is not None and native.manifest.version <= 2] = source
    if len(by_form) > 1:
        old, new = by_form[True].path, by_form[False].path
        raise MismatchError(
            f"{old} is of format 2 and has the parameters themselves, but {new} has what the model's state_dict gives, "
            "which may differ. Choose steps of one format, or load the older into the model and save it again",
            file=old,
        )


def _are_alike(source: Source, newest: Source, name: str) -> bool:
    one, other = source.tensors.get(name), newest.tensors[name]
    if one is None or one.plain_shape != other.plain_shape:
        return False
    return one.dtype == other.dtype or all(can_be_averaged(i.dtype) and i.dtype != "complex64" for i in (one, other))


def _terms(
    tensors: Sequence[GlobalTensor], ranked: list[tuple[Source, float]], rank: int | None
) -> dict[str, list[Term]]:
    """For each tensor of the result, what it is the mean of. `ranked` has the newest step first."""
    wanted = {CONVENTIONS.mastered_weight(tensor.name) or tensor.name for tensor in tensors}
    newest, masters, terms = ranked[0][0], {source: _masters(source, wanted, rank) for source, _ in ranked}, {}
    for tensor in tensors:
        name = tensor.name if tensor.role == MODEL else CONVENTIONS.mastered_weight(tensor.name) or ""
        if tensor.role == OPTIMIZER and name in newest.tensors and masters[newest].get(name) != tensor.name:
            raise MismatchError(
                f"{tensor.name!r} in {newest.path} is not laid out as its weight is, so it cannot be set to the mean, "
                "and training would go back to it; leave it out with `exclude`",
                file=newest.path,
                tensor=tensor.name,
            )
        if name not in newest.tensors or not all(_are_alike(source, newest, name) for source, _ in ranked):
            terms[tensor.name] = [Term(Origin(newest, tensor.name, rank, packing=tensor.packing), 1)]
            continue
        is_repacked = len({(s.tensors[name].shape, s.tensors[name].packing) for s, _ in ranked}) > 1
        terms[tensor.name] = [
            Term(
                Origin(source, masters[source].get(name, name), rank, packing=tensor.packing, zero_padding=is_repacked),
                share,
            )
            for source, share in ranked
        ]
    return terms


def _masters(source: Source, wanted: Container[str], rank: int | None) -> dict[str, str]:
    """For each weight, the optimizer's wider copy of it, which has the bits that the weight has lost to rounding."""
    return {
        weight: name
        for name, info in source.tensors.items()
        if info.role == OPTIMIZER and (rank is not None or name not in source.differing) and can_be_averaged(info.dtype)
        if (weight := CONVENTIONS.mastered_weight(name) or "") in source.tensors
        and (own := source.tensors[weight]).role == MODEL
        and can_be_averaged(own.dtype)
        and (info.shape, info.packing) == (own.shape, own.packing)
        and weight in wanted
        and (source.runtime != "pytorch" or _rounds_to(source, name, weight, rank))
    }


def _rounds_to(source: Source, master: str, weight: str, rank: int | None) -> bool:
    """A master is of the parameter itself, while PyTorch's `state_dict` may have transformed the stored weight."""
    for slab in Box.whole(source.tensors[weight].plain_shape).slabs(_COMPARED_ELEMENTS):
        wide, narrow = (source.read(name, slab, rank=rank).astype(np.float32, copy=False) for name in (master, weight))
        if not np.allclose(wide, narrow, rtol=_RELATIVE_ROUNDING, atol=_LEAST_ROUNDING, equal_nan=True):
            return False
    return True
