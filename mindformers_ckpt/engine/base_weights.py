"""The frozen weights that a trainable-only checkpoint leaves to its base."""

import logging
from pathlib import Path

import numpy as np

from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.engine.filling import read_shards, staging_batches
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.matching import Match
from mindformers_ckpt.engine.meeting import from_first_rank, together
from mindformers_ckpt.engine.options import DEFAULT_MEMORY_BUDGET
from mindformers_ckpt.engine.sources import open_source, recorded_step
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, some_of
from mindformers_ckpt.layout.dtypes import as_bytes
from mindformers_ckpt.layout.names import UPDATED_WHILE_FROZEN, leaf
from mindformers_ckpt.layout.shard import OPTIMIZER, Shard
from mindformers_ckpt.storage import paths
from mindformers_ckpt.storage.dependents import note_dependent
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.layered import LayeredSource
from mindformers_ckpt.storage.manifest import Base

logger = logging.getLogger("mindformers_ckpt")


class BaseWeights:
    """Construction is collective."""

    def __init__(self, fs: FileSystem, root: Path, path: Path, group: Group, rules: Conversion | None) -> None:
        source = together(group, lambda: open_source(fs, path, rules=rules))
        if isinstance(source, LayeredSource):
            raise InvalidArgumentError(f"{source.path} holds only trainable weights, so it cannot be a base")
        self.record = from_first_rank(group, lambda: Base(str(source.path), source.weights_digest()), Base)
        self._fs, self._path, self._rank, self._rules = fs, path, group.rank, rules
        self._compared: set[Shard] = set()
        self._root, self._protected = root, ""

    def follow(self, record: Base | None) -> None:
        """Stay on the base of the step that was resumed, though the base's root may have gained a later one."""
        if record and (folder := recorded_step(self._fs, self._path, record)) != self._path:
            self.record = Base(str(folder), record.digest)

    def leave_out(self, state: LocalState) -> LocalState:
        """The rest of the state. Each frozen shard is compared with the base once, since it would be lost."""
        if self._rank == 0 and self._protected != self.record.path:
            self._protected = self.record.path
            self._protect(Path(self.record.path))
        frozen = state.select(lambda shard: not _changes_in_training(shard) and shard not in self._compared)
        if frozen.shards:
            self._compare(frozen)
            self._compared.update(frozen.shards)
        return state.select(_changes_in_training)

    def _protect(self, base: Path) -> None:
        """From the retention of its own root, which cannot see this one."""
        is_elsewhere = base.parent.resolve() != self._root.resolve()
        if is_elsewhere and paths.step_of(base.name) is not None and self._fs.exists(base / paths.MANIFEST):
            try:
                note_dependent(self._fs, base, self._root)
            except OSError as error:
                logger.warning("Cannot note in %s that it is a base, so see that nobody prunes it: %s", base, error)

    def _compare(self, frozen: LocalState) -> None:
        packings = {shard.name: shard.packing for shard in frozen.shards}
        source = open_source(self._fs, Path(self.record.path), rules=self._rules, packing_of=packings.get)
        matches, lost = {}, []
        for shard in frozen.shards:
            info, packing = source.tensors.get(shard.name), shard.packing
            plain_shape = packing.plain_shape(shard.global_shape) if packing else shard.global_shape
            if (
                info
                and info.shape == shard.global_shape
                and (info.packing == packing or not (info.packing and packing))
            ):
                matches[shard.name] = Match(shard.name)
            elif info and info.plain_shape == plain_shape:
                matches[shard.name] = Match(shard.name, repack=True)
            else:
                lost.append(shard.name)
        for batch, _ in staging_batches(frozen, [frozen.indexes[name] for name in matches], DEFAULT_MEMORY_BUDGET):
            read_shards(frozen, source, matches, self._rank, batch, shared=matches)
            for index, stored in batch.items():
                if not np.array_equal(as_bytes(stored), as_bytes(frozen.read(index))):
                    lost.append(frozen.shards[index].name)
        if lost:
            raise MismatchError(
                f"the frozen weights {some_of(lost)} are not in the base {source.path}, or differ there, so they "
                "would be lost. Give the checkpoint that they were loaded from as the base, or save in full."
            )


def _changes_in_training(shard: Shard) -> bool:
    is_state = shard.role == OPTIMIZER or shard.scratch or shard.buffer
    return shard.trainable or is_state or leaf(shard.name) in UPDATED_WHILE_FROZEN
