"""The main entry point."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mindformers_ckpt.arguments import as_list
from mindformers_ckpt.convert.recorded import rules_note
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.engine.collector import collector_paused
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.load.resume import resume_from
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.lifetime import Safeguard
from mindformers_ckpt.engine.save.saver import Saver
from mindformers_ckpt.engine.save.settings import DEFAULT_TIMEOUT, SaveRequest, SaveSettings
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import CheckpointError
from mindformers_ckpt.formats.paths import PathLike, as_path
from mindformers_ckpt.interrupts import holding_signals
from mindformers_ckpt.root.retention import KeepLast, KeepPolicy
from mindformers_ckpt.runtimes.adapter import StateAdapter
from mindformers_ckpt.runtimes.fence import OptimizerFence
from mindformers_ckpt.runtimes.loading import attach_notes, make_loader
from mindformers_ckpt.runtimes.mindspore.group import can_meet, world
from mindformers_ckpt.store.filesystem import LOCAL, FileSystem


class Checkpointer:
    """Saves to one root and resumes from it. Owns the plan, the host buffers and the writer.

    Construction proves that every rank can write to the root, and locks it against other jobs.
    Every rank makes the same calls in the same order; an error on one is raised on all.
    `docs/api.md` describes the options.
    """

    # Those that `save_checkpoint` opened. One that the user opens on the same root takes over.
    implicit: ClassVar[dict[tuple[Path, int], "Checkpointer"]] = {}

    @holding_signals
    def __init__(
        self,
        root: PathLike,
        *,
        keep_last: int | None = None,
        keep: KeepPolicy | Sequence[KeepPolicy] = (),
        prefix: str | None = "checkpoint",
        remove_redundancy: bool = True,
        overlap: bool = False,
        overwrite: bool = False,
        base: PathLike | None = None,
        rules: Conversion | None = None,
        scratch: str | Sequence[str] = (),
        allow_non_finite: str | Sequence[str] = (),
        mindformers_metadata: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        group: Group | None = None,
        filesystem: FileSystem = LOCAL,
    ) -> None:
        self.group = group or world()

        def check() -> tuple[Path, Path | None, SaveSettings, StateAdapter]:
            policies = as_list("keep", keep, KeepPolicy) + ([] if keep_last is None else [KeepLast(keep_last)])
            settings = SaveSettings(
                *(policies, prefix, remove_redundancy, overlap, overwrite, mindformers_metadata, timeout),
                as_list("allow_non_finite", allow_non_finite, str),
            )
            adapter = StateAdapter(self.group.rank, as_list("scratch", scratch, str))
            adapter.notes = rules_note(checked_conversion(rules))
            return as_path(root), None if base is None else as_path(base), settings, adapter

        self.root, self._base, settings, self.adapter = together(self.group, check)
        self._fs, self._rules = filesystem, rules
        if predecessor := self.implicit.get(key := (self.root.resolve(), self.group.rank)):
            try:
                predecessor.close()
            finally:
                del self.implicit[key]
        self._base_weights = BaseWeights(filesystem, self.root, self._base, self.group, rules) if self._base else None
        self.saver = Saver(filesystem, self.root, self.group, settings, self._base_weights)
        self._fence = OptimizerFence(self.saver.fence)
        self._safeguard = Safeguard(self, self.saver)
        try:
            self.saver.open()
        except BaseException:
            self.close(after_error=True)
            raise

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(after_error=kind is not None)

    @holding_signals
    @collector_paused()
    def resume(
        self,
        stages: Any,
        optimizer: Any = None,
        *,
        extra: Mapping[str, Any] | None = None,
        global_batch_size: int | None = None,
        path: PathLike | None = None,
        **options: Any,
    ) -> LoadReport | None:
        """Load the newest intact step, on any layout. Returns None only if the root holds no checkpoint.

        `path` names another root, or one step, and must exist. `options` are the load options.
        """
        self.saver.check_open()
        self.wait()
        loader = make_loader(
            *(self._fs, self.group, self.adapter, self.root if path is None else path, stages, optimizer),
            options={"rules": self._rules, **options},
            base=self._base,
            resuming=True,
            may_be_empty=path is None,
            extra={} if extra is None else extra,
            global_batch_size=global_batch_size,
        )
        report = resume_from(loader)
        attach_notes(loader, stages)
        self.adapter.notes |= loader.notes
        if loader.continued:
            self.saver.continue_from(*loader.continued)
        if self._base_weights:
            self._base_weights.follow(loader.base)
        return report

    @holding_signals
    def save(
        self,
        step: int,
        stages: Any,
        optimizer: Any = None,
        *,
        consumed_samples: int | None = None,
        skipped_samples: int = 0,
        global_batch_size: int | None = None,
        extra: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        pin: bool = False,
        trainable_only: bool = False,
        blocking: bool = False,
        common: Mapping[str, Any] | None = None,
    ) -> SaveHandle:
        """Copy the state, and write it in the background. Waits for the last save, and raises if it failed.

        With `blocking`, write straight from the tensors, with no copy, and return once committed.
        """

        def collect() -> tuple[SaveRequest, LocalState]:
            request = SaveRequest(
                step,
                consumed_samples,
                global_batch_size,
                {} if extra is None else extra,
                metrics or {},
                common or {},
                pin,
                trainable_only,
                blocking,
                skipped_samples=skipped_samples,
            )
            return request, self._state(stages, optimizer)

        return self.saver.save(collect)

    @holding_signals
    def prepare(
        self,
        stages: Any,
        optimizer: Any = None,
        *,
        extra: Mapping[str, Any] | None = None,
        trainable_only: bool = False,
        blocking: bool = False,
    ) -> None:
        """Before training: raise what the first save would, and make that save as quick as later ones."""

        def collect() -> tuple[SaveRequest, LocalState]:
            request = SaveRequest(0, extra=extra or {}, trainable_only=trainable_only, blocking=blocking)
            return request, self._state(stages, optimizer)

        self.saver.prepare(collect)

    def fence(self) -> None:
        """With `overlap=True`, wait until weights and optimizer state may change again.

        An eager optimizer does this by itself; call it before a compiled step.
        """
        self.saver.fence()

    def failed(self) -> bool:
        """Whether the next `save` or `wait` will raise. Never blocks, and is not a collective."""
        pending = self.saver.pending
        return pending is not None and pending.failed()

    def wait(self) -> None:
        """Return once the save under way, if any, is committed, or raise."""
        if pending := self.saver.pending:
            pending.wait()

    @holding_signals
    def close(self, *, after_error: bool = False) -> None:
        """Finish the save under way, free the buffers and unlock the root.

        `after_error` uses no collective, since the other ranks may not be closing.
        """
        try:
            self.saver.close(meet=not after_error and can_meet(self.group))
        except CheckpointError:
            self._let_go()
            raise
        self._let_go()

    def _let_go(self) -> None:
        """Not after an interrupt: the save may then still be under way, and need its fence and its safeguard."""
        self._fence.remove()
        self._safeguard.dismiss()

    def _state(self, stages: Any, optimizer: Any) -> LocalState:
        state = self.adapter.state(stages, optimizer)
        if self.saver.settings.overlap:
            self._fence.guard(optimizer)
        return state
