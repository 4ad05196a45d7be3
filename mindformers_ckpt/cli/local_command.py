"""The command for a host's local folder."""

from typing import Annotated

from typer import Argument, Option

from mindformers_ckpt.cli import options as o
from mindformers_ckpt.cli.options import ExitCode
from mindformers_ckpt.cli.terminal import print_json, say, show_table, size
from mindformers_ckpt.errors import InvalidArgumentError, some_of


def local(
    folder: Annotated[str, Argument(metavar="LOCAL", help="The folder that jobs were given as `local`.")],
    clear: Annotated[bool, Option("--clear", help="Remove what jobs that have ended left there.")] = False,
    root: Annotated[str | None, Option("--root", metavar="ROOT", help="Clear only for this directory.")] = None,
    force: Annotated[bool, Option("--force", help="Also clear what the checkpoint directory lacks.")] = False,
    as_json: o.Json = False,
) -> ExitCode:
    """List or clear the local checkpoints on this host.

    Exits with 1 if --clear has kept checkpoints that their directory lacks.

    \b
    Examples:
      mfckpt local /dev/shm/run
      mfckpt local /dev/shm/run --clear
    """
    from mindformers_ckpt.offline.local_steps import clear_local, list_local

    if not clear and (force or root is not None):
        raise InvalidArgumentError("--root and --force go with --clear")
    runs = clear_local(folder, root=root, force=force) if clear else list_local(folder)
    spared = [run for run in runs if clear and not run.cleared and not run.in_use]
    if as_json:
        print_json({"runs": runs})
    elif not runs:
        say(f"{folder} holds no local steps")
    for run in () if as_json else runs:
        state = "cleared" if run.cleared else "a job is running" if run.in_use else "no job is running"
        say((run.root or run.folder, "bold"), f": {size(run.nbytes)}, {state}")
        if run.steps:
            rows = [(str(s.step), s.status, f"{some_of(s.ranks)} of {s.world_size or '?'}") for s in run.steps]
            show_table([">step", "status", "ranks here"], rows)
        if run in spared:
            say("Kept, because the root may lack this work. Resume the job, or add --force.")
    return ExitCode.NO if spared else ExitCode.OK
