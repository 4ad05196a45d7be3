"""Users' own Hugging Face rules, in YAML."""

from mindformers_ckpt.config.loading import load_yaml
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.storage.paths import PathLike

__all__ = ["Conversion", "load_rules"]


def load_rules(path: PathLike) -> Conversion:
    return load_yaml(path, Conversion)
