"""PEFT's folders with no PyTorch: under MindSpore, through the callback and the commands, and when they are broken."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindformers_ckpt import (
    Checkpointer,
    DamagedCheckpointError,
    InvalidArgumentError,
    MismatchError,
    UnsupportedFormatError,
    export_adapter,
    export_hf,
    load_hf_checkpoint,
    mark_fused,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from tests.convert.folders import LLAMA, QKV, K, Q, V, arrays, assert_same, imported, llama_weights, save, write_folder
from tests.support.buckets import in_memory
from tests.support.oracle import unique
from tests.support.ranks import run_ranks
from tests.support.tensors import cell_of, parameter, sharded

HF, LAYER = llama_weights(), K.removesuffix(".weight")
A, B = unique("a", (2, 16)) % 7, unique("b", (4, 2)) % 11
FACTORS = {f"base_model.model.{LAYER}.lora_A.weight": A, f"base_model.model.{LAYER}.lora_B.weight": B}
CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_modules": ["k_proj"]}
MERGED = HF | {K: HF[K] + 4 * B @ A}


def write_adapter(folder, tensors=FACTORS, config=CONFIG):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "adapter")


@pytest.mark.parametrize("spelling", [("lora_a", "lora_b"), ("lora_A", "lora_B"), ("lora_A.weight", "lora_B.weight")])
def test_shards_of_a_mindspore_model_go_in_and_out(hf, adapter, root, out, spelling):
    expected = HF | {f"{LAYER}.{ending}": value for ending, value in zip(spelling, (A, B), strict=True)}

    def train(group):
        def shards(factor):
            cuts = {name: (0 if len(w) % 2 == 0 else -1, -1)[: w.ndim] for name, w in expected.items()}
            return {n: sharded(n, w * factor, (2,), cuts[n], (0, 1), group.rank) for n, w in expected.items()}

        load_hf_checkpoint(adapter, model := shards(0), base=hf, group=group)
        assert_same(*({name: p.asnumpy() for name, p in side.items()} for side in (model, shards(1))))
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, model)

    run_ranks(2, train)
    assert_same(arrays(export_adapter(root, out, config_from=hf)), FACTORS)
    written = json.loads((out / "adapter_config.json").read_text())
    assert written.items() >= (CONFIG | {"target_modules": [LAYER], "modules_to_save": None}).items()


def test_the_callback_starts_from_an_adapter_on_its_base(hf, adapter, root):
    expected = HF | {f"{LAYER}.lora_a": A, f"{LAYER}.lora_b": B}
    params = [parameter(value * 0, name, trainable="lora" in name) for name, value in expected.items()]
    callback = CheckpointCallback(root, load_path=adapter, base_load_path=hf, no_load_optim=True)
    handler, state = CallbackHandler([callback], model=[cell_of(params)]), TrainerState(max_steps=1)
    handler.on_train_begin(None, state)
    handler.on_train_end(None, state)
    assert_same({param.name: param.asnumpy() for param in params}, expected)


@pytest.mark.parametrize("told_by", ["lora_config", "extra"])
def test_layers_of_ones_own_refuse_an_adapter_of_another_scale(hf, adapter, root, told_by):
    def load(alpha):
        weights = HF | {f"{LAYER}.lora_a": A, f"{LAYER}.lora_b": B}
        params = [parameter(value * 0, name, trainable="lora" in name) for name, value in weights.items()]
        model, config = cell_of(params), {"lora_alpha": alpha}
        told = {told_by: config if told_by == "lora_config" else {"lora_config": config}}
        callback = CheckpointCallback(root, load_path=adapter, base_load_path=hf, no_load_optim=True, **told)
        handler, state = CallbackHandler([callback], model=[model]), TrainerState(max_steps=1)
        handler.on_train_begin(None, state)
        handler.on_train_end(None, state)
        assert_same({param.name: param.asnumpy() for param in params}, weights)

    with pytest.raises(MismatchError, match="lora_alpha=8"):
        load(16)
    load(8)


def test_a_resume_does_not_replace_the_scale_that_the_job_states(root):
    factors = {f"{LAYER}.lora_a": A.copy(), f"{LAYER}.lora_b": B.copy()}
    with Checkpointer(save(root, factors, extra={"lora_config": {"lora_alpha": 8}})) as ckpt:
        with pytest.raises(MismatchError, match="lora_alpha=8"):
            ckpt.resume(factors, extra={"lora_config": {"lora_alpha": 16}})
        changed = ckpt.resume(factors, extra={"lora_config": {"lora_alpha": 16}}, exclude="extra.lora_config")
        assert changed.extra["lora_config"] == {"lora_alpha": 16}
        assert ckpt.resume(factors, extra={"lora_config": {}}).extra["lora_config"] == {"lora_alpha": 8}


def test_the_adapter_of_a_layer_that_is_marked_as_fused_is_split_by_its_mark(hf, root, out):
    frozen = {name: parameter(value * 0, name, trainable=False) for name, value in imported(hf).items()}
    factors = {QKV.replace("weight", "lora_a"): A, QKV.replace("weight", "lora_b"): (rows := unique("b", (24, 2)))}
    model = frozen | {name: parameter(value, name) for name, value in factors.items()}
    for name in (QKV, QKV.replace("weight", "lora_b")):
        mark_fused(model[name], (16, 4, 4), 1)
    load_hf_checkpoint(hf, model)
    written = arrays(export_adapter(save(root, model), out, config_from=hf, lora_alpha=8))
    layers = (f"base_model.model.{name.removesuffix('.weight')}" for name in (Q, K, V))
    parts = zip(layers, np.split(rows, [16, 20]), strict=True)
    assert_same(written, {f"{n}.lora_{x}.weight": w for n, part in parts for x, w in (("A", A), ("B", part))})


def test_a_config_as_an_editor_saves_it(hf, adapter, out):
    text = json.dumps(CONFIG | {"r": "2", "lora_alpha": "8", "peft_type": "lora"}, indent=1)
    (adapter / "adapter_config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.raises(MismatchError, match="pass merge_lora"):
        export_hf(adapter, out, config_from=hf)
    assert_same(arrays(export_hf(adapter, out, config_from=hf, merge_lora=True)), MERGED)


def test_an_adapter_beside_a_model_is_used_once_it_has_a_folder_of_its_own(hf, tmp_path):
    write_adapter(hf)
    model = {name: value * 0 for name, value in HF.items()}
    with pytest.raises(UnsupportedFormatError, match="a folder of their own"):
        load_hf_checkpoint(hf, model)
    (tmp_path / "moved").mkdir()
    for file in list(hf.glob("adapter_*")):
        file.rename(tmp_path / "moved" / file.name)
    load_hf_checkpoint(tmp_path / "moved", model, base=hf)
    assert_same(model, MERGED)


def test_an_unknown_option_is_refused_until_it_is_removed(hf, adapter):
    model = {name: value * 0 for name, value in HF.items()}
    with pytest.raises(UnsupportedFormatError, match=r"'note'.*remove it"):
        load_hf_checkpoint(write_adapter(adapter, config=CONFIG | {"note": "first try"}), model, base=hf)
    load_hf_checkpoint(write_adapter(adapter), model, base=hf)
    assert_same(model, MERGED)


def pickled(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda folder: (folder / "adapter_config.json").unlink(), DamagedCheckpointError, "not its adapter_config"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), DamagedCheckpointError, "is not valid"),
        (pickled, UnsupportedFormatError, "not written by torch.save"),
        (lambda folder: write_adapter(folder, config=CONFIG | {"r": 4}), MismatchError, "has rank 2"),
        (lambda folder: write_adapter(folder, config=CONFIG | {"peft_type": "IA3"}), UnsupportedFormatError, "IA3"),
        (lambda folder: write_adapter(folder, dict([FACTORS.copy().popitem()])), MismatchError, "lacks"),
        (lambda folder: write_adapter(folder, dict.fromkeys(FACTORS, A)), MismatchError, "times"),
        (
            lambda folder: write_adapter(folder, {n.replace(".0.", ".7."): w for n, w in FACTORS.items()}),
            MismatchError,
            "Pass the folder of the model that was trained",
        ),
    ],
)
def test_a_broken_adapter_is_named(hf, adapter, spoil, kind, message):
    spoil(adapter)
    with pytest.raises(kind, match=message):
        load_hf_checkpoint(adapter, model := {name: value * 0 for name, value in HF.items()}, base=hf)
    assert not model[K].any()


def test_arguments_that_would_have_no_effect_are_refused(hf, adapter, root, out):
    for call in [
        lambda: export_hf(adapter, out, config_from=hf, merge_lora=True, lora_alpha=2),
        lambda: export_adapter(adapter, out, config_from=hf),
        lambda: offline.import_hf(hf, out, base=hf),
        lambda: offline.import_hf(adapter, out, base=save(root, HF)),
    ]:
        with pytest.raises(InvalidArgumentError):
            call()
    assert not out.exists()


def test_an_adapter_alone_never_loses_what_was_trained(hf, tmp_path, root, out):
    factors = {f"{LAYER}.lora_a": A, f"{LAYER}.lora_b": B}
    with pytest.raises(MismatchError, match="no LoRA adapters"):
        export_adapter(save(tmp_path / "plain", HF), out, config_from=hf)
    with pytest.raises(UnsupportedFormatError, match=r"k_proj\.weight'.*export_hf and merge_lora"):
        export_adapter(save(tmp_path / "moved", HF | factors | {K: HF[K] + 1}), out, config_from=hf, lora_alpha=8)
    merged = export_hf(tmp_path / "moved", tmp_path / "merged", config_from=hf, merge_lora=True, lora_alpha=8)
    assert_same(arrays(merged), MERGED | {K: MERGED[K] + 1})

    embedding, tied = "model.embed_tokens.weight", LLAMA | {"tie_word_embeddings": True}
    weights = {name: value for name, value in HF.items() if name != "lm_head.weight"}
    save(root, weights | factors | {embedding: HF[embedding] + 1}, extra={"lora_config": CONFIG})
    with pytest.raises(MismatchError, match="Pass the whole folder"):
        export_adapter(root, out, config_from=write_folder(tmp_path / "config", {}, tied))
    export_adapter(root, out, config_from=write_folder(tmp_path / "tied", weights, tied))
    both = {f"base_model.model.{name}": HF[embedding] + 1 for name in (embedding, "lm_head.weight")}
    assert_same(arrays(out), FACTORS | both)


def test_both_directions_work_in_a_bucket(hf, adapter):
    bucket = in_memory()
    for folder in (hf, adapter):
        for file in folder.iterdir():
            (bucket / folder.name / file.name).put(file.read_bytes())
    expected = HF | {f"{LAYER}.lora_a": A, f"{LAYER}.lora_b": B}
    model = {name: parameter(value * 0, name) for name, value in expected.items()}
    load_hf_checkpoint(bucket / "adapter", model, base=bucket / "hf")
    out = open_checkpoint(export_adapter(save(bucket / "run", model), bucket / "out", config_from=bucket / "hf"))
    assert_same({name: out.read(name) for name in out.names()}, FACTORS)
