"""A rank's part in a save once it is agreed: writing its files, awaiting the commit, and reporting the end."""

import logging
import time
from typing import NamedTuple

from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.link import Link
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.protocol import Follower, Outcome
from mindformers_ckpt.engine.save.rank_files import Payload, RankFiles
from mindformers_ckpt.formats.native.manifest import Progress
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import BackgroundLog


class StepWriter(NamedTuple):
    """Writes one rank's share of each step in a root. Only rank 0 has a committer."""

    root: Location
    rank: int
    committer: Committer | None
    base: BaseWeights | None
    background_log: BackgroundLog
    link: Link

    def write(self, save: AgreedSave, handle: SaveHandle, started: float, payload: Payload | Exception) -> None:
        """Carry the save out to its end, unless that has been done. An error as the payload makes it fail."""
        if handle.done():
            return
        request, settings = save.request, save.settings
        attempt = Attempt(self.root, save.attempt_id, settings.timeout, self.link)
        own = RankFiles(
            *(attempt, self.rank, settings.prefix, save.plan, payload),
            *(save.extra, save.random_state, {**request.metrics}),
        )
        own.complete_payload()
        try:
            if self.committer:
                outcome = self.committer.lead(own, self.progress(save), request.common, settings)
            else:
                outcome = Follower(own, settings.timeout).run()
        except Exception as error:
            own.cause, outcome = error, Outcome(f"{type(error).__name__}: {error}", silence=True, rank=self.rank)
        seconds = time.perf_counter() - started
        handle.cause, handle.was_interrupted = own.cause, isinstance(own.cause, InterruptedError)
        if request.blocking:
            handle.stall_seconds = seconds
        if not outcome.failure:
            handle.commit_seconds, handle.nbytes = seconds, outcome.nbytes
            handle.path, handle.divergence = (self.root / outcome.folder).public, outcome.divergence
        try:
            if self.committer:
                self.committer.report(handle, outcome)
            self._log_end(handle, outcome)
        finally:
            handle.outcome.set_result(outcome)

    def progress(self, save: AgreedSave) -> Progress:
        request = save.request
        base = self.base.record if self.base and request.trainable_only else None
        position = request.step, request.consumed_samples, request.global_batch_size
        return Progress(*position, {}, request.pin, base, save.runtime, request.skipped_samples)

    def _log_end(self, handle: SaveHandle, outcome: Outcome) -> None:
        if outcome.failure:
            self.background_log.say(logging.ERROR, f"Saving step {handle.step} failed: {outcome.failure}")
        elif self.rank == 0 and handle.commit_seconds:
            megabytes, seconds = outcome.nbytes / 1e6, handle.commit_seconds
            self.background_log.say(
                logging.INFO,
                f"Saved step {handle.step} to {handle.path}: stall {handle.stall_seconds:.3f} s, committed after "
                f"{seconds:.3f} s, {megabytes:.1f} MB at {megabytes / seconds:.1f} MB/s",
            )
            if outcome.divergence:
                self.background_log.say(
                    logging.ERROR,
                    f"THE RUN HAS DIVERGED: in step {handle.step}, {outcome.divergence}. {handle.path} is marked, "
                    "and displaces no healthy step. A resume passes over it.",
                )
