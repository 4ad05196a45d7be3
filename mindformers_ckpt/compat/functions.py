"""MindFormers' functions, with its signatures, as thin calls into the same engine."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindformers_ckpt.compat import open_roots as implicit
from mindformers_ckpt.compat.async_manager import AsyncSaveManager
from mindformers_ckpt.compat.common_info import CommonInfo
from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.engine.collector import collector_paused
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.load.resume import resume_from
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.settings import SaveRequest, SaveSettings
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.paths import PathLike, as_path
from mindformers_ckpt.interrupts import holding_signals
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.root.retention import KeepLast
from mindformers_ckpt.runtimes.adapter import StateAdapter
from mindformers_ckpt.runtimes.loading import attach_notes, make_loader
from mindformers_ckpt.runtimes.mindspore.group import world
from mindformers_ckpt.store.filesystem import LOCAL


@holding_signals
def save_checkpoint(
    iteration: int,
    network: Any,
    optimizer: Any = None,
    async_save_manager: AsyncSaveManager | None = None,
    common_info: CommonInfo | None = None,
    keep_max_num: int | None = 5,
    user_prefix: str | None = None,
    save_checkpoint_path: PathLike | None = None,
    sharded_tensor_metas: Any = None,
    remove_redundancy: bool = True,
    current_ckpt_step_list: list[str] | None = None,
    balanced_plan_cache: Any = None,
    global_model_keys: Any = None,
    model_choice_func: Callable[[str], bool] | None = None,
    *,
    group: Group | None = None,
) -> SaveHandle:
    """Save a step, replacing it atomically if it exists. Blocks unless given an `AsyncSaveManager`.

    The three caches are accepted and not needed: one Checkpointer per root keeps its own.
    """
    group = group or world()
    if async_save_manager is not None and not isinstance(async_save_manager, AsyncSaveManager):
        raise InvalidArgumentError("async_save_manager must be an AsyncSaveManager imported from mindformers_ckpt")
    if async_save_manager:
        async_save_manager.prepare_before_save()

    def check() -> tuple[Path, SaveSettings, SaveRequest]:
        default_root = Path(os.environ.get("LOCAL_DEFAULT_PATH") or "output") / "checkpoint"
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
        return as_path(save_checkpoint_path or default_root), settings, request

    root, settings, request = together(group, check)
    checkpointer = implicit.checkpointer_for(root, group, settings)

    def collect() -> tuple[SaveRequest, LocalState]:
        state = checkpointer.adapter.state(network, optimizer)
        if model_choice_func:
            state = state.select(lambda shard: shard.role == OPTIMIZER or model_choice_func(shard.name))
        return request, state

    handle = checkpointer.saver.save(collect)
    if async_save_manager:
        async_save_manager.track(handle, group)
    if current_ckpt_step_list is not None:
        folders = [folder for folder in current_ckpt_step_list if folder != str(handle.path)] + [str(handle.path)]
        current_ckpt_step_list[:] = folders[-(keep_max_num or 0) :]
    return handle


@holding_signals
@collector_paused()
def load_checkpoint(
    checkpoint: PathLike,
    network: Any,
    optimizer: Any = None,
    global_step: int | None = None,
    balanced_load: bool = False,
    reshard_worker_num: int = 1,
    *,
    base: PathLike | None = None,
    group: Group | None = None,
    **options: Any,
) -> LoadReport:
    """Load a step, or a root's latest healthy one, on any layout. Damage is an error, with no fallback.

    Stored tensors that no rank asks for are reported, since this may be called once per stage.
    Reads are always parallel, so `reshard_worker_num` has no effect. `options` are the load options.
    """
    group = group or world()
    implicit.wait_for_saves(group)
    options = {"balanced": balanced_load, **options}
    adapter = StateAdapter(group.rank)
    loader = make_loader(LOCAL, group, adapter, checkpoint, network, optimizer, options, base=base, step=global_step)
    report = resume_from(loader)
    assert report is not None
    attach_notes(loader, network)
    if loader.continued:
        implicit.note_load(group, loader.continued)
    return report
