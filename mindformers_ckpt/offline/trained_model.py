"""What both kinds of export start from: a checkpoint's weights, fitted to the folder of the model that was trained."""

from msgspec.structs import replace

from mindformers_ckpt.convert.folders.target_model import TargetModel
from mindformers_ckpt.convert.folders.unwrapping import unties
from mindformers_ckpt.convert.importing import FromHuggingFace
from mindformers_ckpt.convert.lora import adapters
from mindformers_ckpt.convert.naming.fitting import OWN_NAMES
from mindformers_ckpt.convert.naming.renaming import Renamed
from mindformers_ckpt.convert.naming.ties import TIE_KEY
from mindformers_ckpt.convert.recorded import laid_over, recorded_names, recorded_rules, ties_of
from mindformers_ckpt.convert.rules import Conversion, checked_conversion
from mindformers_ckpt.convert.tables.table import matches
from mindformers_ckpt.convert.wrappers import ModelNames, adapted_weight, plain_name
from mindformers_ckpt.engine.load.sources import names_of
from mindformers_ckpt.errors import CheckpointNotFoundError
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import CONFIG, HuggingFaceFolder
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.offline.hf_adapters import check_base_is_used, open_with_base
from mindformers_ckpt.offline.output import check_output, folders_of
from mindformers_ckpt.offline.selection import open_stored
from mindformers_ckpt.store.location import Location, PathLike


class TrainedModel:
    """Checks the arguments that the exports share, and reads no more than indexes and what a base is known by.

    Attributes:
        stored: The checkpoint, on top of its base.
        weights: The same, with wrappers taken off its names and renamings undone.
        known_as: For each of those names, the one that the trained model had.
        target: The model that the export has to fit.
        table: The rules that lead there.
    """

    def __init__(
        self,
        checkpoint: Location,
        out: Location,
        config_from: PathLike,
        base: PathLike | None,
        rules: Conversion | None,
    ) -> None:
        folder, self._given = checkpoint.locate(config_from), checked_conversion(rules)
        if not (folder / CONFIG).exists():
            raise CheckpointNotFoundError(
                f"{folder} has no {CONFIG}; give the folder of the model that was trained", file=folder
            )
        check_output(out, [checkpoint, folder])
        top, below = open_stored(checkpoint), None if base is None else checkpoint.locate(base)
        self.is_peft_folder = isinstance(top, HuggingFaceFolder) and top.is_adapter
        if self.is_peft_folder:
            own = laid_over(Conversion(family=OWN_NAMES), self._given)
            self.stored = stored = open_with_base(top.location, below or folder, own)
        else:
            self.stored = stored = open_with_base(top.location, below, self._given)
        check_output(out, folders_of(stored))
        if base is not None:
            check_base_is_used(stored)
        stored.check_files(optimizer=False)

        model, recorded = names_of(stored, recorded_names(stored)), recorded_rules(stored)
        self.target = TargetModel(folder, laid_over(recorded, self._given), model)
        self._names = {name: self._exported_name(name, model) for name in stored.tensors}
        originals = (name for name in stored.tensors if ".original_module." in name)
        kept = {name: name for name in stored.tensors if ".lora_" not in name or not matches(name, self._given.skip)}
        self.weights = Renamed(Aliased(stored, kept), self._names, stored.spare.union(originals))
        self.known_as = {
            adapted_weight(new) or new: adapted_weight(plain := plain_name(name)) or plain
            for name, new in self._names.items()
        }
        if unties(self._given) and not unties(recorded):  # in training, a model with no head used its embedding
            values = {key: value for key, value in self._given.config.items() if key != TIE_KEY}
            links = TargetModel(folder, laid_over(recorded, replace(self._given, config=values)), model).table.links
            ties = {link.name: link.tied_to for link in links if link.tied_to and link.tied_to in self.weights.tensors}
            self.weights.show_also({name: first for name, first in ties.items() if name not in self.weights.tensors})
        self.table = self.target.table
        if not self._given.skip:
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

    def is_from_target(self, name: str) -> bool:
        """Whether the weight is known, without reading it, to be the one in the target's folder."""
        if not isinstance(stored := self.stored, LayeredSource) or stored.base.location != self.target.folder:
            return False
        return self.weights.stored_as[name] in stored.spare

    def _exported_name(self, name: str, model: ModelNames) -> str:
        if self.target.knows(name) or matches(name, self._given.skip) or isinstance(self.stored, FromHuggingFace):
            return name
        plain = plain_name(name)
        return plain if self.target.knows(adapted_weight(plain) or plain) else model.origin(name)
