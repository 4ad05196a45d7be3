"""Finding a job's tensors for a save by where the last save found them, if nothing else has changed.

A shortcut holds names and numbers, and no tensor, Module or optimizer. Each time it reads all of the job's tables and
every tensor's metadata again, in bulk. Any difference sends the save the long way, which makes a new shortcut.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.runtimes.columns import column
from mindformers_ckpt.runtimes.conventions import MASTER
from mindformers_ckpt.runtimes.pytorch import modules, settings, stepped, wrappers
from mindformers_ckpt.runtimes.pytorch.guards import Guard
from mindformers_ckpt.runtimes.pytorch.outline import Outline
from mindformers_ckpt.runtimes.pytorch.tensors import USUAL, are_flattened, usual_parts
from mindformers_ckpt.runtimes.pytorch.trained_weights import TrainedWeights
from mindformers_ckpt.runtimes.pytorch.wrappers import Trainer
from mindformers_ckpt.runtimes.runtime import Collected, Inspected


class _Reading(NamedTuple):
    """A job's tables at one moment."""

    key: list[object]
    members: list[Any]  # these end with each group's record of its settings
    firsts: list[int]  # for each member, the first position that has the same object
    trainers: list[Trainer]


class PyTorchShortcut:
    """The `Shortcut` of Modules whose state is their parameters and buffers, with PyTorch's own optimizers."""

    def __init__(self, reading: _Reading, found: Collected, inspected: Inspected, places: list[list[int]]) -> None:
        """`places` gives for each part the positions of its tensors among the members."""
        members, everywhere = reading.members, [place for own in places for place in own]
        self._key, self._firsts, self._places = reading.key, reading.firsts, places
        self._traits = list(inspected.traits)
        self._parts = [part._replace(tensors=[]) for part in found.parts]
        distinct = [place for place in dict.fromkeys(everywhere) if isinstance(members[place], torch.Tensor)]
        self._plain = [place for place in distinct if type(members[place]) in USUAL]
        self._dtensors = [place for place in distinct if type(members[place]) not in USUAL]
        local_places = {place: len(members) + number for number, place in enumerate(self._dtensors)}
        self._local_places = [local_places.get(place, place) for place in everywhere]
        self._guard = Guard(*self._guarded(members))

    def follow(self, stages: Any, optimizer: Any) -> tuple[Collected, Inspected] | None:
        reading = _read(stages, optimizer)
        if reading is None or reading.key != self._key or reading.firsts != self._firsts:
            return None
        plain, dtensors, local_parts = self._guarded(reading.members)
        if not self._guard.passes(plain, dtensors, local_parts):
            return None
        pairs = zip(self._parts, self._places, strict=True)
        parts = [part._replace(tensors=_picked(reading.members, places)) for part, places in pairs]
        weights = [dict(part.pairs()) for part in parts if part.role == MODEL and not part.are_buffers]
        if _has_copies(TrainedWeights(weights, {}), reading.trainers):
            return None
        tensors = _picked(reading.members + local_parts, self._local_places)
        return Collected(parts), Inspected(list(self._traits), tensors)

    def _guarded(self, members: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        dtensors = _picked(members, self._dtensors)
        return _picked(members, self._plain), dtensors, column(dtensors, "_local_tensor")


def shortcut_to(
    stages: Any, optimizer: Any, found: Collected, inspected: Inspected, records: Sequence[Any]
) -> PyTorchShortcut | None:
    """A shortcut to what a save has just found, if that is only objects in the job's tables and its `records`."""
    if found.asks_objects or found.idle or any(own.current for own in found.own_values.values()):
        return None
    if (reading := _read(stages, optimizer)) is None:
        return None
    in_tables = reading.members[: len(reading.members) - len(records)]
    positions = dict(zip(map(id, [*in_tables, *records]), reading.firsts, strict=True))
    given = [tensor for part in found.parts for tensor in part.tensors]
    if not all(map(positions.__contains__, map(id, given))):
        return None
    recorded = set(map(id, records))
    tensors = [one for one in given if id(one) not in recorded]
    if usual_parts([one for one in tensors if type(one) not in USUAL]) is None or are_flattened(tensors):
        return None
    places = [_picked(positions, map(id, part.tensors)) for part in found.parts]
    return PyTorchShortcut(reading, found, inspected, places)


def _read(stages: Any, optimizer: Any) -> _Reading | None:
    """None if some object has a say in its own state, or is no Module or optimizer."""
    given = [modules.module_of(one) for one in (stages if isinstance(stages, list | tuple) else [stages])]
    optimizers = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if not (all(isinstance(one, torch.nn.Module) for one in given) and all(map(wrappers.is_optimizer, optimizers))):
        return None
    trainers = stepped.trainers_of(optimizers)
    if not all(map(stepped.is_transparent, trainers)):
        return None
    outline, records = Outline(), []
    for stage in given:
        outline.add_stage(stage)
    for trainer in trainers:
        outline.add_optimizer(trainer)
        configuration = settings.configuration_of(trainer.optimizer, may_have_trained=True)
        records += [configuration.record(*numbered) for numbered in enumerate(trainer.optimizer.param_groups)]
    if not outline.is_usual:
        return None
    members, positions = outline.members + records, dict[int, int]()
    firsts = list(map(positions.setdefault, map(id, members), range(len(members))))
    key = [len(given), outline.key, list(map(type, members)), column(records, "shape")]
    return _Reading(key, members, firsts, trainers)


def _has_copies(weights: TrainedWeights, trainers: Sequence[Trainer]) -> bool:
    """Whether a master has turned up in an attribute of a weight or of a wrapper."""
    copies = list(weights.copies_on_weights()) if trainers else []
    for trainer in trainers:
        copies += weights.copies_beside(trainer, weights.parameters_of(trainer)) if trainer.wrappers else ()
    return any(one.kind == MASTER for one in copies)


def _picked(values: Any, keys: Any) -> list[Any]:
    return list(map(values.__getitem__, keys))
