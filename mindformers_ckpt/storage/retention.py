"""What to keep. A step stays if any policy wants it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.storage.catalog import Catalog, Entry
from mindformers_ckpt.storage.manifest import Summary


class KeepPolicy(ABC):
    @abstractmethod
    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        """The checkpoints to keep, out of a history that runs from the newest to the oldest."""


@dataclass(frozen=True)
class KeepLast(KeepPolicy):
    count: int

    def __post_init__(self) -> None:
        whole_number("the number of checkpoints to keep", self.count, least=1)

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        return history[: self.count]


@dataclass(frozen=True)
class KeepEvery(KeepPolicy):
    steps: int

    def __post_init__(self) -> None:
        whole_number("KeepEvery's steps", self.steps, least=1)

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        return [summary for summary in history if summary.progress.step % self.steps == 0]


@dataclass(frozen=True)
class KeepBest(KeepPolicy):
    """By a metric given to `save`. Steps without it, or where it is not finite, are never the best.

    While no step has the metric at all, its name may be mistyped, so everything is kept.
    """

    metric: str
    count: int = 1
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        whole_number("KeepBest's count", self.count, least=1)
        if self.mode not in ("min", "max"):
            raise InvalidArgumentError(f"KeepBest's mode must be 'min' or 'max', not {self.mode!r}")

    def applies_to(self, history: Sequence[Summary]) -> bool:
        return any(self.metric in summary.progress.metrics for summary in history)

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        if not self.applies_to(history):
            return history
        sign = 1 if self.mode == "min" else -1
        scored = [
            (sign * value, position)
            for position, summary in enumerate(history)
            if (value := summary.progress.metrics.get(self.metric)) is not None and math.isfinite(value)
        ]
        return [history[position] for _, position in sorted(scored)[: self.count]]


@dataclass(frozen=True)
class KeepSteps(KeepPolicy):
    steps: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.steps, list | tuple | set | range) or not all(type(s) is int for s in self.steps):
            raise InvalidArgumentError(f"KeepSteps takes a list of step numbers, not {self.steps!r}")

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        return [summary for summary in history if summary.progress.step in self.steps]


def steps_to_prune(catalog: Catalog, latest: Entry, policies: Sequence[KeepPolicy]) -> list[Entry]:
    """Those of the latest step's run that nothing wants. With no policy, none. `latest` must be intact."""
    if not policies or latest.summary is None:
        return []
    run_id = latest.summary.lineage.run_id
    summaries = catalog.summaries
    run = sorted((s for s in summaries if s.lineage.run_id == run_id), key=lambda s: -s.lineage.sequence)
    line = [latest.summary, *(entry.summary for entry in catalog.ancestors(latest) if entry.summary)]

    kept = [latest.summary, *(summary for summary in run if summary.progress.pinned)]
    kept += [summary for summary in line if summary.has_optimizer][:1]
    # Asking about both makes steps left behind by a rollback age out, without displacing a fallback.
    kept += [summary for policy in policies for history in (line, run) for summary in policy.select(history)]
    kept += [summary for summary in summaries if summary.lineage.run_id != run_id]
    kept_steps = {summary.progress.step for summary in kept}
    bases = {summary.progress.base.digest for summary in kept if summary.progress.base}
    doomed = [s for s in run if s.progress.step not in kept_steps and s.weights_digest not in bases]
    return [catalog.entries[summary.progress.step] for summary in reversed(doomed)]


def is_milestone(summary: Summary, history: Sequence[Summary], policies: Sequence[KeepPolicy]) -> bool:
    """Whether the policies keep a step for more than being recent."""
    lasting = (policy for policy in policies if not isinstance(policy, KeepLast))
    return not policies or any(summary in policy.select(history) for policy in lasting)
