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

    Attributes:
        path: The checkpoint that was loaded.
        step: The step to carry on from. It differs from `saved_step` if the batch size has changed.
        saved_step: The step at which the checkpoint was saved.
        consumed_samples: The samples that the run had trained on.
        skipped_samples: The samples that it had passed over. The data carries on after these and the consumed ones.
        global_batch_size: The batch size, as it was saved.
        extra: The stored values, with your own objects, now restored, in place of their states. A moving average that
            you did not pass comes as a mapping that reads each whole tensor by its name.
        loaded: The tensors that were filled.
        missing: The model's tensors that the checkpoint lacks, and that kept their values.
        unexpected: The stored tensors that no rank asked for.
        cast: The stored dtype and the model's, for each tensor that was cast.
        renamed: The model's name for each stored name that was changed.
        refreshed_masters: The optimizer's master copies that were filled from their weights.
        learning_rates: The configured and the stored value of each rate or setting where the stored one was taken.
        kept_learning_rates: The same, where the configured one was kept.
        overridden_rates: Those of `learning_rates` that the script now configures differently than the saved run did.
        first_copies: The tensors whose saved copies differ, and of which every rank got the lowest rank's.
        skipped: The newer checkpoints that were passed over, each with the reason.
        divergence: What is not finite, if you asked for a diverged checkpoint by its folder.
        same_layout: Whether the job has the layout that saved the checkpoint.
        rng_restored: Whether the next random draws are those of an uninterrupted run. It is false on another layout, if
            a Cell keeps random state that MindSpore does not expose, or if the job's cards and the stored generators do
            not pair up. A model that is still on the CPU gets the stored state on every card's generator.
        tier: The farthest place from which any rank took tensors: its own host ("local"), another host ("peer") or the
            checkpoint directory ("root").
        other_runtime: The framework that saved the checkpoint, if this job uses another.
        not_carried_over: The state that only that framework could have used.
        bytes_read: How many bytes this rank read.

    Example:
        >>> report = load_checkpoint("saved", stages, optimizer)
        >>> report.step, report.missing
        (2, [])
    """

    path: PublicPath
    step: int | None = None
    saved_step: int | None = None
    consumed_samples: int | None = None
    global_batch_size: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    refreshed_masters: list[str] = field(default_factory=list)
    learning_rates: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    kept_learning_rates: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    same_layout: bool = False
    rng_restored: bool = False
    skipped: dict[str, str] = field(default_factory=dict)
    bytes_read: int = 0
    divergence: str | None = None
    skipped_samples: int = 0
    other_runtime: str | None = None
    not_carried_over: list[str] = field(default_factory=list)
    tier: Literal["local", "peer", "root"] = "root"
    overridden_rates: list[str] = field(default_factory=list)
    first_copies: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        counts = {name: len(getattr(self, name)) for name in ("loaded", "missing", "unexpected", "cast", "renamed")}
        listed = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        return f"<LoadReport step {self.step} from {self.path}: {listed or 'nothing loaded'}>"


def log_surprises(report: LoadReport, rank: int, *, resuming: bool) -> None:
    if replaced := {name: report.learning_rates[name] for name in report.overridden_rates}:
        logger.warning("Stored learning rates replace the configured ones: %s", _changes(replaced))
    if kept := {name: pair[::-1] for name, pair in report.kept_learning_rates.items()}:
        logger.warning("The configured learning rates replace the stored ones: %s", _changes(kept))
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
