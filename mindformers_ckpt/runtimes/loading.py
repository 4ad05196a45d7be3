"""From a caller's arguments to a load."""

from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.loader import Loader, LoadRequest
from mindformers_ckpt.engine.load.options import load_options
from mindformers_ckpt.formats.paths import PathLike, as_path
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.runtimes.adapter import StateAdapter
from mindformers_ckpt.runtimes.marks import NOTES
from mindformers_ckpt.runtimes.mindspore.collect import collect as collect_tensors
from mindformers_ckpt.runtimes.mindspore.rates import note_scheduler, origin_of
from mindformers_ckpt.store.filesystem import FileSystem


def make_loader(
    fs: FileSystem,
    group: Group,
    adapter: StateAdapter,
    path: PathLike,
    stages: Any,
    optimizer: Any,
    options: Mapping[str, Any],
    *,
    base: PathLike | None = None,
    **request_fields: Any,
) -> Loader:
    """Collective. The arguments are checked within the meeting, so one rank's bad one is raised on all."""

    def collect() -> LoadRequest:
        state = adapter.state(stages, optimizer, for_load=True)
        base_path = None if base is None else as_path(base)
        request = LoadRequest(as_path(path), state, load_options(options), base_path, **request_fields)
        for value in request.extra.values():
            note_scheduler(value)
        pairs = zip(state.shards, state.tensors, strict=True)
        request.rates = {s.name: origin for s, t in pairs if s.role == OPTIMIZER and (origin := origin_of(t))}
        return request

    return Loader(fs, group, collect)


def attach_notes(loader: Loader, stages: Any) -> None:
    """The rules of an import stay with the weights, so that whichever call saves them records those too."""
    for part in collect_tensors(stages, None) if loader.notes else ():
        for tensor in part.tensors:
            if hasattr(tensor, "__dict__"):
                vars(tensor)[NOTES] = loader.notes
