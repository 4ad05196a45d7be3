"""What the engine knows of a rank's tensors, and how it moves their bytes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import Shard


class Transfer(Protocol):
    """Moves bytes between a framework's tensors and host memory. Host arrays here are contiguous."""

    def allocate(self, nbytes: int) -> Array:
        """Page-aligned bytes that tensors can be copied to and from at full speed."""

    def copy_out(self, tensors: Sequence[Any], buffers: Iterable[Array]) -> None:
        """Copy each tensor into its flat byte buffer."""

    def start_copy_out(self, tensors: Sequence[Any], buffers: Sequence[Array]) -> Callable[[], None]:
        """The same, in order, but finished by the returned call, which any thread may make."""

    def copy_in(self, tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
        """Overwrite each tensor with an array of its shape and dtype. The arrays are free on return."""

    def to_array(self, value: Any) -> Array | None:
        """A tensor's values, which may be its own memory; None if `value` is not a tensor."""

    def to_tensor(self, array: Array) -> Any: ...

    def alias(self, tensor: Any) -> Array | None:
        """The tensor's own memory, if writing to it changes the tensor."""

    def storage_id(self, tensor: Any) -> Hashable:
        """Equal for tensors that are the same memory."""

    def stateful(self, value: Any) -> Any:
        """`value` behind `state_dict` and `load_state_dict`, or None if it is a plain value."""

    def random_state(self) -> Any: ...

    def set_random_state(self, state: Any) -> None: ...


@dataclass(frozen=True)
class Twin:
    """A second tensor under a name that the rank already has."""

    index: int
    tensor: Any
    origins: tuple[str, str]  # such as "stage 0" and "stage 1"


@dataclass
class LocalState:
    shards: Sequence[Shard]  # the same object for as long as nothing in it changes
    tensors: list[Any]
    transfer: Transfer
    twins: list[Twin] = field(default_factory=list)
    has_optimizer: bool = False
    notes: dict[str, Any] = field(default_factory=dict)  # saved along with `extra`

    @cached_property
    def indexes(self) -> dict[str, int]:
        return {shard.name: index for index, shard in enumerate(self.shards)}

    def read(self, index: int) -> Array:
        return self.values_of(self.tensors[index])

    def values_of(self, tensor: Any) -> Array:
        array = self.transfer.to_array(tensor)
        assert array is not None
        return array

    def select(self, keep: Callable[[Shard], bool]) -> "LocalState":
        kept = {index: new for new, index in enumerate(i for i, shard in enumerate(self.shards) if keep(shard))}
        twins = [Twin(kept[twin.index], twin.tensor, twin.origins) for twin in self.twins if twin.index in kept]
        shards, tensors = [self.shards[i] for i in kept], [self.tensors[i] for i in kept]
        return LocalState(shards, tensors, self.transfer, twins, self.has_optimizer, self.notes)
