"""Users' own Hugging Face rules, in YAML: the whole file, or its `conversion:` section."""

from mindformers_ckpt.config.loading import load_section
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.store.location import PathLike

__all__ = ["Conversion", "load_rules"]


def load_rules(path: PathLike) -> Conversion:
    return load_section(path, "conversion", Conversion)
