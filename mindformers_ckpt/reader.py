"""Looking into a checkpoint with no model. Never imports MindSpore."""

from mindformers_ckpt.engine.sources import open_source
from mindformers_ckpt.storage.filesystem import LOCAL
from mindformers_ckpt.storage.opening import find_step, open_folder
from mindformers_ckpt.storage.paths import PathLike, as_path
from mindformers_ckpt.storage.source import Source


def open_checkpoint(path: PathLike, *, with_base: bool | PathLike = False) -> Source:
    """Open a step, or a root's latest. Only the index is read until a tensor is asked for.

    A trainable-only step shows its own tensors. `with_base` adds its base's: True finds the base
    where it was recorded, and a path says where it is now.
    """
    if with_base is False:
        return open_folder(LOCAL, find_step(LOCAL, as_path(path)))
    return open_source(LOCAL, as_path(path), None if with_base is True else as_path(with_base))


def get_checkpoint_path(checkpoint: PathLike | None, require_optimizer: bool = True) -> str:
    """The folder of a root's latest step, once its files are known to be there. "" for no path.

    As in MindFormers, `require_optimizer=False` excuses optimizer files that are missing.
    """
    if not checkpoint:
        return ""
    source = open_checkpoint(checkpoint)
    source.check_files(optimizer=require_optimizer)
    return str(source.path)
