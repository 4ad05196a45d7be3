"""What each callback takes. Arguments in Python and keys in YAML are checked by these same Structs."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from msgspec import Meta, Struct

from mindformers_ckpt.config.loading import convert
from mindformers_ckpt.engine.save.settings import DEFAULT_TIMEOUT
from mindformers_ckpt.formats.paths import check_prefix
from mindformers_ckpt.formats.source import DifferingCopies
from mindformers_ckpt.root.retention import KeepBest, KeepEvery, KeepPolicy, KeepSteps
from mindformers_ckpt.store.location import Location

_T = TypeVar("_T")
Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(gt=0)]


class CheckpointOptions(Struct, frozen=True):
    # MindFormers' `checkpoint:` section.
    enable_save: bool = True
    save_path: str | None = None
    save_max: Count | None = 5
    save_interleaved_steps: Count | None = 1000
    no_save_optim: bool = False
    async_save: bool = False
    prefix: str | None = "checkpoint"
    remove_redundancy: bool = True
    save_trainable_only: bool = False
    base_load_path: str | None = None
    load_path: str | None = None
    load_balanced: bool = False
    no_load_optim: bool = False
    # Also MindFormers', with no effect: reads are always parallel, and the plan notices when it is stale.
    load_worker_number: int = 1
    reshard_worker_num: int = 1
    save_global_layout_cache: bool = True

    auto_resume: bool = False
    local_path: str | None = None
    local_interval_steps: Count | None = None
    save_interval_seconds: Amount | None = None
    save_retry_seconds: Annotated[float, Meta(ge=0)] = 300.0
    save_on_sigterm: bool = True
    check_interval: Count = 5
    overlap: bool = False
    overwrite: bool = False
    keep_every: Count | None = None
    keep_steps: list[Annotated[int, Meta(ge=0)]] = []
    keep_best: Count | None = None
    best_metric: str = "loss"
    best_mode: Literal["min", "max"] = "min"
    load_strict: bool = True
    load_cast: bool = False
    load_exclude: str | list[str] = []
    load_rename: dict[str, str] = {}
    differing_copies: DifferingCopies = "refuse"
    skipped_samples: Annotated[int, Meta(ge=0)] = 0  # the run's total, so that a restart does not skip them again
    scratch: list[str] = []
    allow_non_finite: list[str] = []
    timeout: Amount = DEFAULT_TIMEOUT
    storage_options: dict[str, Any] | None = None
    threads: Count | None = None
    jsonl_path: str | None = None
    tensorboard_dir: str | None = None

    def __post_init__(self) -> None:
        check_prefix(self.prefix)
        if self.local_interval_steps and not self.local_path:
            raise ValueError("local_interval_steps needs local_path: a folder on each host's tmpfs or disk")
        if self.local_path is not None and not (self.local_path and self.enable_save):
            raise ValueError("local_path has to name a folder, and needs enable_save")
        if (self.jsonl_path or self.tensorboard_dir) and not self.enable_save:
            raise ValueError("jsonl_path and tensorboard_dir record the events of saving, and need enable_save")
        if self.save_trainable_only and not self.base_load_path:
            raise ValueError("save_trainable_only needs base_load_path: the weights that stay frozen")

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        """Options get printed and logged, and `storage_options` may hold keys."""
        hidden = {"storage_options": dict.fromkeys(self.storage_options, "***")} if self.storage_options else {}
        return [(name, hidden.get(name, getattr(self, name))) for name in self.__struct_fields__]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"

    @property
    def is_asynchronous(self) -> bool:
        return self.async_save or self.overlap

    def keep_policies(self) -> list[KeepPolicy]:
        """Those besides `save_max`."""
        return [
            *([KeepEvery(self.keep_every)] if self.keep_every else []),
            *([KeepSteps(self.keep_steps)] if self.keep_steps else []),
            *([KeepBest(self.best_metric, self.keep_best, self.best_mode)] if self.keep_best else []),
        ]


class OutputOptions(Struct, frozen=True):
    jsonl_path: str | None = None
    tensorboard_dir: str | None = None


class LossOptions(OutputOptions, frozen=True):
    log_interval: Count = 1
    flops_per_sample: Amount | None = None


class MaxLogitsOptions(OutputOptions, frozen=True):
    step_interval: Count = 1
    enable_logging: bool = True


def read_arguments(arguments: Mapping[str, Any], kind: type[_T], owner: str) -> _T:
    return convert({name: _plain(value) for name, value in arguments.items()}, kind, owner)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike | Location):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return value.item() if isinstance(value, np.generic) else value
