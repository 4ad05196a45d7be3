"""The commands that copy steps to another root, and average them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mindformers_ckpt.cli import options as o
from mindformers_ckpt.cli.options import ExitCode
from mindformers_ckpt.cli.terminal import count, print_json, progress_bar, say, say_note, size
from mindformers_ckpt.errors import InvalidArgumentError

if TYPE_CHECKING:
    from mindformers_ckpt.offline.copying import CopiedStep


def _storage_option(flag: str, whose: str) -> object:
    return Option(flag, metavar="KEY=VALUE", help=f"A storage option of the {whose}, such as profile=lab. Repeatable.")


def copy(
    source: Annotated[str, Argument(metavar="SOURCE", help="A checkpoint, or a directory of them.")],
    target: Annotated[str, Argument(metavar="TARGET", help="The checkpoint directory to copy into.")],
    last: Annotated[int | None, Option(metavar="N", help="Only the newest N healthy checkpoints.")] = None,
    follow: Annotated[bool, Option("--follow", help="Go on to copy each new checkpoint.")] = False,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop following after this long with no new checkpoint.")
    ] = None,
    base: o.Base = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Copy even if another job has saved there. Nothing is deleted.")
    ] = False,
    source_option: Annotated[list[str] | None, _storage_option("--source-option", "source")] = None,
    target_option: Annotated[list[str] | None, _storage_option("--target-option", "target")] = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Copy and verify checkpoints, along with their base.

    After an interruption, run it again: it carries on where it stopped.

    \b
    Examples:
      mfckpt copy out/ckpt s3://bucket/run --follow
      mfckpt copy s3://bucket/run/iteration_00002000 restored
    """
    from mindformers_ckpt.offline import copying

    def show(step: "CopiedStep") -> None:
        say(("Copied ", "green"), f"step {step.step} to {step.path} ({size(step.nbytes)})")

    with progress_bar("Copying") as progress:
        done = copying.copy(
            source,
            target,
            last=last,
            follow=follow,
            timeout=timeout,
            base=base,
            overwrite=overwrite,
            on_step=None if as_json else show,
            progress=progress,
            storage_options=_read_options("--source-option", source_option),
            target_storage_options=_read_options("--target-option", target_option),
        )
    if as_json:
        print_json(done)
        return ExitCode.OK
    latest = "" if done.latest is None else f" The latest step of {done.target} is {done.latest}."
    say(f"{count(len(done.copied), 'step')} copied, {len(done.already_there):,} already there.{latest}")
    for note in done.notes:
        say_note(note)
    return ExitCode.OK


def average(
    root: o.Root,
    out: o.Out,
    last: Annotated[int | None, Option(metavar="N", help="The newest N healthy checkpoints.")] = None,
    step: Annotated[
        list[str] | None, Option("--step", metavar="STEP", help="A step in ROOT, or any checkpoint. Repeatable.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="W,W,...", help="One for each --step in turn, or with --last the oldest first.")
    ] = None,
    dtype: o.Dtype = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    with_optimizer: Annotated[
        bool, Option("--with-optimizer", help="Add the newest checkpoint's optimizer state, to train on.")
    ] = False,
    with_base: o.WithBase = False,
    base: o.Base = None,
    differing_copies: o.DifferingCopies = "refuse",
    layout: o.LayoutFile = None,
    pp: o.Pp = None,
    tp: o.Tp = None,
    fsdp: o.Fsdp = None,
    ep: o.Ep = None,
    interleave: o.Interleave = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Write the mean of several checkpoints' weights.

    \b
    Examples:
      mfckpt average out/ckpt mean --last 4
      mfckpt average out/ckpt mean --step 1000 --step 2000 --weights 1,3
    """
    from mindformers_ckpt.offline import averaging

    try:
        shares = None if weights is None else [float(word) for word in weights.split(",")]
    except ValueError:
        raise InvalidArgumentError(f"--weights takes numbers with commas between them, not {weights!r}") from None
    with progress_bar("Averaging") as progress:
        done = averaging.average(
            root,
            out,
            last=last,
            steps=[int(word) if word.isdecimal() and len(word) < 20 else word for word in step] if step else None,
            weights=shares,
            layout=o.read_layout(layout, pp=pp, tp=tp, fsdp=fsdp, ep=ep, interleave=interleave),
            dtype=dtype,
            include=include or None,
            exclude=exclude or (),
            with_optimizer=with_optimizer,
            with_base=with_base if base is None else base,
            differing_copies=differing_copies,
            progress=progress,
        )
    if as_json:
        print_json(done)
        return ExitCode.OK
    say(("Wrote ", "green"), f"{done.out} as step {done.step}, with {count(done.tensors, 'tensor')} from")
    for source, weight in zip(done.sources, done.weights, strict=True):
        say(f"  {weight:.4f} x {source}")
    for note in done.notes:
        say_note(note)
    return ExitCode.OK


def _read_options(flag: str, pairs: list[str] | None) -> dict[str, str]:
    """No error quotes a pair, since it may hold a secret."""
    options: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or options.setdefault(key, value) != value:
            raise InvalidArgumentError(f"{flag} takes KEY=VALUE, and each KEY once")
    return options


COMMANDS: dict[str, Callable[..., ExitCode]] = {"copy": copy, "average": average}
