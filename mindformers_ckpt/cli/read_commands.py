"""The commands that only read. Each imports what it needs when it runs, so that `--help` is instant."""

from collections.abc import Callable
from datetime import timedelta
from typing import Annotated

from typer import Argument, Option

from mindformers_ckpt.cli import options as o
from mindformers_ckpt.cli.options import ExitCode
from mindformers_ckpt.cli.terminal import print_json, progress_bar, say


def list_steps(
    checkpoint: o.Checkpoint,
    max_age: Annotated[
        str | None, Option(metavar="AGE", help="Exit with 1 if the latest healthy one is older, such as 2h.")
    ] = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Show the checkpoints with their metrics, health and pins.

    Reads only indexes and file names, and marks the checkpoint that a resume would take. Exits with 1 if there is none.

    \b
    Example:
      mfckpt list out/ckpt
      mfckpt list out/ckpt --max-age 90m
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.steps import show_listing

    limit = None if max_age is None else o.read_age(max_age)
    listing = offline.list_steps(checkpoint)
    (print_json if as_json else show_listing)(listing)
    if limit is not None and listing.resume and ((age := listing.age_seconds) is None or age > limit):
        saved = "has no date" if age is None else f"was saved {timedelta(seconds=round(age))} ago"
        say(("Too old: ", "bold red"), f"the newest healthy step {saved}, and the limit is {max_age}.", stderr=True)
        return ExitCode.NO
    return ExitCode.OK if listing.resume else ExitCode.NO


def inspect(
    checkpoint: o.Checkpoint,
    include: o.Include = None,
    exclude: o.Exclude = None,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor.")] = False,
    ranks: Annotated[bool, Option("--ranks", help="List every rank, however many there are.")] = False,
    stats: Annotated[bool, Option("--stats", help="Read the values: find NaN, Inf and all-zero tensors.")] = False,
    as_json: o.Json = False,
) -> ExitCode:
    """Show totals, stages, ranks and tensors.

    With --stats, exits with 1 if a tensor holds NaN or Inf.

    \b
    Example:
      mfckpt inspect out/ckpt -i '*.layers.3.*' --stats
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.contents import show_inspection

    with progress_bar("Reading") as progress:
        found = offline.inspect(
            checkpoint, include=include or None, exclude=exclude or (), stats=stats, progress=progress
        )
    if as_json:
        print_json(found)
    else:
        show_inspection(found, tensors=tensors or bool(include or exclude), ranks=ranks)
    return ExitCode.NO if found.not_finite else ExitCode.OK


def verify(
    checkpoint: o.Checkpoint,
    all_steps: Annotated[bool, Option("--all", help="Check every checkpoint, not only the latest.")] = False,
    quick: o.Quick = False,
    as_json: o.Json = False,
) -> ExitCode:
    """Check every checksum, and that every tensor is whole.

    Exits with 1 if anything is damaged.

    \b
    Example:
      mfckpt verify out/ckpt --all
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.findings import show_verification

    with progress_bar("Verifying") as progress:
        found = offline.verify(checkpoint, all_steps=all_steps, quick=quick, progress=progress)
    (print_json if as_json else show_verification)(found)
    return ExitCode.OK if found.ok else ExitCode.NO


def diff(
    first: Annotated[str, Argument(metavar="FIRST", help="A checkpoint, or a directory of them.")],
    second: Annotated[str, Argument(metavar="SECOND", help="The one to compare it with.")],
    tolerance: Annotated[float, Option(metavar="X", help="The largest absolute difference to take as equal.")] = 0.0,
    weights_only: o.WeightsOnly = False,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rename: o.Renames = None,
    with_base: o.WithBase = False,
    rules: o.Rules = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Compare two checkpoints by value, on any layouts.

    Exits with 1 if they differ. --rename applies to FIRST.

    \b
    Example:
      mfckpt diff out/ckpt merged --weights-only
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.findings import show_comparison

    with progress_bar("Comparing") as progress:
        found = offline.diff(
            first,
            second,
            tolerance=tolerance,
            weights_only=weights_only,
            include=include or None,
            exclude=exclude or (),
            rename=o.read_renames(rename),
            with_base=with_base,
            rules=o.read_rules(rules),
            progress=progress,
        )
    (print_json if as_json else show_comparison)(found)
    return ExitCode.OK if found.same else ExitCode.NO


COMMANDS: dict[str, Callable[..., ExitCode]] = {"list": list_steps, "inspect": inspect, "verify": verify, "diff": diff}
