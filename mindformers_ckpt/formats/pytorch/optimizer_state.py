"""A saved optimizer's state under the names that our own steps have: `exp_avg.<weight>`, and so on."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.optimizer_settings import encode_record
from mindformers_ckpt.formats.pytorch import numbering
from mindformers_ckpt.formats.pytorch.files import PyTorchFiles
from mindformers_ckpt.formats.pytorch.job import Job, OptimizerGroups
from mindformers_ckpt.formats.pytorch.optimizers import Parameter, SavedOptimizer, kind_of, read_settings
from mindformers_ckpt.formats.pytorch.tree import StoredTensor
from mindformers_ckpt.formats.pytorch.weights import prefixes_that_fit, splits, unwrapped
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.names import leaf
from mindformers_ckpt.store.location import Location

_USUAL_BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "inv_freq")
_CHOSEN = "own_optimizer"  # what `rename` calls a stored optimizer; with `_0` and so on, for that one of the job's


class OptimizerNamer:
    """Pairs the saved optimizers with a model's weights.

    Args:
        weights: The shape of each that may be trained, under the name that the checkpoint shows.
        is_ordered: Whether those are in the model's order.
        model_prefix: What the model is nested under. Of two optimizers that fit it, the nearer one is its own.
    """

    def __init__(
        self, weights: Mapping[str, Shape], job: Job | None, path: Location, *, is_ordered: bool, model_prefix: str
    ) -> None:
        self._weights, self._job, self._path = weights, job, path
        self._is_ordered, self._model_prefix = is_ordered, model_prefix
        self._renamed = job.renamed if job else str
        self._shown = {self._renamed(name): name for name in weights}
        self._own = job.optimizers if job else ()

    def state(
        self, saved: Sequence[SavedOptimizer], tied: Sequence[Sequence[str]], files: PyTorchFiles
    ) -> dict[str, StoredTensor | Array]:
        """Return the state of the model's optimizers. A record of settings is made up, so it is an array.

        An optimizer has a weight once, and our steps have its state under each name. `tied` are those that the
        checkpoint shows to be one tensor.
        """
        parameters = self._parameters(saved)
        tied_here = [[self._shown.get(name, name) for name in names] for names in self._job.tied] if self._job else []
        for names in (*tied, *tied_here):
            if first := next((parameters[name] for name in names if name in parameters), None):
                wanted = (name for name in names if self._job is None or self._job.has(name))
                parameters = dict.fromkeys(wanted, first) | parameters
        settings = read_settings(list(parameters.values()), files)
        owners = {name: own for own in self._own for group in own.groups for name in group}
        tensors: dict[str, StoredTensor | Array] = {}
        for weight, parameter in parameters.items():
            kind = self._kind(parameter, owners.get(self._renamed(weight)))
            state = {key: files.value(value) for key, value in parameter.state.items()}
            if kind == "Adam" and isinstance(state.get("step"), int | float):  # as it was before PyTorch 1.12
                state["step"] = np.array(state["step"], np.float32)
            numbers = {key: value for key, value in state.items() if not isinstance(value, StoredTensor | np.ndarray)}
            # What the job was configured with is unknown, so every setting carries on, as under `load_state_dict`.
            record = encode_record(settings[id(parameter.settings)], {}, numbers)
            for key, value in (*state.items(), (f"settings_{kind}", record)):
                if key not in numbers:
                    tensors[self._state_name(key, weight)] = value
        return tensors

    def _kind(self, parameter: Parameter, owner: OptimizerGroups | None) -> str:
        """Another stage's weight has no optimizer here, but all ranks have to name its settings alike."""
        kinds = (own.kind for own in ([owner] if owner else self._own) if kind_of(parameter, own) == own.kind)
        return next(kinds, kind_of(parameter, None))

    def _state_name(self, key: str, weight: str) -> str:
        """A `rename` that is a function may look only at the start of a name."""
        name, wanted = f"{key}.{weight}", f"{key}.{self._renamed(weight)}"
        return name if self._renamed(name) == wanted else wanted

    def _parameters(self, saved: Sequence[SavedOptimizer]) -> dict[str, Parameter]:
        """Return what is stored for each weight."""
        claims: dict[str, SavedOptimizer] = {}
        parameters: dict[str, Parameter] = {}
        unplaced = []
        for optimizer in sorted(saved, key=self._nearness, reverse=True):
            if (names := self._names(optimizer)) is None:
                unplaced.append(optimizer)
            elif (rival := next((claims[name] for name in names if name in claims), None)) is None:
                claims |= dict.fromkeys(names, optimizer)
                parameters |= zip(names, optimizer.parameters, strict=True)
            elif self._job and self._nearness(rival) == self._nearness(optimizer):
                raise self._ambiguous(rival, optimizer, saved)
        if numbered := [optimizer for optimizer in unplaced if not optimizer.is_named and not parameters]:
            parameters = {f"param_{one.label}": one for one in numbered[0].parameters}
            if self._job and self._job.strict and not any(map(self._job.has, parameters)):
                raise self._unplaced(numbered[0])
        return parameters

    def _nearness(self, optimizer: SavedOptimizer) -> tuple[bool, int]:
        is_chosen = self._renamed(optimizer.prefix) != optimizer.prefix
        shared = (outer for outer, _ in splits(optimizer.prefix) if self._model_prefix.startswith(outer))
        return is_chosen, max(map(len, shared))

    def _names(self, optimizer: SavedOptimizer) -> list[str] | None:
        """Return each parameter's weight, or None if the optimizer is not the model's or that cannot be told."""
        if optimizer.is_named:
            names = [unwrapped(parameter.name or "") for parameter in optimizer.parameters]
            if rivals := prefixes_that_fit(names, lambda _, rest: self._is_weight(rest)):
                prefix = "" if "" in rivals else next(iter(rivals))
                rests = (name.removeprefix(prefix) for name in names)
                return [rest if rest in self._weights else self._shown.get(rest, rest) for rest in rests]
            return None
        return next(self._numbered(optimizer), None)

    def _is_weight(self, name: str) -> bool:
        return name in self._weights or (self._job is not None and self._job.has(name))

    def _numbered(self, optimizer: SavedOptimizer) -> Iterator[list[str]]:
        fitting = self._by_position(optimizer)
        chosen = [key for key in fitting if f"{key}." == self._renamed(optimizer.prefix)]
        for key in chosen or fitting:
            yield [self._shown.get(name, name) for name in fitting[key]]
        if names := numbering.by_shapes(optimizer, self._trainable):
            own_names = [self._renamed(name) for name in names]
            if all(numbering.agrees_with(optimizer, own_names, own) for own in self._own):
                yield names

    def _by_position(self, optimizer: SavedOptimizer) -> dict[str, list[str]]:
        """Return the weights of each of the job's optimizers that has the same groups, by its name for `rename`."""
        shapes = self._job.weights if self._job else {}
        fits = (numbering.by_position(optimizer, own, shapes) for own in self._own)
        return {f"{_CHOSEN}_{number}": names for number, names in enumerate(fits) if names}

    @cached_property
    def _trainable(self) -> dict[str, Shape]:
        """The weights that an optimizer may have, in the model's order. Empty if that is unknown."""
        job = self._job
        if self._is_ordered:
            shapes = dict(self._weights)
        elif job:
            shapes = {self._shown.get(name, name): job.weights[name] for name in numbering.in_model_order(job.weights)}
        else:
            return {}
        return {
            name: shape
            for name, shape in shapes.items()
            if leaf(name) not in _USUAL_BUFFERS and not (job and job.renamed(name) in job.buffers)
        }

    def _ambiguous(
        self, first: SavedOptimizer, second: SavedOptimizer, saved: Sequence[SavedOptimizer]
    ) -> MismatchError:
        one, other = (optimizer.prefix.removesuffix(".") for optimizer in (first, second))
        if not second.is_named and len(places := self._by_position(second)) > 1:
            alike = [rival for rival in saved if not rival.is_named and self._by_position(rival) == places]
            rename = {rival.prefix.removesuffix("."): key for rival, key in zip(alike, places, strict=False)}
            owners = " and ".join(f"{key} has {names[0]!r}" for key, names in places.items())
            return MismatchError(
                f"{self._path} is ambiguous: the optimizers under {one!r} and {other!r} only number their parameters, "
                f"and fit several of the job's, where {owners}. Pair them in `rename`, as in rename={rename!r}.",
                file=self._path,
            )
        return MismatchError(
            f"{self._path} is ambiguous: the optimizers under {one!r} and {other!r} both fit the model. Choose one by "
            f"adding it to `rename`, as in rename={ {one: _CHOSEN}!r}.",
            file=self._path,
        )

    def _unplaced(self, optimizer: SavedOptimizer) -> MismatchError:
        sizes = [len(group) for group in optimizer.groups]
        return MismatchError(
            f"the optimizer in {self._path} only numbers its parameters, in groups of {sizes}, and neither this job's "
            "groups nor the shapes tell which is which. Resume once with the optimizer built as it was then, without a "
            "pipeline, and save. Or name each, as in rename={'param_0': 'embed.weight'}, or pass weights_only=True.",
            file=self._path,
        )
