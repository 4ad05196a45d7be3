"""Looking into a checkpoint with no model. Never imports MindSpore."""

from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.formats.identity import retry_if_pruned
from mindformers_ckpt.formats.pytorch.trainer import with_trainer_state
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.root.opening import open_step
from mindformers_ckpt.store.location import PathLike, locate
from mindformers_ckpt.store.urls import StorageOptions


def open_checkpoint(
    path: PathLike, *, with_base: bool | PathLike = False, storage_options: StorageOptions | None = None
) -> Source:
    """Open a checkpoint with no model. Only its index is read until a tensor is asked for.

    Args:
        path: A checkpoint, or a checkpoint directory for its latest healthy one. It may also be a Hugging Face folder;
            one of MindSpore's (a `.ckpt` or `.safetensors` file, a folder of `rank_N` folders, or unified safetensors);
            or one of PyTorch's (a DCP or hyper-parallel folder, a `torch.save` file, or a Trainer's `checkpoint-N`).
        with_base: Add the frozen weights of a trainable-only checkpoint. A path says where its base is now.
        storage_options: How to reach a bucket.

    Raises:
        CheckpointNotFoundError: The path holds no checkpoint.
        DamagedCheckpointError: The index is damaged.
        DivergedError: The directory has no healthy checkpoint.

    Example:
        >>> reader = open_checkpoint("saved")
        >>> reader.step, reader.read("layers.0.bias").shape
        (2, (4,))
    """
    where = locate(path, storage_options=storage_options)
    if with_base is False:
        return with_trainer_state(open_step(where))
    return open_source(where, None if with_base is True else where.locate(with_base))


def get_checkpoint_path(checkpoint: PathLike | None, require_optimizer: bool = True) -> str:
    """Return the folder of the latest healthy checkpoint, once its files are known to be there.

    Args:
        checkpoint: A checkpoint directory or one checkpoint. With no path, the result is "".
        require_optimizer: With False, optimizer files that are missing are excused.

    Raises:
        DamagedCheckpointError: A file is missing or damaged.
        DivergedError: The directory has no healthy checkpoint.

    Example:
        >>> get_checkpoint_path("saved")[-18:]
        'iteration_00000002'
    """
    if not checkpoint:
        return ""

    def checked() -> str:
        source = open_checkpoint(checkpoint)
        source.check_files(optimizer=require_optimizer)
        return str(source.path)

    return retry_if_pruned(checked)
