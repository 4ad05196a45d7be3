"""What a load did."""

import logging
import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal

from mindformers_ckpt.errors import some_of
from mindformers_ckpt.store.location import PublicPath

logger = logging.getLogger("mindformers_ckpt")


@dataclass
class LoadReport:
    """What a load did. Names cover the whole job, while `bytes_read`, `extra` and the learning rates are this rank's.

    Example:
        >>> report = load_checkpoint("saved", stages, optimizer)
        >>> report.step, report.missing
        (2, [])
    """

    path: PublicPath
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
    learning_rates: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # configured, and stored instead
    kept_learning_rates: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # configured, and stored but unused
    same_layout: bool = False
    rng_restored: bool = False  # the next draws are those of the unbroken run
    skipped: dict[str, str] = field(default_factory=dict)  # damaged or diverged newer steps, and why
    bytes_read: int = 0
    divergence: str | None = None  # what is not finite, if the step that was asked for is marked as diverged
    skipped_samples: int = 0  # passed over without training; the data carries on after these and the consumed ones
    other_runtime: str | None = None  # the runtime that saved the step, if this job has another
    not_carried_over: list[str] = field(default_factory=list)  # what only that runtime could have used
    tier: Literal["local", "peer", "root"] = "root"  # the farthest place from which any rank took tensors
    overridden_rates: list[str] = field(default_factory=list)  # of `learning_rates`, those now configured otherwise
    first_copies: list[str] = field(default_factory=list)  # their saved copies differ, and all ranks got the first

    def __repr__(self) -> str:
        counts = {name: len(getattr(self, name)) for name in ("loaded", "missing", "unexpected", "cast", "renamed")}
        listed = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        return f"<LoadReport step {self.step} from {self.path}: {listed or 'nothing loaded'}>"


def log_surprises(report: LoadReport, rank: int, *, resuming: bool) -> None:
    if replaced := {name: report.learning_rates[name] for name in report.overridden_rates}:
        logger.warning("Stored learning rates replace the configured ones: %s", _changes(replaced))
    if kept := {name: pair[::-1] for name, pair in report.kept_learning_rates.items()}:
        logger.warning("The configured learning rates stand, and differ from the stored ones: %s", _changes(kept))
    if rank:
        return
    if report.divergence:
        logger.warning("%s is marked as diverged: %s", report.path, report.divergence)
    if report.not_carried_over:
        logger.warning("From %s, %s could not carry over", report.other_runtime, some_of(report.not_carried_over[::-1]))
    if report.first_copies:
        logger.warning("The saved copies of %s differ; every rank got the lowest rank's", some_of(report.first_copies))
    if report.missing:
        logger.warning("%s has nothing that fits %s, which kept their values", report.path, some_of(report.missing))
    if report.unexpected:
        logger.warning("%s also holds %s, which no rank asked for", report.path, some_of(report.unexpected))
    if resuming and report.step and not report.rng_restored:
        logger.info("Not all random generators were restored: the layout has changed, or some were not saved")


def _changes(rates: dict[str, tuple[Any, Any]]) -> str:
    return some_of([f"{name}: {reprlib.repr(old)} to {reprlib.repr(new)}" for name, (old, new) in rates.items()], 3)
