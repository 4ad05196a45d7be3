"""Each family's table, judged by transformers and by MindFormers' own convert ops."""

import os
import sys

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    Conversion,
    MismatchError,
    load_checkpoint,
    load_hf_checkpoint,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.convert.exporting import ToHuggingFace
from mindformers_ckpt.convert.recorded import ROTARY_KEY
from mindformers_ckpt.convert.tables.table import Table
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.offline.export_hf import export_hf
from tests.compat.wheels import run_inside
from tests.convert import forward
from tests.convert.folders import (
    EMBEDDING,
    HERE,
    arrays,
    assert_same,
    config_of,
    imported,
    run,
    run_transformers,
    save,
    stored,
    transformers_logits,
    write_folder,
)
from tests.support.environments import mindformers_path
from tests.support.oracle import oracle_slice, unique
from tests.support.ranks import run_ranks
from tests.support.tensors import sharded

pytestmark = pytest.mark.slow

MODELS = ["llama", "llama_tied_with_biases", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "deepseek_v3_full_queries"]
MODELS += ["deepseek_v3_halves", "deepseek_v3_halves_full_queries", "deepseek_v32"]
MODELS += ["mistral", "mixtral", "glm4_moe", "glm4_moe_air", "mistral3", "mistral3_tied"]
STACKED = [f"{name}_stacked" for name in ("qwen3_moe", "mixtral", "deepseek_v3", "glm4_moe", "deepseek_v4")]
# MindFormers' own import judges these in place of the forward pass.
DEEPSEEK_V4 = ["deepseek_v4", "deepseek_v4_dequantised"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    run_transformers("write", root := tmp_path_factory.mktemp("models"))
    return root


@pytest.fixture(scope="module")
def in_trainer(models, tmp_path_factory):
    """Gives a scenario's result, and the folder in which it ran."""
    folder = tmp_path_factory.mktemp("trainer")
    (folder / "models").symlink_to(models)
    result = run_inside("2.1.0", "families", folder)
    return lambda scenario: (result(scenario), folder / scenario)


def assert_logits(weights, models, name):
    expected = np.load(models / "logits.npz")
    actual = forward.logits(weights, config_of(models / name), expected["tokens"])
    np.testing.assert_allclose(actual, expected[name], atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_fused_layout_gives_transformers_logits(models, name):
    weights = imported(models / name)
    assert_logits(weights, models, name)
    for fused in [key for key in weights if "qkv" in key or "fc1" in key or "weight1" in key][:3]:
        with pytest.raises(AssertionError):  # so the comparison does see a wrong order of rows
            assert_logits({**weights, fused: np.roll(weights[fused], 1, 0)}, models, name)


def test_fused_tensors_equal_those_of_mindformers_ops(models, tmp_path):
    names = ["llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "mistral", "glm4_moe"]
    environment = {**os.environ, "PYTHONPATH": str(mindformers_path("2.1.0")), "LOCAL_DEFAULT_PATH": str(tmp_path)}
    script = [sys.executable, HERE / "peer_mindformers.py", tmp_path / "theirs.npz"]
    run([*script, *(models / name for name in names)], env=environment, cwd=tmp_path)
    ours = {f"{name}/{key}": value for name in names for key, value in imported(models / name).items()}
    theirs = np.load(tmp_path / "theirs.npz")
    for key, value in theirs.items():
        # Its ops lay the experts end to end, as graph mode holds them.
        np.testing.assert_array_equal(ours[key].reshape(-1, ours[key].shape[-1]), np.atleast_2d(value), err_msg=key)
    assert {key for key in ours if key.startswith(("llama/", "qwen3", "mistral/"))} <= set(theirs)
    assert "deepseek_v3/decoder.layers.2.mlp.experts.weight1" in theirs


@pytest.mark.parametrize("name", [*MODELS[:9], "deepseek_v3_fp8", "deepseek_v4_fp4", "mixtral_stacked"])
def test_shards_on_every_dim_get_their_slices(models, name):
    wholes = imported(models / name)
    cuts = {1: ((1, 0),), 2: (1, 0), 3: (1, -1, 0)}

    def load(group):
        places = {key: ((2, 3), cuts[whole.ndim], range(6), group.rank) for key, whole in wholes.items()}
        state = {key: sharded(key, np.zeros_like(whole), *places[key]) for key, whole in wholes.items()}
        load_hf_checkpoint(models / name, state, group=group)
        expected = {key: oracle_slice(whole, *places[key]) for key, whole in wholes.items()}
        assert_same({key: value.asnumpy() for key, value in state.items()}, expected)

    run_ranks(6, load)


def test_exports_are_byte_equal_and_transformers_loads_them(models, tmp_path):
    sources = {name: name for name in MODELS + STACKED + DEEPSEEK_V4}
    sources |= {"deepseek_v3_fp8": "deepseek_v3_dequantised", "deepseek_v4_fp4": "deepseek_v4_dequantised"}
    for name, original in sources.items():
        root = save(tmp_path / f"{name}.ckpt", imported(models / name))
        export_hf(root, tmp_path / name, config_from=models / name, max_shard_bytes=40_000)
        assert stored(tmp_path / name) == stored(models / original)
        assert config_of(tmp_path / name) == config_of(models / original)
    expected = np.load(models / "logits.npz")
    for original, actual in zip(
        sources.values(), transformers_logits(tmp_path, [tmp_path / name for name in sources]), strict=True
    ):
        np.testing.assert_allclose(actual, expected[original], atol=1e-5)


@pytest.mark.parametrize("is_old", [False, True])
def test_an_adapter_gets_back_the_rotary_rows_that_it_was_trained_on(models, tmp_path, root, is_old):
    """Release 0.2.0 took the rows as stored, and recorded nothing about them."""
    folder, as_stored = models / "deepseek_v3_halves", Conversion(config={"rope_interleave": True})
    frozen = imported(folder, as_stored if is_old else None)
    with Checkpointer(root, base=folder, rules=as_stored if is_old else None) as ckpt:
        ckpt.save(1, frozen, {"m": np.ones(1)}, trainable_only=True)
    assert open_checkpoint(root).names() == [
        "decoder.layers.1.mlp.expert_bias",
        "decoder.layers.2.mlp.expert_bias",
        "m",
    ]
    offline.reshard(root, tmp_path / "copy", exclude="extra.hf_*")
    assert list(open_checkpoint(tmp_path / "copy").extra) == [ROTARY_KEY] * (not is_old)
    load_checkpoint(tmp_path / "copy", target := {name: np.zeros_like(value) for name, value in frozen.items()})
    assert_same(target, frozen)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"num_key_value_heads": ...}),
        ("deepseek_v3", {"attention_bias": True}),
        ("deepseek_v3", {"v_head_dim": 4, "qk_nope_head_dim": 7}),
        ("deepseek_v3_full_queries", {"q_lora_rank": ...}),
        ("deepseek_v3_full_queries", {"attention_bias": True}),
    ],
)
def test_a_config_that_transformers_reads_as_another_model_is_refused(models, tmp_path, root, out, name, changes):
    config = {key: value for key, value in (config_of(models / name) | changes).items() if value is not ...}
    with pytest.raises(MismatchError):
        export_hf(save(root, imported(models / name)), out, config_from=write_folder(tmp_path / "other", {}, config))
    assert not out.exists()


@pytest.mark.parametrize("name", [*MODELS, "deepseek_v4_dequantised"])
def test_every_dim_of_every_weight_is_checked_against_the_config(models, tmp_path, name):
    folder, weights = write_folder(tmp_path / "config", {}, config_of(models / name)), imported(models / name)
    table = Table(Conversion(), folder / "config.json", config_of(folder))
    source = open_checkpoint(save(tmp_path / "saved", weights))
    whole = source.tensors
    for key in {link.name for link in table.links if not link.tied_to} & whole.keys():
        info = whole[key]
        shapes = [(*info.shape[:dim], size + 2, *info.shape[dim + 1 :]) for dim, size in enumerate(info.shape)]
        for shape in (*shapes, (*info.shape, 1)):
            source.tensors = whole | {key: TensorInfo(info.dtype, shape)}
            with pytest.raises(MismatchError):
                ToHuggingFace(source, table)


@pytest.mark.parametrize("name", [*STACKED, "kimi_k2"])
def test_another_form_of_a_folder_gives_the_same_model(models, name):
    usual = "deepseek_v3" if name == "kimi_k2" else name.removesuffix("_stacked")
    assert_same(imported(models / name), imported(models / usual))


def test_fp4_experts_and_e8m0_scales_are_decoded_as_transformers_decodes_them(models):
    assert {entry["dtype"] for entry in stored(models / "deepseek_v4_fp4").values()} >= {"I8", "F8_E4M3", "F8_E8M0"}
    assert_same(imported(models / "deepseek_v4_fp4"), imported(models / "deepseek_v4_dequantised"))


def test_deepseek_v4_starts_with_the_weights_that_mindformers_own_import_gives_it(in_trainer):
    stock, ours = (dict(np.load(in_trainer(name)[1] / "weights.npz")) for name in ("v4_in_stock", "v4_installed"))
    # Stock leaves these to the model's own initialisation, which needs a card.
    gains = [name for name in stock if name.endswith(("rms_weight", "q_rms_gamma"))]
    assert_same(ours, stock | {name: np.ones_like(stock[name]) for name in gains})
    assert {"mtp.layers.0.eh_proj.weight", "decoder.layers.0.mlp.router.tid2eid"} <= ours.keys()


def test_a_bf16_deepseek_v4_starts_once_rounding_is_allowed(in_trainer):
    (refusal, folder), (_, exact) = in_trainer("v4_in_bf16"), in_trainer("v4_installed")
    assert "pass load_cast=True" in refusal
    for name, weight in np.load(exact / "weights.npz").items():
        np.testing.assert_allclose(np.load(folder / "weights.npz")[name], weight, rtol=2**-8, err_msg=name)


def test_a_deepseek_v4_that_the_trainer_has_trained_exports_in_the_published_form(in_trainer, models):
    gain, folder = in_trainer("v4_trained_and_exported")
    exported, original = arrays(folder / "export"), arrays(models / "deepseek_v4_dequantised")
    assert {n: (w.dtype, w.shape) for n, w in exported.items()} == {n: (w.dtype, w.shape) for n, w in original.items()}
    assert exported["layers.1.hc_ffn_scale"][1] == gain != original["layers.1.hc_ffn_scale"][1]


def test_mindformers_deepseek_v32_holds_weights_that_give_transformers_logits(in_trainer, models):
    assert_logits(dict(np.load(in_trainer("v32_installed")[1] / "weights.npz")), models, "deepseek_v32")


def test_fp8_blocks_are_scaled_as_torch_scales_them(models):
    weights = imported(models / "deepseek_v3_fp8")
    assert_same(weights, imported(models / "deepseek_v3_dequantised"))
    assert_logits(weights, models, "deepseek_v3_dequantised")


def test_experts_laid_end_to_end_export_too(models, root, out):
    flat = {k: w.reshape(-1, w.shape[-1]) if w.ndim == 3 else w for k, w in imported(models / "qwen3_moe").items()}
    export_hf(save(root, flat), out, config_from=models / "qwen3_moe")
    assert stored(out) == stored(models / "qwen3_moe")


def test_a_cast_leaves_router_state_in_fp32(models, root, out):
    export_hf(save(root, imported(models / "deepseek_v3")), out, config_from=models / "deepseek_v3", dtype="bf16")
    kept = {name for name, entry in stored(out).items() if entry["dtype"] != "BF16"}
    assert kept == {f"model.layers.{n}.mlp.gate.{end}" for n in (1, 2) for end in ("weight", "e_score_correction_bias")}


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "glm4_moe"])
def test_mtp_layers_follow_the_others(models, tmp_path, root, out, family):
    """transformers writes no MTP layer, so the last of its three layers is made into one."""
    weights = arrays(models / family)
    own = {"enorm": (32,), "hnorm": (32,), "eh_proj": (32, 64), "shared_head.norm": (32,)}
    weights |= {f"model.layers.2.{name}.weight": unique(name, shape) for name, shape in own.items()}
    weights["model.layers.2.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    weights["model.layers.2.shared_head.head.weight"] = weights["lm_head.weight"]
    config = {**config_of(models / family), "num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    folder = write_folder(tmp_path / "mtp", weights, config)

    ours = imported(folder)
    for name, hf_name in {"enorm": "enorm", "hnorm": "hnorm", "final_layernorm": "shared_head.norm"}.items():
        np.testing.assert_array_equal(ours[f"mtp.layers.0.{name}.weight"], unique(hf_name, (32,)))
    as_third = {name.replace("mtp.layers.0.transformer_layer", "decoder.layers.2"): w for name, w in ours.items()}
    assert_logits(as_third, models, family)
    assert [name for name in ours if "embed" in name] == [EMBEDDING]
    export_hf(save(root, ours), out, config_from=folder)
    assert stored(out) == stored(folder)

    for copy in ("model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight"):
        apart = write_folder(tmp_path / copy, weights | {copy: weights[copy] + 1}, config)
        with pytest.raises(MismatchError, match=f"'{copy}' repeats .* but they differ"):
            imported(apart)
        assert_same(imported(apart, Conversion(skip=copy)), ours)

    del ours["mtp.layers.0.eh_proj.weight"]
    with pytest.raises(MismatchError, match=r"lacks 'mtp\.layers\.0\.eh_proj\.weight'"):
        export_hf(save(tmp_path / "partial", ours), tmp_path / "refused", config_from=folder)
