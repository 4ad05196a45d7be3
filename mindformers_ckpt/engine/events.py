"""Telling the user's hooks and files what has happened to a root. Nothing here can fail or hold up a save."""

import inspect
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, StorageError
from mindformers_ckpt.root.catalog import Entry
from mindformers_ckpt.root.holding import Hold, await_safety
from mindformers_ckpt.store.location import Location, PathLike, PublicPath
from mindformers_ckpt.store.metric_files import MetricFiles
from mindformers_ckpt.threads import Pool

logger = logging.getLogger("mindformers_ckpt")

EventKind = Literal[
    "saved", "save_failed", "resumed", "fallback", "resume_failed", "pruned", "prune_failed", "hook_failed"
]


class Event(Struct, frozen=True, kw_only=True):
    """Something that has happened to a job's checkpoints, as hooks get it. A field that does not apply is None.

    | `kind` | Meaning | Further fields |
    |---|---|---|
    | `saved` | There was a commit. | `path`, `tier`, `nbytes`, `metrics`, `divergence` and the seconds |
    | `save_failed` | A save was refused, or did not commit. | `reason`, `rank` |
    | `resumed` | `resume` loaded a checkpoint. | `path`, `tier` |
    | `fallback` | It had to pass over newer ones. | `path`, `tier`, `reason` |
    | `resume_failed` | `resume` raised. | `reason`, `rank` |
    | `pruned` | The job removed a checkpoint. | `path`, `nbytes` |
    | `prune_failed` | It could not remove one. | `path`, `reason` |
    | `hook_failed` | A hook raised. | `reason` |

    Attributes:
        kind: What happened.
        time: When it happened, in Unix time.
        root: The job's checkpoint directory.
        step: The checkpoint's step.
        path: The checkpoint's folder. An `on_commit` hook gets None if it has been pruned before the hook's turn.
        tier: Where the checkpoint was saved or found: "root", "local" or "peer".
        reason: Why something failed, or what a fallback passed over.
        rank: The lowest rank that is known to be at fault.
        nbytes: The size of the checkpoint's tensor files.
        stall_seconds: How long training had waited for the save by the time that it was committed.
        commit_seconds: The time from the call of `save` to the commit.
        metrics: Those of a checkpoint that was saved to the directory. None means a value that is not finite.
        divergence: What is not finite in the checkpoint, or None if it is healthy.

    Example:
        >>> events = []
        >>> with Checkpointer("ckpt", on_event=events.append) as ckpt:
        ...     handle = ckpt.save(100, stages, optimizer, metrics={"loss": 2.5})
        >>> events[0].kind, events[0].step, events[0].metrics
        ('saved', 100, {'loss': 2.5})
    """

    kind: EventKind
    time: float
    root: PublicPath
    step: int | None = None
    path: PublicPath | None = None
    tier: str | None = None
    reason: str | None = None
    rank: int | None = None
    nbytes: int | None = None
    stall_seconds: float | None = None
    commit_seconds: float | None = None
    metrics: dict[str, float | None] | None = None
    divergence: str | None = None


Hook = Callable[[Event], object]


class Listeners(NamedTuple):
    """Who is told of events."""

    on_commit: Sequence[Hook] = ()
    on_event: Sequence[Hook] = ()
    jsonl_path: PathLike | None = None
    tensorboard_dir: PathLike | None = None


def checked_hooks(name: str, given: Any) -> list[Hook]:
    """A hook that could never run is refused at the start, since its failure would later only be logged."""
    hooks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for hook in hooks:
        is_lazy = any(test(hook) for test in (inspect.iscoroutinefunction, inspect.isgeneratorfunction))
        try:
            with suppress(ValueError):  # some built-in functions have no signature
                inspect.signature(hook).bind("event")
        except TypeError:
            is_lazy = True
        if is_lazy:
            raise InvalidArgumentError(f"{name} takes plain functions of one argument, the Event, and not {hook!r}")
    return hooks


class Events:
    """The files and the two kinds of hook have a thread each, so that a slow hook delays only those of its kind."""

    def __init__(self, root: Location, listeners: Listeners) -> None:
        self._root, self._listeners = root.public, listeners
        self._files = MetricFiles(listeners.jsonl_path, listeners.tensorboard_dir)
        self._committing, self._telling, self._writing = Pool("on-commit"), Pool("on-event"), Pool("events")
        self._after_save: list[Event] = []

    def open(self) -> None:
        self._files.open()

    def emit(self, kind: EventKind, *, after_save: bool = False, **fields: Any) -> None:
        """With `after_save`, the event follows that of the save to the root which is ending."""
        (self._after_save.append if after_save else self._send)(self._event(kind, fields))

    def emit_failure(self, kind: EventKind, error: CheckpointError, step: int | None = None) -> None:
        self.emit(kind, step=error.step if step is None else step, reason=str(error), rank=error.rank)

    def emit_resume(self, report: LoadReport) -> None:
        self.emit(
            "fallback" if report.skipped else "resumed",
            step=report.saved_step,
            path=report.path,
            tier=report.tier,
            divergence=report.divergence,
            reason="; ".join(report.skipped.values()) or None,
        )

    def emit_commit(self, entry: Entry, **fields: Any) -> None:
        """A step has been saved to the root."""
        metrics = dict(entry.summary.progress.metrics) if entry.summary else None
        self._send(event := self._event("saved", {**fields, "metrics": metrics}))
        while self._after_save:
            self._send(self._after_save.pop(0))
        if self._listeners.on_commit and not entry.divergence:  # or a hook might publish weights that are not finite
            _submit(self._committing, partial(self._run_on_commit, entry, event))

    def close(self, patience: float) -> None:
        """Wait for the hooks that are still due, since the last step's may be what the job was run for."""
        for pool, hooks in ((self._committing, self._listeners.on_commit), (self._telling, self._listeners.on_event)):
            ended: list[None] = []
            if hooks:
                _submit(pool, partial(ended.append, None))
            pool.close(min(patience, 1e9))
            if hooks and not ended:
                logger.warning("A hook is still running after %g s, and is no longer waited for", patience)
        self._committing, self._telling = Pool("on-commit"), Pool("on-event")
        self._writing.close()
        self._files.close()

    def _event(self, kind: EventKind, fields: dict[str, Any]) -> Event:
        return Event(kind=kind, time=time.time(), root=self._root, **fields)

    def _send(self, event: Event) -> None:
        self._write(event)
        for hook in self._listeners.on_event:
            _submit(self._telling, partial(self._call, hook, event, self._write))  # or it would fail for ever

    def _write(self, event: Event) -> None:
        if self._files.jsonl or self._files.board_folder:
            line = {name: value for name, value in asdict(event).items() if value is not None}
            _submit(self._writing, partial(self._files.record, line, event.step or 0, _scalars(event)))

    def _run_on_commit(self, entry: Entry, event: Event) -> None:
        """Only the step in hand is held, so hooks that fall behind cannot fill the disk."""
        hold = Hold(entry)
        try:
            with suppress(StorageError):  # on a full disk, the hooks still run
                hold.take()
            try:
                event = replace(event, path=await_safety(entry).folder.public)
            except CheckpointError as error:
                logger.warning("on_commit gets no path, as its turn has come too late: %s", error)
                event = replace(event, path=None)
            for hook in self._listeners.on_commit:
                self._call(hook, event, self._send)
        finally:
            hold.release()

    def _call(self, hook: Hook, event: Event, report: Callable[[Event], None]) -> None:
        try:
            hook(event)
        except BaseException as error:
            name = getattr(hook, "__qualname__", type(hook).__name__)
            reason = f"the hook {name} raised {error!r}"
            logger.exception("Training carries on, but for step %s %s", event.step, reason)
            report(self._event("hook_failed", {"step": event.step, "path": event.path, "reason": reason}))


def _submit(pool: Pool, job: Callable[[], None]) -> None:
    """The job gets a context of its own, so that a hook which reads a checkpoint does not borrow a save's threads."""
    Context().run(pool.submit, job)


def _scalars(event: Event) -> dict[str, float]:
    prefix = "checkpoint/local_" if event.tier == "local" and event.kind.startswith("save") else "checkpoint/"
    scalars = {event.kind: 1, "stall_seconds": event.stall_seconds, "commit_seconds": event.commit_seconds}
    if event.kind == "saved":
        scalars |= {"nbytes": event.nbytes, "diverged": float(event.divergence is not None)}
    return {prefix + name: value for name, value in scalars.items() if value is not None}
