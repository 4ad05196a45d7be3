"""Showing what checkpoints hold: a root's steps, and one step's totals, stages and tensors."""

import math
from collections.abc import Callable

from mindformers_ckpt.cli.terminal import (
    SHOWN,
    Cell,
    console,
    count,
    dims,
    say,
    say_note,
    say_rest,
    say_some,
    say_wrapped,
    show_table,
    size,
)
from mindformers_ckpt.errors import some_of
from mindformers_ckpt.offline.inspection import Inspection, TensorRow
from mindformers_ckpt.offline.resharding import Resharding
from mindformers_ckpt.offline.stages import Stage, as_ranges
from mindformers_ckpt.offline.survey import SavedLayout

FORMATS = {
    "mindformers": "MindFormers",
    "mindspore": "MindSpore",
    "huggingface": "Hugging Face",
    "pytorch": "PyTorch",
    "hyper-parallel": "hyper-parallel",
}
_RANKS_SHOWN = 16
_BAR_WIDTH = 20
_WIDE_SCREEN = 100


def show_inspection(found: Inspection, *, tensors: bool, ranks: bool) -> None:
    say((str(found.path), "bold"))
    facts = {
        "step": found.step,
        "samples": found.consumed_samples,
        "skipped samples": found.skipped_samples or None,
        "batch size": found.global_batch_size,
    }
    stated = [f"{name} {value}" for name, value in facts.items() if value is not None]
    say(", ".join([f"{FORMATS.get(found.format, found.format)} format", *stated]))
    if found.base:
        say(f"Only trainable weights, on top of {found.base}")
    if found.extra_keys:
        say(f"Extra state: {', '.join(found.extra_keys)}")
    if found.missing_files:
        say((f"Missing: {some_of(found.missing_files, 3)}", "red"))
    say()
    _show_totals(found)
    say()
    _show_layout(found.layout, found.bytes_by_rank, every_rank=ranks)
    if tensors:
        say()
        _show_tensors(found.tensors)
    if found.tensors and found.tensors[0].stats:
        say()
        _show_stats(found)


def show_resharding(done: Resharding) -> None:
    what = f"step {done.step} ({count(done.tensors, 'tensor')}, {size(sum(done.bytes_by_rank))})"
    if not done.problems:
        _show_layout(done.layout, done.bytes_by_rank, every_rank=False)
        say()
    for note in done.notes:
        say_note(note)
    if done.problems:
        say(("Does not fit: ", "bold red"), str(done.source))
        say_some(done.problems)
    elif done.out is None:
        say(("Fits: ", "bold green"), f"{what} loads on this layout. Nothing was written.")
    else:
        say(("Wrote ", "bold green"), f"{what} to {done.out}")


def _show_totals(found: Inspection) -> None:
    rows: list[list[Cell]] = []
    for role, label in (("model", "weights"), ("optimizer", "optimizer")):
        totals = [total for total in found.totals if total.role == role]
        lines = [(t.dtype, t.tensors, t.elements, t.nbytes) for t in totals]
        if len(lines) > 1:
            lines.insert(
                0,
                ("all", sum(t.tensors for t in totals), sum(t.elements for t in totals), sum(t.nbytes for t in totals)),
            )
        for number, (dtype, tensors, elements, nbytes) in enumerate(lines):
            cells = "" if number else label, dtype, f"{tensors:,}", f"{elements:,}", size(nbytes)
            rows.append([(cell, "dim" if number else "") for cell in cells])
    show_table(["", "Dtype", ">Tensors", ">Elements", ">Size"], rows)


def _show_layout(layout: SavedLayout, written: list[int], *, every_rank: bool) -> None:
    """Each stage's layers, and under them a bar of the bytes written: one for each rank, or one for the stage."""
    mesh = f", mesh {dims(layout.mesh)}" if len(layout.mesh) > 1 else ""
    say((f"{count(layout.world_size, 'rank')} in {count(len(layout.stages), 'stage')}{mesh}", "bold"))
    by_rank = every_rank or layout.world_size <= _RANKS_SHOWN
    groups = [[[rank] for rank in stage.ranks] if by_rank else [stage.ranks] for stage in layout.stages]
    longest = max((sum(written[rank] for rank in ranks) for own in groups for ranks in own), default=0)
    width = max((len(as_ranges(ranks)) for own in groups for ranks in own), default=0)
    for number, (stage, own) in enumerate(zip(layout.stages, groups, strict=True)):
        say_wrapped((f"Stage {number}  ", "bold"), _holdings(stage))
        for ranks in own:
            loads = [written[rank] for rank in ranks]
            spread = "" if by_rank else f"  {' to '.join(dict.fromkeys(map(size, (min(loads), max(loads)))))} each"
            label = f"  {'rank' if by_rank else 'ranks'} {as_ranges(ranks):<{width}}  "
            say(label, _bar(sum(loads), longest), f" {size(sum(loads)):>8}", (spread, "dim"))


def _holdings(stage: Stage) -> str:
    stacks = [f"{stack} {as_ranges(numbers)}".strip() for stack, numbers in stage.layers.items()]
    return ", ".join([*_first_few(stacks), *_first_few(stage.modules)])


def _first_few(names: list[str], limit: int = 4) -> list[str]:
    return names if len(names) <= limit else [*names[: limit - 1], f"and {len(names) - limit + 1:,} more"]


def _bar(nbytes: int, longest: int) -> Cell:
    block = "#" if console().options.ascii_only else "\N{LOWER SEVEN EIGHTHS BLOCK}"
    return (block * -(-_BAR_WIDTH * nbytes // max(longest, 1))).ljust(_BAR_WIDTH), "cyan"


def _show_tensors(tensors: list[TensorRow]) -> None:
    columns: dict[str, Callable[[TensorRow], str]] = {
        "Tensor": lambda row: row.name + " (copies differ)" * row.copies_differ,
        "Dtype": lambda row: row.dtype,
        "Shape": lambda row: dims(row.shape),
    }
    if console().width >= _WIDE_SCREEN:
        columns["Pieces"] = lambda row: dims(row.fragments) if math.prod(row.fragments) > 1 else "-"
        columns[">Size"] = lambda row: size(row.nbytes)
    if any(row.stats for row in tensors):
        columns[">Largest"] = lambda row: f"{row.stats.largest:.3g}" if row.stats else ""
    show_table(list(columns), ([cell(row) for cell in columns.values()] for row in tensors), wide="Tensor")


def _show_stats(found: Inspection) -> None:
    if wild := found.not_finite:
        say((f"NaN or Inf in {count(len(wild), 'tensor')}:", "bold red"))
        rows = [[row.name, f"{row.stats.nan:,}", f"{row.stats.inf:,}"] for row in wild[:SHOWN] if row.stats]
        show_table(["Tensor", ">NaN", ">Inf"], rows, wide="Tensor")
        say_rest(len(wild))
    else:
        say((f"No NaN or Inf in {count(len(found.tensors), 'tensor')}.", "green"))
    if zeros := [row.name for row in found.tensors if row.stats and row.stats.all_zero]:
        say((f"All zero, {count(len(zeros), 'tensor')}:", "yellow"))
        say_some(zeros)
