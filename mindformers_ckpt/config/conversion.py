"""Users' own Hugging Face rules, in YAML: the whole file, or its `conversion:` section."""

from mindformers_ckpt.config.loading import load_section
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.store.location import PathLike

__all__ = ["Conversion", "load_rules"]


def load_rules(path: PathLike) -> Conversion:
    """Read a `Conversion` from YAML.

    Args:
        path: A file that has the fields at its top, or in a `conversion:` section.

    Raises:
        InvalidArgumentError: The file cannot be read, or has a key or a value that is not valid.

    Example:
        >>> load_rules("rules.yaml").family
        'none'
    """
    return load_section(path, "conversion", Conversion)
