"""A snapshot whose memory is a rank's files in the local folder, so that taking it is all the writing there is."""

from collections.abc import Collection

from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.engine.state import Transfer
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.formats.native.rank_writer import stamp
from mindformers_ckpt.root.local_part import RECORD, PartName, PartRecord, write_record
from mindformers_ckpt.store.host_files import MappedFiles, identity_of, map_file
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import Pool

_CHUNK_BYTES = 16 << 20


def file_sizes(save: AgreedSave, rank: int) -> dict[str, tuple[int, int]]:
    """The bytes of the header and of the data, for each of a rank's files of weights and optimizer state."""
    metadata, ranks = stamp(save.attempt_id, rank), save.plan.assignment.job.world_size
    return {
        paths.rank_file(kind, save.settings.prefix, rank, ranks, None, part): (
            file.data_start(metadata),
            file.data_bytes,
        )
        for (kind, part), file in save.plan.layouts.items()
    }


def keep_only(folder: Location, names: Collection[str]) -> None:
    for name in set(folder.list()).difference(names):
        (folder / name).delete()


class Slot:
    """The mapped files of one part. They pass from step to step by renaming their folder, and keep their pages."""

    def __init__(self, folder: Location, save: AgreedSave, rank: int, transfer: Transfer, helpers: Pool) -> None:
        """`folder` is a draft, or a part whose files have the right sizes already. Its bytes stay as they are."""
        self.folder = folder
        self.part = PartName.parse(folder.name)  # None while it is a draft
        self.last_reader: SaveHandle | None = None  # the last save that took its bytes from here
        sizes = file_sizes(save, rank)
        if self.part is None:
            keep_only(folder, sizes)
        self._files = {name: map_file(folder / name, sum(size)) for name, size in sizes.items()}
        self._identities = self._identify()
        images = [self._files[name][start:] for name, (start, _) in sizes.items()]
        for image in images:
            transfer.pin(image)
        self.snapshot = Snapshot(save.plan, transfer, helpers, _CHUNK_BYTES, images)

    @property
    def is_being_read(self) -> bool:
        return self.last_reader is not None and not self.last_reader.done()

    def is_intact(self) -> bool:
        """Whether the files are still those that were mapped. A write to one that has shrunk would end the process."""
        return None not in self._identities and self._identify() == self._identities

    def start_over(self, draft: Location) -> None:
        """`draft` is the new name of the folder."""
        self.folder, self.part = draft, None
        keep_only(draft, self._files)

    def for_writing(self) -> Location:
        """The folder, in a store that takes the data of the mapped files as written already."""
        return Location(MappedFiles(self._files), self.folder.key)

    def publish(self, part: PartName, summary: Summary | None = None) -> None:
        """Record the files that are there, and give the folder the part's name. A later call renews the record."""
        sizes = {name: nbytes for name, nbytes in self.folder.files().items() if name != RECORD}
        write_record(self.folder, PartRecord(part, sizes, summary))
        if self.part is None:
            self.folder.rename(target := self.folder.parent / str(part))
            self.folder, self.part = target, part

    def _identify(self) -> list[tuple[int, int] | None]:
        return [identity_of(self.folder / name) for name in self._files]
