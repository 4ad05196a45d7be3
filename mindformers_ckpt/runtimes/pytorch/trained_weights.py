"""Finding which weights each parameter of an optimizer stands for. It may be a master copy, or a flat buffer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.runtimes.conventions import MASTER, OTHER_STATE
from mindformers_ckpt.runtimes.masters import is_master_name, may_be_master
from mindformers_ckpt.runtimes.pytorch import flat_parameters, wrappers
from mindformers_ckpt.runtimes.pytorch.flat_parameters import FlatWeight, Segment
from mindformers_ckpt.runtimes.pytorch.wrappers import Trainer
from mindformers_ckpt.runtimes.runtime import Located, WeightCopy

KEPT = "kept:"  # before the attribute in which an optimizer keeps other tensors for the weights than masters


class Trained(Struct, frozen=True):
    """One name of a weight that an optimizer's parameter stands for."""

    name: str
    weight: torch.Tensor
    segment: Segment | None = None  # its part of the parameter, if that is flat

    def part_of(self, tensor: torch.Tensor) -> Any:
        """This weight's share of the parameter, or of state that has the parameter's shape."""
        return Located(self.segment.of(tensor), self.segment.marks) if self.segment else tensor

    def share_of(self, state: Mapping[str, Any], parameter: "Parameter") -> dict[str, Any]:
        """This weight's share of a flat parameter's state. Counters and the like go only with a part of the weight."""
        shape, is_here = parameter.tensor.shape, self.segment and self.segment.length
        parts = {key: self.part_of(one) for key, one in state.items() if one.shape == shape and key != OTHER_STATE}
        return {**state, **parts} if is_here else parts


class Parameter(Struct, frozen=True):
    """What an optimizer updates."""

    tensor: torch.Tensor
    group: int
    trained: Sequence[Trained]
    is_master: bool = False

    @property
    def is_elsewhere(self) -> bool:
        """Whether this is FSDP1's view of a weight of which this rank has nothing, and which it never updates."""
        return self.trained[0].segment is not None and not self.tensor.numel()


class TrainedWeights:
    """The weights of a rank's stages, by their names and by the objects that optimizers have for them."""

    def __init__(self, weights: Sequence[Mapping[str, Any]], flat: Mapping[str, FlatWeight]) -> None:
        self._weights, self._flat = weights, flat

    def parameters_of(self, trainer: Trainer) -> list[Parameter]:
        """A parameter that stands for no weight of the stages has nothing in `trained`."""
        known = self._by_id
        if zero := next(filter(flat_parameters.is_deepspeed, trainer.wrappers), None):
            return [
                Parameter(master, group, self._in_segments(segments), is_master=True)
                for group, master, segments in flat_parameters.deepspeed_masters(zero)
            ]
        groups = enumerate(trainer.configured.param_groups)
        found = [Parameter(one, number, known.get(id(one), ())) for number, group in groups for one in group["params"]]
        if all(one.trained for one in found):
            return found
        masters = self._weights_by_master(trainer, [one.tensor for one in found])
        return [
            one if one.trained else replace(one, trained=known.get(masters.get(id(one.tensor), 0), ()), is_master=True)
            for one in found
        ]

    def named_parameters_of(self, trainer: Trainer) -> list[Parameter]:
        parameters = self.parameters_of(trainer)
        for stranger in (one.tensor for one in parameters if not one.trained):
            raise InvalidArgumentError(
                f"the {type(trainer.optimizer).__name__} trains a weight of shape {tuple(stranger.shape)} that is in "
                "none of the stages, so its state has no name. Pass every stage, and build the optimizer after "
                "fully_shard and to_empty. If it is a master copy, set it as its weight's `main_param`."
            )
        return parameters

    def copies_beside(self, trainer: Trainer, parameters: Sequence[Parameter]) -> Iterator[WeightCopy]:
        """What an optimizer and its wrappers keep for the weights, other than the parameters and their `state`."""
        if not (holders := self._holders(trainer)):
            return
        tensors = [one.tensor for one in parameters]
        seen, trained = set(map(id, tensors)), {id(one.tensor): one.trained for one in parameters}
        for holder in holders:
            for kind, weight, copy in wrappers.kept_for_weights(holder, tensors, self._by_name):
                for one in () if id(copy) in seen else trained.get(id(weight)) or self._by_id.get(id(weight), ()):
                    yield WeightCopy(_kind(kind), one.name, one.weight, one.part_of(copy))
                seen.add(id(copy))

    def copies_on_weights(self) -> Iterator[WeightCopy]:
        for weights in self._weights:
            attributes = set(chain.from_iterable(map(getattr, weights.values(), repeat("__dict__"), repeat(()))))
            if all(key.startswith("_") for key in attributes):
                continue
            for name, weight in weights.items():
                for key, copy in wrappers.kept_on_weight(weight) if isinstance(weight, torch.Tensor) else ():
                    yield WeightCopy(_kind(key), name, weight, copy)

    def possible_masters(self, trainers: Sequence[Trainer]) -> Iterator[WeightCopy]:
        """All that may hold the weights' values. This asks no object for its state."""
        found = list(self.copies_on_weights())
        for trainer in trainers:
            if wrappers.is_builtin(trainer.optimizer) and not trainer.wrappers:
                continue  # its masters are linked to the weights, or it is refused
            parameters = [one for one in self.parameters_of(trainer) if one.trained]
            found += self.copies_beside(trainer, parameters) if parameters else ()
            for parameter in parameters:
                state = getattr(trainer.optimizer, "state", {}).get(parameter.tensor, {})
                copies = {MASTER: parameter.tensor} if parameter.is_master else {}
                for kind, copy in (state | copies).items():
                    if isinstance(copy, torch.Tensor) and copy.shape == parameter.tensor.shape:
                        found += [_weight_copy(str(kind), one, copy) for one in parameter.trained]
        return (one for one in found if may_be_master(one.kind))

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        return {name: weight for weights in self._weights for name, weight in weights.items()}

    @cached_property
    def _by_id(self) -> dict[int, list[Trained]]:
        found: dict[int, list[Trained]] = defaultdict(list)  # a tied weight has several names
        for weights in self._weights:
            for name, weight in weights.items():
                if name not in self._flat:
                    found[id(weight)].append(Trained(name, weight))
                    continue
                parameter, segment = self._flat[name].parameter, self._flat[name].segment
                start = segment.start if hasattr(parameter, "_param_infos") else 0
                found[id(parameter)].append(Trained(name, weight, segment._replace(start=start)))
        return dict(found)

    def _in_segments(self, segments: list[tuple[Any, Segment]]) -> list[Trained]:
        if not all(id(weight) in self._by_id for weight, _ in segments):
            return []
        return [replace(one, segment=segment) for weight, segment in segments for one in self._by_id[id(weight)]]

    def _weights_by_master(self, trainer: Trainer, tensors: list[torch.Tensor]) -> dict[int, int]:
        """The ids of weights by those of their masters. The surer signs come last, and so count."""
        found: dict[int, int] = {}
        for holder in self._holders(trainer):
            found |= {id(copy): id(one) for _, one, copy in wrappers.kept_for_weights(holder, tensors, self._by_name)}
        for tensor in tensors:
            for value in vars(tensor).values():
                weight = self._by_name.get(value) if isinstance(value, str) else value
                if id(weight) in self._by_id:
                    found[id(tensor)] = id(weight)
        return found | {id(one.copy): id(one.weight) for one in self.copies_on_weights()}

    def _holders(self, trainer: Trainer) -> list[Any]:
        holders = (trainer.optimizer, *trainer.wrappers)
        return [one for one in holders if not (wrappers.is_builtin(one) or flat_parameters.is_deepspeed(one))]


def _kind(attribute: Any) -> str:
    return MASTER if is_master_name(str(attribute)) else KEPT + str(attribute).replace(".", "_")


def _weight_copy(kind: str, trained: Trained, copy: Any) -> WeightCopy:
    weight, segment = trained.weight, trained.segment
    if segment and segment.marks.flat_range and not isinstance(weight, Located):  # it is whole, and its master is not
        weight = weight.detach().view(-1)[slice(*segment.marks.flat_range)]
    return WeightCopy(kind, trained.name, weight, trained.part_of(copy))
