"""The state that MindFormers' functions keep between calls: a Checkpointer for each root that is in use."""

from collections import OrderedDict
from dataclasses import dataclass

from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.engine.group import Group, job_ranks_of
from mindformers_ckpt.engine.save.settings import SaveSettings
from mindformers_ckpt.formats.native.manifest import Lineage, Summary
from mindformers_ckpt.store.location import Location

# Each open root holds a snapshot, threads and a lock. A script may alternate between a few, or use a new one each time.
_MOST_OPEN = 3
_MOST_REMEMBERED = 1024

Parent = tuple[Location, Summary | None]


@dataclass
class _Use:
    """What a process remembers of a root, also after closing it."""

    saves: int = 0
    continued: Parent | None = None  # the load that the root's run carries on
    position: Lineage | None = None  # of its last commit, once it is closed


loaded: dict[object, Parent] = {}  # by group: the step that was last loaded with its optimizer
_uses: OrderedDict[tuple[Location, int], _Use] = OrderedDict()


def checkpointer_for(root: Location, group: Group, settings: SaveSettings) -> Checkpointer:
    key = root.resolve(), group.rank
    use = _uses.setdefault(key, _Use())
    _uses.move_to_end(key)
    if key not in Checkpointer.implicit:
        _close_idle_roots(group)
        Checkpointer.implicit[key] = Checkpointer(root, group=group)
        if use.position and (committer := Checkpointer.implicit[key].saver.committer):
            committer.parent = use.position
    checkpointer = Checkpointer.implicit[key]
    checkpointer.saver.settings = settings
    if (parent := loaded.get(_identity(group))) and parent is not use.continued:
        checkpointer.wait()
        checkpointer.saver.continue_from(*parent)
    use.saves, use.continued, use.position = use.saves + 1, parent, None
    return checkpointer


def note_load(group: Group, parent: Parent) -> None:
    loaded[_identity(group)] = parent


def wait_for_saves(group: Group) -> None:
    for checkpointer in _open_roots(group).values():
        checkpointer.wait()


def _identity(group: Group) -> object:
    return group.rank, group.size, job_ranks_of(group)


def _open_roots(group: Group) -> dict[tuple[Location, int], Checkpointer]:
    """Those that all ranks of the group have in common. One that a rank opened alone is no business of the others."""
    everything = list(Checkpointer.implicit.items())
    return {key: one for key, one in everything if _identity(one.group) == _identity(group)}


def _close_idle_roots(group: Group) -> None:
    """Only roots that have been saved to more than once stay open."""
    open_roots = _open_roots(group)
    recurring = [key for key, use in list(_uses.items()) if key in open_roots and use.saves > 1][1 - _MOST_OPEN :]
    for key in (key for key in open_roots if key not in recurring):
        try:
            open_roots[key].close()
        finally:
            committer = Checkpointer.implicit.pop(key).saver.committer
            if committer and key in _uses:
                _uses[key].position = committer.parent
    while len(_uses) > _MOST_REMEMBERED:
        _uses.popitem(last=False)
