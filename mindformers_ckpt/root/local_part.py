"""A part: the folder with one rank's files of one local step, and a small record of them.

Only the part of rank 0 has the step's manifest, which grows with the number of ranks. No step is whole without that
part, so the manifest is as safe as the step. Release 0.3.0 put the manifest in every part, and no record.
"""

import re
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Summary, read_manifest
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location

RECORD = "part.json"
_NAME = re.compile(r"step-([0-9]+)-([0-9a-f]{16})-rank-([0-9]+)")
_MAX_RECORD_BYTES = 16 << 20


class PartName(Struct, frozen=True, order=True, array_like=True):
    """The step, the save and the rank that a part belongs to."""

    step: int
    attempt: str
    rank: int

    def __str__(self) -> str:
        return f"step-{self.step}-{self.attempt}-rank-{self.rank}"

    @staticmethod
    def parse(text: str) -> "PartName | None":
        return PartName(int(match[1]), match[2], int(match[3])) if (match := _NAME.fullmatch(text)) else None


class PartRecord(Struct, frozen=True):
    """The contents of `part.json`."""

    name: PartName
    sizes: dict[str, int]  # of the part's other files
    summary: Summary | None = None  # None until the rank has heard that the step is committed


class _Checked(Struct):
    digest: str
    body: Raw


def write_record(folder: Location, record: PartRecord) -> None:
    body = msgspec.json.encode(record)
    (folder / RECORD).put(msgspec.json.encode(_Checked(checksums.digest(body), Raw(body))), durable=False)


def read_record(folder: Location, name: PartName) -> PartRecord:
    """Read the record of the part in a folder. Raises a `CheckpointError` if it is lost or damaged."""
    path = folder / RECORD
    try:
        text = path.get(_MAX_RECORD_BYTES)
    except NotFoundError:
        return _record_from_manifest(folder, name)
    with suppress(*JSON_ERRORS):
        checked = msgspec.json.decode(text, type=_Checked)
        if checked.digest == checksums.digest(memoryview(checked.body)):
            record = msgspec.json.decode(checked.body, type=PartRecord)
            if record.name == name:
                return record
    raise DamagedCheckpointError(f"{path} is damaged", file=path)


def _record_from_manifest(folder: Location, name: PartName) -> PartRecord:
    manifest, path = read_manifest(folder), folder / paths.MANIFEST
    info = path.stat()
    if info is None or manifest.summary.attempt != name.attempt:
        raise DamagedCheckpointError(f"{path} is not that of its folder", file=path)
    sizes = {file.name: file.nbytes for file in manifest.records().values() if file.rank == name.rank}
    return PartRecord(name, sizes | {paths.MANIFEST: info.nbytes}, manifest.summary)
