"""What a load did."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class LoadReport:
    """Names cover the whole job; `bytes_read`, `extra` and `learning_rates` are this rank's."""

    path: Path
    step: int | None = None  # rescaled from the samples if the batch size changed
    saved_step: int | None = None
    consumed_samples: int | None = None
    global_batch_size: int | None = None  # as saved
    extra: dict[str, Any] = field(default_factory=dict)
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # wanted, not stored, and left as they were
    unexpected: list[str] = field(default_factory=list)  # stored, and wanted by no rank
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)  # stored dtype, and the model's
    renamed: dict[str, str] = field(default_factory=dict)  # stored name to the model's
    refreshed_masters: list[str] = field(default_factory=list)  # filled from their weights
    learning_rates: dict[str, tuple[float, float]] = field(default_factory=dict)  # configured, and stored instead
    same_layout: bool = False
    rng_restored: bool = False
    skipped: dict[str, str] = field(default_factory=dict)  # damaged newer steps, and what is wrong with each
    bytes_read: int = 0

    def __repr__(self) -> str:
        counts = {name: len(getattr(self, name)) for name in ("loaded", "missing", "unexpected", "cast", "renamed")}
        listed = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        return f"<LoadReport step {self.step} from {self.path}: {listed or 'nothing loaded'}>"
