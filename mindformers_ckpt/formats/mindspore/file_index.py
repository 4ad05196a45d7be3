"""What one of MindSpore's files holds, in terms that the tensor file's reader can use."""

from dataclasses import dataclass

from mindformers_ckpt.formats.mindspore.crc import StoredCrc
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.formats.tensor_file.header import Header
from mindformers_ckpt.layout.box import Box


@dataclass(frozen=True)
class FileIndex(Header):
    """A tensor that lies in several slices has no entry under its own name, but one for each of its `parts`."""

    tensors: dict[str, TensorInfo]
    parts: dict[str, dict[str, Box]]
    texts: dict[str, str]
    crc: StoredCrc | None
