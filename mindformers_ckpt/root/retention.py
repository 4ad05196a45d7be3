"""What to keep. A step stays if any policy wants it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.root.catalog import Catalog, Entry


class KeepPolicy(ABC):
    """Chooses steps to keep. Pass instances as `keep`; a step stays if any of them wants it.

    Example:
        >>> class KeepFirst(KeepPolicy):
        ...     def select(self, history):
        ...         return history[-1:]
    """

    @abstractmethod
    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        """The checkpoints to keep, out of a history that runs from the newest to the oldest."""


@dataclass(frozen=True)
class KeepLast(KeepPolicy):
    """Keeps the last `count` healthy commits. It is what `keep_last` stands for.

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
    """Keeps the steps whose number is a multiple of `steps`.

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
    """Keeps the `count` steps with the lowest or highest value of a metric that was given to `save`.

    A step without a finite value is never the best. While no step has the metric at all, its name may be mistyped, so
    everything is kept.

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
    """Keeps the steps with these numbers.

    Example:
        >>> Checkpointer("ckpt", keep_last=2, keep=KeepSteps([0, 5000])).close()
    """

    steps: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.steps, list | tuple | set | range) or not all(type(s) is int for s in self.steps):
            raise InvalidArgumentError(f"KeepSteps takes a list of step numbers, not {self.steps!r}")

    def select(self, history: Sequence[Summary]) -> Iterable[Summary]:
        return [summary for summary in history if summary.progress.step in self.steps]


def steps_to_prune(catalog: Catalog, latest: Entry, policies: Sequence[KeepPolicy]) -> list[Entry]:
    """Those of the latest step's run that nothing wants, oldest first. With no policy, none.

    `latest` must be intact. The policies choose among healthy steps alone, so a step that has diverged displaces none.
    """
    if not policies or latest.summary is None:
        return []
    run_id = latest.summary.lineage.run_id
    summaries = catalog.summaries
    run = sorted((s for s in summaries if s.lineage.run_id == run_id), key=lambda s: -s.lineage.sequence)
    line = [latest.summary, *(entry.summary for entry in catalog.ancestors(latest) if entry.summary)]
    healthy_run, healthy_line = ([s for s in history if not s.divergence] for history in (run, line))

    kept = [latest.summary, *healthy_line[:1], *_pinned(catalog, run)]
    kept += [summary for summary in healthy_line or line if summary.has_optimizer][:1]
    # Asking about both makes steps left behind by a rollback age out, without displacing a fallback.
    kept += _selected(policies, healthy_line or line) + _selected(policies, healthy_run)
    if newest_diverged := next((summary for summary in run if summary.divergence), None):
        kept += [summary for summary in _selected(policies, run) if summary is newest_diverged]
    kept += [summary for summary in summaries if summary.lineage.run_id != run_id]
    identities = set(map(id, kept))
    bases = {summary.progress.base.digest for summary in kept if summary.progress.base}
    doomed = [
        entry
        for entry in catalog.all_entries
        if entry.summary and id(entry.summary) not in identities and entry.summary.weights_digest not in bases
    ]
    return sorted((e for e in doomed if not catalog.holds.keep(e.step, e.summary)), key=lambda entry: entry.sequence)


def still_in_question(catalog: Catalog, latest: Entry, policies: Sequence[KeepPolicy]) -> list[Entry] | None:
    """The steps that the next commit's pruning has to know of, or None if that is all of them.

    The others stay for good, and leaving them out can only make the policies keep more.
    """
    if latest.summary is None or not all(isinstance(p, KeepLast | KeepBest | KeepEvery | KeepSteps) for p in policies):
        return None
    if not policies:
        return [latest]
    run_id, summaries = latest.summary.lineage.run_id, catalog.summaries
    run = sorted((s for s in summaries if s.lineage.run_id == run_id), key=lambda s: -s.lineage.sequence)
    healthy = [summary for summary in run if not summary.divergence]
    line = [s for s in healthy if s is latest.summary or latest.summary.lineage.descends_from(s.lineage)]
    by_number = [policy for policy in policies if isinstance(policy, KeepEvery | KeepSteps)]
    moving = [policy for policy in policies if policy not in by_number]
    lasting = {*map(id, _selected(by_number, healthy)), *map(id, _pinned(catalog, run))}
    needed = [summary for summary in run if id(summary) not in lasting]
    needed += [latest.summary, *_selected(moving, line), *_selected(moving, healthy)]
    needed += [summary for summary in line if summary.has_optimizer][:1]
    resting = (s for s in summaries if s.progress.base and (id(s) in lasting or s.lineage.run_id != run_id))
    needed += {summary.progress.base: summary for summary in resting}.values()
    identities = set(map(id, needed))
    return [entry for entry in catalog.all_entries if id(entry.summary) in identities]


def is_wanted_for_itself(summary: Summary, history: Sequence[Summary], policies: Sequence[KeepPolicy]) -> bool:
    """Whether a policy keeps a step for something that another step of its number would not have."""
    particular = [policy for policy in policies if not isinstance(policy, KeepLast | KeepEvery | KeepSteps)]
    return summary in _selected(particular, history)


def _pinned(catalog: Catalog, history: Sequence[Summary]) -> list[Summary]:
    return [summary for summary in history if catalog.holds.is_pinned(summary.progress.step, summary)]


def _selected(policies: Sequence[KeepPolicy], history: Sequence[Summary]) -> list[Summary]:
    return [summary for policy in policies for summary in policy.select(history)] if history else []
