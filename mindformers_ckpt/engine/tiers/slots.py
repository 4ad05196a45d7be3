"""Which part in the local folder a save may overwrite, and which go. This is what bounds the tier's memory."""

from collections.abc import Collection
from contextlib import suppress

from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.state import Transfer
from mindformers_ckpt.engine.tiers.hosts import Hosts, replica_peers_of
from mindformers_ckpt.engine.tiers.room import own_parts
from mindformers_ckpt.engine.tiers.slot import Slot, file_sizes
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.root.local_part import PartName
from mindformers_ckpt.threads import Pool


class Slots:
    """Hands out one rank's memory in the local folder. `kept` is always the saves whose parts have to stay.

    The training thread makes the calls, while the local thread is idle.

    Each part has one rank that may touch it: its own, the keeper of its copy, or else the host's first.
    """

    def __init__(self, hosts: Hosts, helpers: Pool) -> None:
        self._hosts, self._folder, self._rank, self._helpers = hosts, hosts.folder, hosts.group.rank, helpers
        self._job = hosts.job
        neighbours = hosts.ranks_on[hosts.host]
        self._tended = {one for rank in neighbours for one in (rank, *replica_peers_of(rank, hosts.ranks_on))}
        self._slots: list[Slot] = []  # the one that was used last comes last
        self._usual_count = own_parts(hosts)

    def take(self, save: AgreedSave, transfer: Transfer, kept: Collection[str]) -> Slot:
        """A draft for the next step: the oldest slot that nothing needs, or else a new one."""
        self._drop_unfit(save, kept)
        if slot := next((slot for slot in self._slots if self._is_free(slot, kept)), None):
            slot.start_over(self._folder.new_draft(self._job, slot.folder))
            self._slots = [*(other for other in self._slots if other is not slot), slot]
            return slot
        return self._add(save, transfer, kept)

    def reserve(self, save: AgreedSave, transfer: Transfer, kept: Collection[str]) -> list[Slot]:
        """Make the slots that later saves would have to, and return those that are new and hold no step."""
        self._drop_unfit(save, kept)
        sizes = {name: sum(size) for name, size in file_sizes(save, self._rank).items()}
        for part in self._unmapped():
            folder = self._folder.path / str(part)
            if part.attempt in kept and sizes.items() <= folder.files().items():
                self._slots.append(Slot(folder, save, self._rank, transfer, self._helpers))
        inherited = set(kept).difference(slot.part.attempt for slot in self._slots if slot.part)
        return [self._add(save, transfer, kept) for _ in range(self._usual_count - len(inherited) - len(self._slots))]

    def sweep(self, kept: Collection[str]) -> None:
        """Remove what earlier jobs have left, and no rank of this one is going to use again."""
        if self._hosts.is_first_on_host:
            for part in self._folder.part_names():
                if part.rank not in self._tended and part.attempt not in kept:
                    self._folder.discard(part)
            for leftover in self._folder.leftovers(self._job):
                with suppress(StorageError):
                    leftover.delete()

    def release(self) -> None:
        """Unmap the files, and remove the drafts."""
        while self._slots:
            (slot := self._slots.pop()).snapshot.forget_last_copy()
            if slot.part is None:
                with suppress(StorageError):
                    slot.folder.delete()

    def _is_free(self, slot: Slot, kept: Collection[str]) -> bool:
        return not slot.is_being_read and not (slot.part and slot.part.attempt in kept)

    def _unmapped(self) -> list[PartName]:
        mapped = {slot.part for slot in self._slots}
        return [part for part in self._folder.part_names() if part.rank == self._rank and part not in mapped]

    def _drop_unfit(self, save: AgreedSave, kept: Collection[str]) -> None:
        """Keep one free slot, or as many as make up the usual count."""
        free = [slot for slot in self._slots if self._is_free(slot, kept)]
        fit = [slot for slot in free if slot.snapshot.plan is save.plan and slot.is_intact()]
        del fit[max(1, self._usual_count - len(self._slots) + len(free)) :]
        for slot in free:
            if slot not in fit:
                slot.snapshot.forget_last_copy()
                self._slots.remove(slot)
                self._folder.new_draft(self._job, slot.folder).delete()
        spares = [part for part in self._unmapped() if part.attempt not in kept]
        for part in spares[max(0, self._usual_count - len(self._slots)) :]:
            self._folder.discard(part)

    def _add(self, save: AgreedSave, transfer: Transfer, kept: Collection[str]) -> Slot:
        spare = next((self._folder.path / str(part) for part in self._unmapped() if part.attempt not in kept), None)
        draft = self._folder.new_draft(self._job, spare)
        try:
            self._slots.append(Slot(draft, save, self._rank, transfer, self._helpers))
        except BaseException:
            draft.delete()
            raise
        return self._slots[-1]
