"""The state that MindFormers' functions keep between calls: a `Saver` for each root that is in use."""

from collections import OrderedDict
from dataclasses import dataclass

from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.engine.group import Group, can_communicate, job_ranks_of
from mindformers_ckpt.engine.save.lifetime import Safeguard
from mindformers_ckpt.engine.save.saver import Saver
from mindformers_ckpt.engine.save.settings import SaveSettings
from mindformers_ckpt.errors import CheckpointError
from mindformers_ckpt.formats.native.manifest import Lineage, Summary
from mindformers_ckpt.runtimes.state_builder import StateBuilder
from mindformers_ckpt.store.location import Location

# Each open root holds a snapshot, threads and a lock. A script may alternate between a few, or use a new one each time.
_MOST_OPEN = 3
_MOST_REMEMBERED = 1024

Parent = tuple[Location, Summary | None]


class OpenRoot:
    """A root that `save_checkpoint` has open. Construction is collective, and only the training thread uses it."""

    def __init__(self, root: Location, group: Group, settings: SaveSettings, position: Lineage | None) -> None:
        self.builder = StateBuilder(group.rank, job_ranks=job_ranks_of(group))
        self.saver = Saver(root, group, settings)
        self._safeguard = Safeguard(self, self.saver)
        try:
            self.saver.open(position=position)
        except BaseException:
            self.close(after_error=True)
            raise

    def close(self, *, after_error: bool = False) -> None:
        try:
            self.saver.close(with_others=not after_error and can_communicate(self.saver.group))
        except CheckpointError:
            self._safeguard.dismiss()
            raise
        self._safeguard.dismiss()  # not after an interrupt, when the save may still be under way


@dataclass
class _Use:
    """What a process remembers of a root, also after closing it."""

    saves: int = 0
    continued: Parent | None = None  # the load that the root's run carries on
    position: Lineage | None = None  # of its last commit, once it is closed


loaded: dict[object, Parent] = {}  # by group: the step that was last loaded with its optimizer
_uses: OrderedDict[tuple[Location, int], _Use] = OrderedDict()


def open_root(root: Location, group: Group, settings: SaveSettings) -> OpenRoot:
    """Collective. Return the root, opened if need be, and ready for a save with these settings."""
    key = root.resolve(), group.rank
    use = _uses.setdefault(key, _Use())
    _uses.move_to_end(key)
    if key not in Checkpointer.implicit:
        _close_idle_roots(group)
        Checkpointer.implicit[key] = OpenRoot(root, group, settings, use.position)
    opened = Checkpointer.implicit[key]
    assert isinstance(opened, OpenRoot)
    opened.saver.use_settings(settings)
    parent = loaded.get(_identity(group))
    if parent and parent is not use.continued:
        opened.saver.wait()
        opened.saver.continue_from(*parent)
    use.saves, use.continued, use.position = use.saves + 1, parent, None
    return opened


def note_load(group: Group, parent: Parent) -> None:
    loaded[_identity(group)] = parent


def wait_for_saves(group: Group) -> None:
    for opened in _open_roots(group).values():
        opened.saver.wait()


def _identity(group: Group) -> object:
    return group.rank, group.size, job_ranks_of(group)


def _open_roots(group: Group) -> dict[tuple[Location, int], OpenRoot]:
    """Those that all ranks of the group have in common. One that a rank opened alone is no business of the others."""
    everything = [(key, one) for key, one in list(Checkpointer.implicit.items()) if isinstance(one, OpenRoot)]
    return {key: one for key, one in everything if _identity(one.saver.group) == _identity(group)}


def _close_idle_roots(group: Group) -> None:
    """Only roots that have been saved to more than once stay open."""
    open_roots = _open_roots(group)
    recurring = [key for key, use in list(_uses.items()) if key in open_roots and use.saves > 1][1 - _MOST_OPEN :]
    for key in (key for key in open_roots if key not in recurring):
        try:
            open_roots[key].close()
        finally:
            del Checkpointer.implicit[key]
            if key in _uses:
                _uses[key].position = open_roots[key].saver.position
    while len(_uses) > _MOST_REMEMBERED:
        _uses.popitem(last=False)
