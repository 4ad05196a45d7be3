"""Printing. Everything is passed as Text, so no name or path is ever read as markup or as a control code."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

SHOWN = 20  # rows of a list that can run to thousands

_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
_PIPE_WIDTH = 10_000  # nothing wraps on its way to grep

Cell = str | tuple[str, str]  # text, or text and its style


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else _PIPE_WIDTH, highlight=False)


def text(*parts: Cell) -> Text:
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((_printable(words), style) for words, style in styled))


def say(*parts: Cell, stderr: bool = False) -> None:
    """One line. The terminal wraps it, so that a path can still be copied whole."""
    console(stderr=stderr).print(text(*parts), soft_wrap=True)


def say_note(note: str) -> None:
    say(("Note: ", "yellow"), note)


def say_wrapped(label: Cell, words: str) -> None:
    """Further lines start under the first word."""
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"))
    grid.add_row(text(label), text(words))
    _print_trimmed(grid)


def say_some(lines: Sequence[str]) -> None:
    for line in lines[:SHOWN]:
        say("  ", line)
    say_rest(len(lines))


def say_rest(total: int) -> None:
    if total > SHOWN:
        say((f"  and {total - SHOWN:,} more; --json has them all", "dim"))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, wide: str = "") -> None:
    """A heading that starts with ">" is set to the right. Only the columns in `wide` give way on a narrow screen."""
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold dim")
    for heading in headings:
        name = heading.removeprefix(">")
        table.add_column(
            name, justify="left" if name == heading else "right", overflow="fold", no_wrap=name not in wide.split()
        )
    for row in rows:
        table.add_row(*map(text, row))
    _print_trimmed(table)


def print_json(result: Any) -> None:
    print(json.dumps(msgspec.to_builtins(result, enc_hook=str, str_keys=True)))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    columns = (
        "{task.description}",
        progress.BarColumn(24),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


def size(nbytes: float) -> str:
    power = next((n for n in range(len(_UNITS)) if nbytes < 999.95 * 1000**n), len(_UNITS) - 1)
    return f"{nbytes / 1000**power:.{1 if power else 0}f} {_UNITS[power]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dims(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _print_trimmed(renderable: RenderableType) -> None:
    out = console()
    for segments in out.render_lines(renderable, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


def _printable(words: str) -> str:
    return words if words.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)
