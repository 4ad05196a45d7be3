"""Keeps account of which of a job's local steps have to stay, and has the root admit them."""

from contextlib import suppress
from typing import NamedTuple

from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.formats.native.manifest import Lineage, Summary


class KeptStep(NamedTuple):
    """A local step that training could carry on from."""

    attempt: str
    number: int  # among this job's saves; 0 for the step that it resumed from
    has_optimizer: bool
    job: str | None = None  # on rank 0, the job in the root's record, if that admits the step
    refusal: Exception | None = None  # and otherwise why it does not

    def lineage(self) -> Lineage:
        """Return the lineage for the step's manifest, on rank 0. Raises if the step would not count."""
        if self.job is None:
            raise self.refusal or StorageError("the root has no record of this job's local steps")
        return Lineage(self.job, self.number)


class KeptSteps:
    """The newest healthy local step, and the newest that has an optimizer. Every rank keeps the same account.

    The training thread calls `begin`, then for each save `admit`, `next_step` and `keep`, and in the end
    `close_record`. Only rank 0, which has the committer, touches the root.

    Attributes:
        has_begun: Until then, the local folder holds only the steps of earlier jobs.
    """

    def __init__(self, committer: Committer | None, place: str) -> None:
        self.has_begun = False
        self._committer, self._place = committer, place
        self._steps: tuple[KeptStep, ...] = ()  # newest first
        self._saves = 0
        self._refusal: Exception | None = None  # why the root has not admitted the local steps

    @property
    def attempts(self) -> set[str]:
        return {step.attempt for step in self._steps}

    def begin(self, resumed: Summary | None) -> None:
        """Start the account anew, with the local step that was `resumed`."""
        if self._committer:
            with self._committer.turn:
                self._committer.run.begin_local_steps(self._place, resumed)
        steps = (KeptStep(resumed.attempt, 0, resumed.has_optimizer),) if resumed else ()
        self._steps, self._saves, self.has_begun = steps, 0, True

    def admit(self, save_id: str | None, *, may_branch: bool) -> None:
        """Make the job's local steps count. That touches the root only until it has succeeded, and never raises."""
        committer = self._committer
        if committer and committer.run.local and not committer.run.local.is_in_force:
            try:
                with committer.turn:
                    committer.run.admit_local_steps(save_id, may_branch=may_branch)
            except Exception as error:  # the root may be full; local saves fail until a later try succeeds
                self._refusal = error

    def next_step(self, attempt: str, *, has_optimizer: bool, is_uploaded: bool) -> KeptStep:
        self._saves += 1
        step = KeptStep(attempt, self._saves, has_optimizer)
        recorder = self._committer.run.local if self._committer else None
        if recorder is None:
            return step
        if is_uploaded:
            recorder.next_upload = attempt, step.number
        if recorder.is_in_force:
            return step._replace(job=recorder.record.job)
        return step._replace(refusal=self._refusal)

    def keep(self, step: KeptStep) -> None:
        """Note that a healthy step is whole. Unless it has an optimizer, the last one that has stays too."""
        self._steps = step, *(older for older in self._steps if older.has_optimizer and not step.has_optimizer)

    def close_record(self) -> list[str]:
        """On rank 0, return the saves that have something which the root lacks. With none, remove the record."""
        assert self._committer
        recorder = self._committer.run.local
        if recorder is None:
            return []
        record = recorder.record
        wanted = [
            step.attempt
            for step in self._steps
            if step.attempt != record.head.attempt
            and record.is_worth_keeping(step.number, has_optimizer=step.has_optimizer)
        ]
        if not wanted:
            with self._committer.turn, suppress(CheckpointError):
                recorder.remove()
        return wanted
