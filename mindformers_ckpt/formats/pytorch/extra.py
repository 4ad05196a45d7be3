"""What a saved state holds besides its model and its optimizers: the step, and the values that become `extra`."""

import re
from argparse import Namespace
from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE, PLACEHOLDER, prefix_of
from mindformers_ckpt.formats.pytorch.files import PyTorchFiles
from mindformers_ckpt.formats.pytorch.job import Job
from mindformers_ckpt.formats.pytorch.tree import Keys, StoredTensor, StoredValue, leaves, shaped_like
from mindformers_ckpt.formats.pytorch.weights import unwrapped
from mindformers_ckpt.formats.values import are_scalars, encode_value
from mindformers_ckpt.layout.dtypes import Array, count_bytes
from mindformers_ckpt.store.location import Location

STEP_KEYS = ("global_step", "step", "global_steps", "iteration", "iter_num", "iter", "steps")  # the surest first
# Under these keys a step is not the run's: it is a count of their own, the length of the run, or an earlier step.
_OTHER_STEPS = re.compile(
    r"loader|(?<!meta)data|sampler|sched|ema|scaler|conf|cfg|args|arguments|param|setting|option|^opts?$|^hps?$|best",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"(?:.*[-_.])?(?:step|iter|iteration)[-_=]?(\d+)(?:\.\w+)?|checkpoint-(\d+)")
_MOST_BYTES_UNASKED = 1 << 20


def step_in_name(name: str) -> int | None:
    """Return the number in a name such as `step-100`, `global_step_100` or `checkpoint-100`."""
    found = _NUMBERED.fullmatch(name)
    return int(found[1] or found[2]) if found else None


def find_step(values: Mapping[Keys, Any], name: str, files: PyTorchFiles) -> int | None:
    """Return the step that is stored nearest to the top, or else the one in the checkpoint's `name`."""
    candidates = [
        keys
        for keys in values
        if keys[-1] in STEP_KEYS and not any(isinstance(key, int) or _OTHER_STEPS.search(str(key)) for key in keys[:-1])
    ]
    for keys in sorted(candidates, key=lambda keys: (len(keys), STEP_KEYS.index(keys[-1]))):
        value = files.value(values[keys])
        if isinstance(value, StoredTensor) and value.shape in ((), (1,)):
            value = files.read_whole([value])[0]
        value = value.item() if getattr(value, "size", 0) == 1 else value
        if type(value) in (int, float) and 0 <= value < 1 << 62 and not value % 1:
            return int(value)
    return step_in_name(name)


class _Tensor(NamedTuple):
    """Tells `encode_value` a tensor from an array."""

    values: Array


class Extra:
    """The entries of `extra`, each of which is read when it is asked for.

    Attributes:
        tensors: Those of each entry that is a state dict, such as a moving average. They reshard, like weights.
    """

    def __init__(
        self, entries: Mapping[Any, Any], files: PyTorchFiles, job: Job | None, path: Location, *, is_flattened: bool
    ) -> None:
        self._files, self._path, self._is_flattened = files, path, is_flattened
        self._given = job.extra if job else None
        self.entries = {(job.renamed(str(key)) if job else "") or str(key): value for key, value in entries.items()}
        self.tensors: dict[str, StoredTensor] = {}
        for key, value in self.entries.items():
            if isinstance(value, dict) and value and all(_is_named_tensor(*item) for item in value.items()):
                self.tensors |= {prefix_of(key) + unwrapped(name): tensor for name, tensor in value.items()}
                self.entries[key] = PLACEHOLDER
        if job and job.strict and self.entries:
            self._refuse_lacking()

    def blob(self, key: str) -> bytes | None:
        """Return an entry as it is encoded in our own steps. A job gets a large one only if it has a place for it."""
        entry = self.entries[key]
        stored = [leaf for _, leaf in leaves(entry)]
        nbytes = sum(count_bytes(leaf.dtype, leaf.shape) for leaf in stored if isinstance(leaf, StoredTensor))
        is_unasked = self._given is not None and key not in self._given and key != MODULE_STATE
        if is_unasked and nbytes > _MOST_BYTES_UNASKED:
            return None
        self._files.fetch_values(leaf for leaf in stored if isinstance(leaf, StoredValue))
        try:
            value = self._read(entry)
        except UnsupportedFormatError as error:
            error.args = (f"{error} It is in {key!r}, which exclude='extra.{key}' leaves out.",)
            raise
        if self._is_flattened and self._given and key in self._given:
            own = self._given[key]
            value = shaped_like(own.state_dict() if hasattr(own, "state_dict") else own, value)
        return encode_value(value, key, lambda item: item.values if isinstance(item, _Tensor) else None)

    def _read(self, value: Any) -> Any:
        value = self._files.value(value)
        if isinstance(value, StoredTensor):
            return _Tensor(self._files.read_whole([value])[0])
        if isinstance(value, Namespace):
            return Namespace(**self._read(vars(value)))
        if isinstance(value, dict):
            members = copy(value)
            for key, member in value.items():
                members[key] = self._read(member)
            return members
        if isinstance(value, list | tuple) and not are_scalars(value):
            return type(value)(map(self._read, value))
        return value

    def _refuse_lacking(self) -> None:
        """A scheduler that is stored under another key would otherwise start again from the beginning."""
        given = self._given or {}
        if lacking := [key for key, own in given.items() if key not in self.entries and hasattr(own, "state_dict")]:
            unused = [key for key in self.entries if key not in given]
            advice = f"It has {some_of(unused)}; if one is meant, pass rename={{<that key>: {lacking[0]!r}}}. "
            raise MismatchError(
                f"{self._path} has no state for extra {some_of(lacking)}. {advice * bool(unused)}To leave it as it is, "
                f"pass exclude='extra.{lacking[0]}'.",
                file=self._path,
            )


def _is_named_tensor(name: Any, value: Any) -> bool:
    return isinstance(name, str) and isinstance(value, StoredTensor)
