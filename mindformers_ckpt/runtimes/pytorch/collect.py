"""From what the user passes (Modules, optimizers, lists, mappings) to named tensors and small values."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import OwnValues, StoredState
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE, OPTIMIZER_STATE
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER
from mindformers_ckpt.runtimes.masters import live_objects
from mindformers_ckpt.runtimes.pytorch import flat_parameters, modules, subclasses, wrappers
from mindformers_ckpt.runtimes.pytorch.module_state import StageState
from mindformers_ckpt.runtimes.pytorch.stepped import Stepped
from mindformers_ckpt.runtimes.pytorch.tensors import Locator, are_usual, is_plain, local_of, unwrapped
from mindformers_ckpt.runtimes.pytorch.trained_weights import TrainedWeights
from mindformers_ckpt.runtimes.runtime import Collected, Located, NamedTensors, WeightCopy, listed

_SIMPLE = {torch.Tensor, torch.nn.Parameter, np.ndarray, Located}


class Collector:
    """Serves one save or one load."""

    def __init__(self, stages: Any, optimizer: Any, locator: Locator, *, for_load: bool) -> None:
        self._locator, self._for_load = locator, for_load
        given = [modules.module_of(one) for one in (stages if isinstance(stages, list | tuple) else [stages])]
        given = listed(given, "stages", (torch.nn.Module,))
        optimizers = list(map(wrappers.stepped_by, optimizer if isinstance(optimizer, list | tuple) else [optimizer]))
        optimizers = [] if optimizer is None else list({id(one): one for one in optimizers}.values())
        self._mappings = listed([one for one in optimizers if not wrappers.is_optimizer(one)], "optimizer")
        self._stages = [
            one if isinstance(one, Mapping) else StageState(one, locator, for_load=for_load) for one in given
        ]
        self._modules = [stage for stage in self._stages if isinstance(stage, StageState)]
        self._module_values = OwnValues()
        self._of_the_model: list[NamedTensors] = []  # as last collected
        for stage in self._modules:
            stage.add_values_to(self._module_values)
        self._parameters = [stage.parameters if isinstance(stage, StageState) else stage for stage in self._stages]
        flat = {name: weight for stage in self._modules for name, weight in stage.flat.items()}
        self._weights = TrainedWeights(self._parameters, flat)
        self._stepped = Stepped(
            list(filter(wrappers.is_optimizer, optimizers)), self._weights, locator, for_load=for_load
        )
        if optimizer is not None:
            self._stepped.add_engines([*given, *(optimizer if isinstance(optimizer, list | tuple) else [optimizer])])
        self._zero3 = (
            [one for one in self._all_parameters() if "ds_id" in getattr(one, "__dict__", ())] if for_load else []
        )

    def collect(self, stored: StoredState | None) -> Collected:
        stepped = self._stepped
        collected = Collected(
            [],
            after_load=self._hand_over,
            own_values={MODULE_STATE: self._module_values, OPTIMIZER_STATE: stepped.values},
            asks_objects=bool(self._zero3) or stepped.runs_own_code or any(one.runs_own_code for one in self._modules),
            optimizers=[state.groups for state in stepped.states if self._for_load and not state.is_outer],
            weight_copies=self._weight_copies,
        )
        for number, stage in enumerate(self._stages):
            if isinstance(stage, StageState):
                weights, buffers = stage.tensors(stored)
                collected.detached |= stage.derived
                collected.hidden_weights |= stage.hidden
            else:
                weights, buffers = dict(stage), {}
                collected.detached.update(
                    name for name, one in stage.items() if not isinstance(one, torch.nn.Parameter)
                )
            for tensors, are_buffers in ((self._in_pieces(weights), False), (self._in_pieces(buffers), True)):
                collected.parts.append(
                    NamedTensors(f"stage {number}", MODEL, list(tensors), list(tensors.values()), are_buffers)
                )
        self._of_the_model = list(collected.parts)
        states = [state.to_load(stored) if self._for_load else state.to_save() for state in stepped.states]
        for number, tensors in enumerate([*states, *self._mappings]):
            collected.parts.append(
                NamedTensors(f"optimizer {number}", OPTIMIZER, list(tensors), list(tensors.values()))
            )
        collected.idle = frozenset(name for state in stepped.states for name in state.idle)
        return collected

    @property
    def records(self) -> list[Array]:
        """The records of the groups' settings that `collect` has made for a save."""
        return [record for state in self._stepped.states for record in state.records]

    def _in_pieces(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """With the inner tensors in place of each subclass that has several."""
        if _SIMPLE.issuperset(map(type, tensors.values())) or are_usual(list(tensors.values())):
            return tensors
        pieces: dict[str, Any] = {}
        for name, tensor in tensors.items():
            local = local_of(tensor)
            if (
                isinstance(local, torch.Tensor)
                and not is_plain(local.__class__)
                and subclasses.is_composite(unwrapped(local))
            ):
                local, marks = self._locator.locate(name, tensor)
                pieces.update(subclasses.weight_pieces(name, local, marks, is_trained=tensor.requires_grad))
            else:
                pieces[name] = tensor
        return pieces

    def _hand_over(self, report: LoadReport) -> None:
        loaded, values = set(report.loaded), self._module_values.restore()
        # A load writes straight to memory. Autograd, and caches that go by a tensor's version, have to learn of it.
        filled = (one for part in self._of_the_model for name, one in part.pairs() if name in loaded)
        torch.autograd.graph.increment_version([one for one in filled if isinstance(one, torch.Tensor)])
        wrapped = [one for one in self._all_parameters() if type(one) not in _SIMPLE]
        for weight in () if are_usual(wrapped) else wrapped:
            subclasses.drop_caches(weight)
        flat_parameters.regather_zero3(self._zero3)
        for stage in self._modules:
            stage.hand_over(loaded, values)
        self._stepped.hand_over(report, loaded)

    def _weight_copies(self) -> Iterable[WeightCopy]:
        """With no optimizer given, weights that usually have masters are reason to look for theirs."""
        trainers = self._stepped.trainers
        trained = [one for one in self._all_parameters() if getattr(one, "requires_grad", False)]
        if not trainers and any(map(_may_have_master, trained)):
            found = live_objects(lambda kind: wrappers.can_be_optimizer(kind) and not wrappers.is_builtin_class(kind))
            found = [
                one
                for one in found
                if "param_groups" in getattr(one, "__dict__", ()) or hasattr(type(one), "param_groups")
            ]
            trainers = [trainer for one in found for trainer in wrappers.trainers_in(one)]
        return self._weights.possible_masters(trainers)

    def _all_parameters(self) -> Iterator[Any]:
        return (weight for parameters in self._parameters for weight in parameters.values())


def _may_have_master(weight: torch.Tensor) -> bool:
    """Whether a weight has 16 bits or fewer, or is DeepSpeed's, which copies even the wide ones."""
    weight = weight.tensor if isinstance(weight, Located) else weight
    return weight.dtype.itemsize < 4 or not vars(weight).keys().isdisjoint(("ds_id", "_hp_mapping"))
