"""Finding the tensors in a `.ckpt` file, without reading their values.

The file is a run of records, each with a name and a tensor: its shape, its dtype and its bytes. A large tensor takes
several records in a row, which each repeat its whole shape and hold the next slice of its bytes.
"""

from collections.abc import Iterator
from itertools import groupby
from math import prod
from operator import attrgetter
from typing import NamedTuple

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats.mindspore.crc import StoredCrc
from mindformers_ckpt.formats.mindspore.file_index import FileIndex
from mindformers_ckpt.formats.mindspore.protobuf import Field, MalformedError, Messages, TruncatedError, as_span, only
from mindformers_ckpt.formats.native.manifest import is_sane_shape
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.formats.tensor_file.header import HeaderEntry
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import DTYPES, FROM_MINDSPORE, ITEMSIZE
from mindformers_ckpt.layout.sharding import MAX_DIMS
from mindformers_ckpt.store.interface import RangeReader
from mindformers_ckpt.store.location import Location

MAX_RECORDS = 1 << 20
MAX_TEXT_BYTES = 64 << 20

_RECORD = 1  # the fields of the file,
_NAME, _TENSOR, _HASH_TABLE = 1, 2, 3  # of a record,
_SHAPE, _DTYPE, _CONTENT = 1, 2, 3  # and of its tensor
_CRC_MARK, _CRC_BYTES = b"crc_num", 10

_ENCRYPTED = (
    "is encrypted (it was saved with `enc_key`). Load it with mindspore.load_checkpoint(dec_key=...), and save it "
    "again without a key"
)
_PICKLED = "is a pickle, and not one of MindSpore's files. If torch.save wrote it, give the file itself"
_OTHER_KINDS = {
    **{magic.to_bytes(4, "little"): _ENCRYPTED for magic in (0x7F3A5ED8, 0x7F3A5ED9, 0x7F3A5EDA)},
    **dict.fromkeys((b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05"), _PICKLED),
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull`",
    **dict.fromkeys(
        (bytes([8, version, 0x12]) for version in range(4)),
        "is a strategy file, which holds no tensors. Give the folder that holds the job's rank_N folders",
    ),
}


class _Record(NamedTuple):
    name: str
    shape: Shape
    dtype: str  # MindSpore's name
    content: range


def index_ckpt(file: RangeReader, path: Location) -> FileIndex:
    size, trailer_bytes = file.size(), len(_CRC_MARK) + _CRC_BYTES
    trailer, crc = file.read(max(0, size - trailer_bytes), trailer_bytes), None
    if len(trailer) == trailer_bytes and trailer.startswith(_CRC_MARK):
        size -= trailer_bytes
        crc = StoredCrc(int.from_bytes(trailer[len(_CRC_MARK) :], "big"), [[range(size)]])
    messages = Messages(file.read, size, window=path.store.limits.read_bytes // 256)
    opening = messages.bytes_at(0, min(size, 32))
    for magic, problem in _OTHER_KINDS.items():
        if opening.startswith(magic):
            raise UnsupportedFormatError(f"{path} {problem}", file=path)
    index, name = FileIndex({}, {}, {}, 0, {}, {}, {}, crc), None
    try:
        for name, records in groupby(_records(messages, path), attrgetter("name")):
            if name in index.tensors or name in index.texts:
                raise MalformedError(f"it holds {name!r} twice")
            _add(index, list(records), messages, path)
    except MalformedError as error:
        kind = "is truncated" if isinstance(error, TruncatedError) and name else "is truncated or damaged"
        where = f" at or after {name!r}" if name else ", or is not a MindSpore checkpoint"
        raise DamagedCheckpointError(f"{path} {kind}{where}: {error}", file=path, tensor=name) from None
    if name is None:
        raise DamagedCheckpointError(f"{path} is empty", file=path)
    return index


def _records(messages: Messages, path: Location) -> Iterator[_Record]:
    for count, (number, record) in enumerate(messages.fields(messages.whole)):
        if count == MAX_RECORDS:
            raise UnsupportedFormatError(f"{path} has more than the limit of {MAX_RECORDS} records", file=path)
        if number != _RECORD:
            raise MalformedError(f"record {count} is of an unknown kind")
        yield _read_record(messages, record, path)


def _read_record(messages: Messages, record: Field, path: Location) -> _Record:
    fields = messages.grouped(record)
    name = messages.text(only(fields, _NAME, "name"))
    if _HASH_TABLE in fields:
        raise UnsupportedFormatError(
            f"{name!r} in {path} is a MapParameter, which is a hash table and not a tensor", file=path, tensor=name
        )
    tensor = messages.grouped(only(fields, _TENSOR, "tensor"))
    if len(fields) > 2 or tensor.keys() - {_SHAPE, _DTYPE, _CONTENT}:
        raise MalformedError(f"{name!r} has a field of an unknown kind")
    dtype, content = messages.text(only(tensor, _DTYPE, "dtype")), as_span(only(tensor, _CONTENT, "content"))
    return _Record(name, messages.numbers(tensor.get(_SHAPE, [])), dtype, content)


def _add(index: FileIndex, records: list[_Record], messages: Messages, path: Location) -> None:
    name, shape, kind, _ = records[0]
    slices = [record.content for record in records]
    nbytes = sum(map(len, slices))
    if any((record.shape, record.dtype) != (shape, kind) for record in records):
        raise MalformedError(f"the slices of {name!r} differ in shape or dtype")
    if kind == "str":
        index.texts[name] = _read_text(messages, slices, name)
        return
    if (dtype := FROM_MINDSPORE.get(kind)) is None:
        raise UnsupportedFormatError(f"{name!r} in {path} has the unsupported dtype {kind!r}", file=path, tensor=name)
    if shape == (0,) and nbytes:  # how earlier releases wrote a scalar
        shape = ()
    if len(shape) > MAX_DIMS or min(shape, default=0) < 0 or not is_sane_shape(shape):
        raise MalformedError(f"{name!r} has an impossible shape")
    itemsize, code = ITEMSIZE[dtype], DTYPES[dtype].safetensors
    if nbytes != prod(shape) * itemsize or any(len(content) % itemsize for content in slices):
        raise MalformedError(f"{name!r} has {nbytes} bytes, but {dtype} {shape} takes {prod(shape) * itemsize}")
    index.tensors[name] = TensorInfo(dtype, shape)
    if len(slices) == 1:
        index.entries[name] = HeaderEntry(code, shape, (slices[0].start, slices[0].stop))
        return
    parts, first = index.parts.setdefault(name, {}), 0
    for content in slices:
        start = content.start
        for box in boxes_of_run(shape, first, first := first + len(content) // itemsize):
            parts[part := f"{name} from {box.offset}"] = box
            index.entries[part] = HeaderEntry(code, box.shape, (start, start := start + box.size * itemsize))


def _read_text(messages: Messages, slices: list[range], name: str) -> str:
    if sum(map(len, slices)) > MAX_TEXT_BYTES:
        raise MalformedError(f"the text {name!r} is longer than the limit of {MAX_TEXT_BYTES} bytes")
    try:
        return b"".join(messages.bytes_at(part.start, len(part)) for part in slices).decode("utf-32-le").rstrip("\0")
    except UnicodeDecodeError:
        raise MalformedError(f"{name!r} is not text") from None


def boxes_of_run(shape: Shape, first: int, end: int) -> Iterator[Box]:
    """Cover a run of a row-major tensor's elements, in order, with boxes that are each contiguous in memory."""
    if first < end and not shape:
        yield Box((), ())
    while first < end and shape:
        row_size = prod(shape[1:])
        row, within = divmod(first, row_size)
        if rows := 0 if within else (end - first) // row_size:
            yield Box.whole(shape).along(0, row, rows)
            first += rows * row_size
            continue
        length = min(row_size - within, end - first)
        for box in boxes_of_run(shape[1:], within, within + length):
            yield Box((row, *box.offset), (1, *box.shape))
        first += length
