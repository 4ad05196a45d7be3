"""Looking into a checkpoint with no model. Never imports MindSpore."""

from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.errors import DivergedError
from mindformers_ckpt.formats.identity import moving_on
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.root.opening import open_step
from mindformers_ckpt.store.location import PathLike, locate
from mindformers_ckpt.store.urls import StorageOptions


def open_checkpoint(
    path: PathLike, *, with_base: bool | PathLike = False, storage_options: StorageOptions | None = None
) -> Source:
    """Open a step, or a root's latest. Only the index is read until a tensor is asked for.

    A trainable-only step shows its own tensors. `with_base` adds its base's: True finds the base
    where it was recorded, and a path says where it is now.
    """
    where = locate(path, storage_options=storage_options)
    if with_base is False:
        return open_step(where)
    return open_source(where, None if with_base is True else where.locate(with_base))


def get_checkpoint_path(checkpoint: PathLike | None, require_optimizer: bool = True) -> str:
    """The folder of a root's latest healthy step, once its files are known to be there. "" for no path.

    As in MindFormers, `require_optimizer=False` excuses optimizer files that are missing.
    """
    if not checkpoint:
        return ""

    def checked() -> str:
        source = open_checkpoint(checkpoint)
        if source.divergence and source.location != locate(checkpoint):
            raise DivergedError(f"{checkpoint} has no healthy step: in {source.path.name}, {source.divergence}")
        source.check_files(optimizer=require_optimizer)
        return str(source.path)

    return moving_on(checked)
