"""What one of MindSpore's files holds, in terms that the tensor file's reader can use."""

from dataclasses import dataclass
from typing import NamedTuple

from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.formats.tensor_file.header import Header
from mindformers_ckpt.layout.box import Box


class StoredCrc(NamedTuple):
    """What `crc_check=True` adds to a file: the CRC-32 of some texts and ranges of the file, one after the other."""

    value: int
    covers: list[bytes | range]
    zero_runs: dict[range, int]  # the ranges for which MindSpore hashes that many zeros instead


@dataclass(frozen=True)
class FileIndex(Header):
    """A tensor that lies in several slices has no entry under its own name, but one for each of its `parts`."""

    tensors: dict[str, TensorInfo]
    parts: dict[str, dict[str, Box]]
    texts: dict[str, str]
    crc: StoredCrc | None
