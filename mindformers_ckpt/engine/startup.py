"""Decides what a trainer's job starts from: its own root, else `load_path`, else its base, else nothing."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from mindformers_ckpt.convert.wrappers import is_adapter
from mindformers_ckpt.engine.collectives import from_first_rank, together
from mindformers_ckpt.engine.deferred import Deferred
from mindformers_ckpt.engine.gc_pause import collector_paused
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.fallback import load
from mindformers_ckpt.engine.load.loader import Loaded, LoadRequest
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.save.saver import Saver
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, MismatchError, RootInUseError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.layout.dtypes import is_lossless
from mindformers_ckpt.layout.shard import Shard
from mindformers_ckpt.root.catalog import is_native, is_root, read_catalog
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.lookalikes import find_lookalike
from mindformers_ckpt.root.opening import find_step, list_existing
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import Location, locate
from mindformers_ckpt.store.urls import StorageOptions

logger = logging.getLogger("mindformers_ckpt")

_ONLY_FOR_OTHERS = (
    "Options such as load_exclude do not apply when a run resumes from its own checkpoint. To use them, give this "
    "directory as load_path, and save to another."
)


@dataclass(frozen=True, kw_only=True)
class StartOptions:
    """What a job may start from, and how that is loaded."""

    root: str | None
    load_path: str | None
    base_path: str | None
    storage_options: StorageOptions | None
    store: Store | None
    saves: bool  # only a job that saves may find no root
    auto_resume: bool
    overwrite: bool
    weights_only: bool  # for `load_path`
    trainable_only: bool
    adjustments: Mapping[str, Any]  # load options for weights from elsewhere, which would undo a run's own training
    for_every_load: Mapping[str, Any]

    def locate(self, path: str | None) -> Location:
        return locate(path or "", storage_options=self.storage_options, store=self.store)

    @property
    def path_below_root(self) -> tuple[str, ...] | None:
        """The way from the root down to `load_path`, if there is one."""
        if not self.load_path or not self.root:
            return None
        path, root = self.locate(self.load_path).resolve(), self.locate(self.root).resolve()
        return tuple(filter(None, path.key.removeprefix(root.key).split("/"))) if path.is_within(root) else None

    @property
    def loads_own_root(self) -> bool:
        return self.path_below_root == ()

    @property
    def own_step(self) -> int | None:
        """The step of the job's own root that `load_path` names, if it does."""
        parts = self.path_below_root
        return paths.any_step_of(parts[0]) if parts else None

    @property
    def continues_own_run(self) -> bool:
        return self.saves and not self.weights_only and (self.loads_own_root or self.own_step is not None)


class Target(Protocol):
    """One rank's objects that a load fills."""

    def request(
        self, path: Location, options: Mapping[str, Any], *, may_be_empty: bool, with_extra: bool
    ) -> Deferred[LoadRequest]: ...

    def note(self, loaded: Loaded) -> None: ...

    def weights(self) -> list[Shard]: ...

    def is_optional(self, stored_name: str) -> bool: ...


class Started(NamedTuple):
    report: LoadReport | None  # of what was loaded
    carries_on: bool  # whether the run goes on from that step


class Startup:
    """One job's first load. Every rank calls `load` once, on the training thread.

    A job that does not save has no `saver`, and neither locks nor creates a root.
    """

    def __init__(self, options: StartOptions, group: Group, target: Target, saver: Saver | None) -> None:
        self._options, self._group, self._target, self._saver = options, group, target, saver
        self._local = saver.local if saver else None

    def load(self) -> Started:
        options = self._options
        if options.auto_resume:
            report = self._load_run(options.root, is_own=True, is_optional=options.saves, weights_only=False)
            if report:
                if options.load_path and not options.loads_own_root:
                    self._say(f"auto_resume found {report.path}, so {options.load_path} was not loaded")
                return Started(report, carries_on=True)
        if options.load_path:
            if options.saves and not options.overwrite and options.own_step is not None:
                self._refuse_going_back(options.own_step)
            report = self._load_run(
                options.load_path,
                is_own=options.continues_own_run,
                is_optional=options.saves and options.loads_own_root,
                weights_only=options.weights_only,
            )
            if report:
                return Started(report, carries_on=not options.weights_only)
        if options.auto_resume or options.load_path:
            self._say(f"{options.root} holds no checkpoint: starting fresh")
        return Started(self._load_base() if options.base_path else None, carries_on=False)

    def _say(self, message: str) -> None:
        if self._group.rank == 0:
            logger.info(message)

    def _refuse_going_back(self, step: int) -> None:
        """A job that is queued again would go back each time, and retention would then remove the later work."""
        together(self._group, lambda: None if self._group.rank else self._refuse_going_back_in_root(step))
        later = self._local.survey(needs_optimizer=True).step_beyond_root if self._local else None
        if later is not None:
            raise RootInUseError(
                f"load_path names step {step}, but the run has gone on to step {later} in local_path. To carry "
                "on, make load_path equal to save_path. To go back, set overwrite=True."
            )

    def _refuse_going_back_in_root(self, step: int) -> None:
        catalog = read_catalog(self._options.locate(self._options.root))
        name = (self._options.path_below_root or ("",))[0]
        named = next((entry for entry in catalog.all_entries if entry.folder.name == name), None)
        latest = run_history(catalog).head
        if named is None or latest is None:
            return
        if named.is_kept_aside and named.lineage and latest.lineage:
            if latest.lineage.descends_from(named.lineage):
                raise RootInUseError(
                    f"load_path names {name}, but the run in {catalog.root} has gone on from there to step "
                    f"{latest.step}. To carry on, make load_path equal to save_path. To go back, set overwrite=True."
                )
            return  # the tracker cannot name such a step, so this is the way to go back to it
        if latest.step > step or latest.sequence > named.sequence:
            raise RootInUseError(
                f"load_path names step {step}, but the run in {catalog.root} has gone on to step {latest.step}. To "
                f"carry on, make load_path equal to save_path. To go back, first run `mfckpt rollback {catalog.root} "
                f"{step}`, or set overwrite=True."
            )

    def _load_run(self, given: str | None, *, is_own: bool, is_optional: bool, weights_only: bool) -> LoadReport | None:
        path = self._options.locate(given)
        is_empty = is_optional and not from_first_rank(self._group, partial(self._may_hold_a_run, path), bool)
        if is_empty and not (self._local and self._local.survey().has_work):
            return None
        choices = {"weights_only": weights_only, **({} if is_own else self._options.adjustments)}
        if not from_first_rank(self._group, partial(_is_foreign_adapter, path), bool):
            return self._resume_own(path, is_optional) if is_own else self._resume(path, is_optional, choices)
        if not self._options.base_path:
            raise InvalidArgumentError(f"{path} holds only an adapter; set base_load_path to the weights under it")
        in_base = set(self._load_base().loaded)
        report = self._resume(path, is_optional, choices | {"strict": False})
        if report and choices.get("strict", True):
            together(self._group, partial(self._refuse_misfit, report, lambda shard: shard.name in in_base))
        return report

    def _resume_own(self, path: Location, is_optional: bool) -> LoadReport | None:
        """Load exactly what was saved. Only the frozen weights, which come from the base again, may need their cast."""
        cast = self._options.adjustments["cast"] and self._options.trainable_only
        try:
            report = self._resume(path, is_optional, {"cast": cast})
        except MismatchError as error:
            raise MismatchError(f"{str(error).rstrip('.')}. {_ONLY_FOR_OTHERS}") from error.__cause__
        if report and cast:
            together(self._group, partial(self._refuse_cast_of_trained, report, path))
        return report

    def _load_base(self) -> LoadReport:
        options = self._options
        choices = {**options.adjustments, "weights_only": True, "strict": False}
        report = self._resume(options.locate(options.base_path), False, choices)
        assert report is not None
        if options.adjustments["strict"]:
            together(self._group, partial(self._refuse_misfit, report, _is_new_adapter))
        return report

    def _resume(self, path: Location, is_optional: bool, choices: Mapping[str, Any]) -> LoadReport | None:
        options, with_extra = {**self._options.for_every_load, **choices}, not choices.get("weights_only")
        if self._saver:
            self._saver.wait_before_load()
        with collector_paused():
            request = self._target.request(path, options, may_be_empty=is_optional, with_extra=with_extra)
            if self._saver:
                loaded = self._saver.resume(request, None if is_optional else path)
            else:
                loaded = load(self._group, request)
        if loaded is None:
            return None
        self._target.note(loaded)
        return loaded.report

    def _may_hold_a_run(self, root: Location) -> bool:
        """The weights that the run starts from may lie in its own folder, and are then not its steps."""
        starts = [self._options.locate(given) for given in (self._options.load_path, self._options.base_path) if given]
        return root.exists() and (is_root(list_existing(root)) or find_lookalike(root, starts) is not None)

    def _refuse_cast_of_trained(self, report: LoadReport, path: Location) -> None:
        changed = {name for name, dtypes in report.cast.items() if not is_lossless(*dtypes)}
        if trained := [shard.name for shard in self._target.weights() if shard.trainable and shard.name in changed]:
            raise MismatchError(f"{some_of(trained)} has another dtype in {path}. {_ONLY_FOR_OTHERS}")

    def _refuse_misfit(self, report: LoadReport, may_lack: Callable[[Shard], bool]) -> None:
        """Refuse what a strict load would, for one of two checkpoints that make up the model together."""
        missing, advice = set(report.missing), "(see load_rename, load_exclude and load_strict)"
        if gaps := [shard.name for shard in self._target.weights() if shard.name in missing and not may_lack(shard)]:
            raise MismatchError(f"{report.path} lacks the weights {some_of(gaps)} {advice}")
        if surplus := [name for name in report.unexpected if not self._target.is_optional(name)]:
            raise MismatchError(f"no rank has a place for {some_of(surplus)} of {report.path} {advice}")


def _is_new_adapter(shard: Shard) -> bool:
    return shard.trainable and is_adapter(shard.name)


def _is_foreign_adapter(path: Location) -> bool:
    """MindFormers' own adapters record no base that could be checked, so the loader does not follow them."""
    try:
        listing = list_existing(find_step(path))
    except CheckpointError:
        return False  # the load will fall back, or explain
    return paths.ADAPTER_CONFIG in listing and not is_native(listing)
