"""The one way from a caller's model to a load. `Checkpointer`, the functions and the callback all come here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mindformers_ckpt.convert.adapters.live import LORA_KEY, peft_note
from mindformers_ckpt.engine.deferred import Deferred
from mindformers_ckpt.engine.load.loader import Loaded, LoadRequest
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.layout.shard import MODEL, Shard
from mindformers_ckpt.model_types import Optimizers, Stages
from mindformers_ckpt.runtimes.conventions import CONVENTIONS
from mindformers_ckpt.runtimes.state_builder import StateBuilder, attach_notes
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import PathLike, locate
from mindformers_ckpt.store.urls import StorageOptions


@dataclass
class LoadTarget:
    """One rank's objects that a load fills, and how its paths are reached. Call `request`, load, and then `note`."""

    builder: StateBuilder
    stages: Stages
    optimizer: Optimizers | None
    extra: Mapping[str, object] | None = None
    global_batch_size: int | None = None
    base: PathLike | None = None
    storage_options: StorageOptions | None = None
    store: Store | None = None

    def request(
        self,
        path: PathLike,
        options: Mapping[str, Any],
        *,
        resuming: bool = True,
        may_be_empty: bool = False,
        with_extra: bool = True,
        step: int | None = None,
    ) -> Deferred[LoadRequest]:
        """Describe a load of `path`. A bad argument is raised by the load's first collective, on all ranks."""
        request = Deferred[LoadRequest]()
        with request:
            extra = self.extra if with_extra and self.extra is not None else {}
            state = self.builder.state(self.stages, self.optimizer, for_load=True, extra=extra)
            where = locate(path, storage_options=self.storage_options, store=self.store)
            request.set(
                LoadRequest(
                    path=where,
                    state=state,
                    options=LoadOptions(**options),
                    base=None if self.base is None else where.locate(self.base),
                    resuming=resuming,
                    may_be_empty=may_be_empty,
                    extra=extra,
                    global_batch_size=self.global_batch_size,
                    step=step,
                    lora_config=self._lora_config(),
                )
            )
        return request

    def note(self, loaded: Loaded) -> None:
        """Remember how the weights were imported, which later saves of them record."""
        attach_notes(self.stages, loaded.notes)
        self.builder.notes |= loaded.notes

    def weights(self) -> list[Shard]:
        shards = self.builder.state(self.stages, self.optimizer, for_load=True).shards
        return [shard for shard in shards if shard.role == MODEL and not shard.scratch and not shard.buffer]

    def is_optional(self, stored_name: str) -> bool:
        """Whether a model may do without a stored tensor of this name."""
        return CONVENTIONS.is_optional(stored_name)

    def _lora_config(self) -> Mapping[str, Any]:
        """The adapters' options, as PEFT, the callback or `extra` states them. A None there asks for the stored one."""
        stated = self.extra.get(LORA_KEY) if isinstance(self.extra, Mapping) else None
        in_extra = stated if isinstance(stated, Mapping) and stated.get("lora_alpha") is not None else {}
        return peft_note(self.stages).get(LORA_KEY) or self.builder.lora_config or in_extra
