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
    is_uploaded: bool = False  # the same save goes to the root
    is_copied: bool = False  # every part has its copy on another host
    has_made_way: bool = False  # a later save has taken its place on its own hosts, so only the copies are left

    def lineage(self) -> Lineage:
        """Return the lineage for the step's manifest, on rank 0. Raises if the step would not count."""
        if self.job is None:
            raise self.refusal or StorageError("the root has no record of this job's local steps")
        return Lineage(self.job, self.number)


class KeptSteps:
    """The newest healthy local step, and the newest that has an optimizer. Every rank keeps the same account.

    A host has memory for two steps of its own. So while an upload reads an older one, the next step has to take the
    place of the newest. Nothing is then without a fallback:

        until the next is committed   the newest is whole in its copies, which outlive the processes
        until the next is copied      it is whole on its own hosts, and its copies overwrite those of the newest
        throughout                    the uploaded step is kept with its copies, which outlive any one host

    If the next one fails or diverges, the uploaded step stays even after its upload, which may have failed too.
    Keeping the newest step safe from the loss of a host as well would take a fifth share of memory.

    The training thread calls `begin`, then for each save `admit`, `next_step`, `make_room_for` and `keep`, and in the
    end `close_record`. Only rank 0, which has the committer, touches the root.

    Attributes:
        has_begun: Until then, the local folder holds only the steps of earlier jobs.
    """

    def __init__(self, committer: Committer | None, place: str) -> None:
        self.has_begun = False
        self._committer, self._place = committer, place
        self._steps: tuple[KeptStep, ...] = ()  # newest first
        self._uploading: KeptStep | None = None  # some rank may still be sending it to the root
        self._saves = 0
        self._refusal: Exception | None = None  # why the root has not admitted the local steps

    @property
    def attempts(self) -> set[str]:
        return {step.attempt for step in self._all}

    @property
    def _all(self) -> list[KeptStep]:
        return [step for step in (*self._steps, self._uploading) if step]

    @property
    def has_newest_made_way(self) -> bool:
        return bool(self._steps) and self._steps[0].has_made_way

    def begin(self, resumed: Summary | None) -> None:
        """Start the account anew, with the local step that was `resumed`."""
        if self._committer:
            with self._committer.turn:
                self._committer.run.begin_local_steps(self._place, resumed)
        steps = (KeptStep(resumed.attempt, 0, resumed.has_optimizer),) if resumed else ()
        self._steps, self._uploading, self._saves, self.has_begun = steps, None, 0, True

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
        step = KeptStep(attempt, self._saves, has_optimizer, is_uploaded=is_uploaded)
        if is_uploaded:  # such a save has waited for the last upload
            self.end_upload()
        recorder = self._committer.run.local if self._committer else None
        if recorder is None:
            return step
        if is_uploaded:
            recorder.next_upload = attempt, step.number
        if recorder.is_in_force:
            return step._replace(job=recorder.record.job)
        return step._replace(refusal=self._refusal)

    def make_room_for(self, step: KeptStep) -> set[str]:
        """Return the saves whose parts may not be overwritten by those of this step, nor by its copies."""
        if self._uploading and self._uploading.attempt != (newest := self._steps[0]).attempt:
            loses_optimizer = newest.has_optimizer and not (step.has_optimizer and self._uploading.has_optimizer)
            if newest.is_copied and not loses_optimizer:
                self._steps = newest._replace(has_made_way=True), *self._steps[1:]
                return self.attempts - {newest.attempt}
            self.end_upload()  # the newest stays, so it is the fallback, and the step takes more memory
        return self.attempts

    def end_upload(self) -> None:
        """Stop keeping the uploaded step, unless no other would outlive a host. Parts that are being read are safe."""
        if not any(step.has_made_way for step in self._steps):
            self._uploading = None

    def keep(self, step: KeptStep) -> None:
        """Note that a healthy step is whole. Unless it has an optimizer, the last one that has stays too."""
        self._steps = step, *(older for older in self._steps if older.has_optimizer and not step.has_optimizer)
        if step.is_uploaded and step.is_copied:
            self.end_upload()
            self._uploading = self._uploading or step

    def close_record(self) -> list[str]:
        """On rank 0, return the saves that have something which the root lacks. With none, remove the record."""
        assert self._committer
        recorder = self._committer.run.local
        if recorder is None:
            return []
        self.end_upload()
        record = recorder.record
        wanted = [
            step.attempt
            for step in self._all
            if step.attempt != record.head.attempt
            and record.is_worth_keeping(step.number, has_optimizer=step.has_optimizer)
        ]
        if not wanted:
            with self._committer.turn, suppress(CheckpointError):
                recorder.remove()
        return wanted
