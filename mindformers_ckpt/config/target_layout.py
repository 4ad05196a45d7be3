"""A target layout in YAML: the whole file, or its `target_layout:` section."""

from mindformers_ckpt.config.loading import load_section
from mindformers_ckpt.offline.target import LayoutRule, TargetLayout
from mindformers_ckpt.store.location import PathLike

__all__ = ["LayoutRule", "TargetLayout", "load_target_layout"]


def load_target_layout(path: PathLike) -> TargetLayout:
    """Read a `TargetLayout` from YAML.

    Args:
        path: A file that has the fields at its top, or in a `target_layout:` section.

    Raises:
        InvalidArgumentError: The file cannot be read, or has a key or a value that is not valid.
    """
    return load_section(path, "target_layout", TargetLayout)
