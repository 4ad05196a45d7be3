"""Choosing the files of one save, from a folder of saves or from `rank_N` folders that each hold several."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.errors import CheckpointNotFoundError, DamagedCheckpointError, InvalidArgumentError, some_of
from mindformers_ckpt.formats.mindformers.reader import MAX_COMMON_BYTES, read_json
from mindformers_ckpt.formats.mindspore.files import is_tensor_file
from mindformers_ckpt.formats.mindspore.strategy import is_strategy_file
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

logger = logging.getLogger("mindformers_ckpt")

META = "meta.json"

_RANK_FOLDER = re.compile(r"rank_(0|[1-9][0-9]{0,6})")
_NUMBERED = re.compile(r"(.*)-([0-9]{1,18})_([0-9]{1,18})(?:_breakpoint)?(\.\w+)", re.DOTALL)
_ZERO = re.compile(r"(?<![0-9])0(?![0-9])")


class _Meta(Struct):
    last_ckpt_file: str


class _Numbered(NamedTuple):
    """A name such as `net-3_100.ckpt`, as `ModelCheckpoint` gives. Each restart of a job begins another series."""

    position: tuple[int, int]  # the epoch, and the step within it
    series: tuple[str, str]


def numbered(name: str) -> _Numbered | None:
    found = _NUMBERED.fullmatch(name)
    return _Numbered((int(found[2]), int(found[3])), (found[1], found[4])) if found else None


def rank_of(folder_name: str) -> int | None:
    return int(found[1]) if (found := _RANK_FOLDER.fullmatch(folder_name)) else None


def saved_files(listing: Sequence[str]) -> list[str]:
    """The names that may be checkpoints, oldest first within each series."""
    names = (name for name in listing if is_tensor_file(name) and not is_strategy_file(name))
    return sorted(names, key=lambda name: (found.position if (found := numbered(name)) else (0, 0), name))


def latest_file(folder: Location, listing: Sequence[str]) -> str:
    """The file that `meta.json` names, or else the last of the folder's one series."""
    names = saved_files(listing)
    if META in listing:
        latest = read_json(folder / META, _Meta, MAX_COMMON_BYTES).last_ckpt_file.rpartition("/")[2]
        if latest in names:
            return latest
        raise DamagedCheckpointError(
            f"{folder / META} names {latest!r} as the last save, but that file is not there. To load another, give "
            f"its path, such as {folder / names[-1]}",
            file=folder / META,
        )
    if len({found.series if (found := numbered(name)) else name for name in names}) > 1:
        raise InvalidArgumentError(
            f"{folder} holds {some_of(names[::-1], 4)}, and their names do not say which is the latest. Give the path "
            f"of the one to load, such as {folder / names[-1]}",
            file=folder,
        )
    return names[-1]


class RankFolders:
    """The `rank_N` folders of one job. A save is known by the name of rank 0's file."""

    def __init__(self, job: Location, listing: Sequence[str]) -> None:
        self._job = job
        ranks = sorted(rank for rank in map(rank_of, listing) if rank is not None)
        with reading():
            self._listings = job.store.each(lambda rank: (job / f"rank_{rank}").list(), ranks)
        self._files = [saved_files(listing) for listing in self._listings]
        present = {rank for rank, files in zip(ranks, self._files, strict=True) if files}
        if not present:
            raise CheckpointNotFoundError(f"the rank folders of {job} hold no .ckpt or .safetensors file", file=job)
        if absent := [f"rank_{rank}" for rank in range(ranks[-1] + 1) if rank not in present]:
            raise missing_ranks(job, absent)

    def latest(self) -> list[str]:
        """Each rank's file of the latest save, which all of them must have finished."""
        folders = [(self._job / f"rank_{rank}", listing) for rank, listing in enumerate(self._listings)]
        names = self._job.store.each(lambda folder: latest_file(*folder), folders)
        for rank, name in enumerate(names):
            if self._counterpart(names[0], rank) != name:
                raise DamagedCheckpointError(
                    f"the ranks in {self._job} disagree on the latest save: it is {names[0]} on rank 0, but {name} on "
                    f"rank {rank}. {self._advice()}",
                    file=self._job / f"rank_{rank}",
                )
        chosen, last = numbered(names[0]), numbered(self._files[0][-1])
        if chosen and last and chosen.series == last.series and chosen.position < last.position:
            logger.warning("Taking %s, as %s says, although %s is later", names[0], META, self._files[0][-1])
        return [f"rank_{rank}/{name}" for rank, name in enumerate(names)]

    def beside(self, own_rank: int, name: str) -> list[str]:
        """Each rank's file of the save that one rank's file belongs to."""
        firsts = (first for first in self._files[0] if self._counterpart(first, own_rank) == name)
        first = name if own_rank == 0 else next(firsts, None)
        names = [first and self._counterpart(first, rank) for rank in range(len(self._files))]
        if first is None or None in names:
            lacking = [f"rank_{rank}" for rank, found in enumerate(names) if found is None] if first else ["rank_0"]
            raise DamagedCheckpointError(
                f"{name} is only one rank's part of a save, and {self._job} has no such file in {some_of(lacking)}. "
                f"{self._advice()}",
                file=self._job / lacking[0],
            )
        return [f"rank_{rank}/{name}" for rank, name in enumerate(names)]

    def _counterpart(self, first: str, rank: int) -> str | None:
        """A rank's file of the same save as rank 0's `first`. The names are equal, or differ by the rank's number."""
        if rank == 0:
            return first
        end = len(found.series[0]) if (found := numbered(first)) else len(first)
        renumbered = (f"{first[: zero.start()]}{rank}{first[zero.end() :]}" for zero in _ZERO.finditer(first, 0, end))
        guesses = (first.replace("rank_0", f"rank_{rank}"), first, *renumbered)
        return next((name for name in guesses if name in self._files[rank]), None)

    def _advice(self) -> str:
        fewer = "If the job went on with fewer ranks, move the folders and the strategy files of the others away."
        for first in reversed(self._files[0]):
            if all(self._counterpart(first, rank) for rank in range(len(self._files))):
                return f"{fewer} To load the last save that every rank has, give {self._job / 'rank_0' / first}"
        return f"{fewer} If the files of one save differ in name by more than the rank, rename them alike."


def missing_ranks(job: Location, folders: Collection[str], reason: str = "") -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{job} has no checkpoint in {some_of(list(folders))}{reason}. Gather the rank folders of every host there. If "
        "one file holds whole tensors, copy it out of its rank folder and give the copy.",
        file=job,
    )
