"""The entry point: every outcome becomes an exit code, and every error a line or two."""

import gc
import io
import os
import select
import signal
import sys
from typing import Annotated, NoReturn

import typer

from mindformers_ckpt import errors
from mindformers_ckpt.cli import copy_commands, read_commands, root_commands, terminal, write_commands
from mindformers_ckpt.cli.options import ExitCode
from mindformers_ckpt.config.wording import COMMAND_NAMES, reworded

_EXIT_CODES = (
    "Exit codes: 0 done; 1 damage, a difference, a misfit or too old a checkpoint was found; 2 wrong arguments; "
    "3 could not be done; 4 a job is writing there."
)

# Newer releases of typer keep their own copy of click, and export only this subclass.
_UsageError = typer.BadParameter.__mro__[1]

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _module in (read_commands, write_commands, copy_commands, root_commands):
    for _name, _command in _module.COMMANDS.items():
        app.command(_name)(_command)


@app.callback(invoke_without_command=True, epilog=_EXIT_CODES)
def _top(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """See, check and reshape checkpoints, with no accelerator and no model code.

    \b
    Example:
      mfckpt list out/ckpt
      mfckpt reshard --help
    """
    if version:
        from importlib import metadata

        print(f"mfckpt {metadata.version('mindformers_ckpt')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(ExitCode.USAGE)


def run(arguments: list[str]) -> int:
    try:
        return int(typer.main.get_command(app).main(arguments, "mfckpt", standalone_mode=False) or ExitCode.OK)
    except Exception as error:
        if isinstance(error, _UsageError):
            context = getattr(error, "ctx", None)
            message = f"{error.format_message()} See `{context.command_path if context else 'mfckpt'} --help`."  # type: ignore[attr-defined]
            error = errors.InvalidArgumentError(message)
        elif not isinstance(error, errors.CheckpointError | OSError | MemoryError):
            raise
        return _report(error, "--json" in arguments)


def main() -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or importing NumPy starts one for each core of a login node
    gc.set_threshold(100_000)  # a large index is millions of small objects, and no garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGPIPE, _end_if_unread)
    code = run(sys.argv[1:])
    sys.stdout.flush()
    sys.exit(code)


def _end_if_unread(number: int, frame: object) -> None:
    """Under `| head`, end quietly, and with no exit code of ours. A connection that drops sends this signal too."""
    outputs = select.poll()
    for stream in (sys.stdout, sys.stderr):
        outputs.register(stream, select.POLLERR)
    if outputs.poll(0):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _report(error: Exception, as_json: bool) -> ExitCode:
    message = reworded(str(error), COMMAND_NAMES) or type(error).__name__
    terminal.say(("mfckpt: ", "bold red"), message, stderr=True)
    if as_json:
        terminal.print_json({"error": type(error).__name__, "message": message})
    if isinstance(error, errors.InvalidArgumentError):
        return ExitCode.USAGE
    return ExitCode.IN_USE if isinstance(error, errors.RootInUseError) else ExitCode.FAILED
