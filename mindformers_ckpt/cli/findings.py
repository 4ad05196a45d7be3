"""Showing what a check, a comparison or a change to a root came to."""

from mindformers_ckpt.cli.terminal import SHOWN, count, dims, say, say_note, say_rest, say_some, show_table, size
from mindformers_ckpt.offline import Comparison, Pruning, Rollback, Verification


def show_verification(found: Verification) -> None:
    if found.tracker_problem:
        say(("DAMAGED  ", "bold red"), f"{found.tracker_problem}; mend it with `mfckpt rollback`")
    for verdict in found.steps:
        if verdict.damage:
            say(("DAMAGED  ", "bold red"), str(verdict.path))
            say_some([damage.message.replace(f"{verdict.path}/", "") for damage in verdict.damage])
        else:
            say(("OK  ", "bold yellow" if verdict.unchecked else "bold green"), str(verdict.path))
            contents = f"{count(verdict.tensors, 'tensor')} in {count(verdict.files, 'file')}"
            say(f"  {contents}, {size(verdict.bytes_read)} read")
        _show_unchecked(verdict.unchecked)
    for folder, divergence in found.diverged.items():
        say(("DIVERGED  ", "bold red"), f"{folder}: {divergence}, so a resume passes over it")


def show_comparison(found: Comparison) -> None:
    for label, path in zip(("first  ", "second "), found.paths, strict=True):
        say((label, "dim"), str(path))
    casts: dict[tuple[str, str], list[str]] = {}
    for name, pair in found.dtypes.items():
        casts.setdefault(pair, []).append(name)
    sections = {
        "Only in the first": found.only_in_first,
        "Only in the second": found.only_in_second,
        "Other shapes": [f"{name}: {dims(a)} and {dims(b)}" for name, (a, b) in found.shapes.items()],
    }
    for title, lines in sections.items():
        if lines:
            say()
            say((f"{title} ({len(lines):,})", "bold"))
            say_some(lines)
    if found.changed:
        say()
        rows = [
            [
                c.name,
                ("NaN or Inf", "red") if c.not_finite else f"{c.largest:.3g}",
                f"{c.differing:,} of {c.elements:,}",
            ]
            for c in found.changed[:SHOWN]
        ]
        show_table(["Tensor", ">Max diff", ">Elements"], rows, wide="Tensor")
        say_rest(len(found.changed))
    say()
    for (a, b), names in casts.items():
        say_note(f"{a} in the first and {b} in the second: {count(len(names), 'tensor')}")
    if found.extra_keys:
        say_note(f"the extra state differs: {', '.join(found.extra_keys)}")
    equal = count(found.compared - len(found.changed), "tensor")
    if found.same:
        say(("Same: ", "bold green"), equal, f", within {found.largest:.3g}" if found.largest else "")
    else:
        unmatched = sum(map(len, sections.values()))
        say(("Different: ", "bold red"), f"{equal} equal, {len(found.changed):,} changed, {unmatched:,} unmatched")


def show_pruning(done: Pruning) -> None:
    say((str(done.root), "bold"))
    if done.removals:
        rows = [
            [
                "leftover" if r.step is None else f"step {r.step}",
                size(r.nbytes),
                str(r.path).removeprefix(f"{done.root}/"),
            ]
            for r in done.removals
        ]
        show_table(["Removed" if done.deleted else "To remove", ">Size", "Path"], rows, wide="Path")
    say()
    for step, damage in done.damaged.items():
        say((f"Step {step} is damaged, so it stays and does not count: ", "red"), damage)
    for folder, reason in done.stuck.items():
        say((f"{folder} could not be removed: ", "red"), reason)
    say(f"Kept: step {', '.join(map(str, done.kept))}" if done.kept else "There are no steps.")
    freed = size(sum(removal.nbytes for removal in done.removals))
    if not done.removals:
        say("Nothing to remove.")
    elif done.deleted:
        say(("Freed ", "bold green"), freed)
    else:
        say("Nothing was deleted. Add ", ("--yes", "bold"), f" to free {freed}.")


def show_rollback(done: Rollback) -> None:
    for step, damage in done.skipped.items():
        say((f"Step {step} is damaged: ", "red"), damage)
    if done.step == done.previous_step:
        say(f"The latest step is {done.step} already. Nothing was changed.")
    else:
        was = "the tracker was missing or unreadable" if done.previous_step is None else f"it was {done.previous_step}"
        say((f"The latest step is now {done.step}", "bold green"), f"; {was}.")
    _show_unchecked(done.unchecked)
    say_some(done.notes)
    if done.later_steps:
        say(f"Later steps stay on disk, but no resume takes them: {', '.join(map(str, done.later_steps))}")


def _show_unchecked(unchecked: list[str]) -> None:
    for what in unchecked:
        say(("  Not checked: ", "yellow"), what)
