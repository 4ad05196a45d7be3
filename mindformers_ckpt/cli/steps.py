"""Showing a root's steps, with what an operator needs to choose among them."""

from collections.abc import Callable

from mindformers_ckpt.cli.contents import FORMATS
from mindformers_ckpt.cli.terminal import Cell, count, say, say_some, show_table, size
from mindformers_ckpt.formats.native.manifest import LOSS
from mindformers_ckpt.offline.listing import Listing, StepInfo

_STATE_STYLES = {"complete": "green", "unfinished": "yellow"}
_METRICS_SHOWN = 6


def show_listing(listing: Listing) -> None:
    say((str(listing.path), "bold"))
    if listing.steps:
        columns = _columns(listing)
        rows = ([cell(info) for cell in columns.values()] for info in listing.steps)
        show_table(list(columns), rows, wide="Layout Metrics Notes")
    say()
    say_some([info.problem.replace(f"{listing.path}/", "") for info in listing.steps if info.problem])
    if listing.tracker_problem:
        say((listing.tracker_problem, "yellow"), "; mend it with `mfckpt rollback`.")
    if listing.resume is None:
        say(("There is no step to resume from.", "red"))
    elif listing.resume.step is not None:
        say("A resume would take ", (f"step {listing.resume.step}", "bold"), ". `mfckpt verify` checks its bytes.")


def _columns(listing: Listing) -> dict[str, Callable[[StepInfo], Cell]]:
    columns: dict[str, Callable[[StepInfo], Cell]] = {
        "": lambda info: (">" if info is listing.resume else "", "bold green"),
        ">Step": lambda info: ("-" if info.step is None else str(info.step), "bold" if info is listing.resume else ""),
        "Saved": lambda info: f"{info.time.astimezone():%Y-%m-%d %H:%M}" if info.time else "-",
        ">Size": lambda info: size(info.nbytes),
        "Layout": _layout,
        "State": lambda info: (info.state, _STATE_STYLES.get(info.state, "red")),
    }
    names = {name for info in listing.steps for name in info.metrics}
    if LOSS in names:
        columns[">Loss"] = lambda info: _number(info.metrics[LOSS]) if LOSS in info.metrics else "-"
    if names - {LOSS}:
        columns["Metrics"] = _other_metrics
    return columns | {"Notes": _notes}


def _layout(info: StepInfo) -> str:
    if (layout := info.layout) is None:
        return "-"
    return count(layout.world_size, "rank") + (f", pp {len(layout.stages)}" if len(layout.stages) > 1 else "")


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.6g}"


def _other_metrics(info: StepInfo) -> str:
    pairs = [f"{name}={_number(value)}" for name, value in sorted(info.metrics.items()) if name != LOSS]
    rest = [f"and {len(pairs) - _METRICS_SHOWN} more in --json"] if len(pairs) > _METRICS_SHOWN else []
    return ", ".join(pairs[:_METRICS_SHOWN] + rest)


def _notes(info: StepInfo) -> Cell:
    is_whole = info.state == "complete"
    notes = {
        FORMATS.get(info.format or "", ""): info.format in FORMATS,
        "pinned": info.pinned,
        f"held by {' and '.join(dict.fromkeys(info.held_by))}": bool(info.held_by),
        f"in {info.path.name}": info.kept_aside,
        "trainable only": info.trainable_only,
        "no optimizer": is_whole and not info.has_optimizer,
        "not resumed": is_whole and not info.on_resume_path,
    }
    return ", ".join(note for note, applies in notes.items() if applies), "dim"
