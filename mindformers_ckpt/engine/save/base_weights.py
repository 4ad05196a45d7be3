"""Which weights a trainable-only step may leave to its base.

A frozen weight is left out only while it equals the base's, and only while the base is safe from retention.
Every save checks both. A weight that one rank has to store is stored by all the ranks that hold a part of it.
"""

import dataclasses
import logging
from collections.abc import Mapping
from functools import cache

import msgspec

from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.naming.record import noted_record
from mindformers_ckpt.convert.recorded import RENAMED_KEY, ROTARY_KEY, noted_rules, ties_of
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.wrappers import ModelNames
from mindformers_ckpt.engine.collectives import from_first_rank, share, together
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.frozen import FrozenWeights
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.visibility import SeenFiles, await_files, seen_files
from mindformers_ckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    InvalidArgumentError,
    some_of,
)
from mindformers_ckpt.formats.aliased import unaliased
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.native.manifest import Base
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.names import UPDATED_WHILE_FROZEN, leaf
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Shard
from mindformers_ckpt.root.bases import is_in_place, recorded_base
from mindformers_ckpt.root.opening import list_existing
from mindformers_ckpt.store.location import Location

logger = logging.getLogger("mindformers_ckpt")


class _Placed(msgspec.Struct):
    """What rank 0 tells the others once it has protected the base."""

    record: Base | None = None
    seen: SeenFiles = SeenFiles()
    proof: str = ""


class BaseWeights:
    """Construction is collective.

    A save calls `leave_out` on every rank. If `must_settle` is then true on any, the result does not count: all ranks
    call `settle`, and start again.
    """

    def __init__(self, root: Location, path: Location, group: Group, rules: Conversion | None) -> None:
        self._root, self._path, self._group = root, path, group
        self._opened = self._wanted = from_first_rank(group, lambda: self._identify(rules), Base)
        together(group, lambda: list_existing(root.locate(self._opened.path)))  # every rank has to see it
        self.record: Base | None = None  # for the step's manifest; None once the base is gone
        self.must_settle = False
        self._is_placed = False
        self._proof = root
        self._frozen, self._rules = FrozenWeights(group.rank), Conversion()
        self._notes: dict[str, bool] | None = None  # on how the base is converted; None until it has been opened
        self._ties: Mapping[str, str] = {}  # a head that the base offers, and the embedding that it repeats
        self._changed: set[str] = set()  # frozen weights of this rank that have differed from the base
        self._own: set[str] = set()  # the weights that this rank has to store
        self._announced: set[str] = set()  # the same, when the ranks last settled
        self._stored: set[str] = set()  # what any rank had to store then

    def follow(self, record: Base | None) -> None:
        """Stay on the base of the step that was resumed, though the base's root may have gained a later one."""
        self._changed = set()
        if record and record.digest != self._wanted.digest:
            self._wanted, self._is_placed = record, False

    def leave_out(self, state: LocalState) -> LocalState:
        """The part of the state that the step has to store. This is not a collective."""
        if self._group.rank == 0 and self.record and not is_in_place(self.record, self._proof):
            self._is_placed = False
        self.must_settle = not self._is_placed
        if self.must_settle:
            return state.select(_changes_in_training)
        if self.record is None:
            return state
        self._note_changes(state, self._root.locate(self.record.path))
        trained = {shard.name for shard in state.shards if shard.role == MODEL and _changes_in_training(shard)}
        self._own = trained | self._changed
        self.must_settle = self._group.size > 1 and self._own != self._announced
        stored = self._own | self._stored
        # Without its own head in the step, an export could not tell that the embedding has been trained apart.
        stored |= {head for head, embedding in self._ties.items() if embedding in stored}
        part = state.select(lambda shard: _changes_in_training(shard) or shard.name in stored)
        return dataclasses.replace(part, notes=part.notes | (self._notes or {}))

    def settle(self, committer: Committer | None) -> None:
        """Collective. Protect the base if it is not protected, and otherwise agree on the weights to store."""
        blobs = share(
            self._group, lambda: [msgspec.msgpack.encode(sorted(self._own) if self._is_placed else None)]
        ).blobs
        names = [msgspec.msgpack.decode(blob) for blob in blobs]
        if None in names:
            self._place(committer)
        else:
            self._announced, self._stored = self._own, set().union(*names)

    def _identify(self, rules: Conversion | None) -> Base:
        try:
            source = open_source(self._path, rules=rules)
        except (CheckpointNotFoundError, DamagedCheckpointError):
            if recorded := recorded_base(self._root, self._path):
                return recorded
            raise
        if isinstance(source, LayeredSource):
            raise InvalidArgumentError(f"{source.path} holds only trainable weights, so it cannot be a base")
        return Base(str(source.path), source.weights_digest())

    def _place(self, committer: Committer | None) -> None:
        placed = from_first_rank(self._group, lambda: self._protect(committer), _Placed)
        if record := placed.record:
            together(self._group, lambda: await_files(self._root.locate(record.path), placed.seen))
        self._notes = None
        self.record, self._proof, self._is_placed = record, self._root.locate(placed.proof or self._root), True

    def _protect(self, committer: Committer | None) -> _Placed:
        assert committer  # which the first rank has
        wanted = self._wanted
        kept = committer.keep_base(wanted, self._path, is_checked=wanted == self._opened)
        if kept is None:
            logger.warning("The base %s has been removed or replaced, so steps are saved in full", wanted.path)
            return _Placed()
        return _Placed(Base(str(kept.folder), wanted.digest), seen_files(kept.folder), str(kept.proof))

    def _note_changes(self, state: LocalState, folder: Location) -> None:
        # A resume converts the base by the rules that the step records, so the comparison must too.
        rules = noted_rules(state.notes)

        @cache
        def open_base() -> Source:
            packings = {shard.name: shard.packing for shard in state.shards}
            weights = dict.fromkeys(shard.name for shard in state.shards if shard.role == MODEL)
            earlier = state.notes.get(RENAMED_KEY, {})
            model = ModelNames(weights, earlier=earlier, record=None if earlier else noted_record(state.notes))
            return open_source(folder, check_base=False, rules=rules, packing_of=packings.get, model=model)

        if self._notes is None or rules != self._rules:
            self._frozen, self._ties = FrozenWeights(self._group.rank), ties_of(open_base())
            is_reordered = isinstance(base := unaliased(open_base()), FromHuggingFace) and base.pairs_rotary_rows
            self._rules, self._notes = rules, {ROTARY_KEY: True} if is_reordered else {}
        frozen = state.select(lambda shard: not _changes_in_training(shard) and shard.name not in self._changed)
        if changed := self._frozen.differing(frozen, open_base):
            logger.warning(
                "The frozen weights %s are not in the base %s, or differ there, so they are saved with every step",
                *(some_of(sorted(changed)), folder),
            )
            self._changed |= changed


def _changes_in_training(shard: Shard) -> bool:
    is_state = shard.role == OPTIMIZER or shard.scratch or shard.buffer
    return shard.trainable or is_state or leaf(shard.name) in UPDATED_WHILE_FROZEN
