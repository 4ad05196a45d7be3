"""Rewriting a checkpoint for another layout, and saying beforehand whether it fits that layout."""

from collections import Counter
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from mindformers_ckpt.convert.casting import cast_dtype, float_dtype
from mindformers_ckpt.convert.naming.record import RECORD_KEY, record_note
from mindformers_ckpt.convert.recorded import (
    LORA_KEY,
    RENAMED_KEY,
    ROTARY_KEY,
    RULES_KEY,
    TIED_KEY,
    UNUSED_KEY,
    import_notes,
    ties_of,
)
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.engine.load.options import LoadOptions, Patterns, Rename
from mindformers_ckpt.engine.load.sources import native_part
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE, keys_by_tensor
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.merged_values import joined_blob
from mindformers_ckpt.formats.mindformers.reader import MAX_COMMON_BYTES, MindFormersCheckpoint, read_json
from mindformers_ckpt.formats.mindformers.writer import why_inexpressible
from mindformers_ckpt.formats.native.manifest import Progress
from mindformers_ckpt.formats.native.reader import RESERVED, NativeCheckpoint
from mindformers_ckpt.formats.renamed_values import renamed_blob
from mindformers_ckpt.formats.source import DifferingCopies, Source
from mindformers_ckpt.formats.tensor_file.header import METADATA
from mindformers_ckpt.formats.values import encode_value
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.dtypes import count_bytes
from mindformers_ckpt.layout.merge import GlobalTensor
from mindformers_ckpt.layout.ownership import Assignment, Holders
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.offline import selection
from mindformers_ckpt.offline.hf_adapters import check_base_is_used, mindformers_lora_note
from mindformers_ckpt.offline.output import check_output, folders_of, new_folder
from mindformers_ckpt.offline.placing import Placer
from mindformers_ckpt.offline.streaming import OnProgress, Origin
from mindformers_ckpt.offline.survey import SavedLayout, describe_job
from mindformers_ckpt.offline.target import TargetLayout
from mindformers_ckpt.offline.writing import Contents, write_root
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import Location, PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions


class Resharding(Struct, frozen=True):
    """The result of `reshard` and `import_hf`. The command's `--json` prints these fields.

    Attributes:
        source: The checkpoint that was read.
        out: The new checkpoint directory, or None after a dry run.
        step: The training step.
        tensors: The number of tensors in the result.
        layout: The `world_size`, `stages` and `mesh` of the result.
        bytes_by_rank: The bytes in each rank's files.
        problems: Why the checkpoint does not fit the layout. Only a dry run returns any.
        notes: Remarks for the user, such as that stock MindFormers cannot read the result.
    """

    source: PublicPath
    out: PublicPath | None
    step: int
    tensors: int
    layout: SavedLayout
    bytes_by_rank: list[int]
    problems: list[str]
    notes: list[str]


def reshard(
    checkpoint: PathLike,
    out: PathLike | None = None,
    *,
    layout: TargetLayout | None = None,
    weights_only: bool = False,
    dtype: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns = (),
    rename: Rename | None = None,
    with_base: bool | PathLike = False,
    rules: Conversion | None = None,
    differing_copies: DifferingCopies = "refuse",
    dry_run: bool = False,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
    store: Store | None = None,
) -> Resharding:
    """Write a checkpoint anew, cut for `layout` or as whole tensors, in a new checkpoint directory.

    The result keeps the step, the samples, the metrics and `extra`. Random states are kept only if the layout is
    unchanged. Stock MindFormers can read the result, unless a note says otherwise. A pattern or a renaming that matches
    nothing is refused.

    Args:
        checkpoint: A checkpoint, or a checkpoint directory for its latest healthy one.
        out: A folder that is new or empty. A dry run needs none.
        layout: Cut the result for this layout. By default it holds whole tensors.
        weights_only: Drop the optimizer's state, any moving average in `extra`, and values of `extra` that differ
            between ranks.
        dtype: Cast the weights to "bf16", "fp16" or "fp32". Optimizer state and fp32 router state keep their dtype. An
            overflow is an error.
        include: Take only the tensors whose whole names match these shell patterns. A weight's pattern also selects its
            optimizer state.
        exclude: Leave out the tensors that match these patterns, or a value of `extra` by the name `extra.KEY`. A
            weight takes its moving average along.
        rename: New names, as in a load. Patterns and the layout's rules see the new names. Extra state follows its
            module, and a tensor in `extra` that is keyed by a weight's name follows that weight.
        with_base: Make a trainable-only checkpoint self-contained. A path says where its base is now. An adapter that
            MindFormers saved needs this.
        rules: How to convert a Hugging Face folder.
        differing_copies: With "first", take the lowest rank's copy of a tensor whose saved copies differ between ranks.
        dry_run: Read only the index and the headers, and return the `problems`. It finds fewer layers than stages, a
            weight that `tp` or `ep` does not divide, and copies that differ. It checks attention heads only for weights
            that were saved with `mark_fused`.
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.
        store: A store of your own, which is to hold `out`.

    Raises:
        LayoutError: The tensors cannot be cut that way.
        MismatchError: The checkpoint has one of the problems that a dry run reports.

    Example:
        >>> done = offline.reshard("saved", "out", layout=offline.TargetLayout(pp=2))
    """
    if out is None and not dry_run:
        raise InvalidArgumentError("give the folder to write, or ask for a dry run")
    if not isinstance(target := TargetLayout() if layout is None else layout, TargetLayout):
        raise InvalidArgumentError(f"layout must be a TargetLayout, not {layout!r}")
    options = LoadOptions(
        include=include, exclude=exclude, rename=rename, weights_only=weights_only, differing_copies=differing_copies
    )
    checkpoint = locate(checkpoint, storage_options=storage_options)
    source = selection.as_model_sees(selection.open_stored(checkpoint), with_base, rules)
    if not isinstance(with_base, bool):
        check_base_is_used(source)
    if isinstance(source, MindFormersCheckpoint) and (source.location / paths.ADAPTER_CONFIG).exists():
        raise InvalidArgumentError(
            f"{source.path} is an adapter that MindFormers saved, and the result would lose track of its base. Add the "
            "base with `with_base`"
        )
    folder = None if out is None else locate(out, storage_options=source.location.storage_options, store=store)
    if folder:
        check_output(folder, folders_of(source))
    contents, problems, notes = plan_rewrite(source, target, options, float_dtype(dtype))
    source.check_files(optimizer=not weights_only)
    if folder and not dry_run:
        if problems:
            raise MismatchError(f"{source.path} does not fit that layout: " + "; ".join(problems[:3]), file=source.path)
        with new_folder(folder, ()) as staging:
            write_root(staging, contents, progress)
    job, written = contents.assignment.job, _bytes_by_rank(contents.assignment)
    step = contents.progress.step
    return Resharding(
        source.path,
        folder.public if folder and not dry_run else None,
        step,
        len(job.tensors),
        describe_job(job),
        written,
        problems,
        notes,
    )


def import_hf(
    hf_dir: PathLike,
    out: PathLike,
    *,
    base: PathLike | None = None,
    rules: Conversion | None = None,
    layout: TargetLayout | None = None,
    dtype: str | None = None,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
) -> Resharding:
    """Write a Hugging Face model as step 0 of a new checkpoint directory.

    A model whose family has a table gets MindFormers' names, unless `rules` have `family="none"`. Any other keeps its
    own.

    Args:
        hf_dir: The Hugging Face folder of a model, or of a PEFT adapter.
        out: A folder that is new or empty.
        base: The folder of the model that a PEFT adapter is merged into.
        rules: Changes to the family's table.
        layout: Cut the result for this layout. By default it holds whole tensors.
        dtype: Store the weights as "bf16", "fp16" or "fp32".
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.

    Example:
        >>> done = offline.import_hf("hf-model", "out", rules=load_rules("rules.yaml"))
    """
    hf_dir = locate(hf_dir, storage_options=storage_options)
    if not isinstance(stored := selection.open_stored(hf_dir), HuggingFaceFolder):
        raise InvalidArgumentError(
            f"{stored.path} is a {stored.format} checkpoint, not a Hugging Face folder; use reshard"
        )
    return reshard(
        hf_dir,
        out,
        with_base=False if base is None else base,
        layout=layout,
        dtype=dtype,
        rules=rules,
        progress=progress,
    )


def plan_rewrite(
    source: Source, target: TargetLayout, options: LoadOptions, dtype: str | None
) -> tuple[Contents, list[str], list[str]]:
    # Only a last stage that is not also the first holds a tied head of its own.
    ties = ties_of(source)
    left_out = ties.keys() & source.tensors.keys() if target.pp == 1 and source.job is None else set()
    chosen = {name: stored for name, stored in selection.select(source, options).items() if stored not in left_out}
    if not chosen:
        raise selection.nothing_selected(source)
    placer = Placer(_tensors(source, chosen, dtype), target)
    job = placer.place()
    assignment, progress = assign_writers(job), _progress(source)
    if progress.base and options.rename:
        raise InvalidArgumentError(f"{source.path} holds only trainable weights; to rename them, include its base")
    known = import_notes(source, None, options.renamed) | mindformers_lora_note(source) | record_note(source)
    if ties:  # so that a load can still fill a last stage's head
        known[TIED_KEY] = {options.renamed(name): options.renamed(first) for name, first in ties.items()}
    joined = {key: joined_blob(source, key) for key in sorted(source.differing_extra - {RECORD_KEY})}
    blobs = source.extra_blobs() | {key: blob for key, (blob, _) in joined.items()}
    blobs |= {key: encode_value(value, key) for key, value in known.items()}
    selection.refuse_idle_options(source, options, blobs)
    keys, taken = keys_by_tensor(source), set(chosen.values())
    kept = {key for key in blobs.keys() - keys.values() if _keeps_extra(source, key, options)}
    kept |= {key for stored, key in keys.items() if stored in taken}  # such a value only stands for its tensors
    extra = {key: blob for key, blob in blobs.items() if key in kept}
    if options.rename:
        new_names = {stored: name for name, stored in chosen.items()}
        weights = {name for name, info in source.tensors.items() if info.role == MODEL}
        for key in extra.keys() & {MODULE_STATE, *keys.values()}:
            extra[key] = renamed_blob(extra[key], key, new_names, weights, options.renamed)
    differing = sorted(selection.differing_copies(source).keys() & chosen.values())
    problems, notes = placer.problems, placer.notes
    if differing and options.differing_copies == "first":
        notes.append(f"the saved copies of {some_of(differing, 4)} differ, and the result has the lowest rank's")
    elif differing:
        problems.append(
            f"the saved copies of {some_of(differing, 4)} differ between ranks, so they load only on the layout that "
            'saved them; pass differing_copies="first" to take the lowest rank\'s, or leave them out with `exclude`'
        )
    if own_values := [f"extra.{key}" for key in extra if key in joined and joined[key][1]]:
        problems.append(
            f"the saved copies of {some_of(own_values, 4)} differ between ranks, so they load only on the layout that "
            "saved them; leave them out with `exclude`"
        )
    if reason := why_inexpressible(assignment) or (progress.base and "it holds only the trainable weights"):
        notes.append(f"stock MindFormers cannot read the result, because {reason}")
    lost = sorted({f"extra.{key}" for key in keys.values() if options.selects(f"extra.{key}")})
    if lost and options.weights_only:
        notes.append(f"the result lacks {some_of(lost)}, since a copy of the weights goes with the optimizer's state")
    if left_out:
        notes.append(f"{some_of(sorted(left_out))} is tied to the embedding, so it is not stored")
    is_same_layout = (
        source.job is not None
        and set(source.job.layouts) >= set(job.layouts)
        and source.job.world_size == job.world_size
    )
    native = native_part(source)
    contents = Contents(
        assignment,
        {t.name: Origin(source, chosen[t.name], options.copy_rank, t.packing, cast_to=t.dtype) for t in job.tensors},
        progress,
        native.manifest.files.prefix if native else "checkpoint",
        _common(source.location / paths.COMMON),
        extra,
        source.random_state_blob if is_same_layout else lambda rank: None,
        native.manifest.summary.non_finite_weight if native else None,
    )
    if native and native.runtime == "pytorch":  # the version says whether the tensors went through `state_dict`
        contents = contents._replace(version=native.manifest.version)
    return contents, problems, notes


def _tensors(source: Source, chosen: dict[str, str], dtype: str | None) -> list[GlobalTensor]:
    saved = {tensor.name: tensor for tensor in source.job.tensors} if source.job else {}
    tensors = []
    for name, stored in chosen.items():
        if not name or not name.isprintable() or name.startswith((RESERVED, METADATA)):
            raise InvalidArgumentError(f"{name!r} cannot be the name of a tensor; rename or exclude {stored!r}")
        info = source.tensors[stored]
        was = saved.get(stored) or GlobalTensor(
            name, info.dtype, info.shape, info.role, (), info.packing, names.leaf(name) in names.SCRATCH
        )
        new_dtype = cast_dtype(name, info.dtype, dtype) if info.role == MODEL and not was.scratch else info.dtype
        tensors.append(replace(was, name=name, dtype=new_dtype, unequal=False))
    return tensors


def _progress(source: Source) -> Progress:
    if (native := native_part(source)) is None:
        return Progress(source.step or 0, source.consumed_samples, source.global_batch_size)
    progress = native.manifest.summary.progress
    return progress if isinstance(source, NativeCheckpoint) else replace(progress, base=None)


def _keeps_extra(source: Source, key: str, options: LoadOptions) -> bool:
    """A rank's own state, such as its data loader's, goes with the optimizer."""
    if key == RECORD_KEY:  # whatever is selected, it says what the weights are
        return not options.excludes(f"extra.{key}")
    if key == MODULE_STATE:  # which is a part of the model
        return not options.excludes(f"extra.{key}")
    if key == ROTARY_KEY:  # without it, the step would get other weights from its base
        return True
    if key in (RULES_KEY, RENAMED_KEY, TIED_KEY, UNUSED_KEY, LORA_KEY):  # they say how to read any of the weights
        options = LoadOptions(exclude=options.exclude)
    return options.selects(f"extra.{key}") and not (options.weights_only and key in source.differing_extra)


def _common(path: Location) -> dict[str, Any]:
    return read_json(path, dict[str, Any], MAX_COMMON_BYTES) if path.exists() else {}


def _bytes_by_rank(assignment: Assignment) -> list[int]:
    job, holders = assignment.job, Holders(assignment.job)
    written = np.zeros(job.world_size, np.int64)
    alike = Counter(
        (replace(tensor, name=""), rule) for tensor, rule in zip(job.tensors, assignment.writers, strict=True)
    )
    for (tensor, rule), count in alike.items():
        grid = job.layouts[tensor.layouts[0]].sharding.grid(tensor.shape)
        sizes = [count * count_bytes(tensor.dtype, grid.box(piece).shape) for piece in range(prod(grid.fragments))]
        written[holders.writers(tensor, rule)] += sizes
    return list(written.tolist())
