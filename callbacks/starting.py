"""What a run starts from: its own root, else `load_path`, else `base_load_path`, else nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.config.callback_options import CheckpointOptions
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.loader import Loader, LoadRequest
from mindformers_ckpt.engine.meeting import from_first_rank, together
from mindformers_ckpt.engine.options import load_options
from mindformers_ckpt.engine.report import LoadReport
from mindformers_ckpt.engine.resume import resume_from
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, MismatchError, some_of
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.runtime.adapter import StateAdapter
from mindformers_ckpt.storage import paths
from mindformers_ckpt.storage.catalog import is_native
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.opening import find_step, list_existing


def loads_own_root(options: CheckpointOptions) -> bool:
    if not options.load_path or not options.save_path:
        return False
    return paths.as_path(options.load_path).resolve() == paths.as_path(options.save_path).resolve()


@dataclass
class Start:
    options: CheckpointOptions
    checkpointer: Checkpointer | None  # None if saving is off: then no root is locked or created
    group: Group
    fs: FileSystem
    stages: list[Any]
    optimizer: Any
    extra: Mapping[str, Any]
    rules: Conversion | None
    global_batch_size: int | None
    configured_names: tuple[str, ...]

    def load(self) -> tuple[LoadReport | None, bool]:
        """What was loaded, and whether the run carries on from its step."""
        options, is_own_root = self.options, loads_own_root(self.options)
        if options.auto_resume and (report := self._load_run(options.save_path, weights_only=False, is_optional=True)):
            return report, True
        weights_only = options.no_load_optim
        if options.load_path and (report := self._load_run(options.load_path, weights_only, is_optional=is_own_root)):
            return report, not weights_only
        return self._load_base() if options.base_load_path else None, False

    def _load_run(self, given: str | None, weights_only: bool, *, is_optional: bool) -> LoadReport | None:
        path = paths.as_path(given or "")
        if is_optional and not from_first_rank(self.group, lambda: self.fs.exists(path), bool):
            return None
        if not from_first_rank(self.group, lambda: self._is_foreign_adapter(path), bool):
            return self._resume(path, is_optional, weights_only=weights_only)
        if not self.options.base_load_path:
            raise InvalidArgumentError(f"{path} holds only an adapter; set base_load_path to the weights under it")
        base = self._load_base()
        report = self._resume(path, is_optional, weights_only=weights_only, strict=False)
        self._refuse_gaps(path, set(report.missing if report else ()).difference(base.loaded), frozen_only=False)
        return report

    def _load_base(self) -> LoadReport:
        """Adapters are new, so only frozen weights have to be in the base."""
        path = paths.as_path(self.options.base_load_path or "")
        report = self._resume(path, False, weights_only=True, strict=False)
        assert report is not None
        self._refuse_gaps(path, set(report.missing), frozen_only=True)
        return report

    def _resume(self, path: Path, is_optional: bool, **choices: bool) -> LoadReport | None:
        options = self.options
        chosen: dict[str, Any] = {
            "strict": options.load_strict,
            "cast": options.load_cast,
            "balanced": options.load_balanced,
            "exclude": [*options.load_exclude, *self.configured_names],
            "rename": options.load_rename or None,
            "rules": self.rules,
            **choices,
        }
        shared: dict[str, Any] = {"extra": self.extra, "global_batch_size": self.global_batch_size}
        if self.checkpointer:
            where = None if is_optional else path
            return self.checkpointer.resume(self.stages, self.optimizer, path=where, **shared, **chosen)

        def collect() -> LoadRequest:
            state = self._adapter().state(self.stages, self.optimizer, for_load=True)
            base = paths.as_path(options.base_load_path) if options.base_load_path else None
            return LoadRequest(
                path, state, load_options(chosen), base, resuming=True, may_be_empty=is_optional, **shared
            )

        return resume_from(Loader(self.fs, self.group, collect))

    def _is_foreign_adapter(self, path: Path) -> bool:
        """MindFormers' own adapters record no base that could be checked, so the loader does not follow them."""
        try:
            listing = list_existing(self.fs, find_step(self.fs, path))
        except CheckpointError:
            return False  # the load will fall back, or explain
        return paths.ADAPTER_CONFIG in listing and not is_native(listing)

    def _refuse_gaps(self, path: Path, missing: set[str], *, frozen_only: bool) -> None:
        def check() -> None:
            shards = self._adapter().state(self.stages, self.optimizer, for_load=True).shards
            gaps = [s for s in shards if s.name in missing and not s.scratch and not s.buffer and s.role == MODEL]
            if self.options.load_strict and (names := [s.name for s in gaps if not (frozen_only and s.trainable)]):
                raise MismatchError(f"{path} lacks the weights {some_of(names)} (see load_exclude and load_strict)")

        together(self.group, check)

    def _adapter(self) -> StateAdapter:
        return StateAdapter(self.group.rank, self.options.scratch)
