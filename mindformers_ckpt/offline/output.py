"""An output folder that appears whole and durable, or not at all."""

import secrets
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mindformers_ckpt.errors import InvalidArgumentError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.store.filesystem import FileSystem, reading


@contextmanager
def new_folder(fs: FileSystem, out: Path, sources: Iterable[Path]) -> Iterator[Path]:
    """Yields a staging folder that becomes `out`. The caller syncs the files and folders that it puts there."""
    out = check_output(fs, out, sources)
    staging = out.with_name(f".mfckpt-partial-{secrets.token_hex(8)}")
    try:
        with _signals_as_exits(), ExitStack() as undo:
            for parent in reversed([folder for folder in out.parents if not fs.exists(folder)]):
                undo.callback(_remove_if_empty, fs, parent)
            fs.make_durable_folder(out.parent)
            undo.callback(fs.remove_tree, staging)
            fs.make_folder(staging)
            yield staging
            fs.sync_folder(staging)
            fs.rename(staging, out)
            undo.callback(fs.rename, out, staging)
            fs.sync_folder(out.parent)
            undo.pop_all()
    except OSError as error:
        raise StorageError(f"cannot write {out}: {error.strerror or error}. Nothing was left there.") from error


def check_output(fs: FileSystem, out: Path, sources: Iterable[Path]) -> Path:
    """Returns `out` with its links followed."""
    with reading(out):
        real = out.resolve()
        for source in sources:
            if real.is_relative_to(source.resolve()):
                raise InvalidArgumentError(
                    f"the output {out} would be within its source {source}; choose another folder"
                )
        if fs.exists(real) and (not fs.is_folder(real) or fs.list_folder(real)):
            raise InvalidArgumentError(f"{out} exists and is not an empty folder; choose another, or remove it first")
    return real


def folders_of(fs: FileSystem, source: Source) -> list[Path]:
    """A step's root counts too: an output in it would pass for one of its steps, or be in a job's way."""
    steps = [source.path, *([source.base.path] if isinstance(source, LayeredSource) else [])]
    return [step.parent if fs.exists(step.parent / paths.TRACKER) else step for step in steps]


def _remove_if_empty(fs: FileSystem, folder: Path) -> None:
    with suppress(OSError):
        fs.remove(folder)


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
