"""Rank 0's view of a path, which all ranks follow: the steps to try, in order."""

from pathlib import Path

from msgspec import Struct

from mindformers_ckpt.engine.visibility import count_files
from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.storage.catalog import is_root, read_catalog
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.opening import find_step, list_existing


class Candidates(Struct):
    folders: list[str]  # relative to the path
    file_count: int = 0  # in the first
    known_damage: dict[str, str] = {}
    tracker_problem: str | None = None
    other_steps: list[int] = []
    has_later_commits: bool = False


def latest_only(fs: FileSystem, path: Path) -> Candidates:
    folder = find_step(fs, path)
    return Candidates([str(folder.relative_to(path))], count_files(fs, folder))


def with_fallbacks(fs: FileSystem, path: Path, *, may_be_empty: bool) -> Candidates:
    listing = list_existing(fs, path)
    if not is_root(listing):
        # Tensor files are never passed over for a fresh start, even right in the root.
        is_empty = may_be_empty and not any(name.endswith(".safetensors") for name in listing)
        return Candidates([] if is_empty else ["."], len(listing))
    catalog = read_catalog(fs, path)
    order = catalog.resume_order()
    return Candidates(
        [entry.folder.name for entry in order],
        count_files(fs, order[0].folder) if order else 0,
        {entry.folder.name: str(entry.problem) for entry in order if isinstance(entry.problem, DamagedCheckpointError)},
        catalog.tracker_problem(),
        sorted(catalog.entries.keys() - {entry.step for entry in order}),
        bool(order) and 0 < order[0].sequence < catalog.last_sequence,
    )
