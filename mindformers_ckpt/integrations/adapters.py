"""What a Trainer's checkpoint holds of a PEFT model, whose script loads the base by itself."""

import glob
from collections.abc import Iterator, Mapping
from typing import Any

from mindformers_ckpt.integrations.starting import exists


class Adapters(dict[str, Any]):
    """The tensors in PEFT's own file, and those that it forgets although the base lacks them.

    Building it is collective.

    Attributes:
        module: The model, which a checkpoint describes for the exports.
    """

    def __init__(self, model: Any) -> None:
        state = {name.replace("_orig_mod.", ""): tensor for name, tensor in model.state_dict(keep_vars=True).items()}
        in_file = _saved_by_peft(model, state)
        adapters = model.peft_config.keys()
        trained = {
            name
            for name, tensor in state.items()
            if getattr(tensor, "requires_grad", False) or not adapters.isdisjoint(name.split("."))
        }
        usual = trained | (in_file & state.keys())
        forgotten = {*_statistics(state), *_resized(model, state, usual - trained)} - usual
        super().__init__((name, tensor) for name, tensor in state.items() if name in usual or name in forgotten)
        self.module = model
        self._forgotten = sorted(forgotten)

    def load_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a callback with these options needs besides, if its `load_path` is one of PEFT's folders."""
        path, given = options.get("load_path"), options.get("load_exclude", ())
        if not (self._forgotten and path and exists(f"{path}/adapter_config.json", options)):
            return {}
        return {"load_exclude": [*([given] if isinstance(given, str) else given), *map(glob.escape, self._forgotten)]}


def _saved_by_peft(model: Any, state: dict[str, Any]) -> set[str]:
    """Return the names in PEFT's own file. It has the frozen embeddings too, if they were resized or have adapters."""
    from accelerate.utils import broadcast_object_list
    from peft import get_peft_model_state_dict

    active = model.active_adapter if isinstance(model.active_adapter, str) else next(iter(model.peft_config))
    # PEFT would gather DTensors. It may ask the Hub about the base, so the first rank's answer counts.
    local = {name: tensor.to_local() if hasattr(tensor, "to_local") else tensor for name, tensor in state.items()}
    return set(broadcast_object_list([list(get_peft_model_state_dict(model, local, active))])[0])


def _statistics(state: dict[str, Any]) -> Iterator[str]:
    """Training moves a batch norm's statistics even if its weights are frozen."""
    return (name for name in state if name.endswith((".running_mean", ".running_var", ".num_batches_tracked")))


def _resized(model: Any, state: dict[str, Any], frozen_in_file: set[str]) -> list[str]:
    """Added tokens lengthen the head and its bias too. The only sign of them is that PEFT saves an embedding."""
    config: Any = getattr(model, "config", None)
    tokens = getattr(config.get_text_config(), "vocab_size", None) if hasattr(config, "get_text_config") else None
    per_token = [name for name, tensor in state.items() if tokens in getattr(tensor, "shape", ())]
    return [] if frozen_in_file.isdisjoint(per_token) else per_token
