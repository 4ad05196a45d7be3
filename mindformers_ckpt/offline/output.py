"""An output folder that appears whole and durable, or not at all."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from mindformers_ckpt.errors import InvalidArgumentError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.root.writer import publisher_for
from mindformers_ckpt.store.location import Location


@contextmanager
def new_folder(out: Location, sources: Iterable[Location]) -> Iterator[Location]:
    """Yields a staging folder that becomes `out`. The caller syncs the files and folders that it puts there."""
    out = check_output(out, sources)
    try:
        with _signals_as_exits(), publisher_for(out).new_output(out) as staging:
            yield staging
    except StorageError as error:
        raise StorageError(f"cannot write {out}: {error}. Nothing was left there.", file=out) from error


def for_others(out: Location) -> Location:
    """An export is made for a server to read, which often runs as another user."""
    return Location(out.store.for_others(), out.key, out.plain_store, out.storage_options)


def check_output(out: Location, sources: Iterable[Location]) -> Location:
    """Returns `out` with its links followed."""
    for source in sources:
        if out.is_within(source):
            raise InvalidArgumentError(f"the output {out} would be within its source {source}; choose another folder")
    if (real := out.resolve()).exists() and (not real.is_folder() or real.list()):
        raise InvalidArgumentError(f"{out} exists and is not an empty folder; choose another, or remove it first")
    return real


def folders_of(source: Source) -> list[Location]:
    """A step's root counts too: an output in it would pass for one of its steps, or be in a job's way."""
    steps = [source.location, *([source.base.location] if isinstance(source, LayeredSource) else [])]
    return [step.parent if (step.parent / paths.TRACKER).exists() else step for step in steps]


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """A scheduler's SIGTERM or a lost terminal would end the process with no clean-up."""

    def leave(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
        raise SystemExit(128 + number)

    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.signal(number, leave))
        yield
