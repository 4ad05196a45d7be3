"""Copies a folder from elsewhere into a draft of a `RootWriter`, verifies it, and commits it.

A folder's files gather out of sight: in the work folder, or in a bucket behind the marker of an unfinished step. They
gather under a name that follows from the folder's identity, so a copy that was cut short finds them again. To any other
job they are the leftovers of a failed save.
"""

import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from mindformers_ckpt.errors import CheckpointPrunedError, DamagedCheckpointError, RootInUseError, StorageError
from mindformers_ckpt.formats import huggingface, paths
from mindformers_ckpt.formats.file_copy import FileCopy, OnBytes, are_there, copy_files
from mindformers_ckpt.formats.identity import is_unfinished, spare_manifest_in
from mindformers_ckpt.formats.mindspore import strategy
from mindformers_ckpt.formats.mindspore.opening import NAME_MAP
from mindformers_ckpt.formats.mindspore.reader import MindSporeCheckpoint
from mindformers_ckpt.formats.native.manifest import read_manifest
from mindformers_ckpt.formats.native.reader import NativeCheckpoint
from mindformers_ckpt.formats.source import FileSource
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.root.publisher import Draft, Placing
from mindformers_ckpt.root.work_folder import leftovers
from mindformers_ckpt.root.writer import RootWriter
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

_INDEX = (paths.MANIFEST, paths.METADATA, paths.COMMON)


class Incoming(NamedTuple):
    """The files of a checkpoint that are to be copied, by the names that they get."""

    source: FileSource
    origins: dict[str, Location]
    sizes: dict[str, int]
    digests: dict[str, str]  # of the headers of our own tensor files

    def files(self, folder: Location, names: Iterable[str]) -> list[FileCopy]:
        return [FileCopy(self.origins[name], folder / name, self.sizes[name], self.digests.get(name)) for name in names]


def whole_step(source: FileSource) -> Incoming:
    """List a step's files and those that users have added, but not what other attempts or roots have left there."""
    return _incoming(source, source.file_names(), None)


def weights_of(source: FileSource) -> Incoming:
    """List the files that a checkpoint needs in order to serve as a base."""
    if not isinstance(source, MindSporeCheckpoint):
        return _incoming(source, source.file_names(optimizer=False), (*_INDEX, huggingface.CONFIG, huggingface.INDEX))
    # MindSpore's files lie among those of other saves, and what says how they were cut may lie anywhere near.
    job, ranks = source.files.folder, [name.partition("/")[0] for name in source.writers if "/" in name]
    origins = {name: job / name for name in source.writers}
    if source.location == job:
        origins[NAME_MAP] = job / NAME_MAP
    for number, path in enumerate(strategy.find_strategy_files(job, ranks) if ranks else ()):
        origins[f"{strategy.FOLDER}/{number}_{path.name}"] = path
    source.check_files(optimizer=False)
    return Incoming(source, origins, _sizes(origins), {})


def _incoming(source: FileSource, needed: Collection[str], others: Collection[str] | None) -> Incoming:
    folder, records = source.location, source.manifest.records() if isinstance(source, NativeCheckpoint) else {}
    with source.files.identity.unless_pruned():
        with reading():
            found = folder.files()
        for name in needed:
            if name not in found or (name in records and found[name] != records[name].nbytes):
                problem = f"has {found[name]} bytes, not {records[name].nbytes}" if name in found else "is missing"
                raise DamagedCheckpointError(f"{folder / name} {problem}", file=folder / name)
        if not records:
            source.check_files(optimizer=others is None)
    if others is None:
        others = [name for name in found if not paths.has_tag(name) and not name.startswith(f"{paths.USED_BY}/")]
        if isinstance(source, NativeCheckpoint):
            others += paths.spares(source.manifest.summary.attempt)
    sizes = {name: found[name] for name in sorted({*needed, *others} & found.keys())}
    digests = {name: record.digest for name, record in records.items()}
    origins = {name: folder / name for name in sizes}
    if records and paths.MANIFEST not in found and (spare := spare_manifest_in(folder)):
        origins[paths.MANIFEST], sizes[paths.MANIFEST] = spare, found[spare.name]
    return Incoming(source, origins, sizes, digests)


def _sizes(files: dict[str, Location]) -> dict[str, int]:
    infos = next(iter(files.values())).store.each(Location.stat, files.values())
    return {name: info.nbytes if info else 0 for name, info in zip(files, infos, strict=True)}


def remarks(incoming: Incoming) -> list[str]:
    """Return a note on each flaw of a step that is no reason not to copy it."""
    folder, notes = incoming.source.location, []
    if isinstance(incoming.source, NativeCheckpoint):
        notes += [
            f"{folder / name} is missing or has changed since the save; only MindFormers reads it"
            for name, record in incoming.source.manifest.files.sidecars.items()
            if incoming.sizes.get(name) != record.nbytes
        ]
    return notes


def work_name(identity: str) -> str:
    """What the work folder calls the unfinished copy of the step or the base that `identity` stands for."""
    return f"copy-{checksums.digest(identity.encode(errors='surrogateescape'))}"


def unfinished_copies(root: Location, identities: Iterable[str]) -> list[Location]:
    """The entries of the work folder that have to stay if the copies of these steps and bases are to carry on."""
    names = set(map(work_name, identities))
    return [left for left in leftovers(root) if names.intersection(left.name.split("~")[:2])]


def receive(writer: RootWriter, incoming: Incoming, identity: str, placing: Placing, on_bytes: OnBytes) -> int:
    """Copy, verify and commit a folder. Returns the bytes that were not there from an earlier try."""
    draft = writer.begin_copy(work_name(identity), placing)
    # A step is published from what has been staged, so that cannot be nothing.
    last = incoming.sizes.keys() & _INDEX or {min(incoming.sizes, key=incoming.sizes.__getitem__)}
    if draft.old_kept_as:
        # Nothing may land late among the old step's files once the next job has put them back. That job aborts
        # uploads in parts, but can stop a file of one request only if it goes through the work folder.
        last |= {name for name, nbytes in incoming.sizes.items() if nbytes <= writer.root.store.limits.part_bytes}
        if incoming.digests:  # a file that is neither staged nor in the manifest would be taken for the old step's
            last |= incoming.sizes.keys() - incoming.digests.keys()
    files = incoming.files(draft.data, sorted(incoming.sizes.keys() - last))
    files += incoming.files(draft.staged, sorted(last))
    try:
        writer.hide(draft)
        with incoming.source.files.identity.unless_pruned():
            missing = _still_missing(writer, draft, files)
            on_bytes(sum(file.nbytes for file in set(files).difference(missing)))
            nbytes = _gather(writer, missing, draft.work, on_bytes)
            for made in sorted({file.target.parent for file in files}, key=str):
                made.sync()
            _check_unchanged(incoming, draft.staged)
        writer.commit(draft, placing)
    except BaseException as error:
        # A later try can carry on with the draft, unless its source is of no use or an older step needs its place back.
        if isinstance(error, DamagedCheckpointError | CheckpointPrunedError) or draft.old_kept_as:
            with suppress(StorageError, RootInUseError):
                writer.abandon(draft)
        raise
    return nbytes


def complete(writer: RootWriter, incoming: Incoming, folder: Location, on_bytes: OnBytes) -> int | None:
    """Put back what a folder that was copied earlier has lost. Returns the bytes, or None if it lacks nothing."""
    found = folder.files()
    lost = [
        name
        for name, nbytes in incoming.sizes.items()
        if name not in found or (name in incoming.digests and found[name] != nbytes)
    ]
    if not lost:
        return None
    work = folder.parent / paths.WORK / secrets.token_hex(8)
    work.make_folder()
    with incoming.source.files.identity.unless_pruned():
        nbytes = _gather(writer, incoming.files(folder, lost), work, on_bytes)
    folder.sync()
    work.delete()
    return nbytes


def _still_missing(writer: RootWriter, draft: Draft, files: list[FileCopy]) -> list[FileCopy]:
    """Return the files that are still to be copied. Of an earlier try, only those that it has finished stay."""
    found = {draft.data / name for name in draft.data.files()}
    done = {file.target for file in are_there([file for file in files if file.target in found])}
    writer.drop_strays(draft, found - done, {file.target for file in files})
    return [file for file in files if file.target not in done]


def _gather(writer: RootWriter, files: list[FileCopy], work: Location, on_bytes: OnBytes) -> int:
    nbytes = sum(file.nbytes for file in files)
    if (free := work.store.free_bytes(work.key)) is not None and free < nbytes:
        root = writer.root
        raise StorageError(
            f"the copy needs {nbytes / 1e6:,.1f} MB more, but {root} has only {free / 1e6:,.1f} MB free", file=root
        )
    for folder in {file.target.parent for file in files}:
        folder.make_folder(durable=True)
    copy_files(files, lambda file, body, header: writer.create(file, work, body, header), on_bytes)
    for file in set(files).difference(are_there(files)):
        writer.delete_files([file.target])
        raise StorageError(
            f"{file.target} was written, but does not read back as {file.source} does; copy again", file=file.target
        )
    return nbytes


def _check_unchanged(incoming: Incoming, staged: Location) -> None:
    """The index must be that of the files, although the source may have been saved again, or hidden to be removed."""
    source = incoming.source
    if is_unfinished(source.location) or (paths.METADATA in incoming.sizes and is_unfinished(staged)):
        raise source.files.identity.pruned()
    if isinstance(source, NativeCheckpoint):
        if read_manifest(staged) != source.manifest:
            raise source.files.identity.pruned()
    elif _sizes(incoming.origins) != incoming.sizes:
        raise source.files.identity.pruned()
