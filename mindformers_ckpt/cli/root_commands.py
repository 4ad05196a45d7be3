"""The commands that change a root."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mindformers_ckpt.cli import options as o
from mindformers_ckpt.cli.options import ExitCode
from mindformers_ckpt.cli.terminal import print_json, progress_bar, say
from mindformers_ckpt.errors import InvalidArgumentError

if TYPE_CHECKING:
    from mindformers_ckpt.offline import Pin

_Step = Annotated[str, Argument(metavar="CKPT", help="A checkpoint, or a checkpoint directory.")]


def prune(
    root: o.Root,
    keep_last: Annotated[int | None, Option(metavar="N", help="Keep the newest N checkpoints.")] = None,
    keep_every: Annotated[int | None, Option(metavar="N", help="Keep the steps that are multiples of N.")] = None,
    keep_step: Annotated[list[int] | None, Option(metavar="STEP", help="Keep this step. Repeatable.")] = None,
    keep_lowest: Annotated[
        list[str] | None, Option(metavar="METRIC[=N]", help="Keep the N checkpoints where it is lowest.")
    ] = None,
    keep_highest: Annotated[
        list[str] | None, Option(metavar="METRIC[=N]", help="Keep the N checkpoints where it is highest.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Delete. Without it, only the plan is shown.")] = False,
    as_json: o.Json = False,
) -> ExitCode:
    """Remove old checkpoints and the leftovers of failed saves.

    A checkpoint stays if any option keeps it. So do pinned and held ones, bases, those of other runs and the newest
    intact one, which is verified first. With no --keep option only leftovers go. A job that is running removes the
    checkpoints itself, between two saves.

    \b
    Example:
      mfckpt prune out/ckpt --keep-last 3 --keep-lowest loss --yes
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.findings import show_pruning
    from mindformers_ckpt.root.retention import KeepBest, KeepEvery, KeepPolicy, KeepSteps

    keep: list[KeepPolicy] = [KeepBest(*_metric_and_count(words), "min") for words in keep_lowest or ()]
    keep += [KeepBest(*_metric_and_count(words), "max") for words in keep_highest or ()]
    keep += [] if keep_every is None else [KeepEvery(keep_every)]
    keep += [KeepSteps(keep_step)] if keep_step else []
    with progress_bar("Verifying") as progress:
        done = offline.prune(root, keep_last=keep_last, keep=keep, delete=yes, progress=progress)
    (print_json if as_json else show_pruning)(done)
    return ExitCode.FAILED if done.stuck else ExitCode.OK


def rollback(
    root: Annotated[str, Argument(metavar="ROOT", help="The checkpoint directory, or one checkpoint in it.")],
    step: Annotated[int | None, Argument(metavar="STEP", help="By default, the one that a resume would take.")] = None,
    quick: o.Quick = False,
    as_json: o.Json = False,
) -> ExitCode:
    """Make an earlier checkpoint the latest.

    The checkpoint is verified first, and nothing is removed. With no step, this restores a lost
    latest_checkpointed_iteration.txt.

    \b
    Example:
      mfckpt rollback out/ckpt 2000
    """
    from mindformers_ckpt import offline
    from mindformers_ckpt.cli.findings import show_rollback

    with progress_bar("Verifying") as progress:
        done = offline.rollback(root, step, quick=quick, progress=progress)
    (print_json if as_json else show_rollback)(done)
    return ExitCode.OK


def pin(
    path: _Step,
    step: Annotated[int | None, Argument(metavar="STEP", help="By default, the latest healthy one.")] = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Keep a checkpoint whatever any policy says.

    A job may be running.

    \b
    Example:
      mfckpt pin out/ckpt/iteration_00002000
      mfckpt pin out/ckpt 2000
    """
    from mindformers_ckpt import offline

    (print_json if as_json else _show_pin)(offline.pin(path, step))
    return ExitCode.OK


def unpin(
    path: _Step,
    step: Annotated[int | None, Argument(metavar="STEP", help="The step in that directory.")] = None,
    as_json: o.Json = False,
) -> ExitCode:
    """Take back a pin, so that the checkpoint may be pruned.

    \b
    Example:
      mfckpt unpin out/ckpt 2000
    """
    from mindformers_ckpt import offline

    (print_json if as_json else _show_pin)(offline.unpin(path, step))
    return ExitCode.OK


def _show_pin(done: "Pin") -> None:
    if done.changed:
        say(("Pinned " if done.pinned else "Unpinned ", "bold green"), f"step {done.step} in {done.path}")
    else:
        say(f"Step {done.step} in {done.path} was {'pinned already' if done.pinned else 'not pinned'}")


def _metric_and_count(words: str) -> tuple[str, int]:
    metric, equals, count = words.rpartition("=")
    try:
        return (metric, int(count)) if equals else (words, 1)
    except ValueError:
        raise InvalidArgumentError(f"expected a metric and a count, such as loss=2, not {words!r}") from None


COMMANDS: dict[str, Callable[..., ExitCode]] = {"prune": prune, "rollback": rollback, "pin": pin, "unpin": unpin}
