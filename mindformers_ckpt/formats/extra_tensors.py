"""A copy of the weights in `extra`, such as a moving average. It is stored as named tensors, so that it reshards."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mindformers_ckpt.formats.values import encode_value
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import OPTIMIZER, Role

if TYPE_CHECKING:
    from mindformers_ckpt.formats.source import Source

PREFIX = "extra:"
PLACEHOLDER = "__mindformers_ckpt__.tensors"  # the value that such a key has among the others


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
    keys = sorted((key for key, blob in blobs.items() if blob == encode_value(PLACEHOLDER, key)), key=len)
    return {name: key for key in keys for name in names if name.startswith(prefix_of(key))}


def resolved(source: "Source", key: str, value: Any, convert: Callable[[Array], Any] = lambda array: array) -> Any:
    """A decoded value of `extra`, or the tensors that it stands for."""
    return StoredTensors(source, key, convert) if isinstance(value, str) and value == PLACEHOLDER else value


class StoredTensors(Mapping[str, Any]):
    """Reads each whole tensor when it is asked for, since together they are as large as the model."""

    def __init__(self, source: "Source", key: str, convert: Callable[[Array], Any]) -> None:
        prefix = prefix_of(key)
        self._names = {name.removeprefix(prefix): name for name, own in keys_by_tensor(source).items() if own == key}
        self._source, self._convert = source, convert

    @cached_property
    def in_memory(self) -> dict[str, Any]:
        """All of the tensors, for a job that saves them again. They are kept, since their step may be pruned."""
        return dict(self)

    def __getitem__(self, name: str) -> Any:
        return self._convert(self._source.read(self._names[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
