"""What the commands that change a root have in common: finding the root and its steps."""

from contextlib import suppress
from dataclasses import replace

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import CheckpointNotFoundError, DamagedCheckpointError, InvalidArgumentError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import is_unfinished
from mindformers_ckpt.formats.native.manifest import Base
from mindformers_ckpt.root.bases import keep_base
from mindformers_ckpt.root.catalog import Catalog, behind_pointer, is_root, read_catalog, read_entry
from mindformers_ckpt.root.opening import list_existing
from mindformers_ckpt.root.work_folder import leftovers
from mindformers_ckpt.root.writer import RootWriter
from mindformers_ckpt.store.interface import (
    DeniedError,
)
from mindformers_ckpt.store.location import Location, PathLike, locate


def existing_root(path: PathLike) -> Location:
    root = locate(path)
    listing = list_existing(root)
    if is_root(listing) or paths.WORK in listing:
        return root
    if paths.step_of(root.name) is not None:
        raise InvalidArgumentError(f"{root} is one step; give its root, {root.parent}")
    raise CheckpointNotFoundError(
        f"{root} is not a checkpoint root: it has no iteration_* folder. To go back to a checkpoint of torchtitan or "
        "Transformers, use its load_step or resume_from_checkpoint.",
        file=root,
    )


def root_and_step(path: Location, step: int | None) -> tuple[Location, int | None]:
    """For commands that take either a root and a number, or a step's own folder."""
    step = None if step is None else whole_number("step", step)
    if (named := paths.any_step_of(path.name)) is None:
        return path, step
    if step not in (None, named):
        raise InvalidArgumentError(f"{path} is step {named}, not {step}; give its root, or leave the step out")
    return path.parent, named


def no_such_step(catalog: Catalog, step: int | None) -> CheckpointNotFoundError:
    others = f" {step}, only {some_of(list(catalog.entries))}" if catalog.entries else ""
    return CheckpointNotFoundError(f"{catalog.root} has no step{others}", step=step, file=catalog.root)


def is_hidden(folder: Location) -> bool:
    """A `metadata.json` that cannot be read is no marker. Whoever needs that file reports it."""
    with suppress(DamagedCheckpointError, DeniedError):
        return is_unfinished(folder)
    return False


def lasting_catalog(root: Location) -> Catalog:
    """The steps that the next job would find. A hidden folder may still have its manifest, but will not stay."""
    catalog = read_catalog(root)
    with suppress(DeniedError):
        # A change that hides a folder has an intent, which is cleared before a step that was set aside is put back.
        if not leftovers(root) and not any(name.startswith(paths.REPLACED) for name in root.list()):
            return catalog
    entries = dict(catalog.entries)
    for step in [step for step, entry in entries.items() if is_hidden(entry.folder)]:
        asides = (behind_pointer(root / name) for name in root.list() if paths.replaced_step_of(name) == step)
        if aside := next((aside for aside in asides if not is_hidden(aside)), None):
            entries[step] = replace(read_entry(step, aside), stands_in=True)
        elif step != catalog.tracked_step:
            del entries[step]
    in_place = {entry.summary.attempt for entry in entries.values() if entry.summary}
    kept_aside = [
        entry
        for entry in catalog.kept_aside
        # A step is copied out before it is replaced, and is there twice until then.
        if not is_hidden(entry.folder) and not (entry.summary and entry.summary.attempt in in_place)
    ]
    return replace(catalog, entries=entries, kept_aside=kept_aside)


def protect_base(root: Location, base: Base) -> bool:
    """Keep the base of a step that a command has written from being pruned. Returns False if it is gone already."""
    with RootWriter.open(root) as writer:
        return keep_base(writer, base, root.locate(base.path), is_checked=False) is not None
