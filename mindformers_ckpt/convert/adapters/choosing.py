"""Choosing among a step's PEFT adapters, and showing several active ones as one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from mindformers_ckpt.convert.adapters.options import read_lora_options, without_idle_patterns
from mindformers_ckpt.convert.naming.record import ModelRecord
from mindformers_ckpt.convert.tables.table import matches
from mindformers_ckpt.convert.view import Derived, View, as_plain, temporary
from mindformers_ckpt.convert.wrappers import MAGNITUDE, TOKENS, adapted_weight, adapter_of, is_trained_copy, plain_name
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import with_dim
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import MODEL


class ChosenAdapter:
    """The adapter that an export takes: the one named, or else all that were active, joined.

    Attributes:
        weights: The step's weights, without those of any other adapter.
        name: The adapter's name within those weights. None if PEFT has named none of them.
        tensors: The names of its own tensors.
        config: Its config, if the step records that.
    """

    def __init__(
        self, step: Source, record: ModelRecord | None, wanted: str | None, skip: str | tuple[str, ...]
    ) -> None:
        names = [name for name, info in step.tensors.items() if info.role == MODEL]
        known = record.by_name if record else {}
        owners = {name: known[name].adapter if name in known else adapter_of(name) for name in names}
        by_adapter: dict[str, list[str]] = defaultdict(list)
        for name in sorted(names):
            if (owner := owners[name]) and not matches(name, skip):
                by_adapter[owner].append(name)
        is_narrowed = len(by_adapter) < len(set(owners.values()) - {None})
        chosen = _choose(step, sorted(by_adapter), record, wanted, is_narrowed)
        self.name = chosen[0] if chosen else None
        self.tensors = [name for adapter in chosen for name in by_adapter[adapter]]
        kept = [name for name in names if owners[name] is None] + self.tensors
        self.weights: Source = Aliased(step, {name: name for name in kept})
        prefix, recorded = (record.prefix, record.adapters) if record else ("", {})
        configs = {
            adapter: without_idle_patterns(recorded[adapter], _adapted(by_adapter[adapter], prefix))
            for adapter in chosen
            if adapter in recorded
        }
        self.config: dict[str, Any] | None = configs.get(self.name or "")
        if len(chosen) > 1:
            joined = _Joined(self.weights, {adapter: by_adapter[adapter] for adapter in chosen}, configs, prefix)
            self.weights, self.tensors, self.config = joined, list(joined.parts), joined.config


def _choose(
    step: Source, held: list[str], record: ModelRecord | None, wanted: str | None, is_narrowed: bool
) -> list[str]:
    """`is_narrowed` says that the caller's `skip` has left out whole adapters."""
    if wanted is not None:
        if wanted not in held:
            others = f"it has {some_of(held)}" if held else "it has none with a name"
            raise InvalidArgumentError(f"{step.path} has no adapter {wanted!r}; {others}")
        return [wanted]
    active = [name for name in record.active if name in held] if record else []
    if active or not held:
        return active
    if len(held) == 1 and (record is None or is_narrowed):
        return held
    raise MismatchError(
        f"{step.path} has the adapters {some_of(held)}, and records none as active; name one as `adapter`",
        file=step.path,
    )


def _adapted(names: Sequence[str], prefix: str) -> dict[str, str]:
    """For each weight that these tensors adapt, the stored name of its factor A."""
    plain = {plain_name(name.removeprefix(prefix)): name for name in names}
    return {adapted_weight(name) or "": stored for name, stored in plain.items() if _rank_dim(name) == 0}


def _rank_dim(plain: str) -> int | None:
    """The dim of a factor that runs over the rank. None for any other tensor."""
    return "ab".index(plain[-1]) if adapted_weight(plain) and not plain.endswith(MAGNITUDE) else None


class _Joined(View):
    """LoRA adapters add up, so they equal one whose factors are theirs laid end to end. It has the first's name.

    Attributes:
        parts: For each of its tensors, the stored ones that make it up, each with the scale to apply.
        config: Its config, by which every layer has a scale of 1.
    """

    def __init__(
        self, inner: Source, tensors: Mapping[str, list[str]], configs: Mapping[str, dict[str, Any]], prefix: str
    ) -> None:
        super().__init__(inner)
        self._adapters, self._prefix = list(tensors), prefix
        if len(configs) < len(tensors):
            raise self._refusal("their stages record different options")
        self.parts: dict[str, list[tuple[str, float]]] = defaultdict(list)
        for adapter, names in tensors.items():
            self._add(adapter, names, configs[adapter])
        taken = {name for names in tensors.values() for name in names}
        self.tensors: dict[str, TensorInfo] = {n: as_plain(info) for n, info in inner.tensors.items() if n not in taken}
        self.tensors |= {name: self._info(name) for name in self.parts}
        self.spare = inner.spare
        differing = (name for name, parts in self.parts.items() if any(one in inner.differing for one, _ in parts))
        self.differing = inner.differing.union(differing)
        self.config = self._config(list(configs.values()))

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        if request.name not in self.parts:
            yield request
            return
        dim, start = _rank_dim(plain_name(request.name)), 0
        if dim is None:
            yield Request(self.parts[request.name][0][0], request.box, request.out)
            return
        for stored, scale in self.parts[request.name]:
            rank = self.inner.tensors[stored].plain_shape[dim]
            if box := request.box.intersect(request.box.along(dim, start, rank)):
                read = temporary(stored, box.along(dim, box.offset[dim] - start, box.shape[dim]), np.float32)
                yield Derived([read], partial(_scaled, request.part(box), scale))
            start += rank

    def _add(self, adapter: str, names: list[str], config: dict[str, Any]) -> None:
        try:
            options = read_lora_options(self.location, config, None)
        except UnsupportedFormatError:
            raise self._refusal(f"{adapter!r} is not plain LoRA") from None
        factors = _adapted(names, self._prefix)
        scales = options.scales({weight: self.inner.tensors[a].plain_shape[0] for weight, a in factors.items()})
        for stored in names:
            plain = plain_name(stored.removeprefix(self._prefix))
            if plain.endswith((MAGNITUDE, TOKENS)):
                raise self._refusal(f"{adapter!r} is not plain LoRA")
            holder = "modules_to_save" if is_trained_copy(stored) else r"lora_\w+"
            name = re.sub(rf"(?<=\.)({holder})\.{re.escape(adapter)}(?![^.])", self._as_first, stored, count=1)
            scale = scales[adapted_weight(plain) or ""] if _rank_dim(plain) == 1 else 1.0
            self.parts[name].append((stored, scale))

    def _as_first(self, found: re.Match[str]) -> str:
        return f"{found[1]}.{self._adapters[0]}"

    def _info(self, name: str) -> TensorInfo:
        first, *others = (as_plain(self.inner.tensors[stored]) for stored, _ in self.parts[name])
        if (dim := _rank_dim(plain_name(name))) is None:
            if others:
                raise self._refusal(f"more than one replaces {plain_name(name)!r}")
            return first
        rank = sum(info.shape[dim] for info in (first, *others))
        return replace(first, dtype="float32", shape=with_dim(first.shape, dim, rank))

    def _config(self, configs: list[dict[str, Any]]) -> dict[str, Any]:
        factors = _adapted(list(self.parts), self._prefix)
        ranks = {weight.removesuffix(".weight"): self.tensors[a].shape[0] for weight, a in factors.items()}
        usual = Counter(ranks.values()).most_common(1)[0][0]
        unusual = {f"^{re.escape(layer)}": rank for layer, rank in ranks.items() if rank != usual}
        saved = sorted({module for config in configs for module in config.get("modules_to_save") or ()})
        return {
            **{key: configs[0].get(key) for key in ("peft_type", "task_type", "fan_in_fan_out")},
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": unusual,
            "alpha_pattern": unusual,
            "target_modules": sorted(ranks),
            "modules_to_save": saved or None,
        }

    def _refusal(self, reason: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(
            f"the adapters {some_of(self._adapters)} of {self.path} were active together, and cannot be joined: "
            f"{reason}. Name one as `adapter`.",
            file=self.path,
        )


def _scaled(request: Request, scale: float, values: Array) -> None:
    copy_values(request.name, request.out, values * np.float32(scale))
