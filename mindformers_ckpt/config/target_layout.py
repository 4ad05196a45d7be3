"""A target layout in YAML: the whole file, or its `target_layout:` section."""

from collections.abc import Mapping

from mindformers_ckpt.config.loading import convert, read_yaml
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.offline.target import LayoutRule, TargetLayout
from mindformers_ckpt.storage.paths import PathLike

__all__ = ["LayoutRule", "TargetLayout", "load_target_layout"]

_SECTION = "target_layout"


def load_target_layout(path: PathLike) -> TargetLayout:
    data, source = read_yaml(path), str(path)
    if isinstance(data, Mapping) and _SECTION in data:
        # A key that has lost its indent would otherwise pass for another section.
        for key in data.keys() & TargetLayout.__struct_fields__:
            raise InvalidArgumentError(f"{path}: `{key}` belongs under `{_SECTION}:`; indent it")
        data, source = data[_SECTION], f"{path}, {_SECTION}"
    if not data:
        raise InvalidArgumentError(f"{path} states no layout; write at least one key, such as `pp: 2`")
    return convert(data, TargetLayout, source)
