"""Opening a path as the tensors that a model should get from it."""

from pathlib import Path

from mindformers_ckpt.convert.importing import FromHuggingFace, PackingOf
from mindformers_ckpt.convert.recorded import laid_over, recorded_rules
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.errors import CheckpointError, MismatchError
from mindformers_ckpt.storage import opening
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.huggingface import HuggingFaceFolder
from mindformers_ckpt.storage.layered import LayeredSource
from mindformers_ckpt.storage.manifest import Base
from mindformers_ckpt.storage.native import NativeCheckpoint
from mindformers_ckpt.storage.paths import step_of
from mindformers_ckpt.storage.source import Source


def open_source(
    fs: FileSystem,
    path: Path,
    base: Path | None = None,
    *,
    check_base: bool = True,
    rules: Conversion | None = None,
    packing_of: PackingOf | None = None,
) -> Source:
    """A root or a step. A trainable-only step comes on top of its base, found at `base` if it has moved.

    Checking a base that has no checksums means reading all of it, so one rank does that for the job.
    A Hugging Face folder, as the step or as its base, is converted by its family's table and `rules`.
    """

    def open_step(folder: Path, rules: Conversion | None) -> Source:
        step = opening.open_step(fs, folder)
        if isinstance(step, HuggingFaceFolder):
            return FromHuggingFace(step, checked_conversion(rules), packing_of)
        return step

    source = open_step(path, rules)
    if not isinstance(source, NativeCheckpoint) or (record := source.manifest.summary.progress.base) is None:
        return source
    # A root that was moved as a whole takes a base that it holds along.
    sibling = source.path.parent / Path(record.path).name
    is_moved = not fs.exists(Path(record.path)) and sibling != source.path and fs.exists(sibling)
    base = recorded_step(fs, base or (sibling if is_moved else Path(record.path)), record)
    rules = laid_over(recorded_rules(source), rules)
    try:
        below = open_step(base, rules)
        is_same = not check_base or below.weights_digest() == record.digest
    except CheckpointError as error:
        raise MismatchError(
            f"{source.path} holds only trainable weights, and its base cannot be read: {error}. If the base has "
            "moved, pass `base`."
        ) from error
    if not is_same:
        raise MismatchError(f"{source.path} was trained on other base weights than those in {below.path}")
    return LayeredSource(source, below)


def recorded_step(fs: FileSystem, base: Path, record: Base) -> Path:
    """If `base` is a root, the step that was trained on, which may no longer be its latest."""
    step = base / Path(record.path).name
    return step if step_of(step.name) is not None and fs.exists(step) else base


def native_part(source: Source) -> NativeCheckpoint | None:
    top = source.adapter if isinstance(source, LayeredSource) else source
    return top if isinstance(top, NativeCheckpoint) else None
