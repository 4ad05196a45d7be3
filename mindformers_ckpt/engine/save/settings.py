"""What stays the same from save to save, and what each save is given. Both check their own values."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mindformers_ckpt.arguments import check_flags, whole_number
from mindformers_ckpt.engine.events import Listeners
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.retention import KeepPolicy

DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True)
class SaveSettings:
    keep: Sequence[KeepPolicy] = ()
    prefix: str | None = "checkpoint"
    remove_redundancy: bool = True
    overlap: bool = False
    overwrite: bool = False
    mindformers_metadata: bool = True
    timeout: float = DEFAULT_TIMEOUT
    allow_non_finite: Sequence[str] = ()
    threads: int | None = None
    listeners: Listeners = field(default_factory=Listeners)
    prepares_in_background: bool = False  # since training comes between `prepare` and the first save

    def __post_init__(self) -> None:
        paths.check_prefix(self.prefix)
        flags = ("remove_redundancy", "overlap", "overwrite", "mindformers_metadata")
        check_flags(**{name: getattr(self, name) for name in flags})
        if self.threads is not None:
            whole_number("threads", self.threads, least=1)
        if type(self.timeout) not in (int, float) or not self.timeout > 0:
            raise InvalidArgumentError(f"timeout must be a positive number of seconds, not {self.timeout!r}")


@dataclass
class SaveRequest:
    step: int
    consumed_samples: int | None = None
    global_batch_size: int | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, Any] = field(default_factory=dict)
    common: Mapping[str, Any] = field(default_factory=dict)  # for MindFormers' common.json
    pin: bool = False
    trainable_only: bool = False
    blocking: bool = False
    skipped_samples: int = 0
    local_only: bool = False

    def __post_init__(self) -> None:
        self.step = whole_number("step", self.step)
        if self.consumed_samples is not None:
            self.consumed_samples = whole_number("consumed_samples", self.consumed_samples)
        if self.global_batch_size is not None:
            self.global_batch_size = whole_number("global_batch_size", self.global_batch_size, least=1)
        self.skipped_samples = whole_number("skipped_samples", self.skipped_samples)
        check_flags(
            pin=self.pin, trainable_only=self.trainable_only, blocking=self.blocking, local_only=self.local_only
        )
        for name, mapping in (("extra", self.extra), ("metrics", self.metrics), ("common", self.common)):
            if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
                raise InvalidArgumentError(f"{name} must be a mapping whose keys are text")
        self.metrics = {name: _metric(name, value) for name, value in self.metrics.items() if value is not None}
        try:  # a copy, as the caller may change it while the save is under way
            self.common = json.loads(json.dumps(dict(self.common), default=lambda number: number.item()))
        except (AttributeError, TypeError, ValueError):
            raise InvalidArgumentError(f"the fields of common.json must be numbers, not {self.common!r}") from None

    @property
    def agreed(self) -> tuple[object, ...]:
        """What all ranks have to pass alike."""
        position = self.step, self.consumed_samples, self.skipped_samples, self.global_batch_size
        return *position, self.pin, self.trainable_only, self.blocking, self.local_only


def _metric(name: str, value: Any) -> float | None:
    try:
        number = float(value.detach() if getattr(value, "grad_fn", None) else value)  # or PyTorch warns
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"the metric {name!r} must be a number, not {value!r}") from None
    return number if math.isfinite(number) else None
