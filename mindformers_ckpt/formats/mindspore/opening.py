"""Recognising MindSpore's own checkpoints, and opening each kind."""

import re
from collections.abc import Sequence
from typing import Any

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import INDEX, MAX_INDEX_BYTES
from mindformers_ckpt.formats.mindformers.reader import read_json
from mindformers_ckpt.formats.mindspore import names
from mindformers_ckpt.formats.mindspore.files import CKPT, MindSporeFiles
from mindformers_ckpt.formats.mindspore.merging import Merger, Placed
from mindformers_ckpt.formats.mindspore.reader import MindSporeCheckpoint
from mindformers_ckpt.formats.mindspore.saves import RankFolders, latest_file, numbered, rank_of, saved_files
from mindformers_ckpt.formats.mindspore.strategy import Strategy, find_strategy_files
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

NAME_MAP = "param_name_map.json"
UNSHARDED_FILE = "hyper_param.safetensors"  # what no strategy lists, such as the step; the map leaves it out

_RANK_FILE = re.compile(r".*(model|opt)-\d{7}-\d{7}\.safetensors")  # of a step of ours, or of MindFormers'


def is_unified(listing: Sequence[str]) -> bool:
    return NAME_MAP in listing and INDEX not in listing


def has_rank_folders(listing: Sequence[str]) -> bool:
    return any(rank_of(name) is not None for name in listing)


def holds_mindspore_files(folder: Location, listing: Sequence[str]) -> bool:
    """Ask this only of a folder of no other kind. Several unnumbered safetensors files are a step of MindFormers'."""
    if paths.METADATA in listing or paths.COMMON in listing or paths.step_of(folder.name) is not None:
        return False
    if not (files := saved_files(listing)):
        return has_rank_folders(listing)
    if rank_of(folder.name) is not None or any(map(numbered, files)):
        return True
    are_ckpt = [name.lower().endswith(CKPT) for name in files]
    return any(are_ckpt) or (len(files) == 1 and not _RANK_FILE.fullmatch(files[0]))


def open_folder(folder: Location, listing: Sequence[str]) -> MindSporeCheckpoint:
    if is_unified(listing):
        return _open_unified(folder, listing)
    if not saved_files(listing):
        return _open_ranks(folder, RankFolders(folder, listing).latest())
    if has_rank_folders(listing):
        raise InvalidArgumentError(
            f"{folder} holds both rank folders and {saved_files(listing)[-1]}. Give that file, or one of the rank "
            "folders for the save of all ranks.",
            file=folder,
        )
    if rank_of(folder.name) is not None:
        return _open_ranks(folder.parent, _rank_folders(folder.parent).latest())
    return open_file(folder / latest_file(folder, listing))


def open_file(path: Location) -> MindSporeCheckpoint:
    """A file in a rank folder stands for the files that all the ranks wrote in that save."""
    folder = path.parent
    if (_RANK_FILE.fullmatch(path.name) and (folder / paths.MANIFEST).exists()) or paths.is_one_of_several(path.name):
        raise InvalidArgumentError(f"{path} is only a part of a step; give its folder, {folder}", file=path)
    if (rank := rank_of(folder.name)) is not None and saved_files([path.name]):
        return _open_ranks(folder.parent, _rank_folders(folder.parent).beside(rank, path.name))
    files = MindSporeFiles(folder)
    return MindSporeCheckpoint(path, files, {path.name: 0}, Merger(files, [path.name], None).merge())


def list_saves(path: Location, listing: Sequence[str]) -> list[Location]:
    """A path to each save, finished or not, that a folder holds. Any other checkpoint is its own one save."""
    if is_unified(listing) or not path.is_folder():
        return [path]
    if not saved_files(listing) and "rank_0" in listing:
        with reading():
            listing = (path := path / "rank_0").list()
    return [path / name for name in saved_files(listing)] or [path]


def saves_of_run(latest: Location) -> list[Location]:
    """The save at this path and those before it in its series, oldest first."""
    if (last := numbered(latest.name)) is None:
        return [latest]
    with reading():
        saves = {name: numbered(name) for name in saved_files(latest.parent.list())}
    return [latest.parent / name for name, own in saves.items() if own and own.series == last.series and own <= last]


def _rank_folders(job: Location) -> RankFolders:
    with reading():
        return RankFolders(job, job.list())


def _open_ranks(job: Location, by_rank: Sequence[str]) -> MindSporeCheckpoint:
    found = find_strategy_files(job, [file.partition("/")[0] for file in by_rank])
    files, strategy = MindSporeFiles(job), Strategy(found) if found else None
    placed = Merger(files, by_rank, strategy).merge()
    writers = {file: rank for rank, file in enumerate(by_rank)}
    return MindSporeCheckpoint(job / by_rank[0], files, writers, placed, strategy.meshes if strategy else ())


def _open_unified(folder: Location, listing: Sequence[str]) -> MindSporeCheckpoint:
    stated = read_json(path := folder / NAME_MAP, dict[str, Any], MAX_INDEX_BYTES)
    file_of = stated.get("weight_map", stated)  # earlier releases wrote the bare map
    if not isinstance(file_of, dict) or not file_of or not all(isinstance(file, str) for file in file_of.values()):
        raise DamagedCheckpointError(f"{path} does not give a file for each tensor", file=path)
    if absent := sorted(set(file_of.values()).difference(listing)):
        raise DamagedCheckpointError(f"{path} names {some_of(absent)}, which the folder lacks", file=path)
    files = MindSporeFiles(folder)
    if UNSHARDED_FILE in listing:
        file_of = dict.fromkeys(files.index(UNSHARDED_FILE).tensors, UNSHARDED_FILE) | file_of
    writers = dict.fromkeys(sorted(set(file_of.values())), 0)
    files.read_headers(writers)
    placed = {}
    for name, file in file_of.items():
        if name not in (tensors := files.index(file).tensors):
            raise DamagedCheckpointError(f"{path} places {name!r} in {file}, which lacks it", file=path, tensor=name)
        if not names.is_gradient_sum(name):
            placed[name] = Placed(tensors[name], None, [file])
    return MindSporeCheckpoint(folder, files, writers, placed)
