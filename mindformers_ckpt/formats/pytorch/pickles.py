"""Reading a pickle without running its code.

No name in a pickle is ever imported. Each name on a fixed list stands for a builtin container or for a small function
here, and any other is refused.
"""

import pickle
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from msgspec import Struct

from mindformers_ckpt.errors import CheckpointError, DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats.values import MAX_DEPTH, are_scalars
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.layout.sharding import MAX_DIMS
from mindformers_ckpt.store.location import Location

_VALUES_PER_BYTE = 16  # a pickle can name one list many times, and so describe far more values than it has bytes


class Storage(Struct, frozen=True):
    """A run of bytes in a `torch.save` file, which tensors are views of."""

    key: str
    dtype: str
    length: int  # in elements


class PickledTensor(Struct, frozen=True):
    """A view of a storage. The offset and the strides count elements."""

    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


class Record:
    """Stands for an instance of one of the classes that make up an index. It has that instance's attributes."""

    state: Any = None  # where the class pickles something else than its attributes

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # a class with slots
            state = state[1]
        self.__dict__ = state if isinstance(state, dict) else {"state": state}


class Unpickled(NamedTuple):
    value: Any
    storages: dict[str, Storage]
    packages: set[str]  # of the names that the pickle has


def unpickle(file: IO[bytes], path: Location) -> Unpickled:
    """Read one pickle. Its arrays and namespaces are still stand-ins, which `plain` replaces."""
    unpickler = _Unpickler(file, path)
    try:
        return Unpickled(unpickler.load(), unpickler.storages, unpickler.packages)
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can call what is admitted with any arguments
        raise DamagedCheckpointError(f"{path} is damaged: its pickle cannot be read ({error!r})", file=path) from None


def plain(value: Any, nbytes: int, path: Location, tensor: Callable[[PickledTensor], Any]) -> Any:
    """Return a copy of what a pickle of `nbytes` held, as builtins, arrays and what `tensor` makes of each tensor."""
    left = _VALUES_PER_BYTE * nbytes

    def convert(item: Any, depth: int) -> Any:
        nonlocal left
        left -= 1
        if left < 0 or depth > MAX_DEPTH:
            raise UnsupportedFormatError(f"{path} holds values that are nested too deeply, or in themselves", file=path)
        if isinstance(item, PickledTensor):
            return tensor(item)
        if isinstance(item, list | tuple) and len(item) <= left and are_scalars(item):
            left -= len(item)
            return item[:]
        if isinstance(item, _Array):
            return item.array
        if isinstance(item, _BytesIO):
            return item.data
        if isinstance(item, _Namespace):
            return Namespace(**convert({str(key): member for key, member in vars(item).items()}, depth))
        if isinstance(item, dict):
            members = {key: convert(member, depth + 1) for key, member in item.items()}
            return defaultdict(item.default_factory, members) if isinstance(item, defaultdict) else type(item)(members)
        if isinstance(item, deque):
            return deque((convert(member, depth + 1) for member in item), item.maxlen)
        if isinstance(item, list | tuple):
            return type(item)(convert(member, depth + 1) for member in item)
        return item

    return convert(value, 0)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Location) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Storage] = {}
        self.packages: set[str] = set()
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        self.packages.add(module.partition(".")[0])
        module = _OLD_MODULES.get(module, module)
        full_name = f"{module}.{name}"
        if module in _INDEX_MODULES and name in _INDEX_CLASSES:
            return Record
        if full_name in _CONSTANTS:
            return _CONSTANTS[full_name]
        if full_name in _FUNCTIONS:
            return partial(_FUNCTIONS[full_name])  # a new object, because a pickle can set attributes on what it gets
        raise UnsupportedFormatError(
            f"{self._path} holds a pickled {full_name}, which is never loaded, since that could run code. If you trust "
            "the file, load it in the program that wrote it, and save it again with only tensors and builtin values.",
            file=self._path,
        )

    def persistent_load(self, identity: Any) -> Storage:
        kind, dtype, key, _, length, *view = identity
        if kind != "storage" or any(view):
            raise UnsupportedFormatError(f"{self._path} is in a format from before PyTorch 1.0", file=self._path)
        storage = Storage(str(key), dtype.removeprefix("torch."), *whole_numbers([length]))
        return self.storages.setdefault(storage.key, storage)


def whole_numbers(values: Any) -> Shape:
    """Return a shape, an offset or strides as a tuple, and raise `ValueError` for anything else."""
    numbers = tuple(values)
    if len(numbers) > MAX_DIMS or not all(type(number) is int and 0 <= number < 1 << 62 for number in numbers):
        raise ValueError(f"{numbers[:MAX_DIMS]} is no shape")
    return numbers


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any, dtype: str = "") -> PickledTensor:
    if any(rest[2:]):  # after `requires_grad` and the hooks comes a note of a pending conjugation or negation
        raise UnsupportedFormatError("a tensor was saved as a conjugate or negative view; save a resolved copy")
    if len(shape) != len(strides):
        raise ValueError("a tensor's strides do not fit its shape")
    (offset,) = whole_numbers([offset])
    return PickledTensor(storage.key, dtype or storage.dtype, offset, whole_numbers(shape), whole_numbers(strides))


def _tensor_with_dtype(*arguments: Any) -> PickledTensor:
    return _tensor(*arguments[:6], *arguments[7:], dtype=arguments[6].removeprefix("torch."))


class _DType:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcSU":
            raise UnsupportedFormatError(f"a pickled NumPy array of {self.dtype} is never loaded")

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = _array(data, dtype, shape, "F" if is_fortran else "C")


class _BytesIO:
    data = b""

    def __setstate__(self, state: Any) -> None:
        self.data = _bytes(state[0])


class _Namespace(Record):
    pass


def _array(data: bytes, dtype: _DType, shape: Any, order: Any) -> Any:
    return np.frombuffer(data, dtype.dtype).reshape(whole_numbers(shape), order=order).copy()


def _bytes(data: str | bytes = b"", _encoding: str = "") -> bytes:
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def _first(value: Any, *_: Any) -> Any:
    return value


_OLD_MODULES = {
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}
_INDEX_MODULES = {
    "torch.distributed.checkpoint.metadata",
    "torch.distributed.checkpoint.filesystem",
    "hyper_parallel.core.checkpoint.metadata",
    "hyper_parallel.core.checkpoint.storage",
    "hyper_parallel.core.distributed_checkpoint.metadata",
    "hyper_parallel.core.distributed_checkpoint.storage",
}
_INDEX_CLASSES = {
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageInfo",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
    "_StorageInfo",
}
_STORAGE_DTYPES = {
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Int": "int32",
    "Long": "int64",
    "Short": "int16",
}
# A dtype is its name as text. The classes here cannot be changed, or refuse to be.
_CONSTANTS: dict[str, Any] = {
    **{f"torch.{name}": f"torch.{name}" for name in DTYPES},
    **{f"torch.{kind}Storage": f"torch.{name}" for kind, name in _STORAGE_DTYPES.items()},
    **{f"builtins.{kind.__name__}": kind for kind in (bool, complex, dict, float, frozenset, int, list, set, tuple)},
    **{f"collections.{kind.__name__}": kind for kind in (OrderedDict, defaultdict, deque)},
    "builtins.long": int,
    "_io.BytesIO": _BytesIO,
    "argparse.Namespace": _Namespace,
    "numpy.ndarray": None,
    "torch.Size": tuple,
    "torch.Tensor": None,
    "torch.storage.UntypedStorage": "torch.uint8",
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "builtins.bytes": _bytes,
    "collections.Counter": Counter,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray.scalar": lambda dtype, data: _array(data, dtype, (), "C")[()],
    "numpy._core.numeric._frombuffer": _array,
    "numpy.dtype": _DType,
    "pathlib.PosixPath": Path,
    "pathlib.WindowsPath": Path,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _class, arguments, _state: rebuild(*arguments),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING": _first,
    "torch.serialization._get_layout": _first,
}
