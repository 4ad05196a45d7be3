"""What to keep. A step stays if any policy wants it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.native.manifest import Base, Lineage, Summary
from mindformers_ckpt.root.catalog import Catalog, Entry
from mindformers_ckpt.root.history import run_history


class KeepPolicy(ABC):
    """Chooses checkpoints to keep. Pass instances as `keep`; a checkpoint stays if any of them wants it.

    Pruning runs after each commit, and removes only this run's checkpoints, which include those that the job resumed
    from in full. Policies see only the healthy ones. After a rollback, the abandoned checkpoints age out without
    displacing any of the new branch's. If one cannot be removed, a warning names it and the others are still pruned.

    Example:
        >>> class KeepFirst(KeepPolicy):
        ...     def select(self, history):
        ...         return history[-1:]
    """

    @abstractmethod
    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        """Return the checkpoints to keep.

        Args:
            history: The run's checkpoints, from the newest to the oldest.
        """


@dataclass(frozen=True)
class KeepLast(KeepPolicy):
    """Keeps the healthy checkpoints that were committed last, as `keep_last` does.

    Args:
        count: How many to keep.

    Example:
        >>> Checkpointer("ckpt", keep=KeepLast(3)).close()
    """

    count: int

    def __post_init__(self) -> None:
        whole_number("the number of checkpoints to keep", self.count, least=1)

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        return history[: self.count]


@dataclass(frozen=True)
class KeepEvery(KeepPolicy):
    """Keeps the checkpoints at a regular interval of steps.

    Args:
        steps: Keep those whose step is a multiple of this.

    Example:
        >>> Checkpointer("ckpt", keep_last=2, keep=KeepEvery(1000)).close()
    """

    steps: int

    def __post_init__(self) -> None:
        whole_number("KeepEvery's steps", self.steps, least=1)

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        return [summary for summary in history if summary.progress.step % self.steps == 0]


@dataclass(frozen=True)
class KeepBest(KeepPolicy):
    """Keeps the checkpoints with the best value of a metric that was given to `save`.

    A checkpoint without a finite value is never the best. While none has the metric at all, its name may be mistyped,
    so all are kept, with a warning.

    Args:
        metric: The metric's name.
        count: How many to keep.
        mode: Whether the lowest or the highest value is the best.

    Example:
        >>> Checkpointer("ckpt", keep=KeepBest("accuracy", count=2, mode="max")).close()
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
    """Keeps the checkpoints of certain steps.

    Args:
        steps: Those steps.

    Example:
        >>> Checkpointer("ckpt", keep_last=2, keep=KeepSteps([0, 5000])).close()
    """

    steps: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.steps, list | tuple | set | range) or not all(type(s) is int for s in self.steps):
            raise InvalidArgumentError(f"KeepSteps takes a list of step numbers, not {self.steps!r}")

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        return [summary for summary in history if summary.progress.step in self.steps]


class PruningPlan(NamedTuple):
    doomed: list[Entry]  # oldest first
    kept_instead: list[Entry]  # the few steps because of which the others may go


def plan_pruning(
    catalog: Catalog, tip: Lineage, policies: Sequence[KeepPolicy], local_bases: Collection[Base] = ()
) -> PruningPlan:
    """Choose the steps of a run that nothing wants. With no policy, or without the run's last commit, there are none.

    `tip` is that commit, which must be intact. The policies choose among healthy steps alone, so a step that has
    diverged displaces none. `local_bases` are those that local steps rest on.
    """
    history = run_history(catalog, tip=tip)
    if not policies or not history.line or history.line[0].lineage != tip:
        return PruningPlan([], [])
    summaries = catalog.summaries
    run = sorted((s for s in summaries if s.lineage.run_id == tip.run_id), key=lambda s: -s.lineage.sequence)
    healthy_run = [summary for summary in run if not summary.divergence]
    line = _summaries(history.resumable) or _summaries(history.line)

    instead, kept = _summaries(history.needed), _pinned(catalog, run)
    for policy in policies:
        # Asking about both makes steps left behind by a rollback age out, without displacing a fallback.
        chosen = _selected([policy], line) + _selected([policy], healthy_run)
        (instead if isinstance(policy, KeepLast | KeepBest) else kept).extend(chosen)
    if newest_diverged := next((summary for summary in run if summary.divergence), None):
        kept += [summary for summary in _selected(policies, run) if summary is newest_diverged]
    kept += [*instead, *(summary for summary in summaries if summary.lineage.run_id != tip.run_id)]

    bases = {base.digest for base in (*local_bases, *(summary.progress.base for summary in kept)) if base}
    kept_ids, instead_ids = set(map(id, kept)), set(map(id, instead))
    doomed = [
        entry
        for entry in catalog.all_entries
        if entry.summary
        and id(entry.summary) not in kept_ids
        and entry.summary.weights_digest not in bases
        and not catalog.holds.keep(entry.step, entry.summary)
    ]
    return PruningPlan(
        sorted(doomed, key=lambda entry: entry.sequence),
        [entry for entry in catalog.all_entries if id(entry.summary) in instead_ids],
    )


def is_wanted_for_itself(summary: Summary, history: Sequence[Summary], policies: Sequence[KeepPolicy]) -> bool:
    """Whether a policy keeps a step for something that another step of its number would not have."""
    particular = [policy for policy in policies if not isinstance(policy, KeepLast | KeepEvery | KeepSteps)]
    return summary in _selected(particular, history)


def _summaries(entries: Iterable[Entry]) -> list[Summary]:
    return [entry.summary for entry in entries if entry.summary]


def _pinned(catalog: Catalog, history: Sequence[Summary]) -> list[Summary]:
    return [summary for summary in history if catalog.holds.is_pinned(summary.progress.step, summary)]


def _selected(policies: Sequence[KeepPolicy], history: Sequence[Summary]) -> list[Summary]:
    return [summary for policy in policies for summary in policy.select(history)] if history else []
