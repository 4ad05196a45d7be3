"""A PEFT adapter folder, seen alone or on top of the folder of its base."""

from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.convert.adapters.options import read_lora_options
from mindformers_ckpt.convert.lora import MergedLora, adapters, refuse_lost_adapters, refuse_other_adapters
from mindformers_ckpt.convert.naming.respelling import in_memory, respelled
from mindformers_ckpt.convert.naming.ties import HEADS, tied_groups
from mindformers_ckpt.convert.wrappers import ModelNames, adapted_weight, plain_name
from mindformers_ckpt.errors import DamagedCheckpointError, MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.aliased import Aliased
from mindformers_ckpt.formats.huggingface import ADAPTER_CONFIG, HuggingFaceFolder, read_config
from mindformers_ckpt.formats.layered import LayeredSource
from mindformers_ckpt.formats.source import Source

# The other initialisations change the base's weights too, so the adapter does not fit those that were published.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal")


class PeftAdapter(Aliased):
    """The adapter's tensors under their plain names.

    Attributes:
        config: The contents of `adapter_config.json`.
    """

    def __init__(self, folder: HuggingFaceFolder, model: ModelNames | None) -> None:
        path = folder.location / ADAPTER_CONFIG
        self.config = read_config(folder.location, ADAPTER_CONFIG)
        if not self.config:
            raise DamagedCheckpointError(f"{folder.path} holds a PEFT adapter, but not its {ADAPTER_CONFIG}", file=path)
        init = self.config.get("init_lora_weights", True)
        if str(init).lower() not in _INITS_THAT_KEEP_THE_BASE or self.config.get("target_parameters"):
            cause = "target_parameters" if self.config.get("target_parameters") else f"init_lora_weights={init!r}"
            raise UnsupportedFormatError(
                f"{path} has {cause}, so the adapter cannot be added to its base layer by layer. Merge it with PEFT's "
                "merge_and_unload, and load the folder that save_pretrained then writes.",
                file=path,
            )
        self._options = read_lora_options(folder.location, self.config, None, advice="remove it from that file")
        # A model that PEFT has wrapped holds both the base's module and the copy that is trained.
        copies = {plain_name(name): name for name in (model.names if model else ()) if ".modules_to_save." in name}
        super().__init__(folder, {copies.get(plain_name(name), plain_name(name)): name for name in folder.tensors})
        if len(self.tensors) < len(folder.tensors):
            raise MismatchError(f"{folder.path} holds several adapters for one layer", file=folder.path)
        refuse_other_adapters(self)

    def refuse_without_base(self, model: ModelNames | None) -> None:
        """A model whose other weights were never loaded would otherwise train from random ones."""
        given = {name for stored in self.tensors for name in (stored, model.renamed(stored))} if model else set()
        if model and all(
            not (model.strict and model.selects(name)) or name in given or plain_name(name) in given
            for name in model.names
        ):
            refuse_lost_adapters(self, model, can_merge=False)
            if any(map(model.has, self.tensors)):
                return
        trained_on = self.config.get("base_model_name_or_path")
        raise MismatchError(
            f"{self.path} holds only a PEFT adapter. Pass the folder of the model that it was trained on"
            + f" ({trained_on})" * bool(trained_on)
            + " as `base`"
            + ", or strict=False if the model has its other weights already" * bool(model and model.has_adapters),
            file=self.path,
        )

    def on_top_of(self, base: Source, config: Mapping[str, Any], *, merge: bool) -> Source:
        """The base and the adapter as one folder, with the base's spelling of each name."""
        groups = tied_groups(base.tensors, config, base.location, base, by_default=True)
        repeats = {name: group[0] for group in groups for name in group[1:] if name not in base.tensors}
        ours = ModelNames([name for name in self.tensors if name == plain_name(name)])
        known_as = respelled([*base.tensors, *repeats], config, ours.has)
        # An adapter has few layers, so a name that takes several respellings may fit after none of them alone.
        renamed = in_memory([name for name in base.tensors if not ours.has(name)], base.tensors, config)
        known_as |= {old: new for old, new in renamed.items() if ours.has(new)}
        in_base = ModelNames((), earlier={new: old for old, new in known_as.items()})
        names = {(in_base.origin(name) if name in ours.names else name): name for name in self.tensors}
        adapter = Aliased(self, names)
        if strangers := [name for name in adapters(adapter) if name not in base.tensors and name not in repeats]:
            raise MismatchError(
                f"{self.path} has adapters for {some_of(strangers, 3)}, which {base.path} lacks: its names look like "
                f"{min(base.tensors, default='')!r}. Pass the folder of the model that was trained as `base`.",
                file=self.path,
                tensor=strangers[0],
            )
        # PEFT changes one of two tied tensors and leaves the other, so each has to be there for itself.
        changed = {adapted_weight(name) if merge else None for name in names}.union(names)
        apart = {
            name: first for name, first in repeats.items() if name in changed or (first in changed and name == HEADS[0])
        }
        both = LayeredSource(adapter, Aliased(base, {name: name for name in base.tensors} | apart))
        return MergedLora(both, self._options, config, known_as) if merge else both
