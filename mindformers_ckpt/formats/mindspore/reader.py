"""MindSpore's own checkpoints as a `Source`: one file, the rank folders of a graph-mode job, or unified safetensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from mindformers_ckpt.errors import DamagedCheckpointError, LayoutError
from mindformers_ckpt.formats.mindspore import names
from mindformers_ckpt.formats.mindspore.files import MindSporeFiles
from mindformers_ckpt.formats.mindspore.graph_experts import pynative_forms
from mindformers_ckpt.formats.mindspore.merging import Placed
from mindformers_ckpt.formats.source import ForeignSource
from mindformers_ckpt.formats.values import MAX_VALUE_BYTES, encode_value
from mindformers_ckpt.layout.box import Grid, Shape
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.names import LOSS_SCALING
from mindformers_ckpt.layout.reads import ReadItem, Request
from mindformers_ckpt.layout.shard import MODEL
from mindformers_ckpt.store.location import Location


class MindSporeCheckpoint(ForeignSource):
    """`location` leads to this very save again, so where a folder holds several it is one of the files.

    Texts, and the numbers that a callback or `append_dict` adds to a file, are its `extra`.
    """

    format = "mindspore"
    files: MindSporeFiles

    def __init__(
        self,
        location: Location,
        files: MindSporeFiles,
        writers: Mapping[str, int],
        placed: Mapping[str, Placed],
        meshes: Sequence[Shape] = (),
    ) -> None:
        self.location, self.files, self.meshes = location, files, meshes
        self.writers = writers  # the rank of each file of the save, those of replicas included
        self._placed = placed
        self._records = {name for name in names.RECORDS if name in placed and not placed[name].differs}
        stored = {name: one.info for name, one in placed.items() if name not in self._records}
        self._forms = pynative_forms(names.with_roles(stored))
        self.tensors = {name: form.info for name, form in self._forms.items()}
        self.differing = frozenset(name for name in self.tensors if any(part.differs for part in self._parts(name)))
        # A number that was appended cannot be told from a parameter, so it serves as either.
        self.spare = frozenset(
            name
            for name, info in self.tensors.items()
            if name in LOSS_SCALING or (not info.shape and "." not in name and info.role == MODEL)
        ).difference(self.differing)
        self.step = next((count for count in map(self._count, names.STEP_NAMES) if count is not None), None)
        self.global_batch_size = self._count(names.BATCH_SIZE) or None
        if self.step is not None and self.global_batch_size:
            self.consumed_samples = self.step * self.global_batch_size

    def pieces(self, name: str, rank: int | None = None) -> tuple[Grid | None, Sequence[str]]:
        """`name` is the one in the files, which may differ from the one in `tensors`."""
        return self._placed[name].grid, self._placed[name].files

    def holders(self, name: str) -> frozenset[int]:
        return self._parts(name)[0].holders

    def fragments(self, name: str) -> Shape:
        ndim, grid = len(self.tensors[name].shape), self._parts(name)[0].grid
        cuts = grid.fragments if grid else ()
        return (*cuts[:1], *(1,) * (ndim - len(cuts)), *cuts[1:])

    def file_names(self, *, optimizer: bool = True) -> list[str]:
        wanted = (name for name, info in self.tensors.items() if optimizer or info.role == MODEL)
        return sorted({file for name in wanted for part in self._parts(name) for file in part.files})

    def plan(self, requests: Iterable[Request]) -> dict[str, list[ReadItem]]:
        items: dict[str, list[ReadItem]] = defaultdict(list)
        for wanted in requests:
            if (name := wanted.name) in self.differing:
                raise LayoutError(f"{self.path}: {self.why_copies_differ(name)}", file=self.path, tensor=name)
            for request in self._forms[name].as_stored(wanted):
                self._plan_one(request, self._placed[request.name].info, items)
        return items

    def why_copies_differ(self, name: str) -> str:
        return (
            f"{name!r} differs between ranks, and the strategy files do not list it, so nothing says how it was cut. "
            "Compile the job again with only_trainable_params=False in its strategy_ckpt_config, and use those "
            "strategy files (or leave it out with `exclude`)"
        )

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        """Opening has checked the headers. A CRC covers a whole file, so no later read of a box could check it."""
        for file in self.file_names(optimizer=optimizer)[part::parts]:
            self.files.check_crc(file)

    def extra_blobs(self, rank: int | None = None, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        return {key: encode_value(value, key) for key, value in self._appended.items() if wanted(key)}

    @cached_property
    def _appended(self) -> dict[str, Any]:
        texts = {
            name: text for file in reversed([*self.writers]) for name, text in self.files.index(file).texts.items()
        }
        keys = sorted(name for name in self._records | self.spare if self._placed[name].info.nbytes < MAX_VALUE_BYTES)
        arrays = zip(keys, self._read_unsharded(keys), strict=True)
        return texts | {key: array.item() if array.size == 1 else array for key, array in arrays}

    def _parts(self, name: str) -> list[Placed]:
        return [self._placed[part] for part in self._forms[name].parts]

    def _read_unsharded(self, keys: Sequence[str]) -> list[Array]:
        return self.files.read_whole((self._placed[key].files[0], key) for key in keys)

    def _count(self, name: str) -> int | None:
        if name not in self._placed or self._placed[name].info.shape not in ((), (1,)):
            return None
        value = self._read_unsharded([name])[0].item()
        if isinstance(value, complex) or not -1 <= value < 1 << 62 or value % 1:
            raise DamagedCheckpointError(f"{self.path} gives {name!r} as {value}", file=self.path, tensor=name)
        return max(0, int(value))  # some optimizers start to count at -1
