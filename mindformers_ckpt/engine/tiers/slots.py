"""Which part in the local folder a save may overwrite, and which go. This is what bounds the tier's memory."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.state import Transfer
from mindformers_ckpt.engine.tiers.hosts import Hosts, replica_peers_of
from mindformers_ckpt.engine.tiers.slot import Slot
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.root.local_folder import PartName
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import Pool

OWN_PARTS = 3  # the newest step, the next one, and one that is on its way to the root
COPIED_PARTS = 2  # the newest step and the next one


class Slots:
    """Hands out one rank's memory in the local folder. `kept` is always the saves whose parts have to stay.

    The local thread calls `draft_for_copy`. The training thread makes the other calls, while that one is idle.

    Each part has one rank that may touch it: its own, the keeper of its copy, or else the host's first.
    """

    def __init__(self, hosts: Hosts, helpers: Pool) -> None:
        self._hosts, self._folder, self._rank, self._helpers = hosts, hosts.folder, hosts.group.rank, helpers
        self._job = hosts.job
        neighbours = hosts.ranks_on[hosts.host]
        self._tended = {one for rank in neighbours for one in (rank, *replica_peers_of(rank, hosts.ranks_on))}
        self._slots: list[Slot] = []  # the one that was used last comes last

    def check_room(self, sizes: Sequence[int], root: Location) -> None:
        """Raise unless the folder can take all that this host is going to hold. `sizes` has each rank's share."""
        hosts, path = self._hosts, self._folder.path
        if not hosts.is_first_on_host:
            return
        ranks = hosts.ranks_on[hosts.host]
        copied = sum(sizes[peer] for rank in ranks for peer in replica_peers_of(rank, hosts.ranks_on))
        needed = OWN_PARTS * sum(sizes[rank] for rank in ranks) + COPIED_PARTS * copied
        self._folder.make(root)
        if (free := path.store.free_bytes(path.key)) is not None and (room := free + self._folder.nbytes()) < needed:
            raise StorageError(
                f"the local tier takes {needed / 1e6:,.1f} MB on this host, but {path.parent} has room for only "
                f"{room / 1e6:,.1f} MB. `mfckpt local {path.parent}` shows what other jobs have left there.",
                file=path.parent,
            )

    def take(self, save: AgreedSave, transfer: Transfer, kept: Collection[str]) -> Slot:
        """A draft for the next step: the oldest slot that nothing needs, or else a new one."""
        self._drop_unfit(save, kept)
        if slot := next((slot for slot in self._slots if self._is_free(slot, kept)), None):
            slot.start_over(self._folder.new_draft(self._job, slot.folder))
            self._slots = [*(other for other in self._slots if other is not slot), slot]
            return slot
        return self._add(save, transfer, kept)

    def reserve(self, save: AgreedSave, transfer: Transfer, kept: Collection[str]) -> list[Slot]:
        """Make the slots that later saves would have to, and return those that are new."""
        self._drop_unfit(save, kept)
        inherited = set(kept).difference(slot.part.attempt for slot in self._slots if slot.part)
        return [self._add(save, transfer, kept) for _ in range(OWN_PARTS - len(inherited) - len(self._slots))]

    def draft_for_copy(self, peer: int, kept: Collection[str]) -> Location:
        self._hosts.check_folder_is_own()  # or this would overwrite the peer's own snapshot
        return self._folder.new_draft(self._job, self._one_spare(peer, kept))

    def sweep(self, kept: Collection[str]) -> None:
        """Remove what earlier jobs have left, and no rank of this one is going to use again.

        A rank whose copy this one keeps may have run on this host before, and left more parts than a copy needs.
        """
        for peer in self._hosts.replica_peers:
            self._one_spare(peer, kept)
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

    def _one_spare(self, peer: int, kept: Collection[str]) -> Location | None:
        """Return a part of the peer whose pages the next copy can use, and remove any others that are not kept."""
        spares = [part for part in self._folder.part_names() if part.rank == peer and part.attempt not in kept]
        for part in spares[1:]:
            self._folder.discard(part)
        return self._folder.path / str(spares[0]) if spares else None

    def _is_free(self, slot: Slot, kept: Collection[str]) -> bool:
        return not slot.is_being_read and not (slot.part and slot.part.attempt in kept)

    def _unmapped(self) -> list[PartName]:
        mapped = {slot.part for slot in self._slots}
        return [part for part in self._folder.part_names() if part.rank == self._rank and part not in mapped]

    def _drop_unfit(self, save: AgreedSave, kept: Collection[str]) -> None:
        for slot in [slot for slot in self._slots if self._is_free(slot, kept)]:
            if slot.snapshot.plan is not save.plan or not slot.is_intact():
                slot.snapshot.forget_last_copy()
                self._slots.remove(slot)
                self._folder.new_draft(self._job, slot.folder).delete()
        spares = [part for part in self._unmapped() if part.attempt not in kept]
        for part in spares[max(0, OWN_PARTS - len(self._slots)) :]:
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
