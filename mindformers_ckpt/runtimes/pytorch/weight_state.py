"""One weight's optimizer state, taken apart into tensors under plain keys for a save, and put together after a load.

Numbers, lists and the like go into a record. A tensor within a list gets a key such as `factors:0`, and an inner tensor
of a subclass one such as `exp_avg:codes`.
"""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.formats.optimizer_settings import padded, unpadded
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.formats.values import Path, TensorName, decode_value, encode_value, with_members
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.conventions import MASTER, OTHER_STATE
from mindformers_ckpt.runtimes.host import pages
from mindformers_ckpt.runtimes.pytorch import dtensors, subclasses
from mindformers_ckpt.runtimes.pytorch.tensors import Locator, is_plain
from mindformers_ckpt.runtimes.pytorch.trained_weights import Parameter

STEP = "step"
_TENSOR = torch.Tensor

State = dict[Any, Any]


def taken_apart(state: State, parameter: Parameter, locator: Locator) -> dict[str, Any]:
    """The state itself, if it is only simple tensors under plain keys."""
    for key, value in state.items():
        is_simple = value.__class__ is _TENSOR or _is_simple(value, locator)
        if not (is_simple and key.__class__ is str and "." not in key):
            break
    else:
        return state
    name = parameter.trained[0].name
    tensors: dict[str, Any] = {
        key: value for key, value in state.items() if _is_plain_key(key) and isinstance(value, torch.Tensor)
    }
    rest = {key: value for key, value in state.items() if key not in tensors}

    def stand_in(item: Any, path: Path) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        tensors[key := ":".join(map(str, (*path, *[""] * (len(path) == 1)))).replace(".", "_")] = item
        return TensorName(key)

    values = encode_value(rest, f"the optimizer's state for {name!r}", stand_in=stand_in)
    recipes: dict[str, tuple[Any, ...]] = {}
    for key in [key for key, tensor in tensors.items() if not _is_simple(tensor, locator)]:
        local, marks = locator.locate(f"{key}.{name}", tensors.pop(key))
        if marks.global_shape is None and local.shape == locator.locate(name, parameter.tensor)[0].shape:
            marks = locator.locate(name, parameter.trained[0].weight)[1]
        recipe, pieces = subclasses.state_pieces(local, marks)
        recipes |= {key: tuple(recipe)} if recipe else {}
        tensors |= {f"{key}:{attribute}" if recipe else key: piece for attribute, piece in pieces.items()}
    if rest or recipes:
        tensors[OTHER_STATE] = padded(encode_value((values, recipes), f"the optimizer's state for {name!r}"))
    return tensors


class Room:
    """The tensors that a load fills for one parameter."""

    def __init__(
        self,
        parameter: Parameter,
        group: Mapping[str, Any],
        prefix: str,
        infos: Mapping[str, TensorInfo],
        locator: Locator,
    ) -> None:
        self._parameter, self._group, self._prefix = parameter, group, prefix
        self._infos, self._locator = infos, locator
        self._saved_as: str | None = None
        self._own: State = {}
        self._tensors: dict[str, Any] = {}
        self._composites: dict[str, subclasses.StateRoom] = {}

    @property
    def is_empty(self) -> bool:
        return not self._tensors

    def make(
        self,
        saved_as: str | None,
        keys: list[str] | None,
        own: State,
        records: Mapping[str, Array],
        *,
        reuses_own: bool,
    ) -> None:
        """Make room for the `keys` that the step has for the weight `saved_as`, or else for the `own` state.

        `records` are the step's records of other state, by name.
        """
        self._saved_as = saved_as
        tensors = {key: one for key, one in own.items() if _is_plain_key(key) and _is_simple(one, self._locator)}
        self._own = tensors if reuses_own else {}
        if records and (record := records.get(f"{self._prefix}{OTHER_STATE}.{saved_as}")) is not None:
            self._tensors[OTHER_STATE] = np.zeros_like(record)
            for key, recipe in decode_value(unpadded(record), OTHER_STATE)[1].items():
                self._add_composite(key, subclasses.Recipe(*recipe))
        self.add(tensors if keys is None else keys)

    def add(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self._tensors and key not in self._composites:
                self._tensors[key] = self._own[key] if key in self._own else self._zeros(key)

    def named(self) -> dict[str, Any]:
        parameter = self._parameter
        return {
            f"{self._prefix}{key}.{trained.name}": tensor
            for trained in parameter.trained
            for key, tensor in (
                trained.share_of(self._tensors, parameter) if trained.segment else self._tensors
            ).items()
        }

    def is_loaded(self, loaded: Container[str], keys: Iterable[str] | None = None) -> bool:
        names = [trained.name for trained in self._parameter.trained]
        return any(f"{self._prefix}{key}.{name}" in loaded for key in keys or self._tensors for name in names)

    def state(self, loaded: Container[str]) -> State:
        if self._parameter.is_elsewhere:
            return {}
        state = dict(self._tensors)
        if (record := state.pop(OTHER_STATE, None)) is None:
            return state
        for key, room in self._composites.items():
            for attribute in room.pieces:
                del state[f"{key}:{attribute}"]
            state[key] = room.state()
        rest = decode_value(decode_value(unpadded(record), OTHER_STATE)[0], OTHER_STATE) if record.any() else {}

        def filled(_: Any, part: Any) -> Any:
            return state.pop(part.name) if isinstance(part, TensorName) else with_members(part, filled)

        others: State = with_members(rest, filled)
        return state | others

    def _add_composite(self, key: str, recipe: subclasses.Recipe) -> None:
        infos = {
            attribute: self._infos[f"{self._prefix}{key}:{attribute}.{self._saved_as}"] for attribute in recipe.blocks
        }
        trained = self._parameter.trained[0]
        marks = self._locator.locate(trained.name, trained.weight)[1]
        room = subclasses.StateRoom(recipe, infos, self._parameter.tensor, marks, self._weight_shape())
        self._composites[key] = room
        self._tensors |= {f"{key}:{attribute}": piece for attribute, piece in room.pieces.items()}

    def _weight_shape(self) -> tuple[int, ...]:
        """As the step has it, unless its module stores other tensors in the weight's place."""
        if (info := self._infos.get(self._saved_as or "")) is not None:
            return info.shape
        trained = next(
            (one for one in self._parameter.trained if one.name == self._saved_as), self._parameter.trained[0]
        )
        local, marks = self._locator.locate(trained.name, trained.weight)
        return tuple(local.shape) if marks.global_shape is None else marks.global_shape

    def _zeros(self, key: str) -> Any:
        """Zeros where the optimizer itself would have put this state."""
        parameter, infos = self._parameter.tensor, self._infos
        stored = infos.get(f"{self._prefix}{key}.{self._saved_as}")
        dtype = getattr(torch, stored.dtype) if stored else None
        if key == STEP:
            device = parameter.device if self._group.get("fused") or self._group.get("capturable") else "cpu"
            return torch.zeros(stored.shape if stored else (), dtype=dtype or torch.float32, device=device)
        if torch.nn.parameter.is_lazy(parameter):  # it gets its shape later in this load
            parameter = torch.empty(self._weight_shape(), dtype=parameter.dtype, device=parameter.device)
        if not stored:
            return torch.zeros_like(parameter)
        if stored.shape == self._weight_shape():
            # State that had its parameter's dtype follows it through a cast.
            has_master = self._parameter.is_master and f"{MASTER}.{self._saved_as}" in infos
            then = infos.get(f"{MASTER}.{self._saved_as}" if has_master else self._saved_as or "")
            return _zeros_to_fill(parameter, parameter.dtype if then and then.dtype == stored.dtype else dtype)
        if stored.shape and (":" not in key or hasattr(parameter, "_spec")):
            return parameter.new_zeros(stored.shape, dtype=dtype)
        return torch.zeros(stored.shape, dtype=dtype, device=parameter.device)


def _zeros_to_fill(parameter: Any, dtype: Any) -> Any:
    """Like `torch.zeros_like`, which would fault every page of host memory in on this one thread."""
    local = parameter._local_tensor if hasattr(parameter, "_spec") else parameter
    is_dense = is_plain(local.__class__) and local.layout is torch.strided
    if not (is_dense and local.nbytes >= pages.SMALLEST_BYTES and local.is_cpu):
        return dtensors.zeros_like(parameter, dtype)
    zeros = torch.empty_like(parameter, dtype=dtype)  # PyTorch's own memory, which an optimizer may resize
    storage = getattr(zeros, "_local_tensor", zeros).untyped_storage()
    pages.zero_lazily(storage.data_ptr(), storage.nbytes())
    return zeros


def _is_plain_key(key: Any) -> bool:
    return key.__class__ is str and "." not in key


def _is_simple(value: Any, locator: Locator) -> bool:
    """Whether this is a tensor whose local part is one tensor."""
    return isinstance(value, torch.Tensor) and not subclasses.is_composite(locator.locate("the state", value)[0])
