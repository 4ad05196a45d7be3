"""hyper-parallel's own folders. It is on no package index, so these are laid out here as its writer lays them out."""

import pickle
import sys
from types import ModuleType

import pytest
import torch
from safetensors.torch import save_file

from mindformers_ckpt import DamagedCheckpointError, open_checkpoint
from tests.runtimes.pytorch.models import assert_same, resume

OLDER, NEWER = "hyper_parallel.core.checkpoint", "hyper_parallel.core.distributed_checkpoint"


@pytest.fixture
def record(monkeypatch):
    """Makes an object that pickles as an instance of a class of theirs."""

    def make(module, kind, **attributes):
        for end in range(module.count(".") + 1):
            name = module.rsplit(".", end)[0]
            if name not in sys.modules:
                monkeypatch.setitem(sys.modules, name, ModuleType(name))
        made = vars(sys.modules[module]).setdefault(kind, type(kind, (), {"__module__": module}))()
        vars(made).update(attributes)
        return made

    return make


def write(record, folder, tensors, values, package=OLDER, dtype="torch.float32", index_of_rank=None):
    """Two ranks each hold half of the rows of every tensor."""

    def meta(kind, **attributes):
        return record(f"{package}.metadata", kind, **attributes)

    def stored(file, length=-1, **more):
        return record(f"{package}.storage", "StorageInfo", relative_path=file, offset=0, length=length, **more)

    folder.mkdir(parents=True)
    items, storage = {}, {}
    for rank in range(2):
        file, halves = f"_rank{rank}_.safetensors", {}
        if index_of_rank:
            items, storage = {}, {}
        for name, tensor in tensors.items():
            half, key = tensor.chunk(2)[rank], name if package == OLDER else f"{name}.__dcp_chunk_0"
            halves[key], offset = half.clone(), (rank * len(half), *[0] * (half.ndim - 1))
            whole = meta("TensorStorageMetadata", properties=meta("TensorProperties", dtype=dtype), chunks=[])
            items.setdefault(name, whole).chunks.append(meta("ChunkStorageMetadata", offsets=offset, sizes=half.shape))
            items[name].size = tensor.shape
            more = {} if package == OLDER else {"tensor_key": key}
            storage[meta("MetadataIndex", fqn=name, offset=offset, index=rank)] = stored(file, **more)
        (torch.save if package == OLDER else save_file)(halves, folder / file)
        for name, value in values.items():
            length = (folder / f"{name}_rank0.bytes").write_bytes(
                value if type(value) is bytes else pickle.dumps(value)
            )
            items[name] = meta("BytesStorageMetadata")
            storage[meta("MetadataIndex", fqn=name, offset=(), index=None)] = stored(f"{name}_rank0.bytes", length)
        index = meta("Metadata", state_dict_metadata=items, planner_data=None, storage_data=storage, version="1.0")
        (folder / (index_of_rank or ".metadata").format(rank)).write_bytes(pickle.dumps(index))
    return folder


@pytest.mark.parametrize(
    ("package", "index_of_rank"), [(OLDER, None), (OLDER, ".rank{}_metadata"), (NEWER, None), (NEWER, "{}.metadata")]
)
def test_a_root_of_theirs_resumes_from_the_tracked_step(package, index_of_rank, record, root):
    saved, fresh = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4)
    for step, model in ((2, saved), (3, fresh)):
        weights = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
        values = {"notes": [1, "a"], "raw": b"bytes"}
        write(record, root / f"global_step_{step}", weights, values, package, index_of_rank=index_of_rank)
    (root / "latest_checkpoint_iteration.txt").write_text("2")
    report = resume(root, fresh)
    assert (report.step, report.extra) == (2, {"notes": [1, "a"], "raw": b"bytes"})
    assert_same(fresh.state_dict(), saved.state_dict())
    assert open_checkpoint(root).format == "hyper-parallel"


def test_its_mindspore_side_keeps_mindspores_names(record, root, tmp_path):
    tensors = {name: torch.rand(4, 3) for name in ("weight", "adam_m.weight", "adam_v.weight")}
    path = write(record, tmp_path / "theirs", tensors, {"step": 5}, NEWER, dtype="Float32")
    model = torch.nn.Linear(3, 4, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    assert resume(root, model, optimizer, path=path).step == 5
    assert_same(optimizer.state[model.weight]["exp_avg_sq"], tensors["adam_v.weight"])


def test_a_rank_whose_index_is_missing_is_noticed(record, tmp_path):
    path = write(record, tmp_path / "theirs", {"w": torch.ones(4)}, {}, index_of_rank=".rank{}_metadata")
    (path / ".rank1_metadata").unlink()
    with pytest.raises(DamagedCheckpointError, match="do not make up its shape"):
        open_checkpoint(path)
