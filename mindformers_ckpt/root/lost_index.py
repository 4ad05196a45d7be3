"""Rebuilds the index files that a step in a bucket has lost to a deletion that came late.

A deletion that is on its way cannot be called back, and may be carried out after another save has taken the same step
number. It can hit only the three names that all saves share, and each of those can be made again.
"""

from contextlib import suppress

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import spare_manifest_in
from mindformers_ckpt.formats.native.index_writer import metadata_of
from mindformers_ckpt.formats.native.manifest import MAX_MANIFEST_BYTES, read_manifest
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.root.fenced_change import INDEX
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location


def lost_index_files(folder: Location) -> dict[str, bytes]:
    """Return the text of each index file that a finished step lacks, if it matches what the manifest records."""
    lost = set(INDEX) - folder.store.present(folder.key, INDEX)
    # Without any of them, a folder cannot be told from the remains of a step that was removed.
    spare = spare_manifest_in(folder) if 0 < len(lost) < len(INDEX) else None
    if spare is None:
        return {}
    texts: dict[str, bytes] = {}
    with suppress(NotFoundError, DamagedCheckpointError, UnsupportedFormatError):
        manifest = read_manifest(folder)
        attempt, records = manifest.summary.attempt, manifest.files.sidecars
        if spare.name != paths.spare_manifest(attempt):
            return {}
        if paths.MANIFEST in lost:
            texts[paths.MANIFEST] = bytes(spare.get(MAX_MANIFEST_BYTES))
        if paths.METADATA in lost and (metadata := metadata_of(manifest)):
            texts[paths.METADATA] = metadata
        if paths.COMMON in lost and (record := records.get("common.json")):
            common = bytes((folder / paths.spare_common(attempt)).get(record.nbytes))
            if checksums.digest(common) == record.digest:
                texts[paths.COMMON] = common
    return texts
