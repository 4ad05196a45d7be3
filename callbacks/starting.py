"""What a run starts from: its own root, else `load_path`, else `base_load_path`, else nothing."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.config.callback_options import CheckpointOptions
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.wrappers import is_adapter
from mindformers_ckpt.engine.collectives import from_first_rank, together
from mindformers_ckpt.engine.group import Group, job_ranks_of
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, MismatchError, RootInUseError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.layout.dtypes import is_lossless
from mindformers_ckpt.layout.shard import MODEL, Shard
from mindformers_ckpt.loading import load_into
from mindformers_ckpt.root.catalog import is_native, is_root, read_catalog
from mindformers_ckpt.root.lookalikes import find_lookalike
from mindformers_ckpt.root.opening import find_step, list_existing
from mindformers_ckpt.runtimes.conventions import CONVENTIONS
from mindformers_ckpt.runtimes.state_builder import StateBuilder
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import Location, locate

logger = logging.getLogger("mindformers_ckpt")

_ONLY_FOR_OTHERS = (
    "Load options do not apply to a run's own steps; to use them, make this folder the load_path of another save_path."
)


def loads_own_root(options: CheckpointOptions) -> bool:
    return _below_own_root(options) == ()


def check_start(options: CheckpointOptions) -> None:
    """Refuse at once what would go wrong only at a restart."""
    if not options.enable_save:
        return
    if loads_own_root(options) and options.no_save_optim and not (options.no_load_optim and options.overwrite):
        raise InvalidArgumentError(
            "a load_path equal to save_path resumes the run, which needs the optimizer's state that no_save_optim "
            "leaves out; remove one of the two"
        )
    is_adjusted = options.load_exclude or options.load_rename or options.load_cast or not options.load_strict
    if is_adjusted and _continues_own_run(options) and not options.base_load_path:
        raise InvalidArgumentError(
            "load_exclude, load_rename, load_cast and load_strict=False would be applied again at each restart, as "
            "load_path is in save_path. Save to another folder, with auto_resume=True"
        )


def _below_own_root(options: CheckpointOptions) -> tuple[str, ...] | None:
    """The way from `save_path` down to `load_path`, if there is one."""
    if not options.load_path or not options.save_path:
        return None
    path, root = (
        locate(given, storage_options=options.storage_options).resolve()
        for given in (options.load_path, options.save_path)
    )
    return tuple(filter(None, path.key.removeprefix(root.key).split("/"))) if path.is_within(root) else None


def _own_step(options: CheckpointOptions) -> int | None:
    parts = _below_own_root(options)
    return paths.any_step_of(parts[0]) if parts else None


def _continues_own_run(options: CheckpointOptions) -> bool:
    is_in_root = loads_own_root(options) or _own_step(options) is not None
    return options.enable_save and is_in_root and not options.no_load_optim


@dataclass
class Start:
    options: CheckpointOptions
    checkpointer: Checkpointer | None  # None if saving is off: then no root is locked or created
    group: Group
    store: Store | None
    stages: list[Any]
    optimizer: Any
    extra: Mapping[str, Any]
    rules: Conversion
    global_batch_size: int | None
    lora_config: Mapping[str, Any]

    def load(self) -> tuple[LoadReport | None, bool]:
        """What was loaded, and whether the run carries on from its step. Only a job that saves may find no root."""
        options, saves = self.options, self.options.enable_save
        if options.auto_resume and (report := self._load_run(options.save_path, is_own=True, is_optional=saves)):
            if options.load_path and not loads_own_root(options):
                self._say(f"auto_resume found {report.path}, so {options.load_path} was not loaded")
            return report, True
        if options.load_path:
            if saves and not options.overwrite and (step := _own_step(options)) is not None:
                together(self.group, lambda: None if self.group.rank else self._refuse_going_back(step))
                tier = self.checkpointer.tier if self.checkpointer else None
                if tier and (later := tier.step_beyond_root()) is not None:
                    raise RootInUseError(
                        f"load_path names step {step}, but the run has gone on to step {later} in local_path. To carry "
                        "on, make load_path equal to save_path. To go back, set overwrite=True."
                    )
            if report := self._load_run(
                options.load_path,
                is_own=_continues_own_run(options),
                is_optional=saves and loads_own_root(options),
                weights_only=options.no_load_optim,
            ):
                return report, not options.no_load_optim
        if options.auto_resume or options.load_path:
            self._say(f"{options.save_path} holds no checkpoint: starting fresh")
        return self._load_base() if options.base_load_path else None, False

    def _locate(self, path: str | None) -> Location:
        return locate(path or "", storage_options=self.options.storage_options, store=self.store)

    def _say(self, message: str) -> None:
        if self.group.rank == 0:
            logger.info(message)

    def _refuse_going_back(self, step: int) -> None:
        """A job that is queued again would go back each time, and retention would then remove the later work."""
        catalog = read_catalog(self._locate(self.options.save_path))
        name = (_below_own_root(self.options) or ("",))[0]
        named = next((entry for entry in catalog.all_entries if entry.folder.name == name), None)
        latest = next(iter(catalog.resume_order()), None)
        if named and named.is_kept_aside and named.summary and latest and latest.summary:
            if latest.summary.lineage.descends_from(named.summary.lineage):
                raise RootInUseError(
                    f"load_path names {name}, but the run in {catalog.root} has gone on from there to step "
                    f"{latest.step}. To carry on, make load_path equal to save_path. To go back, set overwrite=True."
                )
            return  # the tracker cannot name such a step, so this is the way to go back to it
        if named and latest and (latest.step > step or latest.sequence > named.sequence):
            raise RootInUseError(
                f"load_path names step {step}, but the run in {catalog.root} has gone on to step {latest.step}. To "
                f"carry on, make load_path equal to save_path. To go back, first run `mfckpt rollback {catalog.root} "
                f"{step}`, or set overwrite=True."
            )

    def _load_run(
        self, given: str | None, *, is_own: bool, is_optional: bool, weights_only: bool = False
    ) -> LoadReport | None:
        path = self._locate(given)
        if is_optional and not from_first_rank(self.group, lambda: self._may_hold_a_run(path), bool):
            tier = self.checkpointer.tier if self.checkpointer else None
            if not (tier and tier.has_local_steps()):
                return None
        choices = {"weights_only": weights_only} | ({} if is_own else self._adjustments())
        if not from_first_rank(self.group, lambda: self._is_foreign_adapter(path), bool):
            return self._resume_own(path, is_optional) if is_own else self._resume(path, is_optional, choices)
        if not self.options.base_load_path:
            raise InvalidArgumentError(f"{path} holds only an adapter; set base_load_path to the weights under it")
        in_base = set(self._load_base().loaded)
        report = self._resume(path, is_optional, choices | {"strict": False})
        if report and choices.get("strict", True):
            self._refuse_misfit(report, may_lack=lambda shard: shard.name in in_base)
        return report

    def _resume_own(self, path: Location, is_optional: bool) -> LoadReport | None:
        """Exactly as saved. Only the frozen weights, which come from the base again, may need their cast."""
        cast = self.options.load_cast and self.options.save_trainable_only
        try:
            report = self._resume(path, is_optional, {"cast": cast})
        except MismatchError as error:
            raise MismatchError(f"{str(error).rstrip('.')}. {_ONLY_FOR_OTHERS}") from error.__cause__

        def check(casts: Mapping[str, tuple[str, str]]) -> None:
            changed = {name for name, dtypes in casts.items() if not is_lossless(*dtypes)}
            if trained := [shard.name for shard in self._weights() if shard.trainable and shard.name in changed]:
                raise MismatchError(f"{some_of(trained)} has another dtype in {path}. {_ONLY_FOR_OTHERS}")

        if report and cast:
            together(self.group, lambda: check(report.cast))
        return report

    def _load_base(self) -> LoadReport:
        path = self._locate(self.options.base_load_path)
        report = self._resume(path, False, self._adjustments() | {"weights_only": True, "strict": False})
        assert report is not None
        if self.options.load_strict:
            self._refuse_misfit(report, may_lack=lambda shard: shard.trainable and is_adapter(shard.name))
        return report

    def _adjustments(self) -> dict[str, Any]:
        """For weights that come from elsewhere. On the run's own steps, they would undo its training."""
        options = self.options
        return {
            "strict": options.load_strict,
            "cast": options.load_cast,
            "exclude": options.load_exclude,
            "rename": options.load_rename or None,
        }

    def _resume(self, path: Location, is_optional: bool, choices: dict[str, Any]) -> LoadReport | None:
        options = self.options
        chosen = {"balanced": options.load_balanced, "rules": self.rules, **choices}
        chosen["differing_copies"] = options.differing_copies
        shared: dict[str, Any] = {
            "extra": {} if choices.get("weights_only") else self.extra,
            "global_batch_size": self.global_batch_size,
        }
        builder = self.checkpointer.builder if self.checkpointer else self._builder()
        builder.lora_config = self.lora_config
        if self.checkpointer:
            where = None if is_optional else path
            report = self.checkpointer.resume(self.stages, self.optimizer, path=where, **shared, **chosen)
        else:
            shared |= {"base": options.base_load_path or None, "resuming": True}
            chosen["threads"] = options.threads
            job = self.group, builder, path, self.stages, self.optimizer
            report = loaded.report if (loaded := load_into(*job, chosen, **shared)) else None
        return report

    def _may_hold_a_run(self, root: Location) -> bool:
        """The weights that the run starts from may lie in its own folder, and are then not its steps."""
        starts = [self._locate(given) for given in (self.options.load_path, self.options.base_load_path) if given]
        return root.exists() and (is_root(list_existing(root)) or find_lookalike(root, starts) is not None)

    def _is_foreign_adapter(self, path: Location) -> bool:
        """MindFormers' own adapters record no base that could be checked, so the loader does not follow them."""
        try:
            listing = list_existing(find_step(path))
        except CheckpointError:
            return False  # the load will fall back, or explain
        return paths.ADAPTER_CONFIG in listing and not is_native(listing)

    def _refuse_misfit(self, report: LoadReport, may_lack: Callable[[Shard], bool]) -> None:
        """What a strict load would refuse, for one of two checkpoints that make up the model together."""

        def check() -> None:
            missing, advice = set(report.missing), "(see load_rename, load_exclude and load_strict)"
            if gaps := [shard.name for shard in self._weights() if shard.name in missing and not may_lack(shard)]:
                raise MismatchError(f"{report.path} lacks the weights {some_of(gaps)} {advice}")
            if surplus := [name for name in report.unexpected if not CONVENTIONS.is_optional(name)]:
                raise MismatchError(f"no rank has a place for {some_of(surplus)} of {report.path} {advice}")

        together(self.group, check)

    def _weights(self) -> list[Shard]:
        shards = self._builder().state(self.stages, self.optimizer, for_load=True).shards
        return [shard for shard in shards if shard.role == MODEL and not shard.scratch and not shard.buffer]

    def _builder(self) -> StateBuilder:
        return StateBuilder(self.group.rank, self.options.scratch, job_ranks_of(self.group))
