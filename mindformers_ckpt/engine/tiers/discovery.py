"""Finds the local steps of a root among all hosts, and where each of their files is."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec import Struct

from mindformers_ckpt.engine.collectives import from_first_rank, share
from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats.native.manifest import Lineage, Summary
from mindformers_ckpt.root.catalog import read_recent
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.local_folder import Part
from mindformers_ckpt.root.local_part import PartName
from mindformers_ckpt.root.local_record import read_local_record
from mindformers_ckpt.store.location import Location


class _Copy(NamedTuple):
    host: int
    part: PartName


@dataclass
class LocalStep:
    """A local step, and where each of its files is. Every rank has the same."""

    summary: Summary
    copies: dict[str, list[_Copy]] = field(default_factory=lambda: defaultdict(list))
    ranks: set[int] = field(default_factory=set)
    parts: int = 0  # with their copies

    @property
    def lost_ranks(self) -> list[int]:
        return sorted(set(range(self.summary.world_size)) - self.ranks)

    @property
    def is_unfinished_first(self) -> bool:
        """Whether this is a job's first save, and lost a part before any had been copied."""
        return self.summary.lineage.sequence == 1 and bool(self.lost_ranks) and self.parts == len(self.ranks)

    def nearest(self, name: str, host: int) -> _Copy | None:
        """A host takes its own copy. Those that have none spread over the others'."""
        copies = self.copies.get(name)
        return next((copy for copy in copies if copy.host == host), copies[host % len(copies)]) if copies else None


class Survey(NamedTuple):
    """What all hosts hold of a root. Every rank has the same."""

    steps: list[LocalStep]  # those that count, whole or not, newest first
    to_try: list[str]  # the saves among them that a resume prefers to the root's steps
    parent: Lineage | None  # of the root's next commit, if the job carries on from one of them
    head_attempt: str | None  # the save that made the root's newest healthy step
    unreadable: dict[str, str]  # steps that may be newer still, and why that cannot be told

    @property
    def has_work(self) -> bool:
        return bool(self.unreadable) or not all(step.is_unfinished_first for step in self.steps)

    @property
    def step_beyond_root(self) -> int | None:
        """The best step that is whole, unless that is the root's latest."""
        usable = (step.summary for step in self.steps if step.summary.attempt in self.to_try and not step.lost_ranks)
        best = next(usable, None)
        return best.progress.step if best and best.attempt != self.head_attempt else None


class _Verdict(Struct):
    """What rank 0 makes of the hosts' steps, by the root's record."""

    counting: list[str] = []
    to_try: list[str] = []
    parent: Lineage | None = None  # None if no local step counts
    head_attempt: str | None = None
    damage: str | None = None  # to that record


def survey(hosts: Hosts, root: Location, *, needs_optimizer: bool) -> Survey:
    """Collective. Find all hosts' parts, and ask the run's history which steps count."""
    blobs, by_rank = share(
        hosts.group, lambda: [msgspec.msgpack.encode(hosts.folder.parts() if hosts.is_first_on_host else [])]
    )
    by_host = [msgspec.msgpack.decode(blobs[by_rank[ranks[0]][0]], type=list[Part]) for ranks in hosts.ranks_on]
    # One summary shows that a step was committed. A rank may have died before it could note that in its own part.
    found = {part.name.attempt: LocalStep(part.summary) for part in chain.from_iterable(by_host) if part.summary}
    for host, parts in enumerate(by_host):
        for part in parts:
            if not part.is_damaged and (step := found.get(part.name.attempt)):
                step.ranks.add(part.name.rank)
                step.parts += 1
                for name in part.files:
                    step.copies[name].append(_Copy(host, part.name))
    if not any(by_host):
        return Survey([], [], None, None, {})

    summaries = [step.summary for step in found.values()]
    verdict = from_first_rank(hosts.group, partial(_judge, root, summaries, needs_optimizer), _Verdict)
    steps = [found[attempt] for attempt in verdict.counting]
    newest = max((step.summary.progress.step for step in steps), default=-1)
    unreadable = {}
    for part in chain.from_iterable(by_host):
        if verdict.damage or (verdict.parent and part.is_damaged and part.name.step > newest):
            label = f"local step {part.name.step}"
            unreadable[label] = f"{label} cannot be used: {verdict.damage or 'the record of its files is damaged'}"
    return Survey(steps, verdict.to_try, verdict.parent, verdict.head_attempt, unreadable)


def _judge(root: Location, summaries: list[Summary], needs_optimizer: bool) -> _Verdict:
    try:
        record = read_local_record(root)
    except DamagedCheckpointError as error:
        return _Verdict(damage=str(error))
    if record is None:
        return _Verdict()
    history = run_history(read_recent(root, with_optimizer=needs_optimizer), record, summaries)
    if history.record is None:
        return _Verdict()
    to_try = [step.attempt for step in history.best_first(needs_optimizer=needs_optimizer) if isinstance(step, Summary)]
    counting = [step.attempt for step in history.local]
    return _Verdict(counting, to_try, history.record.parent, history.record.head.attempt)
