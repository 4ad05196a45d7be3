"""The main entry point."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol, SupportsFloat

from mindformers_ckpt.arguments import as_list, checks_keywords
from mindformers_ckpt.convert.recorded import rules_note
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.engine.collectives import agree
from mindformers_ckpt.engine.deferred import Deferred
from mindformers_ckpt.engine.events import Hook, Listeners, checked_hooks
from mindformers_ckpt.engine.gc_pause import collector_paused
from mindformers_ckpt.engine.group import GroupLike, can_communicate, job_ranks_of
from mindformers_ckpt.engine.load.options import DEFAULT_MEMORY_BUDGET, Patterns, Rename, load_options_among
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.lifetime import Safeguard
from mindformers_ckpt.engine.save.saver import Saver
from mindformers_ckpt.engine.save.settings import DEFAULT_TIMEOUT, SaveRequest, SaveSettings
from mindformers_ckpt.engine.startup import Started, StartOptions, Startup
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError
from mindformers_ckpt.formats.source import DifferingCopies
from mindformers_ckpt.interrupts import holding_signals
from mindformers_ckpt.loading import LoadTarget
from mindformers_ckpt.model_types import Optimizers, Stages
from mindformers_ckpt.root.retention import KeepLast, KeepPolicy
from mindformers_ckpt.runtimes.fence import OptimizerFence
from mindformers_ckpt.runtimes.runtime import group_of
from mindformers_ckpt.runtimes.state_builder import StateBuilder
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import Location, PathLike, local_path, locate
from mindformers_ckpt.store.metric_files import MetricFiles
from mindformers_ckpt.store.urls import StorageOptions


class _Arguments(NamedTuple):
    root: Location
    local: Location | None
    base: Location | None
    settings: SaveSettings
    builder: StateBuilder


class _Closable(Protocol):
    def close(self, *, after_error: bool = False) -> None: ...


class Checkpointer:
    """Saves steps to one root, and resumes from it on any layout.

    Construction proves that every rank can write to the root, and locks it against other jobs. Every rank makes the
    same calls in the same order, and an error on one rank is raised on all.

    Args:
        root: The folder or the URL that holds the run's steps. It is created if need be.
        local: A folder on each host's tmpfs or disk. Every save then also stays there, with a copy on another host,
            and `resume` looks there first. See `docs/tiers.md`.
        keep_last: Keep this many of the latest healthy steps. With neither this nor `keep`, all steps are kept.
        keep: Further policies, such as `KeepEvery`. A step stays if any policy wants it.
        prefix: The start of the tensor files' names, or None for none.
        remove_redundancy: Write each declared replica once.
        overlap: Copy weights and optimizer state during the next forward and backward pass, not within `save`.
        overwrite: Allow saving among steps that this job did not resume from. Those are kept.
        base: The checkpoint that holds the frozen weights of trainable-only steps.
        rules: How to convert a Hugging Face folder that is loaded, or that is the base.
        scratch: Last parts of the names of tensors that may differ between ranks, such as running statistics.
        allow_non_finite: Shell patterns for trainable weights that may hold NaN or infinity in a healthy step.
        mindformers_metadata: Write the `metadata.json` that stock MindFormers needs. It grows with tensors x ranks.
        timeout: The seconds that a rank waits for the others' files.
        threads: How many threads a rank writes and reads with. By default that follows from its share of the cores.
        storage_options: For URLs: the endpoint, the keys and so on, in place of the environment's.
        on_commit: Functions that get the `Event` of each healthy step that is committed to the root. They run on rank
            0, in a thread of their own, while the step is held. Their errors are logged, and `close` waits for them.
        on_event: Functions that likewise get every `Event`: each save, resume, failure, fallback and pruned step.
        jsonl_path: A local file to which rank 0 appends each event as a line of JSON.
        tensorboard_dir: A local folder in which rank 0 records each event as TensorBoard's scalars.
        group: The ranks that save together: a process group, a device mesh or the name of a MindSpore group. By
            default that is all of the job's.
        store: A `Store` of your own, which takes the place of the file system for every path that is not a URL.

    Raises:
        RootInUseError: Another job is writing to the root.
        StorageError: Some rank cannot write to the root, or the ranks see different folders.

    Example:
        >>> with Checkpointer("ckpt", keep_last=3) as ckpt:
        ...     resumed = ckpt.resume(stages, optimizer)
        ...     handle = ckpt.save(resumed.step + 1 if resumed else 1, stages, optimizer)
    """

    # The roots that `save_checkpoint` has open, by path and rank. A Checkpointer of the same root takes over.
    implicit: ClassVar[dict[tuple[Location, int], _Closable]] = {}

    @holding_signals
    def __init__(
        self,
        root: PathLike,
        *,
        local: PathLike | None = None,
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
        threads: int | None = None,
        storage_options: StorageOptions | None = None,
        on_commit: Hook | Sequence[Hook] = (),
        on_event: Hook | Sequence[Hook] = (),
        jsonl_path: PathLike | None = None,
        tensorboard_dir: PathLike | None = None,
        group: GroupLike | None = None,
        store: Store | None = None,
    ) -> None:
        self.group = group_of(group)
        arguments = Deferred[_Arguments]()
        with arguments:
            policies = as_list("keep", keep, KeepPolicy) + ([] if keep_last is None else [KeepLast(keep_last)])
            listeners = Listeners(
                checked_hooks("on_commit", on_commit), checked_hooks("on_event", on_event), jsonl_path, tensorboard_dir
            )
            MetricFiles(jsonl_path, tensorboard_dir)  # which checks them, on all ranks alike
            settings = SaveSettings(
                keep=policies,
                prefix=prefix,
                remove_redundancy=remove_redundancy,
                overlap=overlap,
                overwrite=overwrite,
                mindformers_metadata=mindformers_metadata,
                timeout=timeout,
                allow_non_finite=as_list("allow_non_finite", allow_non_finite, str),
                threads=threads,
                listeners=listeners,
            )
            builder = StateBuilder(self.group.rank, as_list("scratch", scratch, str), job_ranks_of(self.group))
            builder.notes = rules_note(checked_conversion(rules))
            where = locate(root, storage_options=storage_options, store=store)
            base_path = None if base is None else where.locate(base)
            arguments.set(_Arguments(where, _local_folder(local, where), base_path, settings, builder))
        complaint = "and rank 0 differ in whether they have a `local` folder; all ranks need one, or none"
        checked, _ = agree(self.group, lambda: (arguments.get(), [local is not None]), 1, complaint)
        self.root = checked.root.public
        self._root, self._base, self._builder, self._rules = checked.root, checked.base, checked.builder, rules

        key = self._root.resolve(), self.group.rank
        if key in self.implicit:
            try:
                self.implicit[key].close()
            finally:
                del self.implicit[key]
        base_weights = BaseWeights(self._root, self._base, self.group, rules) if self._base else None
        self._saver = Saver(self._root, self.group, checked.settings, base_weights)
        self._fence = OptimizerFence(self._saver.fence)
        self._safeguard = Safeguard(self, self._saver)
        try:
            self._saver.open(checked.local)
        except BaseException:
            self.close(after_error=True)
            raise

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(after_error=kind is not None)

    @holding_signals
    @checks_keywords
    def resume(
        self,
        stages: Stages,
        optimizer: Optimizers | None = None,
        *,
        extra: Mapping[str, object] | None = None,
        global_batch_size: int | None = None,
        path: PathLike | None = None,
        strict: bool = True,
        include: Patterns | None = None,
        exclude: Patterns = (),
        rename: Rename | None = None,
        cast: bool = False,
        weights_only: bool = False,
        balanced: bool = False,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
        rules: Conversion | None = None,
        weights: str | None = None,
        differing_copies: DifferingCopies = "refuse",
    ) -> LoadReport | None:
        """Load the newest step that is intact and healthy. Return None only if the root's run has no step yet.

        With `local`, that is the newest of all tiers, and `report.tier` says where it came from. Given an optimizer,
        it passes over steps that have none for an older one that has.

        Args:
            stages: This rank's part of the model: one stage, a list of stages, or a mapping of names to tensors.
            optimizer: One optimizer, a list of them, or a mapping of names to tensors.
            extra: What was saved as `extra`. Tensors, containers and objects in it are restored in place.
            global_batch_size: The size from now on. If it has changed, the step follows from the samples.
            path: Another root or one step to load, which must exist.
            strict: With False, what the step lacks stays as it is, and what the model lacks is ignored.
            include: Shell patterns for the names to load. A weight's pattern covers its optimizer state.
            exclude: Shell patterns for the names to leave as they are. A key of `extra` is `extra.<key>`.
            rename: From stored names to the model's: a mapping of whole dotted parts, or a function.
            cast: Allow casts between float dtypes that lose precision.
            weights_only: Load no optimizer state, `extra` or generators, and start again from step 0.
            balanced: Let one replica read, and send to the others.
            memory_budget: The bytes of host memory to use for tensors that are on a device.
            rules: How to convert a Hugging Face folder.
            weights: A key of `extra`, such as "ema", whose copy of the weights is loaded in their place.
            differing_copies: Where a tensor's saved copies differ and the layout has changed, "first" takes the
                lowest rank's.

        Raises:
            DamagedCheckpointError: No step is intact.
            DivergedError: No step is healthy.
            MismatchError: The step does not fit the model. Nothing was loaded, unless the message says so.

        Example:
            >>> report = Checkpointer("fresh").resume(stages, path="saved", weights_only=True)
        """
        options = load_options_among(locals())
        options |= {"rules": rules or self._rules, "threads": self._saver.settings.threads}
        target = self._target(stages, optimizer, extra, global_batch_size)
        self._saver.wait_before_load()
        with collector_paused():
            request = target.request(self._root if path is None else path, options, may_be_empty=path is None)
            loaded = self._saver.resume(request, path)
        if loaded is None:
            return None
        target.note(loaded)
        return loaded.report

    @holding_signals
    def start(
        self,
        options: StartOptions,
        stages: Stages,
        optimizer: Optimizers | None,
        extra: Mapping[str, object],
        global_batch_size: int | None,
        lora_config: Mapping[str, object],
    ) -> Started:
        """Load what a trainer's job starts from: this root, another checkpoint or a base. The callback calls this."""
        self._builder.lora_config = lora_config
        target = self._target(stages, optimizer, extra, global_batch_size)
        return Startup(options, self.group, target, self._saver).load()

    @holding_signals
    def save(
        self,
        step: int,
        stages: Stages,
        optimizer: Optimizers | None = None,
        *,
        consumed_samples: int | None = None,
        skipped_samples: int = 0,
        global_batch_size: int | None = None,
        extra: Mapping[str, object] | None = None,
        metrics: Mapping[str, SupportsFloat | None] | None = None,
        pin: bool = False,
        trainable_only: bool = False,
        blocking: bool = False,
        local_only: bool = False,
        common: Mapping[str, float | None] | None = None,
    ) -> SaveHandle:
        """Copy the state, and write it in the background. This first waits for the last save.

        Args:
            step: The step's number.
            stages: This rank's part of the model, as for `resume`.
            optimizer: Its optimizer, as for `resume`. Without one, only weights are saved.
            consumed_samples: How many samples the run has trained on.
            skipped_samples: How many more it has passed over without training.
            global_batch_size: The samples in one step.
            extra: Builtins, arrays, tensors, and objects with `state_dict` and `load_state_dict`, under text keys.
            metrics: Numbers for `KeepBest`, from any one rank. A `loss` that is not finite marks the step as diverged.
            pin: Keep the step whatever the policies say.
            trainable_only: Leave out the frozen weights that equal those of the `base`.
            blocking: Write straight from the tensors, with no snapshot, and return once the step is committed.
            local_only: Save to the `local` folder and its copy alone, without waiting for a save to the root.
            common: `epoch_num`, `step_num`, `loss_scale` and `ckpt_status`, for MindFormers' `common.json`.

        Raises:
            SaveFailedError: The last save failed, or with `blocking` this one did. The next may succeed.
            RootInUseError: The root holds steps that this job did not resume from.
            LayoutError: The ranks' tensors do not add up to whole, distinct tensors.

        Example:
            >>> with Checkpointer("ckpt") as ckpt:
            ...     folder = ckpt.save(100, stages, optimizer, metrics={"loss": 2.5}).wait()
        """
        call = self._saver.new_call(step, local_only=local_only is True)
        with collector_paused():
            with call:
                request = SaveRequest(
                    step=step,
                    consumed_samples=consumed_samples,
                    global_batch_size=global_batch_size,
                    extra={} if extra is None else extra,
                    metrics=metrics or {},
                    common=common or {},
                    pin=pin,
                    trainable_only=trainable_only,
                    blocking=blocking,
                    skipped_samples=skipped_samples,
                    local_only=local_only,
                )
                if local_only and not self._saver.local:
                    raise InvalidArgumentError("local_only needs a Checkpointer with `local`")
                if local_only and pin:
                    raise InvalidArgumentError("a local step is soon overwritten, so local_only does not go with pin")
                call.set((request, self._state(stages, optimizer, request.extra)))
            return self._saver.save(call)

    @holding_signals
    def prepare(
        self,
        stages: Stages,
        optimizer: Optimizers | None = None,
        *,
        extra: Mapping[str, object] | None = None,
        trainable_only: bool = False,
        blocking: bool = False,
    ) -> None:
        """Before training: raise what the first save would, and make that save as quick as later ones.

        The arguments are those that `save` is going to get. A `StorageError` says that the root has no room for a step,
        or the `local` folder none for all that it is going to hold.
        """
        call = self._saver.new_call()
        with collector_paused():
            with call:
                request = SaveRequest(0, extra=extra or {}, trainable_only=trainable_only, blocking=blocking)
                call.set((request, self._state(stages, optimizer, request.extra)))
            self._saver.prepare(call)

    @property
    def pending(self) -> SaveHandle | None:
        """The last save to the root, until every rank knows how it has ended."""
        return self._saver.pending

    def fence(self) -> None:
        """With `overlap=True`, wait until weights and optimizer state may change again.

        An eager optimizer does this by itself; call it before a compiled step.
        """
        self._saver.fence()

    def failed(self) -> bool:
        """Whether the next `save` or `wait` will raise. Never blocks, and is not a collective."""
        return self._saver.has_failed()

    def wait(self) -> None:
        """Return once the save under way, if any, is committed, or raise. With `local`, its copy is made too."""
        self._saver.wait()

    def wait_for_local(self) -> None:
        """Return once the last local step is committed and copied. If it has failed, that is only logged."""
        self._saver.wait_for_local(raises=False)

    @holding_signals
    def close(self, *, after_error: bool = False) -> None:
        """Finish the save under way, free the buffers and unlock the root.

        `after_error` uses no collective, since the other ranks may not be closing. It leaves the local steps for
        a restart. Otherwise they are removed, except for one that is newer than the root's latest.
        """
        try:
            self._saver.close(with_others=not after_error and can_communicate(self.group))
        except CheckpointError:
            self._let_go()
            raise
        self._let_go()

    def _target(
        self, stages: Stages, optimizer: Optimizers | None, extra: Mapping[str, object] | None, batch_size: int | None
    ) -> LoadTarget:
        return LoadTarget(
            builder=self._builder,
            stages=stages,
            optimizer=optimizer,
            extra=extra,
            global_batch_size=batch_size,
            base=self._base,
            storage_options=self._root.storage_options,
            store=self._root.plain_store,
        )

    def _let_go(self) -> None:
        """Not after an interrupt: the save may then still be under way, and need its fence and its safeguard."""
        self._fence.remove()
        self._safeguard.dismiss()

    def _state(self, stages: Stages, optimizer: Optimizers | None, extra: Mapping[str, object]) -> LocalState:
        state = self._builder.state(stages, optimizer, extra=extra)
        if self._saver.settings.overlap:
            self._fence.guard(optimizer)
        return state


def _local_folder(local: PathLike | None, root: Location) -> Location | None:
    if local is None:
        return None
    if (folder := locate(local_path(local))).is_within(root):
        raise InvalidArgumentError(
            f"the local folder {folder} is within the root; give one on this host's own tmpfs or disk"
        )
    return folder
