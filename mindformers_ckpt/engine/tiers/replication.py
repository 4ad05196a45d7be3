"""Fetching another host's part of a committed step into this host's local folder."""

import threading
from functools import partial
from typing import TYPE_CHECKING, cast

from mindformers_ckpt.engine.tiers.slot import keep_only
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import MAX_MANIFEST_BYTES, read_manifest
from mindformers_ckpt.root.local_folder import PartName
from mindformers_ckpt.store.host_files import overwriting
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.waiting import polls
from mindformers_ckpt.threads import run_all

if TYPE_CHECKING:
    from mindformers_ckpt.store.peer import PeerStore

_REQUESTS = 2  # so that one is encrypted while the other is stored


def copy_part(
    part: PartName, peer: Location, own_part: Location, draft: Location, patience: float, stop: threading.Event
) -> None:
    """Fill the draft, over the pages that it has, and give it the part's name. `own_part` is of the same step."""
    source = peer / str(part)
    try:
        sizes = {
            name: file.nbytes for name, file in read_manifest(own_part).records().items() if file.rank == part.rank
        }
        keep_only(draft, sizes)
        # The other rank may learn of the commit a moment later than this one.
        if not any(stop.is_set() or (source / paths.MANIFEST).exists() for _ in polls(patience, longest_pause=0.05)):
            raise StorageError(f"{source} has not appeared", file=source)
        for name, nbytes in sizes.items():
            _copy_file(source / name, draft / name, nbytes, stop)
        (draft / paths.MANIFEST).put(bytes((own_part / paths.MANIFEST).get(MAX_MANIFEST_BYTES)))
        draft.rename(draft.parent / str(part))
    finally:
        draft.delete()


def _copy_file(source: Location, target: Location, nbytes: int, stop: threading.Event) -> None:
    store, step = cast("PeerStore", source.store), source.store.limits.read_bytes

    def copy(offset: int) -> None:
        if stop.is_set():
            raise StorageError("the job is ending")
        size, data = store.read_range(source.key, offset, step)
        if size != nbytes:
            raise StorageError(f"{source} has {size} bytes, but its manifest says {nbytes}", file=source)
        file.write(data, offset)

    with overwriting(target, nbytes) as file:
        run_all((partial(copy, offset) for offset in range(0, nbytes, step)), lambda: _REQUESTS)
