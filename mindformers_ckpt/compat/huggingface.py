"""Starting from Hugging Face weights, with MindFormers' signature."""

from typing import Any

from mindformers_ckpt.compat.functions import load_checkpoint
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.formats.paths import PathLike


def load_hf_checkpoint(
    pretrained_model_dir: PathLike,
    network: Any,
    balanced_load: bool = False,
    reshard_worker_num: int = 1,
    *,
    optimizer: Any = None,
    **options: Any,
) -> LoadReport:
    """Fill the stages' shards, reading only the slices that they need. `options` are those of `load_checkpoint`.

    An optimizer that exists already must be passed if it keeps master weights, which are then filled too.
    """
    options = {"weights_only": True, **options}
    return load_checkpoint(pretrained_model_dir, network, optimizer, None, balanced_load, reshard_worker_num, **options)
