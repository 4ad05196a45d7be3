"""A step's weights, fitted by tables and rules to the folder of the model that was trained."""

from msgspec.structs import replace

from mindformers_ckpt.convert.adapters.lora import adapters
from mindformers_ckpt.convert.folders.target_model import TargetModel
from mindformers_ckpt.convert.folders.unwrapping import unties
from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.naming.renaming import Renamed
from mindformers_ckpt.convert.naming.ties import TIE_KEY
from mindformers_ckpt.convert.recorded import laid_over, recorded_names, recorded_rules, ties_of
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.convert.tables.table import matches
from mindformers_ckpt.convert.wrappers import ModelNames, adapted_weight, plain_name
from mindformers_ckpt.engine.load.sources import names_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.offline.trained_step import TrainedStep


class TrainedModel:
    """The way to an export for a model that has left no record, or whose rules say how to convert it.

    Attributes:
        stored: The checkpoint, on top of its base.
        weights: Those to export, with wrappers taken off their names and renamings undone.
        known_as: For each of those names, the one that the trained model had.
        target: The model that the export has to fit.
        table: The rules that lead there.
    """

    def __init__(self, step: TrainedStep, given: Conversion) -> None:
        self.step, self.stored, self._given = step, step.stored, given
        shown, folder = step.adapter.weights, step.folder
        model, recorded = names_of(shown, recorded_names(step.stored)), recorded_rules(step.stored)
        self.target = TargetModel(folder, laid_over(recorded, given), model)
        self._names = {name: self._exported_name(name, model) for name in shown.tensors}
        originals = (name for name in shown.tensors if ".original_module." in name)
        kept = {name: name for name in shown.tensors if ".lora_" not in name or not matches(name, given.skip)}
        self.weights = Renamed(Aliased(shown, kept), self._names, shown.spare.union(originals))
        self.known_as = {
            adapted_weight(new) or new: adapted_weight(plain := plain_name(name)) or plain
            for name, new in self._names.items()
        }
        if unties(given) and not unties(recorded):  # in training, a model with no head used its embedding
            values = {key: value for key, value in given.config.items() if key != TIE_KEY}
            links = TargetModel(folder, laid_over(recorded, replace(given, config=values)), model).table.links
            ties = {link.name: link.tied_to for link in links if link.tied_to and link.tied_to in self.weights.tensors}
            self.weights.show_also({name: first for name, first in ties.items() if name not in self.weights.tensors})
        self.table = self.target.table
        if not given.skip:
            self.table = self.target.table_that_skips_only_surplus(self.weights.tensors)

    def is_dealt_with(self, name: str) -> bool:
        """Whether the caller's or the recorded rules say what to do with this weight."""
        return self.table.is_skipped(name) if self.target.is_own else self.table.mentions(name)

    def untrained_repeats(self) -> set[str]:
        """The tied head that a base offers. It says nothing about an embedding that has been trained since."""
        if not isinstance(stored := self.stored, LayeredSource):
            return set()
        offered = {self._names[name] for name in ties_of(stored.base) if name in stored.spare}
        return offered.difference(map(self._names.get, stored.adapter.tensors), adapters(self.weights))

    def _exported_name(self, name: str, model: ModelNames) -> str:
        if self.target.knows(name) or matches(name, self._given.skip) or isinstance(self.stored, FromHuggingFace):
            return name
        plain = plain_name(name)
        return plain if self.target.knows(adapted_weight(plain) or plain) else model.origin(name)
