"""The export of an adapter that PEFT itself made, by its step's record: its tensors pass under their own names."""

import logging
import re
from collections import defaultdict
from typing import Any

from mindformers_ckpt.convert.adapters.options import changes_the_base
from mindformers_ckpt.convert.exporting import refuse_differing
from mindformers_ckpt.convert.folders.leftovers import is_leftover
from mindformers_ckpt.convert.naming.record import Weight
from mindformers_ckpt.convert.naming.renaming import Renamed
from mindformers_ckpt.convert.tables.table import matches
from mindformers_ckpt.convert.wrappers import PEFT_PREFIX, TOKENS, is_trained_copy, plain_name
from mindformers_ckpt.errors import InvalidArgumentError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.offline.changed_modules import is_original, module_of
from mindformers_ckpt.offline.trained_step import TrainedStep

logger = logging.getLogger("mindformers_ckpt")

# The methods whose folder holds their tensors as they are in memory, and nothing else. The tests load each in PEFT.
PASSED_THROUGH = ("LORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "HRA", "FOURIERFT", "LN_TUNING", "TRAINABLE_TOKENS")
_REBUILD_THE_MODEL = ("layer_replication", "arrow_config")
_OF_PLAIN_LAYERS = frozenset({"weight", "bias", "running_mean", "running_var", "num_batches_tracked"})


class RecordedAdapter:
    """The contents of a PEFT folder. It also gets the weights that differ from those in the base's folder.

    Attributes:
        tensors: Those to write, under their names in the file.
        config: The adapter's.
    """

    def __init__(self, step: TrainedStep, lora_alpha: float | None) -> None:
        assert step.record and step.adapter.config
        self._step, self._record = step, step.record
        self.config = self._checked_config(dict(step.adapter.config), lora_alpha)
        weights = step.adapter.weights
        names = {name: self._name_in_file(name) for name in step.adapter.tensors}
        self._wrappers = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
        refuse_differing(weights, weights.tensors)
        # A tied head shares its embedding's trained rows, and PEFT takes those under the embedding's name only.
        names = {
            name: key
            for name, key in names.items()
            if not (f".token_adapter{TOKENS}" in name and self._record.by_name[name].same_as)
        }
        names |= self._changed_weights()
        self.tensors: Source = Renamed(Aliased(weights, {name: name for name in sorted(names)}), names, ())

    def _checked_config(self, config: dict[str, Any], lora_alpha: float | None) -> dict[str, Any]:
        path, method = self._step.stored.path, config.get("peft_type")
        causes = [key for key in _REBUILD_THE_MODEL if config.get(key)] if method in PASSED_THROUGH else [str(method)]
        if causes:
            raise UnsupportedFormatError(
                f"the adapter in {path} uses {some_of(causes)}, whose folder only PEFT can write. Load the step into "
                "the model, and call its save_pretrained.",
                file=path,
            )
        if lora_alpha is not None:
            if method != "LORA":
                raise InvalidArgumentError(f"the adapter in {path} uses {method}, so lora_alpha would have no effect")
            if isinstance(lora_alpha, bool) or not isinstance(lora_alpha, int | float) or not 0 < lora_alpha < 1e300:
                raise InvalidArgumentError(f"lora_alpha must be a positive number, not {lora_alpha!r}")
            config["lora_alpha"] = lora_alpha
        if changes_the_base(config):  # the changed weights go along, and PEFT must not change them again
            config["init_lora_weights"] = True
        config.pop("runtime_config", None)
        if (model := self._record.architecture) and not config.get("task_type"):
            config["auto_mapping"] = {"base_model_class": model.name, "parent_library": "transformers"}
        return config | {"inference_mode": True}

    def _name_in_file(self, name: str) -> str:
        """PEFT drops the adapter's name, and stores a trained copy under the name of its original."""
        if is_trained_copy(name):
            return PEFT_PREFIX + plain_name(name.removeprefix(self._record.prefix))
        name = re.sub(rf"\.{re.escape(self._step.adapter.name or '')}(?=(\.[^.]+)?$)", "", self._wrapped(name), count=1)
        return name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector").replace(".original_module.", ".")

    def _wrapped(self, name: str) -> str:
        return PEFT_PREFIX + name.removeprefix(self._record.prefix).removeprefix(PEFT_PREFIX)

    def _changed_weights(self) -> dict[str, str]:
        """The names in the file of what training has changed besides the adapter. PEFT loads any of the model's."""
        step, by_module = self._step, defaultdict(list)
        tensors = step.adapter.weights.tensors
        copies = {plain_name(n.removeprefix(self._record.prefix)) for n in step.adapter.tensors if is_trained_copy(n)}
        for weight in self._record.weights:
            if weight.adapter is None and weight.name in tensors and weight.in_memory not in copies:
                is_skipped = matches(weight.name, step.given.skip) or matches(weight.in_memory, step.given.skip)
                if not is_skipped and not is_leftover(weight.in_memory, tensors[weight.name].shape, step.config):
                    by_module[module_of(weight.in_memory)].append(weight)
        parents = {module[: dot.start()] for module in by_module for dot in re.finditer(r"\.", module)}
        # A Trainer's checkpoint has a batch norm's statistics without its frozen weights.
        incomplete = {module_of(name) for name, one in self._record.in_memory.items() if one.name not in tensors}
        names, saved, adapted = {}, [], []
        for module, own in by_module.items():
            changed = [one for one in own if not is_original(step, step.original, one.name, one.in_memory)]
            if outside := [one.name for one in changed if not one.name.startswith(self._record.prefix)]:
                raise UnsupportedFormatError(
                    f"{step.stored.path} has {some_of(outside)} beside the model that PEFT has wrapped; pass `rules` "
                    "that `skip` them",
                    file=step.stored.path,
                )
            is_whole = module and module not in parents and module not in incomplete
            if changed and is_whole and self._can_be_saved_whole(own, changed):
                saved.append(module)
                changed = own
            adapted += [one.in_memory for one in changed if self._is_adapted(one) and one.name.endswith(".weight")]
            for one in changed:
                names[one.name] = self._wrapped(one.name) if self._is_adapted(one) else PEFT_PREFIX + one.in_memory
        if saved:
            self.config["modules_to_save"] = [*(self.config.get("modules_to_save") or ()), *saved]
        if adapted:
            logger.warning("%s differ from those in %s, so they go with their adapters", some_of(adapted), step.folder)
        return names

    def _is_adapted(self, weight: Weight) -> bool:
        """Whether the tensor lies within a layer of the chosen adapter, which lengthens its name."""
        layer, found, _ = weight.name.partition(".base_layer.")
        return bool(found) and layer in self._wrappers

    def _can_be_saved_whole(self, own: list[Weight], changed: list[Weight]) -> bool:
        """Whether `modules_to_save` can name a layer. That would untie it, and `bias` already covers its bias."""
        is_plain = all(one.in_memory.rpartition(".")[2] in _OF_PLAIN_LAYERS for one in own)
        is_bound = any(self._is_adapted(one) or one.name in self._record.twins or one.tied_to for one in own)
        is_bias = self.config.get("bias", "none") != "none" and all(one.name.endswith(".bias") for one in changed)
        return is_plain and not is_bound and not is_bias and "modules_to_save" in self.config
