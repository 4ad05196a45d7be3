"""A second record of where the root's history last forked, for when the latest manifest is lost."""

from contextlib import suppress
from pathlib import Path

import msgspec

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Lineage
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.store.filesystem import FileSystem, reading

_MAX_BYTES = 16 << 20


def record_branch(fs: FileSystem, root: Path, first: Lineage) -> None:
    """`first` is the first commit after a rollback, or of a new run among another's steps."""
    fs.replace_file(root / paths.BRANCH, msgspec.json.encode(first))


def read_branch(fs: FileSystem, root: Path) -> Lineage | None:
    with suppress(DamagedCheckpointError, *JSON_ERRORS), reading(root / paths.BRANCH):
        return msgspec.json.decode(fs.read_bytes(root / paths.BRANCH, _MAX_BYTES), type=Lineage)
    return None
