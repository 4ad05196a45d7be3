"""Checkpoints for pipeline-parallel training in MindSpore.

Names are imported on first use, so that reading a checkpoint never loads MindSpore.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindformers_ckpt.checkpointer import Checkpointer as Checkpointer
    from mindformers_ckpt.compat.async_manager import AsyncSaveManager as AsyncSaveManager
    from mindformers_ckpt.compat.common_info import CommonInfo as CommonInfo
    from mindformers_ckpt.compat.functions import load_checkpoint as load_checkpoint
    from mindformers_ckpt.compat.functions import save_checkpoint as save_checkpoint
    from mindformers_ckpt.compat.huggingface import load_hf_checkpoint as load_hf_checkpoint
    from mindformers_ckpt.compat.layout_adapter import LayoutAdapter as LayoutAdapter
    from mindformers_ckpt.compat.layout_adapter import ShardedTensor as ShardedTensor
    from mindformers_ckpt.compat.layout_adapter import apply_balance_shard_strategy as apply_balance_shard_strategy
    from mindformers_ckpt.compat.layout_adapter import get_all_sharded_tensor as get_all_sharded_tensor
    from mindformers_ckpt.config.conversion import load_rules as load_rules
    from mindformers_ckpt.convert.rules import Conversion as Conversion
    from mindformers_ckpt.convert.rules import Rule as Rule
    from mindformers_ckpt.data import batch_indices as batch_indices
    from mindformers_ckpt.data import skip_samples as skip_samples
    from mindformers_ckpt.engine.group import SingleProcess as SingleProcess
    from mindformers_ckpt.engine.load.report import LoadReport as LoadReport
    from mindformers_ckpt.engine.save.handle import SaveHandle as SaveHandle
    from mindformers_ckpt.errors import *  # noqa: F403
    from mindformers_ckpt.layout.box import Box as Box
    from mindformers_ckpt.offline.export_hf import export_hf as export_hf
    from mindformers_ckpt.reader import get_checkpoint_path as get_checkpoint_path
    from mindformers_ckpt.reader import open_checkpoint as open_checkpoint
    from mindformers_ckpt.root.retention import KeepBest as KeepBest
    from mindformers_ckpt.root.retention import KeepEvery as KeepEvery
    from mindformers_ckpt.root.retention import KeepLast as KeepLast
    from mindformers_ckpt.root.retention import KeepPolicy as KeepPolicy
    from mindformers_ckpt.root.retention import KeepSteps as KeepSteps
    from mindformers_ckpt.runtimes.marks import mark_fused as mark_fused
    from mindformers_ckpt.runtimes.marks import mark_padded as mark_padded
    from mindformers_ckpt.runtimes.marks import mark_sharded as mark_sharded
    from mindformers_ckpt.runtimes.mindspore.cells import renumber_layers as renumber_layers

_NAMES_BY_MODULE = {
    "checkpointer": ["Checkpointer"],
    "compat.common_info": ["CommonInfo"],
    "config.conversion": ["load_rules"],
    "convert.rules": ["Conversion", "Rule"],
    "offline.export_hf": ["export_hf"],
    "data": ["batch_indices", "skip_samples"],
    "compat.async_manager": ["AsyncSaveManager"],
    "engine.group": ["SingleProcess"],
    "engine.save.handle": ["SaveHandle"],
    "engine.load.report": ["LoadReport"],
    "errors": [
        "CheckpointError",
        "CheckpointNotFoundError",
        "CheckpointPrunedError",
        "CommunicationError",
        "DamagedCheckpointError",
        "DivergedError",
        "InvalidArgumentError",
        "LayoutError",
        "MismatchError",
        "RootInUseError",
        "SaveFailedError",
        "StorageError",
        "UnsupportedFormatError",
    ],
    "compat.functions": ["load_checkpoint", "save_checkpoint"],
    "compat.huggingface": ["load_hf_checkpoint"],
    "compat.layout_adapter": [
        "LayoutAdapter",
        "ShardedTensor",
        "apply_balance_shard_strategy",
        "get_all_sharded_tensor",
    ],
    "layout.box": ["Box"],
    "reader": ["get_checkpoint_path", "open_checkpoint"],
    "runtimes.mindspore.cells": ["renumber_layers"],
    "runtimes.marks": ["mark_fused", "mark_padded", "mark_sharded"],
    "root.retention": ["KeepBest", "KeepEvery", "KeepLast", "KeepPolicy", "KeepSteps"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
