"""The state that MindFormers' functions keep between calls: one Checkpointer per root, until the process exits."""

from pathlib import Path

from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.settings import SaveSettings
from mindformers_ckpt.storage.manifest import Lineage

# Per rank: the step that was last loaded with its optimizer, and the roots that already continue it.
loaded: dict[int, tuple[tuple[Path, Lineage | None], set[Path]]] = {}


def checkpointer_for(root: Path, group: Group, settings: SaveSettings) -> Checkpointer:
    key = root.resolve(), group.rank
    if key not in Checkpointer.implicit:
        Checkpointer.implicit[key] = Checkpointer(root, group=group)
    checkpointer = Checkpointer.implicit[key]
    checkpointer.saver.settings = settings
    if group.rank in loaded and key[0] not in loaded[group.rank][1]:
        parent, continuing = loaded[group.rank]
        checkpointer.wait()
        checkpointer.saver.continue_from(*parent)
        continuing.add(key[0])
    return checkpointer


def note_load(group: Group, parent: tuple[Path, Lineage | None]) -> None:
    loaded[group.rank] = parent, set()


def wait_for_saves(group: Group) -> None:
    for (_, rank), checkpointer in Checkpointer.implicit.items():
        if rank == group.rank:
            checkpointer.wait()
