"""Decides whose copy of a stored tensor each rank of a load gets."""

from enum import Enum, auto
from functools import cached_property

from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.formats.source import FIRST_COPY, Source, is_pipeline
from mindformers_ckpt.layout.merge import GlobalTensor, JobLayout


class Whose(Enum):
    """Whose copy a rank reads."""

    ANY = auto()  # the copies are equal, or are scratch
    OWN = auto()
    FIRST = auto()

    def rank_for(self, rank: int) -> int | None:
        """What `rank` puts in its requests."""
        return {Whose.ANY: None, Whose.OWN: rank, Whose.FIRST: FIRST_COPY}[self]


class CopyChoice:
    """Gives each rank its own copy on the layout that saved it, and otherwise follows `differing_copies`."""

    def __init__(self, job: JobLayout, source: Source, options: LoadOptions) -> None:
        self._job, self._source = job, source
        self._takes_first = options.differing_copies == "first"
        self.replaced: list[str] = []  # tensors whose other copies were passed over for the first

    def choose(self, tensor: GlobalTensor, stored: str, saved: GlobalTensor | None, is_same_cut: bool) -> Whose | None:
        """Return None if the copies differ and nothing says which to take.

        `saved` is the tensor in the job that saved it, if that is recorded, and `is_same_cut` whether its layouts
        are this job's.
        """
        holders = self._source.copy_holders.get(stored)
        if holders is None and stored not in self._source.differing:
            return Whose.ANY
        if holders is not None:
            meshes = (mesh for layout in tensor.layouts for mesh in self._job.layouts[layout].meshes)
            is_same_cut = set(holders) == set(map(frozenset, meshes))
        if is_same_cut and self._ranks_keep_their_roles:
            return Whose.OWN
        if saved and saved.scratch:
            return Whose.ANY
        differs = stored in self._source.differing
        if self._takes_first:
            self.replaced += [tensor.name] if differs else []
            return Whose.FIRST
        return None if differs else Whose.ANY

    @cached_property
    def _ranks_keep_their_roles(self) -> bool:
        """Two stages' copies must not go to two data-parallel replicas, though the same ranks hold the tensor."""
        return is_pipeline(self._job) == self._source.is_pipeline
