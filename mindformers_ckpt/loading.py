"""The one way from a caller's arguments to a load. `Checkpointer`, the functions and the callback all come here."""

from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.convert.peft_models import LORA_KEY, peft_note
from mindformers_ckpt.engine.gc_pause import collector_paused
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.fallback import NearerTier, load
from mindformers_ckpt.engine.load.loader import Loaded, LoadRequest
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.model_types import Optimizers, Stages
from mindformers_ckpt.runtimes.state_builder import StateBuilder, attach_notes
from mindformers_ckpt.store.interface import Store
from mindformers_ckpt.store.location import PathLike, locate
from mindformers_ckpt.store.urls import StorageOptions


@collector_paused()
def load_into(
    group: Group,
    builder: StateBuilder,
    path: PathLike,
    stages: Stages,
    optimizer: Optimizers | None,
    options: Mapping[str, Any],
    *,
    base: PathLike | None = None,
    storage_options: StorageOptions | None = None,
    store: Store | None = None,
    extra: Mapping[str, object] | None = None,
    nearer: NearerTier | None = None,
    **request_fields: Any,
) -> Loaded | None:
    """Collective. The arguments are checked within the first collective, so one rank's error is raised on all."""

    def request() -> LoadRequest:
        given = {} if extra is None else extra
        state = builder.state(stages, optimizer, for_load=True, extra=given)
        where = locate(path, storage_options=storage_options, store=store)
        base_path = None if base is None else where.locate(base)
        lora_config = peft_note(stages).get(LORA_KEY) or builder.lora_config
        return LoadRequest(
            where, state, LoadOptions(**options), base_path, extra=given, lora_config=lora_config, **request_fields
        )

    if loaded := load(group, request, nearer):
        attach_notes(stages, loaded.notes)
        builder.notes |= loaded.notes
    return loaded
