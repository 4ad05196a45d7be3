"""The adapters that PEFT puts on a bare parameter, such as a stack of experts, seen as those of stacked experts."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from mindformers_ckpt.convert.naming.record import Weight
from mindformers_ckpt.convert.view import View, as_plain
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.reads import Request


def factor_name(factor: Weight) -> str:
    """A parameter `W` gets `W_lora_a @ W_lora_b`. PEFT's B is the left one, unless `W` is stored as (in, out)."""
    return f"{factor.adapts}_lora_{'b' if _is_a(factor) != factor.transposed else 'a'}"


class StackedFactors(View):
    """`factors` has the record of each such factor, under its `factor_name`, which is its name in `inner`.

    PEFT keeps the factors of all experts in two matrices. A has the rows of each expert together, whereas in B the
    experts' columns take turns.
    """

    def __init__(self, inner: Source, factors: Mapping[str, Weight]) -> None:
        super().__init__(inner)
        self._factors, self.differing = factors, inner.differing
        self.tensors: dict[str, TensorInfo] = {name: as_plain(info) for name, info in inner.tensors.items()}
        self._stacked = lru_cache(maxsize=2)(self._read_stacked)  # a merge asks for one pair, slab by slab
        for name, factor in factors.items():
            if factor.adapts not in inner.tensors:
                raise MismatchError(f"{self.path} has an adapter for {factor.adapts!r}, but lacks it", file=self.path)
            experts, (rows, columns) = self._experts(factor), self.tensors[name].shape
            count = experts[0] if experts else 1
            shape = (rows // count, columns) if _is_a(factor) else (rows, columns // count)
            self.tensors[name] = TensorInfo(
                inner.tensors[name].dtype, experts + shape[:: -1 if factor.transposed else 1]
            )

    def restate(self, request: Request) -> Iterator[Request]:
        if request.name in self._factors:
            copy_values(request.name, request.out, self._stacked(request.name)[request.box.slices])
        else:
            yield request

    def _experts(self, factor: Weight) -> tuple[int, ...]:
        return self.inner.tensors[factor.adapts or ""].plain_shape[:-2]

    def _read_stacked(self, name: str) -> Array:
        factor, values = self._factors[name], self.inner.read(name)
        if experts := self._experts(factor):
            if _is_a(factor):
                values = values.reshape(*experts, -1, values.shape[1])
            else:
                values = values.reshape(len(values), -1, *experts).transpose(2, 0, 1)
        return values.swapaxes(-1, -2) if factor.transposed else values


def _is_a(factor: Weight) -> bool:
    return factor.in_memory.endswith(".lora_a")
