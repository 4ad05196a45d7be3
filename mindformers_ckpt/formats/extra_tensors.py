"""The parts of `extra` that are stored as named tensors, so that they reshard: copies of the weights, and shards."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mindformers_ckpt.formats.values import TensorName, encode_value, with_members
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import OPTIMIZER, Role

if TYPE_CHECKING:
    from mindformers_ckpt.formats.source import Source

PREFIX = "extra:"
PLACEHOLDER = "__mindformers_ckpt__.tensors"  # the value that such a key has among the others
# Keys under which the library keeps, by name, what modules and optimizers have besides tensors.
MODULE_STATE = "__mindformers_ckpt__.modules"
OPTIMIZER_STATE = "__mindformers_ckpt__.optimizers"


def prefix_of(key: str) -> str:
    """What comes before the name of each tensor of `extra[key]`."""
    return f"{PREFIX}{key}."


def is_optimizer_state(name: str, role: Role) -> bool:
    """These tensors lie in the optimizer's files, but training cannot carry on from a step that has nothing else."""
    return role == OPTIMIZER and not name.startswith(PREFIX)


def keys_by_tensor(source: "Source") -> dict[str, str]:
    """For each tensor that is a part of `extra`, its key there. A key may have dots, so the longest one counts."""
    names = [name for name in source.tensors if name.startswith(PREFIX)]
    blobs = source.extra_blobs(wanted=lambda key: any(n.startswith(prefix_of(key)) for n in names)) if names else {}
    keys = sorted((key for key, blob in blobs.items() if _has_tensors(source, key, blob)), key=len)
    return {name: key for key in keys for name in names if name.startswith(prefix_of(key))}


def _has_tensors(source: "Source", key: str, blob: bytes) -> bool:
    """A value spells out the names of its tensors. Those of one that differs between ranks may be in another's."""
    return blob == encode_value(PLACEHOLDER, key) or prefix_of(key).encode() in blob or key in source.differing_extra


def resolved(source: "Source", key: str, value: Any, convert: Callable[[Array], Any] = lambda array: array) -> Any:
    """A decoded value of `extra`, with the whole tensors that it stands for or names."""
    if is_placeholder(value):
        return StoredTensors(source, key, convert)

    def whole(_: Any, part: Any) -> Any:
        if isinstance(part, TensorName):
            return convert(source.read(part.name, rank=_first_holder(source, part.name)))
        return with_members(part, whole)

    return whole(key, value)


def _first_holder(source: "Source", name: str) -> int | None:
    """The lowest rank that had a tensor, if its copies differ."""
    if source.job is None or name not in source.differing:
        return None
    tensor = next(tensor for tensor in source.job.tensors if tensor.name == name)
    return min(source.job.layouts[tensor.layouts[0]].meshes[0])


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value == PLACEHOLDER


class StoredTensors(Mapping[str, Any]):
    """Reads each whole tensor when it is asked for, since together they are as large as the model."""

    def __init__(self, source: "Source", key: str, convert: Callable[[Array], Any]) -> None:
        prefix, names = prefix_of(key), (name for name, own in keys_by_tensor(source).items() if own == key)
        self.stored_names = {name.removeprefix(prefix): name for name in names}
        self._source, self._convert = source, convert

    @cached_property
    def in_memory(self) -> dict[str, Any]:
        """All of the tensors, for a job that saves them again. They are kept, since their step may be pruned."""
        return dict(self)

    def __getitem__(self, name: str) -> Any:
        return self._convert(self._source.read(self.stored_names[name]))

    def __contains__(self, name: object) -> bool:
        return name in self.stored_names

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored_names)

    def __len__(self) -> int:
        return len(self.stored_names)
