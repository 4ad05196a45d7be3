"""The state of all that a job steps: optimizers, and the wrappers and containers round them."""

from collections import Counter
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.engine.state import OwnValues
from mindformers_ckpt.runtimes.conventions import MASTER
from mindformers_ckpt.runtimes.pytorch import flat_parameters, settings, wrappers
from mindformers_ckpt.runtimes.pytorch.deepspeed_engine import engine_state, load_engine_state, own_scheduler
from mindformers_ckpt.runtimes.pytorch.optimizer_code import AskedOptimizer
from mindformers_ckpt.runtimes.pytorch.optimizers import OptimizerState
from mindformers_ckpt.runtimes.pytorch.tensors import Locator, memory_of
from mindformers_ckpt.runtimes.pytorch.trained_weights import TrainedWeights
from mindformers_ckpt.runtimes.pytorch.wrappers import Trainer


class Stepped:
    """Serves one save or one load."""

    def __init__(self, given: Sequence[Any], weights: TrainedWeights, locator: Locator, *, for_load: bool) -> None:
        self.trainers = trainers_of(given)
        holders = {id(one): one for trainer in self.trainers for one in (trainer.optimizer, *trainer.wrappers)}
        self.states = [OptimizerState(one, weights, locator, for_load=for_load) for one in self.trainers]
        self.values = OwnValues()
        asked = [AskedOptimizer(one) for one in holders.values() if _must_ask(one)]
        self._shown_by = {id(state): one for one in asked if (state := self._show(one))}
        if self.states:
            self._keep_copies(weights, asked)
        named = set(self._named_memories()) if asked else set()
        self._counts: Counter[str] = Counter()
        self._asked = {self._add_value(one.holder, one.remainder(named)): one for one in asked}
        scalers = [one for one in holders.values() if flat_parameters.is_deepspeed(one)]
        self._scalers = {self._add_value(one, flat_parameters.loss_scaling_of(one)): one for one in scalers}
        self._engines: dict[str, Any] = {}

    def add_engines(self, given: Sequence[Any]) -> None:
        """DeepSpeed's counters go with the optimizer's state. A checkpoint of another wrapper has none."""
        for engine in {id(one): one for one in given if wrappers.is_engine(one)}.values():
            self._engines[self._add_value(engine, engine_state(engine))] = engine
            for trainer in trainers_of([engine.optimizer]) if own_scheduler(engine) else ():
                settings.configuration_of(trainer.configured, may_have_trained=True).has_scheduler = True
        self.values.optional.update(self._engines)

    @property
    def runs_own_code(self) -> bool:
        return any(wrappers.has_own_code(one.holder) for one in self._asked.values())

    def hand_over(self, report: LoadReport, loaded: Container[str]) -> None:
        for state in self.states:
            state.hand_over(report, loaded)
        values = self.values.restore()
        for name, asked in self._asked.items():
            inside = [state for state in self.states if _holds(asked.holder, state.trainer)]
            if wrappers.has_own_code(asked.holder):
                has_news = name in values or any(state.restored for state in inside)
            else:
                has_news = name in values and bool(values[name] or self.values.current[name])
            if has_news:
                shown = (state.restored for state in inside if self._shown_by.get(id(state)) is asked)
                asked.load(values.get(name), next(shown, {}))
        for name, optimizer in self._scalers.items():
            vars(optimizer.loss_scaler).update(values.get(name, {}) if optimizer.dynamic_loss_scale else {})
        for name, engine in self._engines.items():
            if name in values:
                load_engine_state(engine, values[name])
        for state in self.states:
            state.finish()

    def _show(self, asked: AskedOptimizer) -> OptimizerState | None:
        """If an answer has the usual form, it stands for the state of the one optimizer that it is about."""
        inside = [state for state in self.states if _holds(asked.holder, state.trainer)]
        is_inners = wrappers.overrides(asked.holder, "state_dict")
        own = [state for state in inside if state.trainer.optimizer is asked.holder]
        about = own if own and not (is_inners and own[0].is_outer) else [one for one in inside if not one.is_outer]
        if len(about) != 1 or not wrappers.has_own_code(asked.holder):
            return None
        if (shown := asked.state_by_parameter()) is None:
            return None
        about[0].shown = shown
        return about[0]

    def _keep_copies(self, weights: TrainedWeights, asked: Sequence[AskedOptimizer]) -> None:
        """Of the tensors that are kept for the weights, the masters are stored, and those that an answer has."""
        masters = {one.name: one for one in weights.copies_on_weights() if one.kind == MASTER}
        for state in self.states:
            state.kept = [one for one in state.kept if one.kind == MASTER or _is_in_any(one.copy, asked)]
            names = (one.name for parameter in state.parameters if not parameter.is_master for one in parameter.trained)
            state.kept += [masters[name] for name in names if name in masters] if masters else ()

    def _named_memories(self) -> Iterator[Hashable]:
        for state in self.states:
            yield from (memory_of(one.tensor) for one in state.parameters)
            yield from (memory_of(one.copy) for one in state.kept if isinstance(one.copy, torch.Tensor))
            for parameter in state.parameters:
                own = state.trainer.optimizer.state.get(parameter.tensor, {})
                yield from (memory_of(one) for one in own.values() if isinstance(one, torch.Tensor))

    def _add_value(self, holder: Any, value: Any) -> str:
        """Return the value's name."""
        kind = type(holder).__name__
        name = f"{kind}#{self._counts[kind]}" if self._counts[kind] else kind
        self._counts[kind] += 1
        self.values.current[name] = value
        if isinstance(value, Mapping) and not value:
            self.values.optional.add(name)
        return name


def trainers_of(given: Sequence[Any]) -> list[Trainer]:
    return list({id(one.optimizer): one for optimizer in given for one in wrappers.trainers_in(optimizer)}.values())


def is_transparent(trainer: Trainer) -> bool:
    """Whether this is one of PyTorch's own optimizers, and no hook or wrapper adds to its state."""
    holders = trainer.optimizer, *trainer.wrappers
    is_own = wrappers.is_builtin(trainer.optimizer) and trainer.configured is trainer.optimizer
    return is_own and not any(_must_ask(one) or flat_parameters.is_deepspeed(one) for one in holders)


def _must_ask(holder: Any) -> bool:
    """Any optimizer but PyTorch's own may have state that is no weight's, or tensors in its groups."""
    is_known = wrappers.is_builtin(holder) or wrappers.only_forwards(holder)
    return wrappers.has_own_code(holder) or (isinstance(holder, torch.optim.Optimizer) and not is_known)


def _holds(holder: Any, trainer: Trainer) -> bool:
    return any(holder is one for one in (trainer.optimizer, *trainer.wrappers))


def _is_in_any(copy: Any, asked: Sequence[AskedOptimizer]) -> bool:
    return isinstance(copy, torch.Tensor) and any(memory_of(copy) in one.memories for one in asked)
