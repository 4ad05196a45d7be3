"""A target layout in YAML: the whole file, or its `target_layout:` section."""

from mindformers_ckpt.config.loading import load_section
from mindformers_ckpt.offline.target import LayoutRule, TargetLayout
from mindformers_ckpt.store.location import PathLike

__all__ = ["LayoutRule", "TargetLayout", "load_target_layout"]


def load_target_layout(path: PathLike) -> TargetLayout:
    return load_section(path, "target_layout", TargetLayout)
