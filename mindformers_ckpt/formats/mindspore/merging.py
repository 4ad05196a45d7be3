"""Working out the global tensors from the files of a job's ranks. What the files do not settle is refused."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from mindformers_ckpt.errors import DamagedCheckpointError, LayoutError, some_of
from mindformers_ckpt.formats.mindspore import names
from mindformers_ckpt.formats.mindspore.files import MindSporeFiles
from mindformers_ckpt.formats.mindspore.saves import missing_ranks
from mindformers_ckpt.formats.mindspore.strategy import FOLDER, Cut, Strategy
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Grid
from mindformers_ckpt.layout.shard import MODEL

_WITNESSES = 3  # of each layout, the weights whose replicas are compared
_COPY_OUT = "copy one rank's file out of its rank folder, and give the copy"


class Placed(NamedTuple):
    """One global tensor."""

    info: TensorInfo
    grid: Grid | None  # None if it is stored whole
    files: list[str]  # of each piece
    holders: frozenset[int] = frozenset([0])
    differs: bool = False  # between ranks, with no strategy to say how


class Merger:
    """`by_rank` names each rank's file."""

    def __init__(self, files: MindSporeFiles, by_rank: Sequence[str], strategy: Strategy | None) -> None:
        self._files, self._by_rank, self._job = files, by_rank, files.folder
        self._strategy = strategy if strategy and strategy.cuts else None
        self._holders: dict[str, list[int]] = defaultdict(list)
        self._replicas: dict[str, list[list[str]]] = {}  # of each tensor that the strategy lists, by piece

    def merge(self) -> dict[str, Placed]:
        strategy = self._strategy
        if strategy:
            self._check_ranks(strategy)
        self._files.read_headers(self._by_rank)
        for rank, file in enumerate(self._by_rank):
            for name in self._files.index(file).tensors:
                if not names.is_gradient_sum(name):
                    self._holders[name].append(rank)
        self._check_steps()
        listed = strategy.cuts if strategy else {}
        placed = self._unlisted([name for name in self._holders if name not in listed])
        if strategy:
            placed |= {name: self._listed(name, strategy) for name in self._holders if name in listed}
            self._check_that_pieces_differ(strategy)
            self._check_that_replicas_agree(strategy)
        return {name: placed[name] for name in self._holders}

    def _check_ranks(self, strategy: Strategy) -> None:
        size, found = strategy.stage_size, len(self._by_rank)
        stages = max(max(strategy.stages) + 1, -(-found // size))
        if found < stages * size and (len(strategy.stages) == stages or max(strategy.stages) * size >= found):
            absent = [f"rank_{rank}" for rank in range(found, min(stages * size, found + (1 << 16)))]
            reason = f", although the strategy files in {strategy.folder} are for {stages * size} ranks"
            raise missing_ranks(self._job, absent, reason)
        if absent_stages := [stage for stage in range(stages) if stage not in strategy.stages]:
            raise LayoutError(
                f"{self._job} has {found} ranks, but the strategy files in {strategy.folder} say nothing of those from "
                f"rank {absent_stages[0] * size}. Put the files of every pipeline stage there, and only those of the "
                "job that saved the checkpoint.",
                file=strategy.folder,
            )

    def _check_steps(self) -> None:
        for name in names.STEP_NAMES:
            files = [self._by_rank[rank] for rank in self._holders.get(name, ())]
            if len(files) < 2 or self._local(name, self._holders[name][0]).shape not in ((), (1,)):
                continue
            steps = [array.tolist() for array in self._files.read_whole((file, name) for file in files)]
            if other := next((file for file, step in zip(files, steps, strict=True) if step != steps[0]), None):
                raise DamagedCheckpointError(
                    f"{self._job / other} is from another step than {self._job / files[0]}: their {name!r} differ. Put "
                    "the right file in its place, or give a file of a save that every rank has.",
                    file=self._job / other,
                )

    def _listed(self, name: str, strategy: Strategy) -> Placed:
        """A weight that stages share is taken from the first. Other stages may hold copies that were never trained."""
        size = strategy.stage_size
        stage = min({rank // size for rank in self._holders[name]} & strategy.cuts[name].keys(), default=None)
        if stage is None:
            raise self._foreign_strategy(strategy, f"{name!r} is in the files of another pipeline stage", name)
        ranks = [rank for rank in self._holders[name] if rank // size == stage]
        info = self._local(name, ranks[0])
        fragments, of_rank, stated = strategy.pieces(name, stage, len(info.shape))
        replicas = self._replicas.setdefault(name, [[] for _ in range(prod(fragments))])
        for rank in ranks:
            if self._local(name, rank) != info:
                problem = f"{name!r} has other shapes on ranks {ranks[0]} and {rank}"
                raise self._foreign_strategy(strategy, problem, name)
            replicas[of_rank[rank % size]].append(self._by_rank[rank])
        if not all(replicas):
            rank = stage * size + of_rank.index(replicas.index([]))
            raise self._foreign_strategy(strategy, f"no file has rank {rank}'s piece of {name!r}", name)
        cuts = zip(info.shape, fragments, strict=True)
        grid = Grid(tuple(tuple(length * piece for piece in range(count + 1)) for length, count in cuts))
        whole = TensorInfo(info.dtype, tuple(edges[-1] for edges in grid.edges))
        if stated and stated != whole.shape:
            problem = f"the pieces of {name!r} add up to {whole.shape}, not to {stated}"
            raise self._foreign_strategy(strategy, problem, name)
        holders = frozenset(rank for own in strategy.cuts[name] for rank in range(own * size, (own + 1) * size))
        return Placed(whole, grid if len(replicas) > 1 else None, [files[0] for files in replicas], holders)

    def _unlisted(self, unlisted: list[str]) -> dict[str, Placed]:
        """Such a tensor is known to be whole only if every rank that holds it has the same values."""
        files = {name: [self._by_rank[rank] for rank in self._holders[name]] for name in unlisted}
        infos = {name: [self._local(name, rank) for rank in self._holders[name]] for name in unlisted}
        differing = {name for name in unlisted if len(set(infos[name])) > 1}
        compared = (name for name in unlisted if name not in differing and not names.may_differ(name))
        differing.update(self._files.unequal((name, files[name]) for name in compared))
        if self._strategy is None and (name := next((name for name in unlisted if name in differing), "")):
            raise LayoutError(
                f"{name!r} differs between the ranks in {self._job}, and no strategy file says how it was cut. Put the "
                f"job's strategy files in {self._job / FOLDER}; MindFormers writes them to `{FOLDER}` in its "
                f"output_dir. If every rank holds whole tensors, {_COPY_OUT}.",
                file=self._job,
                tensor=name,
            )
        return {
            name: Placed(infos[name][0], None, files[name][:1], frozenset(self._holders[name]), name in differing)
            for name in unlisted
        }

    def _check_that_pieces_differ(self, strategy: Strategy) -> None:
        """With `integrated_save=True`, MindSpore writes a strategy file, and yet gives each rank whole tensors."""
        cut = {name: replicas for name, replicas in self._replicas.items() if len(replicas) > 1}
        pieces = ((name, [files[0] for files in replicas]) for name, replicas in cut.items())
        if cut and not any(self._files.unequal(pieces)):
            raise LayoutError(
                f"the strategy files in {strategy.folder} cut {some_of(list(cut), 3)}, but all ranks in {self._job} "
                f"hold the same values. If they hold whole tensors, as after integrated_save=True, {_COPY_OUT}.",
                file=self._job,
            )

    def _check_that_replicas_agree(self, strategy: Strategy) -> None:
        """A later job in the same folder overwrites the strategy files, and nothing ties them to a checkpoint."""
        alike: dict[Cut, list[str]] = defaultdict(list)
        for name in self._replicas:
            is_matrix = len(self._local(name, self._holders[name][0]).shape) > 1
            if is_matrix and names.role_of(name, self._holders) == MODEL and not names.may_differ(name):
                alike[replace(next(iter(strategy.cuts[name].values())), tensor_shape=())].append(name)
        for group in alike.values():
            witnesses = group[:_WITNESSES]
            if all(self._replicas_differ(name) for name in witnesses):
                problem = f"{witnesses[0]!r} differs between ranks that should hold the same piece"
                raise self._foreign_strategy(strategy, problem, witnesses[0])

    def _replicas_differ(self, name: str) -> bool:
        return any(self._files.unequal((name, files) for files in self._replicas[name]))

    def _local(self, name: str, rank: int) -> TensorInfo:
        return self._files.index(self._by_rank[rank]).tensors[name]

    def _foreign_strategy(self, strategy: Strategy, problem: str, name: str) -> LayoutError:
        return LayoutError(
            f"the strategy files in {strategy.folder} do not fit {self._job}: {problem}. A later job may have "
            f"overwritten them; put those of the job that saved the checkpoint in {self._job / FOLDER}. If every "
            f"rank holds whole tensors, {_COPY_OUT}.",
            file=strategy.folder,
            tensor=name,
        )
