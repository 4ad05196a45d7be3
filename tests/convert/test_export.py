"""What an export holds, and that it appears whole or not at all."""

import json
import os
import sys

import ml_dtypes
import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    Conversion,
    DamagedCheckpointError,
    InvalidArgumentError,
    MismatchError,
    StorageError,
    export_hf,
    open_checkpoint,
)
from mindformers_ckpt.convert import exporting, view
from mindformers_ckpt.offline import streaming
from tests.convert.folders import (
    EMBEDDING,
    FC1,
    HEAD,
    HERE,
    LLAMA,
    QKV,
    arrays,
    assert_same,
    config_of,
    imported,
    llama_weights,
    run,
    save,
    stored,
    write_folder,
)
from tests.support.disks import FullFor
from tests.support.ranks import run_ranks
from tests.support.tensors import parameter


@pytest.fixture
def saved(hf, root):
    return save(root, imported(hf))


def assert_no_output(out):
    assert not out.exists() and not list(out.parent.glob(".mfckpt-partial*"))


def test_shards_keep_to_their_limit_and_the_index_finds_them(hf, saved, out):
    seen = []
    export_hf(saved, out, config_from=hf, max_shard_bytes=4000, progress=lambda *done: seen.append(done))
    index, exported = json.loads((out / "model.safetensors.index.json").read_text()), stored(out)
    assert exported == stored(hf) and index["weight_map"].keys() == exported.keys()
    total = sum(value.nbytes for value in llama_weights().values())
    assert index["metadata"]["total_size"] == total and seen == sorted(seen) and seen[-1] == (total, total)
    assert set(index["weight_map"].values()) == {file.name for file in out.glob("*.safetensors")}
    for file in set(index["weight_map"].values()):
        sizes = [len(exported[name]["data"]) for name, place in index["weight_map"].items() if place == file]
        assert sum(sizes) <= 4000 or len(sizes) == 1
    assert_same(imported(out), imported(hf))


def test_tensors_larger_than_every_buffer(hf, saved, out, monkeypatch):
    monkeypatch.setattr(streaming, "BATCH_BYTES", 256)
    monkeypatch.setattr(view, "_BATCH_BYTES", 50)
    monkeypatch.setattr(exporting, "SLAB_ELEMENTS", 7)
    assert stored(export_hf(saved, out, config_from=hf)) == stored(hf)


def test_the_tokenizer_comes_along_and_old_weights_do_not(saved, tmp_path, out):
    origin = write_folder(tmp_path / "origin", llama_weights(), shards=2)
    (origin / "additional_chat_templates").mkdir()
    copied = ["tokenizer.json", "tokenizer.model", "merges.txt", "LICENSE", "additional_chat_templates/tools.jinja"]
    for name in [*copied, "pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_config.json"]:
        (origin / name).write_text(name)
    export_hf(saved, out, config_from=origin)
    files = {str(file.relative_to(out)) for file in out.rglob("*") if file.is_file()}
    assert files == {*copied, "config.json", "model.safetensors"}
    assert all((out / name).read_bytes() == (origin / name).read_bytes() for name in [*copied, "config.json"])

    (origin / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DamagedCheckpointError, match=r"tokenizer\.json is a Git LFS pointer"):
        export_hf(saved, tmp_path / "refused", config_from=origin)
    assert_no_output(tmp_path / "refused")


@pytest.mark.parametrize("held", [np.float32, ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize(("dtype", "scalar"), [("BF16", ml_dtypes.bfloat16), ("float16", np.float16)])
def test_casts_round_to_nearest_and_the_config_says_so(hf, root, out, held, dtype, scalar):
    weights = {name: (value / 7000).astype(held) for name, value in imported(hf).items()}
    export_hf(save(root, weights), out, config_from=hf, dtype=dtype)
    assert_same(imported(out), {name: value.astype("f4").astype(scalar) for name, value in weights.items()})
    assert config_of(out) == {**LLAMA, "dtype": np.dtype(scalar).name}


def test_float16_overflow_is_refused(hf, root, out):
    weights = {name: value / 100 for name, value in imported(hf).items()}
    weights[FC1][3, 3] = -1e5
    with pytest.raises(MismatchError, match=f"'{FC1}' has values that are too large for float16"):
        export_hf(save(root, weights), out, config_from=hf, dtype="fp16")
    assert_no_output(out)


def test_optimizer_state_and_counters_stay_behind(hf, root, out):
    with Checkpointer(root) as ckpt:
        weights = imported(hf) | {"decoder.layers.0.mlp.tokens_per_expert": np.ones(4)}
        ckpt.save(1, weights, {f"adam_m.{QKV}": weights[QKV] + 1})
    assert stored(export_hf(root, out, config_from=hf)) == stored(hf)


def test_a_tied_head_is_dropped_only_if_it_equals_the_embedding(hf, tmp_path, out):
    tied = write_folder(tmp_path / "tied", {}, {**LLAMA, "tie_word_embeddings": True})
    weights, expected = imported(hf), {k: v for k, v in stored(hf).items() if k != "lm_head.weight"}
    with pytest.raises(MismatchError, match=f"ties '{HEAD}' to '{EMBEDDING}', but they differ"):
        export_hf(save(tmp_path / "apart", weights), out, config_from=tied)
    export_hf(tmp_path / "apart", out, config_from=tied, rules=Conversion(config={"tie_word_embeddings": False}))
    assert stored(out) == stored(hf) and config_of(out)["tie_word_embeddings"] is False

    weights[HEAD] = weights[EMBEDDING].copy()
    assert stored(export_hf(save(tmp_path / "equal", weights), tmp_path / "a", config_from=tied)) == expected
    del weights[HEAD]
    assert stored(export_hf(save(tmp_path / "one", weights), tmp_path / "b", config_from=tied)) == expected


def test_a_tied_embedding_that_was_trained_on_top_of_its_base(tmp_path, root, out):
    original = {name: value for name, value in llama_weights().items() if name != "lm_head.weight"}
    base = write_folder(tmp_path / "base", original, {**LLAMA, "tie_word_embeddings": True})
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, {EMBEDDING: parameter(imported(base)[EMBEDDING] + 1, EMBEDDING)}, trainable_only=True)
    export_hf(root, out, config_from=base)
    assert_same(arrays(out), original | {"model.embed_tokens.weight": original["model.embed_tokens.weight"] + 1})


def test_tied_tensors_may_differ_in_their_padding(hf, tmp_path, root, out):
    tied = write_folder(tmp_path / "tied", {}, {**LLAMA, "tie_word_embeddings": True})
    weights = imported(hf, rules := Conversion(pad_vocab_to=8))
    weights[HEAD] = weights[EMBEDDING].copy()
    weights[HEAD][101:] = 5
    assert "lm_head.weight" not in stored(export_hf(save(root, weights), out, config_from=tied, rules=rules))


def test_a_checkpoint_that_mindformers_wrote(tmp_path, out):
    checkpoint = HERE.parent / "data/mindformers/pp2_dp2_tp2_dedup"
    origin = write_folder(tmp_path / "origin", {}, {})
    export_hf(checkpoint, out, config_from=origin, rules=Conversion(keep="*"))
    theirs, ours = open_checkpoint(checkpoint), open_checkpoint(out)
    assert_same(
        {name: ours.read(name) for name in ours.names()},
        {name: theirs.read(name) for name, info in theirs.tensors.items() if info.role == "model"},
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop(FC1), f"lacks '{FC1}'"),
        (lambda weights: weights.update(value_head=np.ones(2)), "no rule covers 'value_head'"),
        (lambda weights: weights.update({QKV: weights[QKV][:20]}), r"\(20, 16\), but .* 16 \+ 4 \+ 4 rows"),
        (lambda weights: weights.update({QKV: np.array(1.0)}), "too few dims"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(hf, root, out, change, message):
    change(weights := imported(hf))
    with pytest.raises(MismatchError, match=message):
        export_hf(save(root, weights), out, config_from=hf)
    assert_no_output(out)


def test_copies_that_differ_are_refused(hf, root, out):
    def train(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, imported(hf) | {QKV: imported(hf)[QKV] + group.rank})

    run_ranks(2, train)
    with pytest.raises(MismatchError, match=f"copies of '{QKV}'"):
        export_hf(root, out, config_from=hf)


def test_bad_arguments_change_nothing(hf, saved, out):
    for options in [{"dtype": "int8"}, {"max_shard_bytes": 0}, {"merge_lora": "no"}, {"lora_alpha": 8}]:
        with pytest.raises(InvalidArgumentError, match=next(iter(options))):
            export_hf(saved, out, config_from=hf, **options)
    with pytest.raises(CheckpointNotFoundError, match=r"config\.json"):
        export_hf(saved, out, config_from=saved)
    for taken in (hf, saved / "export"):
        with pytest.raises(InvalidArgumentError, match="choose another"):
            export_hf(saved, taken, config_from=hf)
    assert_no_output(out)
    assert_same(arrays(hf), llama_weights())


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_permissions_follow_the_umask_and_checkpoints_stay_private(hf, root, tmp_path, umask):
    (hf / "additional_chat_templates").mkdir()
    (hf / "additional_chat_templates/tools.jinja").touch(0o600)
    before = os.umask(umask)
    try:
        export_hf(save(root, imported(hf)), tmp_path / "new/out", config_from=hf, max_shard_bytes=4000)
        save(tmp_path / "later", imported(hf))
    finally:
        os.umask(before)
    for path in [tmp_path / "new", *(tmp_path / "new").rglob("*")]:
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask, path
    assert not any(path.stat().st_mode & 0o007 for path in (tmp_path / "later").rglob("*"))


def test_damage_and_a_full_disk_leave_nothing(hf, saved, out):
    with pytest.raises(StorageError, match="No space left"):
        export_hf(
            saved, out, config_from=hf, max_shard_bytes=4000, store=FullFor(lambda name: name.startswith("model-00002"))
        )
    assert_no_output(out)

    (file,) = saved.glob("*/*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        export_hf(saved, out, config_from=hf)
    assert_no_output(out)


@pytest.mark.slow
def test_export_needs_neither_mindspore_nor_torch(hf, saved, out):
    script = (
        "import sys; from mindformers_ckpt import export_hf; export_hf(*sys.argv[1:3], config_from=sys.argv[3]); "
        "assert not {'mindspore', 'torch'} & sys.modules.keys()"
    )
    run([sys.executable, "-c", script, saved, out, hf])
    assert stored(out) == stored(hf)
