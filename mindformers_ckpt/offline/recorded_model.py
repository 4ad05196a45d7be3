"""The export of a `transformers` model by its step's record: what its own `save_pretrained` would have written."""

import logging
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.convert.adapters.lora import adapters, merged_adapters
from mindformers_ckpt.convert.adapters.options import read_lora_options, without_idle_patterns
from mindformers_ckpt.convert.adapters.parameters import StackedFactors, factor_name
from mindformers_ckpt.convert.exporting import ToHuggingFace, refuse_differing
from mindformers_ckpt.convert.folders.leftovers import section_of
from mindformers_ckpt.convert.folders.unwrapping import unties
from mindformers_ckpt.convert.naming.fitting import OWN_NAMES
from mindformers_ckpt.convert.naming.own_config import own_config
from mindformers_ckpt.convert.naming.renaming import Renamed
from mindformers_ckpt.convert.naming.ties import TIE_KEY, untied
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.tables.forms import stored_form
from mindformers_ckpt.convert.tables.model_config import with_values
from mindformers_ckpt.convert.tables.table import Table, matches
from mindformers_ckpt.convert.view import are_equal
from mindformers_ckpt.convert.wrappers import plain_name
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import CONFIG
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.offline.trained_step import TrainedStep

logger = logging.getLogger("mindformers_ckpt")

# The keys of a config that no tensor's shape follows, although they hold numbers.
_NOT_SIZES = ("_token_id", "_token_index")


class RecordedModel:
    """A step's weights under the names that its model had in memory, which is where all of PEFT's work is undone.

    Attributes:
        weights: The model's own tensors and those of the chosen adapter. A trained copy has its original's name.
    """

    def __init__(self, step: TrainedStep) -> None:
        assert step.record and step.record.architecture
        self._step, self._record, self._architecture = step, step.record, step.record.architecture
        source, prefix, own = step.adapter.weights, step.record.prefix, set(step.adapter.tensors)
        names = {name: plain_name(name.removeprefix(prefix)) for name in source.tensors}
        factors = (one for one in step.record.weights if one.adapts and one.name in own)
        self._on_parameters = {factor_name(one): one for one in factors}
        names |= {one.name: name for name, one in self._on_parameters.items()}
        held = [name for name in names if name in step.record.by_name or name in own]
        kept = [name for name in held if not self._is_skipped(name) and not self._is_skipped(names[name])]
        if outside := [name for name in kept if not name.startswith(prefix) and not matches(name, step.rules.keep)]:
            raise MismatchError(
                f"{source.path} has {some_of(outside)} beside its {self._architecture.name}, which has no place for "
                "them. Pass `rules` that `skip` them, or that `keep` them for a loader of your own.",
                file=source.path,
                tensor=outside[0],
            )
        originals = {name for name in kept if ".original_module." in name}
        self._is_folders_kind = step.config.get("architectures") in (None, [self._architecture.name])
        self.weights = Renamed(Aliased(source, {name: name for name in kept}), names, originals)

    def export(self, lora_alpha: float | None) -> tuple[Source, dict[str, Any]]:
        """The tensors to write, with any adapter merged, and the config."""
        step, weights = self._step, self._with_repeats()
        if step.adapter.tensors:
            weights = self._merged(weights, lora_alpha)
        refuse_differing(weights, weights.tensors)
        config, changed = own_config(self._architecture, step.config, step.folder)
        self._check_against_folder(weights, changed)
        ties = {name: first for name, first in self._record.ties.items() if {name, first} <= weights.tensors.keys()}
        left_out = [name for name, first in ties.items() if self._are_same(weights, name, first)]
        apart = [name for name in ties if name not in left_out]
        if apart and untied(config) != config:
            logger.warning("%s no longer equals what it was tied to, so the export is untied", some_of(apart))
            config, left_out = untied(config), []
        if unties(step.rules):
            left_out = []
        if changed := {key: value for key, value in changed.items() if key not in step.rules.config}:
            logger.warning("The model had its own %s, so the export's %s has those", some_of(list(changed)), CONFIG)
        written = self._in_folder_form(Aliased(weights, {n: n for n in weights.tensors if n not in left_out}))
        return written, with_values(config, step.rules.config)

    def _merged(self, weights: Source, lora_alpha: float | None) -> Source:
        if self._on_parameters:
            weights = StackedFactors(weights, self._on_parameters)
            config = without_idle_patterns(self._step.lora_config() | {"target_parameters": None}, adapters(weights))
            options = read_lora_options(weights.location, config, lora_alpha)
        else:
            options = self._step.lora_options(lora_alpha)
        return merged_adapters(weights, options, self._architecture.config)

    def _is_skipped(self, name: str) -> bool:
        """A recorded `skip` was meant for the import, and must not drop a weight that has been trained since."""
        return matches(name, self._step.given.skip)

    def _with_repeats(self) -> Source:
        """All of the model's weights. Rewriting a step may have left out one that is tied."""
        weights, record = self.weights, self._record
        absent = [
            name
            for name, weight in record.in_memory.items()
            if name not in weights.tensors and not self._is_skipped(name) and not self._is_skipped(weight.name)
        ]
        weights.show_also({name: record.ties[name] for name in absent if record.ties.get(name) in weights.tensors})
        if lacking := [name for name in absent if name not in weights.tensors]:
            raise MismatchError(
                f"{weights.path} does not hold all of its model: the export would lack {some_of(lacking)}",
                file=weights.path,
                tensor=lacking[0],
            )
        return weights

    def _are_same(self, weights: Source, name: str, first: str) -> bool:
        """Values decide, unless the step shows that the two were one tensor and no adapter has touched either."""
        layers = {name.rpartition(".")[0], first.rpartition(".")[0]}
        adapted = (plain_name(one.removeprefix(self._record.prefix)) for one in self._step.adapter.tensors)
        is_touched = any(one.rpartition(".")[0] in layers for one in adapted)
        stored, stored_first = self.weights.stored_as[name], self.weights.stored_as[first]
        if not is_touched and stored_first in self._record.twins.get(stored, ()):
            return True
        return are_equal(weights, {name: weights.tensors[name], first: weights.tensors[first]})

    def _check_against_folder(self, weights: Source, changed: Mapping[str, Any]) -> None:
        """Refuse a model whose layers were changed by hand, since `transformers` would build it from its config."""
        original = self._step.original
        changed = {**changed, **self._step.rules.config}
        sizes = {key for key, value in changed.items() if _may_be_a_size(key, value)}
        if original is None or sizes - {"vocab_size"}:
            return
        lengths = {changed.get("vocab_size")}
        if not self._is_folders_kind or "id2label" in changed:
            lengths |= self._head_lengths()
        problems = [
            f"{name!r} has shape {info.shape}, not {original.tensors[name].shape}"
            for name, info in weights.tensors.items()
            if name in original.tensors and not _fits(info.shape, original.tensors[name].shape, lengths)
        ]
        sections = set(map(section_of, weights.tensors))
        absent = (name for name in original.tensors if name not in self._record.in_memory)
        if lacking := [name for name in absent if section_of(name) in sections and name not in original.spare]:
            problems.append(f"the export would lack {some_of(lacking)}")
        if problems:
            raise MismatchError(
                f"{weights.path} does not fit the model in {self._step.folder}, and its own config does not say why: "
                f"{'; '.join(problems[-4:])}. If you changed its layers, give their sizes in the `config` of `rules`.",
                file=weights.path,
            )
        if self._is_folders_kind and (added := [name for name in weights.tensors if name not in original.tensors]):
            logger.warning("%s has no %s, so transformers may not load them", self._step.folder, some_of(added))

    def _head_lengths(self) -> set[int]:
        """The outputs of a head for the model's labels. Some heads have one more, for no label."""
        labels = len((self._architecture.defaults | self._architecture.config).get("id2label") or ())
        return {labels, labels + 1}

    def _in_folder_form(self, weights: Source) -> Source:
        own = [weight for name, weight in self._record.in_memory.items() if name in weights.tensors]
        if formless := [weight.in_memory for weight in own if weight.folder == ()]:
            raise UnsupportedFormatError(
                f"transformers rearranges {some_of(formless, 3)} when it reads a folder, in a way that no rule can "
                f"undo. Load {weights.path} into the model, and call its save_pretrained.",
                file=weights.path,
                tensor=formless[0],
            )
        rules = [weight.rule() for weight in own if weight.folder]
        original = self._step.original
        # The folder's own model goes back in the folder's form, which may be older or newer than the usual one.
        if (
            original
            and self._is_folders_kind
            and weights.tensors.keys() <= original.tensors.keys() - original.ties.keys()
        ):
            rules = [replace(rule, tied_to=None, optional=True) for rule in original.rules]
        table = Table(Conversion(family=OWN_NAMES, keep="*", rules=tuple(rules)), self._step.folder / CONFIG, {})
        return stored_form(ToHuggingFace(weights, table), table, None)


def _may_be_a_size(key: str, value: object) -> bool:
    """A flag counts too, since it may add or drop tensors such as biases."""
    return isinstance(value, int | list | tuple) and key != TIE_KEY and not key.endswith(_NOT_SIZES)


def _fits(shape: tuple[int, ...], original: tuple[int, ...], lengths: set[Any]) -> bool:
    pairs = zip(shape, original, strict=False)
    return len(shape) == len(original) and all(ours == theirs or ours in lengths for ours, theirs in pairs)
