"""Folders as they are downloaded, whole or not, through each way of loading one."""

import json
import logging

import ml_dtypes
import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    Conversion,
    DamagedCheckpointError,
    MismatchError,
    UnsupportedFormatError,
    get_checkpoint_path,
    load_checkpoint,
    load_hf_checkpoint,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from tests.convert.folders import EMBEDDING, FC1, HEAD, LLAMA, QKV, K, Q, V, assert_same, imported, write_folder
from tests.convert.folders import llama_weights as weights
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.tensors import cell_of, parameter, sharded

INDEX = "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def blank(hf, dtype="float32"):
    return {name: np.zeros(value.shape, dtype) for name, value in imported(hf).items()}


def without(*names):
    return {name: value for name, value in weights().items() if name not in names}


def test_each_entry_point_takes_a_folder(hf, root):
    with Checkpointer(root) as ckpt:
        for load in [
            lambda state: load_hf_checkpoint(str(hf), state, False, 4),
            lambda state: load_checkpoint(hf, state),
            lambda state: ckpt.resume(state, path=hf, weights_only=True),
        ]:
            report = load(state := blank(hf))
            assert_same(state, imported(hf))
            assert not report.step and sorted(report.loaded) == sorted(state)
        with pytest.raises(MismatchError, match="weights_only=True"):
            ckpt.resume(blank(hf), path=hf)
    assert get_checkpoint_path(hf) == str(hf)


def test_the_callback_starts_from_a_folder(hf, root):
    params = [parameter(value, name) for name, value in blank(hf).items()]
    rules, state = Conversion(gate_up="halves"), TrainerState(max_steps=1)
    callback = CheckpointCallback(root, load_path=hf, no_load_optim=True, rules=rules)
    handler = CallbackHandler([callback], model=[cell_of(params)])
    handler.on_train_begin(None, state)
    handler.on_train_end(None, state)
    assert state.global_step == 0
    assert_same({param.name: param.asnumpy() for param in params}, imported(hf, rules))


def test_the_reader_shows_what_is_stored(tmp_path):
    reader = open_checkpoint(write_folder(tmp_path / "hf", weights(), {"model_type": "unheard_of"}, shards=3))
    assert reader.format == "huggingface"
    assert_same({name: reader.read(name) for name in reader.names()}, weights())


def test_a_stray_pickle_does_not_hide_another_checkpoint(tmp_path):
    folder = write_folder(tmp_path / "step", weights(), None)
    (folder / "model.safetensors").rename(folder / "net.safetensors")
    (folder / "model.pt").write_bytes(b"PK")
    assert open_checkpoint(folder).format == "mindspore"


def test_the_hub_cache_is_read_through_its_links(hf, tmp_path):
    blobs = write_folder(tmp_path / "models--a--b/blobs", weights(), shards=2)
    (snapshot := blobs.parent / "snapshots/0123").mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
    assert_same(imported(snapshot), imported(hf))
    with pytest.raises(CheckpointNotFoundError, match="snapshots"):
        imported(blobs.parent)
    (blobs / "1").unlink()
    with pytest.raises(DamagedCheckpointError, match="model-00001-of-00002"):
        imported(snapshot)


def test_a_rank_reads_only_its_slices(hf):
    def load(group):
        state = {name: sharded(name, blank(hf)[name], (2,), (0, -1), (0, 1), group.rank) for name in (QKV, FC1)}
        return load_hf_checkpoint(hf, state, group=group).bytes_read - open_checkpoint(hf).bytes_read

    assert run_ranks(2, load) == [(24 + 48) * 16 * 4 // 2] * 2


def test_replicas_can_share_one_read(hf):
    def load(group):
        state = {name: sharded(name, w, (2,), (-1,) * w.ndim, (0, 1), group.rank) for name, w in blank(hf).items()}
        report = load_hf_checkpoint(hf, state, balanced_load=True, group=group)
        assert_same({name: value.asnumpy() for name, value in state.items()}, imported(hf))
        return report.bytes_read - open_checkpoint(hf).bytes_read

    assert sum(run_ranks(2, load)) == sum(value.nbytes for value in weights().values())


def test_casts_are_asked_for_and_masters_follow(hf):
    state, masters = blank(hf, ml_dtypes.bfloat16), {f"main_param.{FC1}": blank(hf)[FC1]}
    with pytest.raises(MismatchError, match="cast=True"):
        load_hf_checkpoint(hf, state)
    load_hf_checkpoint(hf, state, optimizer=masters, cast=True)
    assert_same(state, {name: value.astype(ml_dtypes.bfloat16) for name, value in imported(hf).items()})
    np.testing.assert_array_equal(masters[f"main_param.{FC1}"], imported(hf)[FC1])


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_head_is_there_for_a_model_that_has_one(tmp_path, root, absent):
    folder = write_folder(tmp_path / "hf", without(absent), {**LLAMA, "tie_word_embeddings": "true"})
    state = blank(folder)
    with Checkpointer(root) as ckpt:
        ckpt.resume(state, path=folder, weights_only=True)
        assert state[HEAD].all()
        np.testing.assert_array_equal(state.pop(HEAD), state[EMBEDDING])
        assert not ckpt.resume(state, path=folder, weights_only=True).unexpected


def test_a_folder_can_be_the_base_of_trainable_only_steps(hf, tmp_path, root):
    def model(scale):
        return {name: parameter(w * scale, name, trainable=name == QKV) for name, w in imported(hf).items()}

    other = write_folder(tmp_path / "other", weights(), {**LLAMA, "model_type": "other"})
    for base, options in [(hf, {}), (other, {"rules": Conversion(family="llama")})]:
        with Checkpointer(root / base.name, base=base, **options) as ckpt:
            ckpt.save(1, model(1) | {QKV: model(2)[QKV]}, trainable_only=True)
            ckpt.resume(state := model(0))
        assert open_checkpoint(root / base.name).names() == [QKV]
        assert_same({n: p.asnumpy() for n, p in state.items()}, imported(hf) | {QKV: imported(hf)[QKV] * 2})


def test_a_config_as_an_editor_saves_it(hf):
    expected = imported(hf)
    config = {key: str(value) for key, value in LLAMA.items()} | {"model_type": "LLaMA", "head_dim": None}
    text = json.dumps({**config, "tie_word_embeddings": "false", "limit": float("inf")}, indent=1)
    (hf / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same(imported(hf), expected)


def test_what_is_left_out_is_logged(tmp_path, caplog):
    folder = write_folder(tmp_path / "hf", {**weights(), "model.rotary_emb.inv_freq": np.ones(2), "v_head": np.ones(2)})
    logger = logging.getLogger("mindformers_ckpt")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            imported(folder, Conversion(skip="v_*"))
    finally:
        logger.removeHandler(caplog.handler)
    assert "'model.rotary_emb.inv_freq', 'v_head'" in caplog.text


FP8 = weights()[Q].astype(ml_dtypes.float8_e5m2)


@pytest.mark.parametrize(
    ("tensors", "config", "kind", "message"),
    [
        (weights(), {"model_type": "mamba"}, UnsupportedFormatError, "unknown model_type 'mamba'"),
        (without(K), {}, MismatchError, f"lacks '{K}'"),
        (without(V), {}, MismatchError, f"lacks '{V}'"),
        (weights() | {"model.gate.weight": np.ones(3)}, {}, MismatchError, "no rule covers 'model.gate.weight'"),
        (weights() | {Q.replace("weight", "bias"): np.ones(16)}, {}, MismatchError, "q_proj.bias"),
        (weights() | {K: weights()[K].astype("i4")}, {}, MismatchError, "is int32 (4, 16)"),
        (weights(), {"num_hidden_layers": 2}, MismatchError, "lacks 'model.layers.1."),
        (weights(), {"num_hidden_layers": 0}, MismatchError, "no rule covers 'model.layers.0."),
        (weights(), {"num_hidden_layers": 10**9}, MismatchError, "above the limit"),
        (weights(), {"num_key_value_heads": 4}, MismatchError, "should be float32 (8, 16)"),
        (weights(), {"num_attention_heads": 0}, MismatchError, "num_attention_heads is 0"),
        (weights(), {"hidden_size": None}, MismatchError, "need 'hidden_size'"),
        (weights(), {"vocab_size": "many"}, MismatchError, "'vocab_size'"),
        (weights(), {"quantization_config": {"quant_method": "gptq"}}, UnsupportedFormatError, "'gptq'"),
        (
            weights() | {Q: FP8},
            {"quantization_config": {"quant_method": "fp8"}},
            MismatchError,
            f"{Q}_scale_inv",
        ),
        (weights() | {Q: FP8, f"{Q}_scale_inv": np.ones((2, 2), "f4")}, {}, MismatchError, "one scale for each"),
    ],
)
def test_a_model_that_does_not_fit_its_table_is_named_on_every_rank(tmp_path, tensors, config, kind, message):
    folder = write_folder(tmp_path / "hf", tensors, {**LLAMA, **config})
    state = {QKV: np.zeros((24, 16), "f4")}
    raises_everywhere(2, lambda group: load_hf_checkpoint(folder, state, group=group), kind, message)
    assert not state[QKV].any()


def only_pickles(folder):
    for file in folder.glob("model*"):
        file.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"PK")


def index_of(weight_map):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda folder: (folder / SHARD).unlink(), DamagedCheckpointError, f"names '{SHARD}', which the folder lacks"),
        (lambda folder: (folder / SHARD).write_text(POINTER), DamagedCheckpointError, f"{SHARD} is a Git LFS pointer"),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-1]), DamagedCheckpointError, "truncated"),
        (lambda folder: (folder / INDEX).unlink(), DamagedCheckpointError, f"not their {INDEX}"),
        (lambda folder: (folder / INDEX).write_text("{"), DamagedCheckpointError, f"{INDEX} is not valid"),
        (index_of({}), DamagedCheckpointError, "names no tensors"),
        (index_of({"w": SHARD}), DamagedCheckpointError, f"places 'w' in {SHARD}, which lacks it"),
        (index_of({"w": f"../hf/{SHARD}"}), DamagedCheckpointError, "which the folder lacks"),
        (only_pickles, DamagedCheckpointError, "pytorch_model.bin is truncated"),
        (lambda folder: (folder / "config.json").unlink(), UnsupportedFormatError, "config.json is missing"),
        (lambda folder: (folder / "config.json").write_text("[" * 10**5), DamagedCheckpointError, "is not valid"),
        (lambda folder: (folder / "config.json").write_text("[]"), DamagedCheckpointError, "expected an object"),
    ],
)
def test_a_broken_download_is_named(tmp_path, spoil, kind, message):
    spoil(folder := write_folder(tmp_path / "hf", weights(), shards=2))
    with pytest.raises(kind) as raised:
        load_hf_checkpoint(folder, {QKV: np.zeros((24, 16), "f4")})
    assert message in str(raised.value)
