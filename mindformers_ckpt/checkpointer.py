"""The main entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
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
    """Saves a run's checkpoints to one directory, and resumes from them on any layout.

    Every rank makes the same calls in the same order, and an error on one rank is raised on all. The constructor checks
    that every rank can write to the directory, and locks it against other jobs. The lock of a crashed job is taken over
    at once on the same host, and within about a minute on another; the old job can then no longer commit, even if it
    was only suspended. A forked process, such as a data loader's worker, cannot use its parent's `Checkpointer`.

    Signals are held during a call, and their handlers run when it ends. Ctrl-C and `SIGALRM` also get through during
    long reads, writes and waits, and a second Ctrl-C gets through at once. A handler that has interrupted a call cannot
    save. Handlers that were installed in C, such as `faulthandler`'s, are not held.

    Args:
        root: The checkpoint directory: a folder that all ranks share, or the URL of a bucket. It is created if needed.
        local: A folder on each host's tmpfs or disk, for the local tier. Every checkpoint is then also kept there, with
            a copy on another host, and `resume` looks there first.
        keep_last: Keep this many of the latest healthy checkpoints. With neither this nor `keep`, all are kept.
        keep: Further retention policies, such as `KeepEvery`. A checkpoint stays if any policy wants it.
        prefix: The start of the tensor files' names, or None for no prefix.
        remove_redundancy: Write each replicated shard once, and spread the writing over the ranks that hold it. With
            False, every rank writes all that it holds.
        overlap: Copy large weights and optimizer state during the next forward and backward pass, instead of within
            `save`. See `fence`.
        overwrite: Allow saving among checkpoints that this job did not resume from. Those are kept. A job that has not
            resumed then starts a new run, and from its first save on no reader takes the earlier run's checkpoints for
            the latest. `mfckpt rollback` returns to the earlier run.
        base: The checkpoint that holds the frozen weights, for saves with `trainable_only`. It is identified by its
            content, so a copy is accepted and other weights are refused. A Hugging Face or MindFormers base has no
            checksums, so rank 0 reads all of it. A base in another checkpoint directory gets a note in its `used_by/`
            folder, and is not pruned until you delete that note. If it cannot take a note, or MindFormers wrote it, its
            weights are copied once to `base_<digest>` in `root`, which has to stay as long as the checkpoints that use
            it. If the base disappears during a run, later checkpoints are saved in full.
        rules: How to convert a Hugging Face folder that is loaded, or that is the base.
        scratch: The last parts of the names of further tensors that are expected to differ between ranks. Each rank's
            values are kept with no warning, and on another layout every rank gets the lowest rank's. The batch-norm
            statistics, `tokens_per_expert`, `global_tokens_per_expert`, `ga_steps` and `max_logits_val` are known
            already. The last four may be absent from the model or from the checkpoint.
        allow_non_finite: Shell patterns for trainable weights that may hold NaN or infinity without marking the
            checkpoint as diverged. A weight's pattern covers its optimizer state. Frozen weights, buffers, `extra`, an
            optimizer's settings and its scalars that belong to no weight are never checked. A plain tensor or an array
            cannot say whether it is trained, so it is checked, but may hold minus infinity, as masks do.
        mindformers_metadata: Write the `metadata.json` that stock MindFormers needs. It grows with tensors x ranks.
        timeout: The seconds that a rank waits for the others after writing its own files. If rank 0 falls silent the
            others wait up to 30 s longer, and a second `timeout` once it has begun to commit. After a time-out, the
            next `save`, `prepare` or `resume` waits as long for every rank to make that call.
        threads: How many threads a rank writes and reads with. By default that follows from its share of the cores.
        storage_options: For URLs: the endpoint, the keys and so on, in place of the environment's.
        on_commit: Functions that get the `Event` of each healthy checkpoint that is committed to `root`. They run on
            rank 0, in a thread of their own, and the checkpoint is not pruned meanwhile. Their errors are logged, and
            `close` waits for them.
        on_event: Functions that likewise get every `Event`: each save, resume, failure, fallback and pruning.
        jsonl_path: A local file to which rank 0 appends each event as a line of JSON.
        tensorboard_dir: A local folder in which rank 0 records each event as TensorBoard scalars.
        group: The ranks that save together: a process group, a device mesh, the name of a MindSpore group, or
            `SingleProcess()`. By default that is the whole job. A checkpoint numbers the group's ranks from 0, in the
            job's order, and loads on any other group. Replicas outside the group are left out, so one replica of an
            HSDP model can save it. A tensor that has other shards outside the group is refused.
        store: A `Store` of your own, which takes the place of the file system for every path that is not a URL.

    Raises:
        RootInUseError: Another job is writing to the directory.
        StorageError: Some rank cannot write to the directory, or the ranks see different folders.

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
        """Load the latest checkpoint that is intact and has not diverged.

        All names, shapes and dtypes are checked before any parameter changes. With `local`, the latest checkpoint of
        either tier is loaded. Given an optimizer, a checkpoint without optimizer state is passed over for an older one
        that has it.

        If the directory has no checkpoint of this library, it is searched four folders deep for the files of MindSpore,
        PyTorch, Hugging Face and others. Finding one is an error, so that a job does not start afresh by mistake. Logs,
        configs and the job's own base are ignored.

        Args:
            stages: This rank's part of the model: one Cell, Module or `PipelineStage`, a list of them, or a mapping of
                names to tensors. NumPy arrays may have any strides and byte order, but must be writable.
            optimizer: One optimizer, a list of them, or a mapping of names to tensors. It need not have stepped.
            extra: What was saved as `extra`. Tensors, containers and objects in it are restored in place. Values that
                differ between ranks are merged by their paths if the layout has changed: a mapping or an object gets
                the keys that all ranks had, and of the others those that it has itself.
            global_batch_size: The batch size from now on. If it has changed, the step and the optimizer's counter are
                worked out from the consumed samples.
            path: Another checkpoint directory, or one checkpoint, to load instead. It must exist.
            strict: With False, what the checkpoint lacks stays as it is, and what the model lacks is ignored. Even a
                strict load lets the model gain a whole LoRA, multi-token prediction or indexer part, or drop
                multi-token prediction, unless the job is resuming from its own directory.
            include: Shell patterns for the model's names to load. A weight's pattern covers its optimizer state.
            exclude: Shell patterns for the names to leave as they are. A key of `extra` is called `extra.<key>`. Under
                PyTorch, `"settings_*"` leaves out the settings of the optimizer's groups and nothing else, and
                `"*_extra_state"` leaves out the Modules' extra state.
            rename: From stored names to the model's: a mapping of whole dotted parts, or a function. When names do not
                match, the error suggests a mapping if one would pair tensors of the same shape and layer without doubt.
            cast: Allow rounding floats to a narrower dtype. An overflow is still an error, and a cast that loses
                nothing is always made.
            weights_only: Load no optimizer state, `extra` or random generators, and start the step and the samples at
                0. An optimizer's master copies of the weights are set too, or its next step would undo the load. A copy
                is recognised by its prefix (`main_param`, `fp32_params`, `fp32_param`, `master_weight` or `master`), or
                by having its weight's values before the load. If you pass no optimizer and the weights have 16 bits or
                are DeepSpeed's, the optimizers in the process are searched.
            balanced: Let one replica read each shard, and send it to the others. On cards, this takes one message of 32
                MB under PyTorch (none if the group has a CPU backend), where NCCL may make a communicator for a pair of
                ranks that share no mesh axis. Under MindSpore it takes two of 64 MB, and a temporary HCCL group for
                each set of replicas. On the CPU, MindSpore logs a harmless failure to destroy those groups.
            memory_budget: The bytes of host memory to use for tensors that are on a device. The largest shard is always
                allowed.
            rules: How to convert a Hugging Face folder.
            weights: A key of `extra`, such as "ema", whose moving average is loaded in place of the weights. No
                optimizer state is loaded then.
            differing_copies: What to do if the ranks saved different values of one tensor, and the layout has changed.
                "refuse" raises, and "first" gives every rank the lowest rank's values.

        Returns:
            What was loaded, or None if the run has no checkpoint yet.

        Raises:
            DamagedCheckpointError: No checkpoint is intact.
            DivergedError: Every checkpoint has diverged.
            MismatchError: The checkpoint does not fit the model. Nothing was loaded, unless the message says so.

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
        self._saver.use_settings(replace(self._saver.settings, prepares_in_background=True))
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
        """Copy the state to host memory, and write it in the background.

        This first waits for the previous save. Once it has returned, any tensor may change, unless `overlap` is on.

        If the directory already has a checkpoint of this step, as after a rollback, the earlier one is renamed to
        `kept_<commit>_iteration_<step>`. It stays while its run's retention wants it, or for good if it is another
        run's. It is simply replaced only if the new one has the same weights and count of samples, and no pin, hold,
        optimizer state, best metric or base would be lost. So a job that always saves one number should set
        `keep_last=1`. A save is refused if it would replace a base of this directory's checkpoints, or replace the
        run's newest optimizer state with weights alone.

        Args:
            step: The training step, which names the checkpoint.
            stages: This rank's part of the model, as for `resume`.
            optimizer: Its optimizer, as for `resume`. Without one, only the weights are saved.
            consumed_samples: How many samples the run has trained on.
            skipped_samples: How many more it has passed over without training.
            global_batch_size: The samples in one step, over all ranks.
            extra: Any other state, under text keys: builtins, the containers of `collections`, arrays, tensors, random
                generators, paths, dtypes, a `Namespace`, MindSpore's loss scalers and schedulers, and objects with
                `state_dict` and `load_state_dict`, nested in any way. A value that would come back as another type,
                such as a namedtuple, is refused. DTensors, marked tensors and tensors under a weight's name reshard; to
                follow their weights to another pipeline stage they must be in a mapping by name, not in a list. A
                moving average (a Cell, a Module, a list of those, or a tuple or mapping of Parameters) is sharded like
                the weights. Each of its tensors must be a scalar, a clone of a weight, or have a weight's shape and a
                name that ends with that weight's.
            metrics: Numbers for `KeepBest` and `mfckpt list`. It is enough for one rank to pass them. A `loss` that is
                not finite marks the checkpoint as diverged.
            pin: Keep the checkpoint whatever the retention policies say.
            trainable_only: Leave out the frozen weights that equal those of the `base`. Buffers, scratch tensors and
                `expert_bias` are stored. Each save compares the frozen weights, so its pause grows with their size.
            blocking: Write straight from the tensors, with no memory for a copy, and return after the commit.
            local_only: Save to the local tier alone, without waiting for a save to the checkpoint directory.
            common: `epoch_num`, `step_num`, `loss_scale` and `ckpt_status`, for MindFormers' `common.json`.

        Returns:
            A handle on the save.

        Raises:
            SaveFailedError: The previous save failed, or with `blocking` this one did. The next may succeed.
            RootInUseError: The directory holds checkpoints that this job did not resume from.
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
        """Raise before training what the first save would raise, and make that save as quick as later ones.

        A PyTorch optimizer has no state before its first step, so in a fresh run call this after that step.

        Args:
            stages: What `save` is going to get.
            optimizer: What `save` is going to get.
            extra: What `save` is going to get.
            trainable_only: What `save` is going to get.
            blocking: What `save` is going to get.

        Raises:
            StorageError: The directory has no room for a checkpoint, or the `local` folder none for all it will hold.
            LayoutError: The ranks' tensors do not add up to whole, distinct tensors.
        """
        call = self._saver.new_call()
        with collector_paused():
            with call:
                request = SaveRequest(0, extra=extra or {}, trainable_only=trainable_only, blocking=blocking)
                call.set((request, self._state(stages, optimizer, request.extra)))
            self._saver.prepare(call)

    @property
    def pending(self) -> SaveHandle | None:
        """The last save to the checkpoint directory, until every rank knows how it has ended."""
        return self._saver.pending

    def fence(self) -> None:
        """With `overlap=True`, wait until the weights and the optimizer's state have been copied and may change.

        An eager optimizer does this by itself. Call it before anything else that writes to them: a compiled step, a
        captured graph, weight clipping, or an optimizer that was passed as a mapping. If a tensor changes before it has
        been copied, that save fails, and later saves copy everything before they return.

        Tensors whose changes could not be detected are always copied within `save`. Those are the frozen, strided and
        small ones, pinned ones in host memory, and on a card those in a private format or whose rows are not whole
        32-bit words.
        """
        self._saver.fence()

    def failed(self) -> bool:
        """Return whether the next `save` or `wait` will raise. This never blocks, and one rank may call it alone."""
        return self._saver.has_failed()

    def wait(self) -> None:
        """Wait until the save under way, if any, is committed, and with `local` also copied to another host.

        Raises:
            SaveFailedError: The save failed.
        """
        self._saver.wait()

    def wait_for_local(self) -> None:
        """Wait until the last local checkpoint is committed and copied. If it has failed, that is only logged."""
        self._saver.wait_for_local(raises=False)

    @holding_signals
    def close(self, *, after_error: bool = False) -> None:
        """Finish the save under way, free the buffers and unlock the checkpoint directory.

        Args:
            after_error: Use no collective, since the other ranks may not be closing, and leave the local tier's
                checkpoints for a restart. Otherwise those are removed, except for one that is newer than the
                directory's latest.

        Raises:
            SaveFailedError: The last save failed.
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
