"""Finding the optimizers in a saved state.

An optimizer's state dict has `state` and `param_groups`, in one of three forms. `Optimizer.state_dict` numbers the
parameters. DCP's `get_state_dict` names them instead. Its flattened form, which torchtitan has too, repeats a group's
settings for each parameter, as `param_groups.<name>.lr`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mindformers_ckpt.errors import UnsupportedFormatError
from mindformers_ckpt.formats.pytorch.files import PyTorchFiles
from mindformers_ckpt.formats.pytorch.job import OptimizerGroups
from mindformers_ckpt.formats.pytorch.tree import Keys, StoredTensor, StoredValue, dotted
from mindformers_ckpt.layout.box import Shape

_GROUPS = re.compile(r"((?:.*?\.)??)param_groups\.(.+)\.([^.]+)")
# These say which weights and which kernels, and so belong to one layout and one device.
_NOT_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
_ADDED_BY_SCHEDULERS = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})
_LIKE_THE_WEIGHT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
# A setting that only this one of torch.optim's has.
_KINDS = {
    "amsgrad": "Adam",
    "ns_steps": "Muon",
    "dampening": "SGD",
    "centered": "RMSprop",
    "lr_decay": "Adagrad",
    "rho": "Adadelta",
    "momentum_decay": "NAdam",
    "beta2_decay": "Adafactor",
}


@dataclass
class Parameter:
    """What an optimizer has stored of one parameter."""

    label: str  # its name or its number, as stored
    settings: dict[str, Any]  # shared with the others of its group
    name: str | None = None  # if the checkpoint says
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> Shape | None:
        """The parameter's, if its state shows that."""
        moments = (self.state.get(key) for key in _LIKE_THE_WEIGHT)
        return next((moment.shape for moment in moments if isinstance(moment, StoredTensor)), None)


@dataclass
class SavedOptimizer:
    prefix: str  # of its leaves' dotted names
    groups: list[list[Parameter]]
    keys: list[Keys]  # of its leaves

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for group in self.groups for parameter in group]

    @property
    def is_named(self) -> bool:
        return all(parameter.name for parameter in self.parameters)


def find_optimizers(leaves: Mapping[Keys, Any], files: PyTorchFiles) -> list[SavedOptimizer]:
    """Return the optimizers in the order in which they were saved. Their settings are still leaves."""
    names = {dotted(keys): keys for keys in leaves}
    groups: dict[str, dict[str, dict[str, Keys]]] = defaultdict(lambda: defaultdict(dict))
    for name, keys in names.items():
        if "param_groups." in name and (found := _GROUPS.fullmatch(name)):
            groups[found[1]][found[2]][found[3]] = keys
    optimizers = []
    for prefix, own_groups in groups.items():
        settings = {label: {key: leaves[keys] for key, keys in own.items()} for label, own in own_groups.items()}
        own_keys = [keys for own in own_groups.values() for keys in own.values()]
        optimizer = SavedOptimizer(prefix, _parameters(settings, files), own_keys)
        by_label = {parameter.label: parameter for parameter in optimizer.parameters}
        for name, keys in names.items():
            if name.startswith(start := f"{prefix}state."):
                label, _, key = name.removeprefix(start).rpartition(".")
                while label and label not in by_label:
                    label, _, outer = label.rpartition(".")
                    key = f"{outer}.{key}"
                if label:
                    by_label[label].state[key] = leaves[keys]
                    optimizer.keys.append(keys)
        optimizers.append(optimizer)
    return optimizers


def _parameters(groups: dict[str, dict[str, Any]], files: PyTorchFiles) -> list[list[Parameter]]:
    listed = [group for group in groups.values() if "params" in group]
    if not listed:
        return [[Parameter(name, settings, name)] for name, settings in groups.items()]
    files.fetch_values(one for group in listed for one in group.values() if isinstance(one, StoredValue))
    parameters = []
    for group in listed:
        labels, names = files.value(group["params"]), files.value(group.get("param_names"))
        if not isinstance(labels, list | tuple):
            raise UnsupportedFormatError(f"an optimizer in {files.folder} does not list the parameters of a group")
        if not (isinstance(names, list | tuple) and len(names) == len(labels)):
            names = [label if isinstance(label, str) else None for label in labels]
        parameters.append([Parameter(str(label), group, name) for label, name in zip(labels, names, strict=True)])
    return parameters


def kind_of(parameter: Parameter, own: OptimizerGroups | None) -> str:
    """Tell the kind of optimizer from the keys of its settings, since its class is not stored.

    If those are the keys of the job's `own`, give or take what releases have added, it is of that one's kind.
    """
    stored = parameter.settings.keys() - _NOT_SETTINGS - _ADDED_BY_SCHEDULERS
    if own:
        expected = own.settings - _NOT_SETTINGS - _ADDED_BY_SCHEDULERS
        if stored >= expected or (stored <= expected and _marks(stored) == _marks(expected)):
            return own.kind
    is_adam = parameter.state.keys() - {"step", "max_exp_avg_sq"} == {"exp_avg", "exp_avg_sq"}
    return next(iter(_marks(stored)), "Adam" if is_adam else "Optimizer")


def _marks(settings: Collection[str]) -> list[str]:
    return [kind for key, kind in _KINDS.items() if key in settings]


def read_settings(parameters: Sequence[Parameter], files: PyTorchFiles) -> dict[int, dict[str, Any]]:
    """Return the values of each group's settings, by the `id` of its `settings`.

    Objects are left out, since only the script can set them.
    """
    groups = {id(parameter.settings): parameter.settings for parameter in parameters}
    wanted = {number: {k: v for k, v in group.items() if k not in _NOT_SETTINGS} for number, group in groups.items()}
    stored = [value for own in (*wanted.values(), *(one.state for one in parameters)) for value in own.values()]
    files.fetch_values(value for value in stored if isinstance(value, StoredValue))
    values: dict[int, dict[str, Any]] = {number: {} for number in wanted}
    for number, group in wanted.items():
        for key, leaf in group.items():
            with suppress(UnsupportedFormatError):
                values[number][key] = _number(files.value(leaf), files)
    return values


def _number(value: Any, files: PyTorchFiles) -> Any:
    if isinstance(value, StoredTensor) and value.shape in ((), (1,)):
        return files.read_whole([value])[0].item()
    if type(value) in (tuple, list):
        return type(value)(_number(member, files) for member in value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if getattr(value, "shape", None) == ():
        return value.item()
    raise UnsupportedFormatError(f"a {type(value).__name__} is no setting")
