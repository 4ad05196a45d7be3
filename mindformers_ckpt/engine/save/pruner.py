"""Removes a job's steps, after each commit and when `mfckpt prune` asks, and reports what has become of them."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

from mindformers_ckpt.engine.events import Events
from mindformers_ckpt.root.catalog import Catalog
from mindformers_ckpt.root.holds import delete_notes
from mindformers_ckpt.root.prune_requests import pending_requests, request_for
from mindformers_ckpt.root.publisher import SparedError
from mindformers_ckpt.root.retention import KeepBest, KeepPolicy
from mindformers_ckpt.root.run import Removal, Run
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import BackgroundLog, Pool


class Pruner:
    """Prunes for the committer, which holds `turn` when it calls `prune`.

    The lock's heartbeat calls `look_for_requests`. Those are served on a thread of their own, so that neither a long
    removal nor a long save lets the lock lapse. Call `close` before the root is unlocked.
    """

    def __init__(self, run: Run, turn: AbstractContextManager[bool], events: Events, log: BackgroundLog) -> None:
        self._run, self._turn, self._events, self._say = run, turn, events, log.say
        self._thread = Pool("prune")
        self._serving: Future[None] | None = None
        self._is_closed = False
        self._reported_stuck: set[Location] = set()

    def prune(self, catalog: Catalog, policies: Sequence[KeepPolicy], *, after_save: bool) -> None:
        """Remove what retention has let go of. With `after_save`, the events follow that of the save."""
        for policy in policies:
            if after_save and isinstance(policy, KeepBest) and not policy.applies_to(catalog.summaries):
                self._say(logging.WARNING, f"No step has the metric {policy.metric!r} yet, so nothing is pruned")
        self._report(self._run.prune(catalog, policies), None, after_save)

    def look_for_requests(self) -> None:
        is_idle = self._serving is None or self._serving.done()
        if is_idle and pending_requests(self._run.root) and not self._is_closed:
            self._serving = self._thread.submit(self._serve_requests)

    def close(self) -> None:
        with self._turn:  # so no request is being served, and none will be
            self._is_closed = True
        self._thread.close()

    def _serve_requests(self) -> None:
        with self._turn:
            if self._is_closed:
                return
            requests: list[Location] = []
            try:
                requests = pending_requests(self._run.root)
                removals = self._run.remove_on_request(lambda entry: request_for(entry) in requests)
                self._report(removals, "`prune` asked for it", after_save=False)
            except Exception as error:
                self._events.emit("prune_failed", reason=str(error))
                self._say(logging.WARNING, f"The steps that `mfckpt prune` asked for could not be removed: {error}")
            delete_notes(requests)

    def _report(self, removals: Sequence[Removal], reason: str | None, after_save: bool) -> None:
        for entry, error in removals:
            step, path = entry.step, entry.folder.public
            if error is None:
                nbytes = entry.summary.nbytes if entry.summary else None
                self._events.emit("pruned", after_save=after_save, step=step, path=path, nbytes=nbytes, reason=reason)
            elif not isinstance(error, SparedError):
                self._events.emit("prune_failed", after_save=after_save, step=step, path=path, reason=str(error))
                if entry.folder not in self._reported_stuck:
                    self._reported_stuck.add(entry.folder)
                    self._say(logging.WARNING, f"{entry.folder} is no longer wanted, but cannot be removed: {error}")
