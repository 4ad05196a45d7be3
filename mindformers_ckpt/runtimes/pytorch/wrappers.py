"""Looking into whatever a job steps: the optimizers inside it, and the copies of the weights that any of them keeps."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from mindformers_ckpt.runtimes.class_cache import cache_by_class
from mindformers_ckpt.runtimes.pytorch import flat_parameters

# The `state_dict` of these gives the state of the optimizers inside and their masters, and no more. Asking for it
# would gather that state, or take a step to create it.
_FORWARDING = {"AcceleratedOptimizer", "OptimizersContainer", "ZeroRedundancyOptimizer", "ChainedOptimizer"}
_HOOKS = [f"_optimizer_{action}state_dict_{time}_hooks" for action in ("", "load_") for time in ("pre", "post")]


class Trainer(NamedTuple):
    """An optimizer that updates weights itself."""

    optimizer: Any
    wrappers: tuple[Any, ...]  # those round it, the nearest first

    @property
    def configured(self) -> Any:
        """The object whose groups count. ZeroRedundancyOptimizer copies its own into the inner one at each step."""
        return next((one for one in self.wrappers[:1] if _is_a(one, "ZeroRedundancyOptimizer")), self.optimizer)


def is_optimizer(value: Any) -> bool:
    return can_be_optimizer(value.__class__) and (hasattr(value, "param_groups") or bool(inner_optimizers(value)))


@cache_by_class
def can_be_optimizer(kind: type) -> bool:
    if issubclass(kind, torch.optim.Optimizer):
        return True
    has_step = any(callable(vars(base).get("step")) for base in kind.__mro__)
    return has_step and not issubclass(kind, torch.nn.Module | torch.optim.lr_scheduler.LRScheduler)


def is_builtin(optimizer: Any) -> bool:
    return is_builtin_class(type(optimizer))


def is_builtin_class(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim.")


def is_plain(trainer: Trainer) -> bool:
    """Whether this is one of PyTorch's own optimizers, with no wrapper and no hook."""
    return is_builtin(trainer.optimizer) and not trainer.wrappers and not has_own_code(trainer.optimizer)


def stepped_by(given: Any) -> Any:
    """The optimizer of DeepSpeed's engine. Anything else is returned as it is."""
    return given.optimizer if is_engine(given) else given


def is_engine(given: Any) -> bool:
    return _is_a(given, "DeepSpeedEngine")


def inner_optimizers(holder: Any) -> list[Any]:
    found = {}
    for value in () if is_builtin(holder) else getattr(holder, "__dict__", {}).values():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for member in members:
            if not (can_be_optimizer(member.__class__) and hasattr(member, "param_groups")):
                break
            found[id(member)] = member
    return list(found.values())


def trainers_in(optimizer: Any, wrappers: tuple[Any, ...] = ()) -> Iterator[Trainer]:
    """A wrapper that has state for the weights itself, as Lookahead does, comes after those inside it."""
    inner = [one for one in inner_optimizers(optimizer) if not any(one is outer for outer in (optimizer, *wrappers))]
    for one in inner:
        yield from trainers_in(one, (optimizer, *wrappers))
    own_state = vars(optimizer).get("state")
    is_shared = any(own_state is getattr(one, "state", None) for one in inner)
    has_own_state = isinstance(own_state, dict) and not is_shared and not only_forwards(optimizer)
    if not inner or (has_own_state and isinstance(optimizer, torch.optim.Optimizer)):
        yield Trainer(optimizer, wrappers)


def only_forwards(holder: Any) -> bool:
    owner = next((base.__name__ for base in type(holder).__mro__ if "state_dict" in vars(base)), None)
    is_hyper_parallel = owner == "Float16OptimizerWithFloat16Params" and "chained_optimizers" in vars(holder)
    return owner in _FORWARDING or is_hyper_parallel or flat_parameters.is_deepspeed(holder)


def has_own_code(holder: Any) -> bool:
    """Whether an optimizer's or a wrapper's `state_dict` may differ from what a look at its attributes shows."""
    if not hasattr(holder, "load_state_dict") or only_forwards(holder):
        return False
    is_overridden = overrides(holder, "state_dict") or overrides(holder, "load_state_dict")
    return is_overridden or any(map(vars(holder).get, _HOOKS))


def overrides(holder: Any, method: str) -> bool:
    return method in vars(holder) or getattr(type(holder), method, None) is not getattr(torch.optim.Optimizer, method)


def kept_for_weights(
    holder: Any, parameters: list[torch.Tensor], names: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Each tensor that an object keeps for a weight apart from `state`, after its attribute and that weight.

    It is in a mapping by the weight or its name, or in a list beside one of the weights or beside the `parameters`.
    """
    is_weight = {id(one) for one in (*names.values(), *parameters)}.__contains__
    tables = {key: value for key, value in vars(holder).items() if key not in ("state", "param_groups", "defaults")}
    groups = getattr(holder, "param_groups", ())
    for key in {key: None for group in groups for key in group if key != "params"}:
        tables[key] = [group.get(key) for group in groups]
    lists = {key: tensors for key, value in tables.items() if (tensors := _tensors_in(value))}
    in_model = {id(weight) for weight in names.values()}
    orders = [one for one in (*lists.values(), parameters) if all(id(member) in in_model for member in one)]
    strangers = [one for one in parameters if id(one) not in in_model]
    for key, copies in [*lists.items(), ("params", strangers)]:
        if not any(id(copy) in in_model for copy in copies):
            order = next((one for one in orders if _shapes(one) == _shapes(copies)), ())
            yield from ((key, weight, copy) for weight, copy in zip(order, copies, strict=False))
    for key, table in tables.items():
        for first, second in table.items() if isinstance(table, dict) else ():
            first = names.get(first) if isinstance(first, str) else first
            if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and first is not second:
                weight, copy = (second, first) if id(second) in in_model else (first, second)
                if is_weight(id(weight)) and id(copy) not in in_model:
                    yield key, weight, copy


def kept_on_weight(weight: torch.Tensor) -> Iterator[tuple[str, Any]]:
    """The tensors among a weight's attributes that have its shape, such as `main_param`."""
    for key, value in vars(weight).items():
        if isinstance(value, torch.Tensor) and value is not weight and key[0] != "_" and value.shape == weight.shape:
            yield key, value


def _tensors_in(value: Any) -> list[Any]:
    """The tensors of a list, of a list of lists, or of a list of parameter groups."""
    if isinstance(value, dict):
        value = value.get("params")
    found: list[Any] = []
    for member in value if isinstance(value, list | tuple) else ():
        if not isinstance(member, torch.Tensor | list | tuple | dict | None):
            return []
        found += [member] if isinstance(member, torch.Tensor) else _tensors_in(member)
    return found


def _shapes(tensors: Iterable[torch.Tensor]) -> list[Any]:
    return [tensor.shape for tensor in tensors]


def _is_a(value: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)
