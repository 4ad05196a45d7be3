"""A state that PyTorch or hyper-parallel has saved, as a `Source`: its model, its optimizers, its step and the rest."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from mindformers_ckpt.errors import UnsupportedFormatError
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE
from mindformers_ckpt.formats.mindspore.names import role_of
from mindformers_ckpt.formats.pytorch.extra import STEP_KEYS, Extra, find_step
from mindformers_ckpt.formats.pytorch.files import PyTorchFiles
from mindformers_ckpt.formats.pytorch.job import Job
from mindformers_ckpt.formats.pytorch.optimizer_state import OptimizerNamer
from mindformers_ckpt.formats.pytorch.optimizers import SavedOptimizer, find_optimizers
from mindformers_ckpt.formats.pytorch.source import ChunkedSource
from mindformers_ckpt.formats.pytorch.tree import Keys, StoredTensor, dotted, leaves, without
from mindformers_ckpt.formats.pytorch.weights import find_weights, is_module_state, module_states, splits
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER
from mindformers_ckpt.store.location import Location


class SavedState(NamedTuple):
    """What a format's index says, before anything is named."""

    location: Location
    files: PyTorchFiles
    tree: Any
    format: str = "pytorch"
    runtime: str = "pytorch"
    index_files: Sequence[str] = ()
    is_flattened: bool = False  # by DCP, which loses the types of keys
    is_ordered: bool = True  # the weights are in the model's order


class _Named(NamedTuple):
    weights: dict[str, StoredTensor]
    optimizer: dict[str, StoredTensor | Array]
    extra: Extra
    step: int | None


class PyTorchCheckpoint(ChunkedSource):
    """A `torch.save` file, or a folder of DCP or of hyper-parallel.

    Which tensors are the model depends on the `job` that loads them, so nothing is named until a name is needed.
    `other_weights` are the shapes of a model that is stored apart, whose optimizer this holds.
    """

    def __init__(
        self, saved: SavedState, job: Job | None = None, other_weights: Mapping[str, Shape] | None = None
    ) -> None:
        if not isinstance(saved.tree, Mapping):
            kind = "tensor" if isinstance(saved.tree, StoredTensor) else type(saved.tree).__name__
            raise UnsupportedFormatError(f"{saved.location} holds a {kind}, and no state dict", file=saved.location)
        self.saved, self._job, self._other_weights = saved, job, other_weights
        self.location, self.files, self.index_files = saved.location, saved.files, saved.index_files
        self.format, self.runtime = saved.format, saved.runtime

    def fitted_to(self, job: Job) -> "PyTorchCheckpoint":
        return PyTorchCheckpoint(self.saved, job)

    @cached_property
    def stored(self) -> Mapping[str, StoredTensor | Array]:  # type: ignore[override]
        named = self._named
        return {**named.weights, **named.optimizer, **named.extra.tensors}

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:  # type: ignore[override]
        weights = self._named.weights
        return {
            name: TensorInfo(str(tensor.dtype), tensor.shape, MODEL if name in weights else OPTIMIZER)
            for name, tensor in self.stored.items()
        }

    @cached_property
    def step(self) -> int | None:  # type: ignore[override]
        """With no count of its own, a run has made as many steps as its optimizer."""
        if self._named.step is not None:
            return self._named.step
        counts = [name for name in self._named.optimizer if name.startswith("step.")]
        return int(self.read(counts[0]).max()) if counts else None

    def extra_blobs(self, rank: int | None = None, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        extra = self._named.extra
        blobs = {key: extra.blob(key) for key in extra.entries if wanted(key)}
        return {key: blob for key, blob in blobs.items() if blob is not None}

    @cached_property
    def _named(self) -> _Named:
        saved, job = self.saved, self._job
        everything = dict(leaves(saved.tree))
        optimizers = find_optimizers(everything, self.files)
        taken = {keys for optimizer in optimizers for keys in optimizer.keys}
        rest = {keys: leaf for keys, leaf in everything.items() if keys not in taken}
        step = find_step(rest, self.location.name, self.files)
        named_state = _mindspore_state(rest) if self.runtime == "mindspore" else {}
        state: dict[str, StoredTensor | Array] = {name: rest.pop(keys) for name, keys in named_state.items()}
        model = {} if self._other_weights is not None else self._find_model(rest, optimizers)
        respelled = job.respelled if job else str
        weights = {respelled(name): replace(rest.pop(keys), name=name) for name, keys in model.items()}
        holder = next(iter(model.values()), ())[:-1]
        if optimizers and (job is None or job.wants_optimizer):
            is_ordered, prefix = saved.is_ordered and self._other_weights is None, dotted((*holder, ""))
            shapes = _trainable_shapes(weights) if self._other_weights is None else self._other_weights
            namer = OptimizerNamer(shapes, job, self.location, is_ordered=is_ordered, model_prefix=prefix)
            state = namer.state(optimizers, _tied(weights), self.files)
        modules = module_states(saved.tree, model)
        taken |= {keys for at, value in modules.values() for keys, _ in leaves(value, at)}
        left = without(saved.tree, taken.union(model.values(), named_state.values()))
        for key in holder[:-1]:  # a state that is nested as a whole, as in {"app": {"model": ..., "step": ...}}
            left = left[key] if list(left) == [key] and isinstance(left[key], Mapping) else left
        extra = Extra(left, self.files, job, self.location, is_flattened=saved.is_flattened)
        if modules:
            extra.entries[MODULE_STATE] = {name: value for name, (_, value) in modules.items()}
        return _Named(weights, state, extra, step)

    def _find_model(self, rest: dict[Keys, Any], optimizers: list[SavedOptimizer]) -> dict[str, Keys]:
        def is_step(keys: Keys) -> bool:
            is_weight = self._job is not None and self._job.has(str(keys[0]))
            return len(keys) == 1 and keys[0] in STEP_KEYS and not is_weight

        tensors = {
            keys: leaf
            for keys, leaf in rest.items()
            if isinstance(leaf, StoredTensor) and not is_step(keys) and not is_module_state(keys)
        }
        trained = {parameter.name for optimizer in optimizers for parameter in optimizer.parameters if parameter.name}
        return find_weights(tensors, trained, self._job, self.location)


def _mindspore_state(values: Mapping[Keys, Any]) -> dict[str, Keys]:
    """On hyper-parallel's MindSpore side, an optimizer's state is tensors with names such as `adam_m.<weight>`."""
    tensors = {dotted(keys): keys for keys, leaf in values.items() if isinstance(leaf, StoredTensor)}
    weights = {rest for name in tensors for _, rest in splits(name)}
    names = {name.removeprefix("optimizer."): keys for name, keys in tensors.items()}
    return {name: keys for name, keys in names.items() if role_of(name, weights) == OPTIMIZER}


def _tied(weights: Mapping[str, StoredTensor]) -> list[list[str]]:
    """Return the names of each tensor that `torch.save` has stored once for several."""
    names = defaultdict(list)
    for name, tensor in weights.items():
        names[tensor.chunks or name].append(name)
    return [own for own in names.values() if len(own) > 1]


def _trainable_shapes(weights: Mapping[str, StoredTensor]) -> dict[str, Shape]:
    """An optimizer has no integers, and has a tied weight once, under its first name."""
    repeats = {name for names in _tied(weights) for name in names[1:]}
    floats = {name: tensor for name, tensor in weights.items() if DTYPES[tensor.dtype].numpy.kind not in "biu"}
    return {name: tensor.shape for name, tensor in floats.items() if name not in repeats}
