"""Opening a path as the tensors that a model should get from it."""

from collections.abc import Callable

from mindformers_ckpt.convert.importing import FromHuggingFace, PackingOf
from mindformers_ckpt.convert.recorded import ROTARY_KEY, laid_over, recorded_rules
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.errors import CheckpointError, DivergedError, MismatchError
from mindformers_ckpt.formats.huggingface import HuggingFaceFolder
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.root import opening
from mindformers_ckpt.root.bases import locate_base
from mindformers_ckpt.store.location import Location


def open_source(
    path: Location,
    base: Location | None = None,
    *,
    check_base: bool = True,
    rules: Conversion | None = None,
    packing_of: PackingOf | None = None,
    model_has: Callable[[str], bool] = lambda _: False,
) -> Source:
    """A root or a step. A trainable-only step comes on top of its base, found at `base` if it has moved.

    `check_base` turns on the checks that read whole tensors, which one rank makes for the job: that a base with no
    checksums is the recorded one, and that the tensors which a Hugging Face folder repeats are equal.
    A Hugging Face folder, as the step or as its base, is converted by its family's table and `rules`.
    """

    def open_step(folder: Location, rules: Conversion | None) -> Source:
        step = opening.open_step(folder)
        if step.divergence and step.location != folder:
            raise DivergedError(
                f"{folder} has no healthy step: in {step.location.name}, {step.divergence}", file=folder
            )
        if isinstance(step, HuggingFaceFolder):
            converted = FromHuggingFace(step, checked_conversion(rules), packing_of, model_has)
            if check_base:
                converted.check_duplicates()
            return converted
        return step

    source = open_step(path, rules)
    if not isinstance(source, NativeCheckpoint) or (record := source.manifest.summary.progress.base) is None:
        return source
    base = locate_base(source.location.parent, record, base)
    rules = laid_over(recorded_rules(source), rules)
    try:
        below = open_step(base, rules)
        is_reordered = isinstance(below, FromHuggingFace) and below.pairs_rotary_rows
        if is_reordered and ROTARY_KEY not in source.manifest.files.extra:
            # Release 0.2.0 took the rows as they are stored, so those are what its steps were trained on.
            below = open_step(base, laid_over(rules, Conversion(config={"rope_interleave": True})))
        is_same = not check_base or below.weights_digest() == record.digest
    except CheckpointError as error:
        raise MismatchError(
            f"{source.path} holds only trainable weights, and its base cannot be read: {error}. If the base has "
            "moved, pass `base`.",
            file=source.path,
        ) from error
    if not is_same:
        raise MismatchError(
            f"{source.path} was trained on other base weights than those in {below.path}", file=source.path
        )
    return LayeredSource(source, below, below.ties if isinstance(below, FromHuggingFace) else None)


def native_part(source: Source) -> NativeCheckpoint | None:
    top = source.adapter if isinstance(source, LayeredSource) else source
    return top if isinstance(top, NativeCheckpoint) else None
