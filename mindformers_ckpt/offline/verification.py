"""Reading every byte of a step, to say exactly what is damaged and what could not be checked."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import product

import numpy as np
from msgspec import Struct

from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DamagedCheckpointError,
    MismatchError,
    StorageError,
    some_of,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity, is_switching, retry_if_pruned
from mindformers_ckpt.formats.mindspore.files import MindSporeFiles
from mindformers_ckpt.formats.mindspore.opening import list_saves
from mindformers_ckpt.formats.mindspore.reader import MindSporeCheckpoint
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.pytorch.contents import chunked_part, chunks_by_file, writers_of
from mindformers_ckpt.formats.pytorch.source import ChunkedSource
from mindformers_ckpt.formats.source import FileSource
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import Header
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.offline.maintenance import is_hidden, lasting_catalog
from mindformers_ckpt.offline.selection import differing_copies
from mindformers_ckpt.offline.streaming import Meter, OnProgress
from mindformers_ckpt.offline.survey import Survey, bytes_by_rank, survey_opened
from mindformers_ckpt.root.bases import check_copy, copy_name
from mindformers_ckpt.root.catalog import Entry, is_root
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.opening import is_mindspore, list_existing, open_folder, other_trainers_steps
from mindformers_ckpt.store.buffers import in_batches
from mindformers_ckpt.store.location import Location, PathLike, PublicPath, locate
from mindformers_ckpt.store.urls import StorageOptions
from mindformers_ckpt.threads import run_ahead, thread_count

_TASK_BYTES = 128 << 20
_LOST = DamagedCheckpointError, CheckpointNotFoundError

_Piece = tuple[str, str, Shape]  # name, dtype and shape


class Damage(Struct, frozen=True):
    message: str
    file: str | None = None
    tensor: str | None = None


_Read = Callable[[], tuple[int, list[Damage]]]


class StepCheck(Struct):
    path: PublicPath
    step: int | None
    format: str | None = None
    files: int = 0
    tensors: int = 0
    bytes_read: int = 0
    damage: list[Damage] = []
    unchecked: list[str] = []
    divergence: str | None = None  # what is not finite, if the step is marked as diverged

    @property
    def fatal(self) -> list[Damage]:
        """The damage that stops a resume. In our own steps, only MindFormers reads its two files."""
        spared = (paths.COMMON, paths.METADATA) if self.format == NativeCheckpoint.format else ()
        return [damage for damage in self.damage if damage.file not in spared]


class Verification(Struct, frozen=True):
    """The result of `verify`. The command's `--json` prints these fields.

    Attributes:
        ok: Whether nothing is damaged.
        steps: For each checkpoint that was checked, its `path`, its `damage` and what went `unchecked`.
        tracker_problem: What is wrong with the tracker, if anything.
        diverged: What is not finite in each diverged checkpoint, among those that were checked and those after them.
    """

    ok: bool
    steps: list[StepCheck]
    tracker_problem: str | None = None
    diverged: dict[str, str] = {}


def verify(
    checkpoint: PathLike,
    *,
    all_steps: bool = False,
    quick: bool = False,
    progress: OnProgress | None = None,
    storage_options: StorageOptions | None = None,
) -> Verification:
    """Read every byte of a checkpoint, and check it. Damage is reported in the result, and not raised.

    In a checkpoint directory the tracker is checked too. Where another program's files have no checksums, the headers,
    the sizes and the coverage of each tensor are checked, and the result says that a changed value could not have been
    noticed.

    Args:
        checkpoint: A checkpoint, or a checkpoint directory for its latest.
        all_steps: Check every checkpoint of a directory.
        quick: Check only headers and sizes.
        progress: A function that is called with the bytes done and their total.
        storage_options: How to reach a bucket.

    Example:
        >>> offline.verify("saved", all_steps=True).ok
        True
    """
    path = locate(checkpoint, storage_options=storage_options)
    return retry_if_pruned(lambda: _verify(path, all_steps, quick, progress))


def _verify(path: Location, all_steps: bool, quick: bool, progress: OnProgress | None) -> Verification:
    verdicts, marked, tracker_problem = [], [], None
    if is_root(listing := list_existing(path)):
        catalog = lasting_catalog(path)
        history = run_history(catalog)
        latest = (history.resumable or history.line)[:1]
        for entry in catalog.all_entries if all_steps else latest:
            with nullcontext() if entry in latest else suppress(CheckpointPrunedError):
                verdicts.append(verify_entry(entry, quick=quick, progress=progress))
        marked, tracker_problem = history.diverged, catalog.tracker_problem()
    elif all_steps and is_mindspore(path, listing):
        verdicts += [_Check(save, quick, progress).run() for save in list_saves(path, listing)]
    elif names := other_trainers_steps(path, listing):
        verdicts += [_Check(path / name, quick, progress).run() for name in (names[::-1] if all_steps else names[:1])]
    else:
        verdicts.append(_Check(path, quick, progress).run())
    diverged = {str(entry.folder): entry.divergence for entry in marked if entry.divergence}
    diverged |= {str(verdict.path): verdict.divergence for verdict in verdicts if verdict.divergence}
    return Verification(
        not tracker_problem and not any(v.damage for v in verdicts), verdicts, tracker_problem, diverged
    )


def verify_entry(entry: Entry, *, quick: bool = False, progress: OnProgress | None = None) -> StepCheck:
    try:
        if entry.problem:
            raise entry.problem
        return _Check(entry.folder, quick, progress).run()
    except CheckpointPrunedError:
        raise
    except _LOST as error:
        return StepCheck(entry.folder.public, entry.step, damage=[Damage(str(error))])


class _Check:
    def __init__(self, folder: Location, quick: bool, progress: OnProgress | None) -> None:
        self._folder, self._quick, self._progress = folder, quick, progress
        self._found = StepCheck(folder.public, paths.step_of(folder.name))

    def run(self) -> StepCheck:
        identity = StepIdentity(self._folder)
        with identity.unless_pruned(), self._noting(None):
            self._check(open_folder(self._folder))
        if self._found.damage and is_hidden(self._folder):  # its marker never matches the manifest's record
            self._found.damage = [Damage(f"{self._folder} is an unfinished save, or is being removed")]
        if self._found.damage and identity.has_gone():
            raise identity.pruned()
        return self._found

    def _check(self, source: FileSource) -> None:
        verdict, found = self._found, survey_opened(source)
        verdict.step, verdict.format, verdict.tensors = source.step, source.format, len(source.tensors)
        verdict.files, verdict.divergence = len(found.files), source.divergence
        verdict.damage += [Damage(f"{self._folder / name} is missing", name) for name in found.missing]
        present = found.files.keys() & found.listing
        others = (name for name in found.listing if name not in present and not paths.is_spare(name))
        if strangers := sorted(name for name in others if name.endswith(".safetensors")):
            verdict.unchecked.append(f"{some_of(strangers, 3)}: not part of the checkpoint")
        if found.lacks_optimizer:
            verdict.unchecked.append("the optimizer: its files are listed but none is there, as after no_save_optim")
        if self._quick:
            verdict.unchecked.append("the values: a quick check reads only headers and sizes")
        if isinstance(source, MindSporeCheckpoint):
            self._read_all(self._mindspore_reads(source, found), found)
            return
        if isinstance(source, ChunkedSource):
            verdict.unchecked.append("any values in safetensors or in torch.save's old format, which have no CRC")
            self._read_all(self._pytorch_reads([source, chunked_part(found.source or source)], present), found)
            return
        if trainer_state := chunked_part(found.source or source):
            self._read_all(self._pytorch_reads([trainer_state], present), found)
            present -= writers_of(trainer_state).keys()
        if isinstance(source, NativeCheckpoint):
            self._check_sidecars(source, present)
            self._check_base(source)
            digests = {name: record.digest for name, record in source.manifest.records().items()}
        else:
            verdict.unchecked.append("the values: this format has no checksums, so a changed byte cannot be noticed")
            digests = {}
        expected = _pieces_by_file(source)
        unlisted = sorted(expected.keys() - found.files.keys())
        verdict.damage += [Damage(f"the index needs {name}, but does not list it", name) for name in unlisted]
        names = [name for name in sorted(present) if found.files[name].rank is not None]
        reads = (read for name in names for read in self._reads(name, digests.get(name), expected[name]))
        self._read_all(reads, found)

    def _read_all(self, reads: Iterable[_Read], found: Survey) -> None:
        verdict = self._found
        meter, indexed = Meter(self._progress, sum(bytes_by_rank(self._folder, found))), verdict.bytes_read
        threads = thread_count(self._folder.store.limits.requests // 2)
        for nbytes, damage in run_ahead(reads, threads=threads, ahead=2 * threads):
            verdict.bytes_read += nbytes
            verdict.damage += damage
            meter.reach(verdict.bytes_read - indexed)

    def _mindspore_reads(self, source: MindSporeCheckpoint, found: Survey) -> Iterator[_Read]:
        """Opening has checked how the files fit together."""
        self._found.path = source.path
        self._found.unchecked += [source.why_copies_differ(name) for name in sorted(source.differing)[:1]]
        if any(source.files.index(file).crc is None for file in source.writers):
            self._found.unchecked.append("the values: files saved without crc_check=True have no checksums")
        for file in () if self._quick else source.writers:
            if (index := source.files.index(file)).crc:
                yield partial(_read_crc, source.files, file, found.files[file].nbytes or 0)
            else:
                yield from _in_tasks(source.files, file, index)

    def _pytorch_reads(self, sources: list[ChunkedSource | None], present: set[str]) -> Iterator[_Read]:
        for source in filter(None, dict.fromkeys(sources)):
            for file, chunks in chunks_by_file(source).items():
                if file in present:
                    yield partial(_checked, file, partial(source.files.check_chunks, file, chunks, crc=not self._quick))

    def _reads(self, file: str, digest: str | None, expected: Iterable[_Piece]) -> Iterator[_Read]:
        """First checks the header, and that each piece that the index places in this file is there."""
        reader = TensorFiles(self._folder, lambda _: digest)  # its own, so that headers do not pile up
        with self._noting(file):
            header = reader.header(file)
            self._found.bytes_read += header.data_start
            pieces = {(name, header.dtype(name), entry.shape) for name, entry in header.entries.items()}
            self._found.damage += [
                Damage(f"{self._folder / file} should hold {name!r} as {dtype} {shape}, but does not", file, name)
                for name, dtype, shape in expected
                if (name, dtype, shape) not in pieces
            ]
            if not self._quick:
                yield from _in_tasks(reader, file, header)

    def _check_sidecars(self, source: NativeCheckpoint, present: set[str]) -> None:
        if paths.METADATA in present and is_switching(self._folder):
            self._found.unchecked.append("the files for MindFormers, since the step is being saved again")
            return
        for name, record in source.manifest.files.sidecars.items():
            if name in present:
                with self._noting(name):
                    if checksums.digest_files([self._folder / name]) != record.digest:
                        raise DamagedCheckpointError(
                            f"{self._folder / name} has changed; only MindFormers reads it", file=self._folder / name
                        )
                    self._found.bytes_read += record.nbytes

    def _check_base(self, source: NativeCheckpoint) -> None:
        if (base := source.manifest.summary.progress.base) is None:
            return
        try:
            open_source(self._folder, check_base=not self._quick).check_files(optimizer=False)
            if not self._quick and (copy := self._folder.parent / copy_name(base.digest)).exists():
                check_copy(copy, base.digest)
            else:
                self._found.unchecked.append(f"the values of its base, {base.path}: verify that too")
        except (MismatchError, DamagedCheckpointError) as error:
            # Converting a Hugging Face base may take the user's own rules.
            if error.__cause__ is None or isinstance(error.__cause__, (*_LOST, StorageError)):
                self._found.damage.append(Damage(str(error)))
            else:
                self._found.unchecked.append(f"its base, {base.path}: {error.__cause__}")

    @contextmanager
    def _noting(self, file: str | None) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as error:
            self._found.damage.append(Damage(str(error), file))


def _in_tasks(reader: TensorFiles, file: str, header: Header) -> Iterator[_Read]:
    extents = sorted((entry.data_offsets, name) for name, entry in header.entries.items())
    sizes = {name: end - start for (start, end), name in extents}
    for batch in in_batches(sizes.items(), _TASK_BYTES):
        yield partial(_read, reader, file, {name: sizes[name] for name in batch})


def _read_crc(files: MindSporeFiles, file: str, nbytes: int) -> tuple[int, list[Damage]]:
    try:
        files.check_crc(file)
    except DamagedCheckpointError as error:
        return nbytes, [Damage(str(error), file)]
    return nbytes, []


def _checked(file: str, check: Callable[[], int]) -> tuple[int, list[Damage]]:
    try:
        return check(), []
    except DamagedCheckpointError as error:
        return 0, [Damage(str(error), file)]


def _read(reader: TensorFiles, file: str, sizes: dict[str, int]) -> tuple[int, list[Damage]]:
    return sum(sizes.values()), _damage_among(reader, file, list(sizes))


def _damage_among(reader: TensorFiles, file: str, names: list[str]) -> list[Damage]:
    """A check stops at the first damage, so go through the tensors again, one by one."""
    try:
        reader.check(file, names)
    except DamagedCheckpointError as error:
        if len(names) == 1:
            return [Damage(str(error), file, names[0])]
        found = [damage for name in names for damage in _damage_among(reader, file, [name])]
        return found or [Damage(f"{error} (a second read succeeded)", file)]
    return []


def _pieces_by_file(source: FileSource) -> dict[str, list[_Piece]]:
    """Where a load looks for each piece. Pieces form a grid, so together they cover a tensor exactly once."""
    by_file: dict[str, list[_Piece]] = defaultdict(list)
    copies = differing_copies(source)
    piece_shapes = cache(lambda grid: list(product(*(np.diff(cuts).tolist() for cuts in grid.edges))))
    for name, info in source.tensors.items():
        for rank in copies.get(name, [None]):
            with suppress(DamagedCheckpointError):  # a file of copies, which is reported when its turn comes
                grid, files = source.pieces(name, rank)
                shapes = piece_shapes(grid) if grid else [info.shape]
                pieces = {shape: (name, info.dtype, shape) for shape in set(shapes) if 0 not in shape}
                for file, shape in zip(files, shapes, strict=True):
                    if shape in pieces:
                        by_file[file].append(pieces[shape])
    return by_file
