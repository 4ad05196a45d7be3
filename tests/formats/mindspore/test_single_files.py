"""One `.ckpt` or `.safetensors` file, as MindSpore writes it."""

import tracemalloc
import zipfile
import zlib
from math import prod

import mindspore as ms
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mindspore import nn
from mindspore.experimental import optim
from mindspore.train import serialization
from mindspore.train.checkpoint_pb2 import Checkpoint

from mindformers_ckpt import (
    Box,
    Checkpointer,
    CheckpointError,
    DamagedCheckpointError,
    InvalidArgumentError,
    MismatchError,
    UnsupportedFormatError,
    load_checkpoint,
    locate,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.formats.mindspore.ckpt_file import boxes_of_run
from mindformers_ckpt.formats.mindspore.crc import crc_of
from tests.support.oracle import unique
from tests.support.steps import folder, write_steps
from tests.support.tensors import parameter, tensor
from tests.support.training import Stage, build, train_step, values

FORMATS = pytest.mark.parametrize("kind", ["ckpt", "safetensors"])
# Not by name, since MindSpore may have registered a bfloat16 of its own with NumPy.
DTYPES = [np.dtype(code) for code in (*"?bBhHiIlLefd", ml_dtypes.bfloat16)]


def save(path, arrays, **options):
    listed = [{"name": name, "data": tensor(array)} for name, array in arrays.items()]
    ms.save_checkpoint(listed, str(path), format=path.suffix[1:], **options)
    path.chmod(0o600)
    return path


def assert_holds(path, arrays):
    reader = open_checkpoint(path)
    reader.check_files()
    assert reader.names() == sorted(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(reader.read(name), array, strict=True)


@FORMATS
@pytest.mark.parametrize("options", [{}, {"crc_check": True}])
def test_every_dtype_and_shape(tmp_path, kind, options):
    arrays = {f"of.{dtype}": (unique(dtype.name, (3, 5)) % 101).astype(dtype) for dtype in DTYPES}
    arrays |= {"a.scalar": np.array(2.5, "float32"), "层.deep": unique("deep", (2, 1, 3, 2))}
    arrays |= {"a.count": np.array(5_000_000), "a.flag": np.array(True), "one.count": np.array([3])}
    if kind == "safetensors" and options:
        del arrays["of.bfloat16"]  # which MindSpore fails to hash
    assert_holds(save(tmp_path / f"net.{kind}", arrays, **options), arrays)


@pytest.mark.parametrize("async_save", [False, "thread"])
def test_a_tensor_in_slices_is_read_by_any_box(tmp_path, monkeypatch, async_save):
    """MindSpore cuts by bytes when it blocks, and by rows when it does not."""
    monkeypatch.setattr(serialization, "SLICE_SIZE", 1)  # in KB
    arrays = {"first": unique("first", (3,)), "large": unique("large", (7, 13, 11)), "last": unique("last", (600,))}
    ms.save_checkpoint({n: parameter(a, n) for n, a in arrays.items()}, str(tmp_path / "net"), async_save=async_save)
    serialization._wait_async_thread_save_ckpt()
    path = tmp_path / "net.ckpt"
    assert len(Checkpoint.FromString(path.read_bytes()).value) > 6
    assert_holds(path, arrays)
    reader, random = open_checkpoint(path), np.random.default_rng(0)
    for _ in range(50):
        starts = random.integers((7, 13, 11))
        box = Box(tuple(starts.tolist()), tuple((1 + random.integers((7, 13, 11) - starts)).tolist()))
        np.testing.assert_array_equal(reader.read("large", box), arrays["large"][box.slices])
    wide = {name: np.zeros(array.shape, "float64") for name, array in arrays.items()}
    load_checkpoint(path, wide)
    np.testing.assert_equal(wide, arrays)
    assert offline.verify(path).ok


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_cover_a_run_in_order(shape, data):
    first, end = sorted(data.draw(st.integers(0, prod(shape))) for _ in range(2))
    whole = np.arange(prod(shape)).reshape(shape)
    found = [int(value) for box in boxes_of_run(tuple(shape), first, end) for value in whole[box.slices].ravel()]
    assert found == list(range(first, end))


def test_appended_values_are_the_step_and_the_extra(tmp_path):
    appended = {"epoch_num": 2, "step_num": 30, "global_batch_size": 4, "lr": 0.5, "best": True, "note": "é 层"}
    path = save(tmp_path / "net.ckpt", {"w": unique("w", (2,))}, append_dict=dict(appended))
    report = Checkpointer(tmp_path / "run").resume(model := {"w": np.zeros(2, "float32")}, path=path)
    assert (report.step, report.consumed_samples, report.extra) == (30, 120, appended)
    np.testing.assert_array_equal(model["w"], unique("w", (2,)))


def test_a_scalar_as_earlier_releases_wrote_it(tmp_path):
    message = Checkpoint()
    record = message.value.add(tag="global_step")
    record.tensor.dims.append(0)
    record.tensor.tensor_type, record.tensor.tensor_content = "Int32", np.int32(7).tobytes()
    (path := tmp_path / "old.ckpt").write_bytes(message.SerializeToString())
    assert open_checkpoint(path).read("global_step").shape == ms.load_checkpoint(str(path))["global_step"].shape == ()
    assert open_checkpoint(path).step == 7


def weights_in(path):
    return sorted(name for name, info in open_checkpoint(path).tensors.items() if info.role == "model")


def with_momentum(weights, learning_rate):
    return nn.Momentum(weights, learning_rate, 0.9)


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [
        ("safetensors", nn.AdamWeightDecay),
        *(("ckpt", one) for one in (nn.Adam, with_momentum, nn.SGD, nn.RMSProp, nn.ASGD, nn.AdaMax, nn.Adadelta)),
    ],
)
def test_training_carries_on_bit_for_bit(tmp_path, kind, optimizer):
    stages, own = build([2], optimizer=optimizer)
    for _ in range(2):
        train_step(stages, own)
    ms.save_checkpoint(own, str(path := tmp_path / f"net.{kind}"), format=kind)  # which holds the weights too
    new_stages, new = build([1, 1], seed=5, optimizer=optimizer)
    report = Checkpointer(tmp_path / "run").resume(new_stages, new, path=path)
    assert (report.step, report.missing, report.unexpected) == (2, [], [])
    assert train_step(new_stages, new) == train_step(stages, own)
    assert values(new_stages, new) == values(stages, own)
    assert weights_in(path) == sorted(values(stages))


def test_a_layer_that_is_named_like_optimizer_state_is_a_weight(tmp_path):
    names = ["bias", *(f"{prefix}bias" for prefix in ("eta_", "linear.", "mu_", "prev.", "stat."))]
    ms.save_checkpoint([{"name": name, "data": ms.ops.ones(2)} for name in names], str(path := tmp_path / "net.ckpt"))
    assert weights_in(path) == names


@pytest.mark.parametrize("optimizer", [nn.FTRL, nn.Rprop, optim.ASGD, optim.NAdam])
def test_state_that_is_named_like_a_layer_is_no_weight(tmp_path, optimizer):
    weights = nn.SequentialCell(nn.Dense(2, 2)).trainable_params()
    ms.save_checkpoint(optimizer(weights), str(path := tmp_path / "net.ckpt"))
    assert [name for name in weights_in(path) if name.endswith((".bias", ".weight"))] == ["0.bias", "0.weight"]


def test_the_folder_of_model_checkpoint_gives_its_latest_save(tmp_path):
    def train(network):
        optimizer = nn.Adam(network.trainable_params())
        rows = np.ones((3, 2, 4), "float32")
        data = ms.dataset.NumpySlicesDataset((rows, rows), ["x", "y"], shuffle=False)
        config = ms.train.CheckpointConfig(save_checkpoint_steps=3, keep_checkpoint_max=20)
        callback = ms.train.ModelCheckpoint("net", str(tmp_path), config)
        ms.train.Model(network, nn.MSELoss(), optimizer).train(10, data, callbacks=[callback])
        return optimizer

    trained = train(network := Stage(1))
    fresh = Stage(1, seed=3)
    report = load_checkpoint(tmp_path, fresh, optimizer := nn.Adam(fresh.trainable_params()))
    assert (report.step, report.path.name) == (30, "net-10_3.ckpt")
    assert values([fresh], optimizer) == values([network], trained)

    (tmp_path / "net_1-1_3.ckpt").write_bytes((tmp_path / "net-1_3.ckpt").read_bytes())  # as after a restart
    with pytest.raises(InvalidArgumentError, match="do not say which is the latest") as raised:
        open_checkpoint(tmp_path)
    assert open_checkpoint(str(raised.value).rpartition("such as ")[2]).step == 30


def test_the_loss_scale_goes_back_into_its_cell_and_stops_no_other_job(tmp_path):
    def trainer(scale):
        scaler, network = nn.DynamicLossScaleUpdateCell(scale, 2, 10), Stage(1)
        return nn.TrainOneStepWithLossScaleCell(network, nn.Adam(network.trainable_params()), scaler)

    ms.save_checkpoint(trainer(64.0), str(path := tmp_path / "net.ckpt"))
    report = load_checkpoint(path, fresh := trainer(2.0))
    assert (float(fresh.scale_sense), report.missing, open_checkpoint(path).extra["scale_sense"]) == (64, [], 64)
    offline.reshard(path, tmp_path / "root")
    stage = Stage(1)
    assert Checkpointer(tmp_path / "root").resume(stage, nn.Adam(stage.trainable_params())).step == 0


def test_weights_alone_record_no_step(tmp_path):
    ms.save_checkpoint(Stage(1), str(path := tmp_path / "net.ckpt"))
    with pytest.raises(MismatchError, match="weights_only=True"):
        Checkpointer(tmp_path / "a").resume(Stage(1, seed=1), path=path)
    Checkpointer(tmp_path / "b").resume(stage := Stage(1, seed=1), path=path, weights_only=True)
    assert values([stage]) == values([Stage(1)])


def test_a_load_needs_little_memory_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "SLICE_SIZE", 20_000)
    whole = unique("w", (6000, 4001))
    path, model = save(tmp_path / "net.ckpt", {"w": whole}), {"w": np.zeros_like(whole)}
    tracemalloc.start()
    load_checkpoint(path, model)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < whole.nbytes / 8 and np.array_equal(model["w"], whole)


@FORMATS
def test_a_crc_finds_a_changed_byte_before_any_tensor_is_loaded(tmp_path, kind):
    path = save(tmp_path / f"net.{kind}", {"w": np.ones(100, "float32")}, crc_check=True)
    assert offline.verify(path).ok and not offline.verify(path).steps[0].unchecked
    data = bytearray(path.read_bytes())
    data[-50] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match="CRC"):
        load_checkpoint(path, model := {"w": np.zeros(100, "float32")})
    assert not model["w"].any() and not offline.verify(path).ok


def test_the_crcs_of_chunks_combine_as_zlib_hashes_the_whole(tmp_path):
    (path := tmp_path / "file").write_bytes(data := np.random.default_rng(0).bytes(7_000_003))
    parts = [b"name", range(5, len(data)), 0, 70_001, range(0), b"", range(3)]
    assert crc_of(locate(path), parts) == zlib.crc32(b"name" + data[5:] + bytes(70_001) + data[:3])


def test_truncation_is_noticed_wherever_it_falls(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "SLICE_SIZE", 1)
    arrays = {"a": unique("a", (4,)), "b": unique("b", (260,))}
    data = (path := save(tmp_path / "net.ckpt", arrays)).read_bytes()
    between_tensors = len(save(tmp_path / "a.ckpt", {"a": arrays["a"]}).read_bytes())
    for length in (*range(100), *range(len(data) - 100, len(data))):  # all but the middle of one slice
        path.write_bytes(data[:length])
        if length != between_tensors:
            with pytest.raises(DamagedCheckpointError, match=r"truncated|empty"):
                open_checkpoint(path)
    path.write_bytes(data[:between_tensors])  # which is a sound file of fewer tensors
    with pytest.raises(MismatchError, match="lacks 'b'"):
        load_checkpoint(path, arrays)


@pytest.mark.parametrize("mode", ["AES-GCM", "AES-CBC", "SM4-CBC"])
def test_an_encrypted_file_is_refused_by_name(tmp_path, mode):
    key = b"0123456789abcdef"
    path = save(tmp_path / "net.ckpt", arrays := {"w": unique("w", (3,))}, enc_key=key, enc_mode=mode)
    with pytest.raises(UnsupportedFormatError, match=r"encrypted.*dec_key"):
        open_checkpoint(path)
    ms.save_checkpoint(ms.load_checkpoint(str(path), dec_key=key, dec_mode=mode), str(path))
    assert_holds(path, arrays)


def test_other_files_are_refused_for_what_they_are(tmp_path, job):
    with zipfile.ZipFile(tmp_path / "lightning.ckpt", "w") as archive:
        archive.writestr("data.pkl", "x")
    (tmp_path / "pointer.ckpt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "page.ckpt").write_text("<html>Not found</html>")
    (tmp_path / "notes.txt").write_text("x")
    ms.save_checkpoint([{"name": "q", "data": ms.Tensor(np.ones(4, "int8"), ms.qint4x2)}], str(tmp_path / "int4.ckpt"))
    write_steps(tmp_path / "ours", 1)
    for path, cause in {
        tmp_path / "lightning.ckpt": "another zip file",
        tmp_path / "pointer.ckpt": "git lfs pull",
        tmp_path / "page.ckpt": "not a MindSpore checkpoint",
        tmp_path / "notes.txt": "nor a .ckpt",
        tmp_path / "absent.ckpt": "does not exist",
        tmp_path / "int4.ckpt": "'q'.*unsupported dtype 'Int4'",
        job().parent / "strategy" / "ckpt_strategy_rank_0.ckpt": "is a strategy file",
        next(folder(tmp_path / "ours", 1).glob("*model*.safetensors")): "give its folder",
    }.items():
        with pytest.raises(CheckpointError, match=cause):
            open_checkpoint(path)


@pytest.mark.parametrize(("kind", "name"), [("ckpt", "A.CKPT"), ("ckpt", "a.safetensors"), ("safetensors", "a.ckpt")])
def test_a_renamed_file_is_known_by_its_contents(tmp_path, kind, name):
    assert_holds(save(tmp_path / f"net.{kind}", arrays := {"w": unique("w", (3,))}).rename(tmp_path / name), arrays)
