"""MindFormers' functions, with its signatures, as thin calls into the same engine."""

import os
from collections.abc import Callable

from mindformers_ckpt.arguments import checks_keywords
from mindformers_ckpt.compat import open_roots
from mindformers_ckpt.compat.async_manager import AsyncSaveManager
from mindformers_ckpt.compat.common_info import CommonInfo
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.engine.gc_pause import collector_paused
from mindformers_ckpt.engine.group import GroupLike, job_ranks_of
from mindformers_ckpt.engine.load.fallback import load
from mindformers_ckpt.engine.load.options import DEFAULT_MEMORY_BUDGET, Patterns, Rename, load_options_among
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.settings import SaveRequest, SaveSettings
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.source import DifferingCopies
from mindformers_ckpt.interrupts import holding_signals
from mindformers_ckpt.layout.shard import OPTIMIZER, Shard
from mindformers_ckpt.loading import LoadTarget
from mindformers_ckpt.model_types import Optimizers, Stages
from mindformers_ckpt.root.retention import KeepLast
from mindformers_ckpt.runtimes.runtime import group_of
from mindformers_ckpt.runtimes.state_builder import StateBuilder
from mindformers_ckpt.store.location import Location, PathLike, locate
from mindformers_ckpt.store.urls import StorageOptions


@holding_signals
def save_checkpoint(
    iteration: int,
    network: Stages,
    optimizer: Optimizers | None = None,
    async_save_manager: AsyncSaveManager | None = None,
    common_info: CommonInfo | None = None,
    keep_max_num: int | None = 5,
    user_prefix: str | None = None,
    save_checkpoint_path: PathLike | None = None,
    sharded_tensor_metas: object = None,
    remove_redundancy: bool = True,
    current_ckpt_step_list: list[str] | None = None,
    balanced_plan_cache: object = None,
    global_model_keys: object = None,
    model_choice_func: Callable[[str], bool] | None = None,
    *,
    storage_options: StorageOptions | None = None,
    group: GroupLike | None = None,
) -> SaveHandle:
    """Save a checkpoint, with MindFormers' signature. This blocks, unless it is given an `AsyncSaveManager`.

    Args:
        iteration: The training step. An earlier checkpoint of that step is renamed and kept if it is still wanted.
        network: This rank's stages.
        optimizer: Their optimizer. Without one, only the weights are saved.
        async_save_manager: Makes the save run in the background.
        common_info: The run's progress, for `common.json`.
        keep_max_num: How many of the run's latest checkpoints to keep, or None for all. Unlike MindFormers, this prunes
            even without `current_ckpt_step_list`.
        user_prefix: The start of the tensor files' names.
        save_checkpoint_path: The checkpoint directory. By default it is `checkpoint` in `$LOCAL_DEFAULT_PATH`, or in
            `output`.
        remove_redundancy: Write each replicated shard once. MindFormers' default is False.
        current_ckpt_step_list: A list that is updated with the folders of the latest checkpoints.
        model_choice_func: Chooses, by name, the weights to save.
        storage_options: As for `Checkpointer`.
        group: As for `Checkpointer`.
        sharded_tensor_metas: Accepted, and not needed.
        balanced_plan_cache: Accepted, and not needed.
        global_model_keys: Accepted, and not needed.

    Raises:
        SaveFailedError: This save or the previous one failed.

    Example:
        >>> folder = save_checkpoint(100, stages, optimizer, save_checkpoint_path="ckpt").path
    """
    group = group_of(group)
    if async_save_manager is not None and not isinstance(async_save_manager, AsyncSaveManager):
        raise InvalidArgumentError("async_save_manager must be an AsyncSaveManager imported from mindformers_ckpt")
    if async_save_manager:
        async_save_manager.prepare_before_save()

    def check() -> tuple[Location, SaveSettings, SaveRequest]:
        default_root = f"{os.environ.get('LOCAL_DEFAULT_PATH') or 'output'}/checkpoint"
        keep = [] if keep_max_num is None else [KeepLast(keep_max_num)]
        common = vars(common_info or CommonInfo())
        request = SaveRequest(
            iteration,
            common.get("consumed_samples"),
            common.get("global_batch_size"),
            common=common,
            skipped_samples=common.get("skipped_samples", 0),
            blocking=not (async_save_manager and async_save_manager.async_save),
        )
        settings = SaveSettings(keep, user_prefix, remove_redundancy, overwrite=True)
        return locate(save_checkpoint_path or default_root, storage_options=storage_options), settings, request

    root, settings, request = together(group, check)
    opened = open_roots.open_root(root, group, settings)

    def is_chosen(shard: Shard) -> bool:
        return shard.role == OPTIMIZER or model_choice_func is None or model_choice_func(shard.name)

    call = opened.saver.new_call(iteration)
    with collector_paused():
        with call:
            state = opened.builder.state(network, optimizer)
            call.set((request, state.select(is_chosen) if model_choice_func else state))
            del state  # so that the call alone holds it
        handle = opened.saver.save(call)
    if async_save_manager:
        async_save_manager.track(handle, group)
    if current_ckpt_step_list is not None:
        folders = [folder for folder in current_ckpt_step_list if folder != str(handle.path)] + [str(handle.path)]
        current_ckpt_step_list[:] = folders[-(keep_max_num or 0) :]
    return handle


@holding_signals
@checks_keywords
def load_checkpoint(
    checkpoint: PathLike,
    network: Stages,
    optimizer: Optimizers | None = None,
    global_step: int | None = None,
    balanced_load: bool = False,
    reshard_worker_num: int = 1,
    *,
    base: PathLike | None = None,
    storage_options: StorageOptions | None = None,
    group: GroupLike | None = None,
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
    threads: int | None = None,
) -> LoadReport:
    """Load one checkpoint, or a directory's latest healthy one, on any layout.

    Unlike `Checkpointer.resume`, this needs no right to write and never falls back from a damaged checkpoint. Stored
    tensors that no rank asks for are only reported, since it may be called once for each stage. Given an optimizer, a
    strict load of a directory passes over checkpoints that have no optimizer state.

    Args:
        checkpoint: A checkpoint directory, one checkpoint, or the files of MindFormers, MindSpore, PyTorch or Hugging
            Face.
        network: This rank's stages.
        optimizer: Their optimizer.
        global_step: The step to carry on from, in place of the stored one. It always sets the optimizer's counter,
            whereas MindFormers uses it only if no counter is stored.
        balanced_load: MindFormers' name for `balanced`.
        reshard_worker_num: Has no effect, since reads are always parallel.
        base: Where the base of a trainable-only checkpoint is now.
        storage_options: As for `Checkpointer`.
        group: As for `Checkpointer`.
        threads: As for `Checkpointer`.
        strict: As for `Checkpointer.resume`.
        include: As for `Checkpointer.resume`.
        exclude: As for `Checkpointer.resume`.
        rename: As for `Checkpointer.resume`.
        cast: As for `Checkpointer.resume`.
        weights_only: As for `Checkpointer.resume`.
        balanced: As for `Checkpointer.resume`.
        memory_budget: As for `Checkpointer.resume`.
        rules: As for `Checkpointer.resume`.
        weights: As for `Checkpointer.resume`.
        differing_copies: As for `Checkpointer.resume`.

    Returns:
        What was loaded.

    Raises:
        DamagedCheckpointError: The checkpoint is damaged.
        MismatchError: The checkpoint does not fit the model.

    Example:
        >>> step = load_checkpoint("saved", stages, optimizer).step
    """
    options = load_options_among(locals()) | {"balanced": balanced or balanced_load}
    group = group_of(group)
    open_roots.wait_for_saves(group)
    builder = StateBuilder(group.rank, job_ranks=job_ranks_of(group))
    target = LoadTarget(builder, network, optimizer, base=base, storage_options=storage_options)
    with collector_paused():
        loaded = load(group, target.request(checkpoint, options, resuming=False, step=global_step))
    assert loaded is not None
    target.note(loaded)
    if loaded.continues_run:
        open_roots.note_load(group, (locate(loaded.report.path), loaded.summary))
    return loaded.report


@checks_keywords
def load_hf_checkpoint(
    pretrained_model_dir: PathLike,
    network: Stages,
    balanced_load: bool = False,
    reshard_worker_num: int = 1,
    *,
    optimizer: Optimizers | None = None,
    base: PathLike | None = None,
    storage_options: StorageOptions | None = None,
    group: GroupLike | None = None,
    strict: bool = True,
    include: Patterns | None = None,
    exclude: Patterns = (),
    rename: Rename | None = None,
    cast: bool = False,
    weights_only: bool = True,
    balanced: bool = False,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    rules: Conversion | None = None,
    weights: str | None = None,
    differing_copies: DifferingCopies = "refuse",
    threads: int | None = None,
) -> LoadReport:
    """Fill the stages' shards from a Hugging Face folder, reading only the slices that they need.

    Args:
        pretrained_model_dir: The folder.
        network: This rank's stages.
        optimizer: Their optimizer, if it exists already and keeps master weights. Those are then filled too.
        balanced_load: As for `load_checkpoint`.
        reshard_worker_num: As for `load_checkpoint`.
        base: As for `load_checkpoint`.
        storage_options: As for `load_checkpoint`.
        group: As for `load_checkpoint`.
        strict: As for `load_checkpoint`.
        include: As for `load_checkpoint`.
        exclude: As for `load_checkpoint`.
        rename: As for `load_checkpoint`.
        cast: As for `load_checkpoint`.
        weights_only: As for `load_checkpoint`.
        balanced: As for `load_checkpoint`.
        memory_budget: As for `load_checkpoint`.
        rules: As for `load_checkpoint`.
        weights: As for `load_checkpoint`.
        differing_copies: As for `load_checkpoint`.
        threads: As for `load_checkpoint`.

    Returns:
        What was loaded.

    Raises:
        MismatchError: The folder does not fit the model.

    Example:
        >>> report = load_hf_checkpoint("hf-model", stages, rules=Conversion(family="none", keep="*"))
    """
    options = load_options_among(locals())
    return load_checkpoint(
        pretrained_model_dir,
        network,
        optimizer,
        None,
        balanced_load,
        base=base,
        storage_options=storage_options,
        group=group,
        **options,
    )
