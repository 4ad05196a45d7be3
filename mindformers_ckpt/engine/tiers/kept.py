"""Which of a job's local steps have to stay, and what the root is told of them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from mindformers_ckpt.engine.collectives import from_first_rank
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.errors import CheckpointError
from mindformers_ckpt.formats.native.manifest import Lineage, Summary
from mindformers_ckpt.root.local_line import LocalLine, read_standing
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import BackgroundLog


class KeptStep(NamedTuple):
    """A local step that training could carry on from."""

    attempt: str
    number: int  # among this job's saves; 0 for the step that it resumed from
    has_optimizer: bool


class KeptSteps:
    """Every rank keeps the same account. Only rank 0, which has the committer, writes the root's record."""

    def __init__(self, root: Location, committer: Committer | None, background_log: BackgroundLog) -> None:
        self.has_begun = False  # until then, the local folder holds only the steps of earlier jobs
        self._root, self._committer, self._say = root, committer, background_log.say
        self._line: LocalLine | None = None
        self._steps: tuple[KeptStep, ...] = ()  # newest first
        self._saves = self._last_in_root = 0  # the number of the last save, and of the last healthy one in the root

    @property
    def attempts(self) -> set[str]:
        return {step.attempt for step in self._steps}

    def begin(self, resumed: Summary | None) -> None:
        """From now on, no earlier local step counts but the one that was `resumed`."""
        steps = (KeptStep(resumed.attempt, 0, resumed.has_optimizer),) if resumed else ()
        line = LocalLine(self._root, resumed.attempt if resumed else None) if self._committer else None
        self._line, self._steps, self._saves, self._last_in_root, self.has_begun = line, steps, 0, -1, True
        if line and self._committer:
            with suppress(CheckpointError):  # the root may be full; a local save tries again, and fails without it
                line.ensure_stored(self._committer.parent)

    def next_step(self, attempt: str, *, has_optimizer: bool) -> KeptStep:
        self._saves += 1
        return KeptStep(attempt, self._saves, has_optimizer)

    def keep(self, step: KeptStep) -> None:
        """A healthy step is whole. Unless it has an optimizer, the last one that has stays too."""
        self._steps = step, *(older for older in self._steps if older.has_optimizer and not step.has_optimizer)

    def lineage(self, step: KeptStep) -> Lineage:
        """For the step's manifest, on rank 0."""
        assert self._line and self._committer
        self._line.ensure_stored(self._committer.parent)
        return Lineage(self._line.job, step.number)

    def before_upload(self, step: KeptStep) -> None:
        if self._line and self._committer:
            with self._warning_on_failure():
                self._line.before_upload(step.attempt, step.number, self._committer.parent)

    def after_upload(self, step: KeptStep, handle: SaveHandle) -> None:
        if handle.outcome.result().failure:
            return
        self._last_in_root = self._last_in_root if handle.divergence else step.number
        if self._line and self._committer:
            with self._warning_on_failure():
                self._line.after_upload(step.number, self._committer.parent, is_healthy=not handle.divergence)

    def clear_up(self, hosts: Hosts) -> None:
        """Collective. Remove all but the local steps that are newer than the root's latest."""
        last_in_root = from_first_rank(hosts.group, self._newest_in_root, int)
        newer = {step.attempt for step in self._steps if step.number > last_in_root}
        with suppress(CheckpointError):  # every step is safe, and `mfckpt local` can remove the rest
            if self._line and not newer:
                self._line.remove()
        with suppress(CheckpointError):
            if hosts.is_first_on_host:
                for part in hosts.folder.part_names() if self.has_begun else ():
                    if part.attempt not in newer:
                        hosts.folder.discard(part)
                if not hosts.folder.part_names():
                    hosts.folder.path.delete()

    def _newest_in_root(self) -> int:
        """The step that the job resumed from may be the root's latest too."""
        with suppress(CheckpointError):
            if self._last_in_root < 0 and self._steps and (standing := read_standing(self._root)):
                return 0 if standing.head_attempt == standing.inherited else -1
        return self._last_in_root

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._say(logging.WARNING, f"A restart may pass over the local steps until the next full save: {error}")
