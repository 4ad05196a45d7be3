"""Folders in another form than their table's: stacked experts, a nested language model, and derived tensors."""

import random

import ml_dtypes
import numpy as np
import pytest

from mindformers_ckpt import Conversion, MismatchError, Rule, export_hf, load_hf_checkpoint, offline, open_checkpoint
from mindformers_ckpt.engine.load.sources import open_source
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.store.location import locate
from tests.convert.folders import (
    EMBEDDING,
    HEAD,
    LLAMA,
    Q,
    arrays,
    assert_same,
    config_of,
    imported,
    llama_weights,
    save,
    stored,
    write_folder,
)
from tests.support.oracle import unique

MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 3, "intermediate_size": 4}
GATE_UP, DOWN = (f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj"))
WEIGHT1, WEIGHT2 = (f"decoder.layers.0.mlp.experts.weight{number}" for number in (1, 2))
NESTED = {"model_type": "llava", "text_config": LLAMA, "vision_config": {"hidden_size": 2}}
TOWER = {"vision_tower.patch.weight": unique("patch", (2, 3)), "multi_modal_projector.bias": unique("bias", (4,))}


def stacked():
    weights = {name: value for name, value in llama_weights().items() if ".mlp." not in name}
    shapes = {"model.layers.0.mlp.gate.weight": (3, 16), GATE_UP: (3, 8, 16), DOWN: (3, 16, 4)}
    return weights | {name: unique(name, shape) for name, shape in shapes.items()}


def nested():
    return {f"language_model.{name}": value for name, value in llama_weights().items()} | TOWER


def assert_random_boxes(folder, expected):
    source, chooser = open_source(locate(folder)), random.Random(0)
    for name, whole in expected.items():
        for _ in range(40):
            offset = tuple(map(chooser.randrange, whole.shape))
            box = Box(
                offset, tuple(chooser.randint(1, n - start) for n, start in zip(whole.shape, offset, strict=True))
            )
            np.testing.assert_array_equal(source.read(name, box), whole[box.slices], err_msg=f"{name} {box}")


@pytest.mark.parametrize("prefix", ["model.", ""])
def test_any_box_of_stacked_experts_can_be_read(tmp_path, prefix):
    folder = write_folder(tmp_path / "hf", {n.replace("model.", prefix): w for n, w in stacked().items()}, MIXTRAL)
    assert_random_boxes(folder, {WEIGHT1: stacked()[GATE_UP].swapaxes(1, 2), WEIGHT2: stacked()[DOWN].swapaxes(1, 2)})


def test_an_export_has_the_form_of_its_folder_or_else_the_published_one(tmp_path, root, out):
    folder = write_folder(tmp_path / "hf", stacked(), MIXTRAL)
    assert stored(export_hf(save(root, imported(folder)), out, config_from=folder)) == stored(folder)
    published = arrays(
        export_hf(root, tmp_path / "published", config_from=write_folder(tmp_path / "bare", {}, MIXTRAL))
    )
    up = published["model.layers.0.block_sparse_moe.experts.2.w3.weight"]
    np.testing.assert_array_equal(up, stacked()[GATE_UP][2, 4:])


def test_up_first_applies_to_numbered_parts_too(tmp_path):
    first = imported(write_folder(tmp_path / "hf", stacked(), MIXTRAL), Conversion(up_first=True))[WEIGHT1]
    np.testing.assert_array_equal(first, np.roll(stacked()[GATE_UP], 4, 1).swapaxes(1, 2))


@pytest.mark.parametrize("shape", [(4, 8, 16), (2, 8, 16), (3, 9, 16), (3, 16, 8), (24, 16), (3,), ()])
def test_a_stack_that_contradicts_the_config_is_refused(tmp_path, shape):
    with pytest.raises(MismatchError, match=r"experts\.(gate_up_proj|0\.w1\.weight)' in"):
        imported(write_folder(tmp_path / "hf", stacked() | {GATE_UP: np.ones(shape, "f4")}, MIXTRAL))


def test_stacked_fp8_experts_have_scales_of_their_own(tmp_path):
    codes, scales = (stacked()[GATE_UP] % 13).astype(ml_dtypes.float8_e4m3fn), unique("scales", (3, 2, 4)) + 1
    config = MIXTRAL | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 5]}}
    folder = write_folder(tmp_path / "hf", stacked() | {GATE_UP: codes, f"{GATE_UP}_scale_inv": scales}, config)
    expected = codes.astype("f4") * scales.repeat(4, 1).repeat(5, 2)[..., :16]
    assert_random_boxes(folder, {WEIGHT1: expected.swapaxes(1, 2)})


@pytest.mark.parametrize("scale_type", [ml_dtypes.float8_e8m0fnu, np.uint8, np.float32])
def test_any_box_of_packed_fp4_can_be_read(tmp_path, scale_type):
    numbers = np.random.default_rng(0)
    codes, exponents = numbers.integers(0, 16, (5, 80), np.uint8), numbers.integers(120, 135, (5, 3), np.uint8)
    scales = 2.0 ** (exponents.astype("f4") - 127)
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], "f4")
    expected = magnitudes[codes & 7] * np.where(codes & 8, -1, 1) * scales.repeat(32, 1)[:, :80]
    tensors = {
        "model.embed_tokens.weight": (codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int8),
        "model.embed_tokens.scale": exponents if scale_type is np.uint8 else scales.astype(scale_type),
        "model.norm.weight": np.ones(80, "f4"),
    }
    sizes = {"vocab_size": 5, "hidden_size": 80, "num_hidden_layers": 0, "tie_word_embeddings": True}
    folder = write_folder(tmp_path / "hf", tensors, LLAMA | sizes)
    assert_random_boxes(folder, {EMBEDDING: expected})
    assert open_checkpoint(folder).read("model.embed_tokens.scale").dtype == scale_type


def test_int8_weights_are_not_taken_for_fp4(tmp_path):
    weights = llama_weights() | {Q: np.ones((16, 16), "i1"), Q.replace("weight", "scale"): np.ones((16, 1), "f4")}
    with pytest.raises(MismatchError, match=r"is float32 \(16, 32\)"):
        imported(write_folder(tmp_path / "hf", weights))


def test_a_language_model_loads_from_a_nested_folder_and_its_export_gets_the_tower_back(hf, tmp_path, root, out):
    folder = write_folder(tmp_path / "nested", nested(), NESTED)
    model = {name: np.zeros_like(value) for name, value in imported(hf).items()}
    load_hf_checkpoint(folder, model)
    assert_same(model, imported(hf))
    assert stored(export_hf(save(root, model), out, config_from=folder)) == stored(folder)
    assert config_of(out) == NESTED


def test_a_tower_that_was_trained_is_the_one_that_is_exported(tmp_path, root, out):
    folder = write_folder(tmp_path / "nested", nested(), NESTED)
    trained = {"multi_modal_projector.bias": np.full(4, 7, "f4")}
    assert_same(arrays(export_hf(save(root, imported(folder) | trained), out, config_from=folder)), nested() | trained)


@pytest.mark.parametrize("level", ["outer", "inner"])
def test_either_level_of_a_nested_config_ties_the_head_and_rules_untie_both(tmp_path, root, out, level):
    config = NESTED | {"tie_word_embeddings": level == "outer"}
    config["text_config"] = LLAMA | {"tie_word_embeddings": level == "inner"}
    folder = write_folder(tmp_path / "tied", {n: w for n, w in nested().items() if "lm_head" not in n}, config)
    weights = imported(folder)
    np.testing.assert_array_equal(weights[HEAD], weights[EMBEDDING])
    weights[HEAD] = weights[HEAD] + 1
    export_hf(save(root, weights), out, config_from=folder, rules=Conversion(config={"tie_word_embeddings": False}))
    assert_same(imported(out), weights)


def test_a_nested_config_alone_cannot_say_how_to_name_an_export(hf, tmp_path, root, out):
    with pytest.raises(MismatchError, match="Give the whole folder"):
        export_hf(save(root, imported(hf)), out, config_from=write_folder(tmp_path / "config", {}, NESTED))
    assert stored(export_hf(root, out, config_from=write_folder(tmp_path / "whole", nested(), NESTED)))


DERIVING = Conversion(
    family="none",
    rules=(
        *(Rule(f"part{n}", f"three|{n}/3") for n in range(3)),
        Rule("both", ("left|transposed", "right|transposed"), transpose=True),
        Rule("table", "table|int32"),
        Rule("gain", "left|ones", 5, optional=True),
    ),
)
SOURCES = {"three": unique("", (6, 2)), "left": unique("l", (2, 3)), "right": unique("r", (2, 3)) + 9}
SOURCES["table"] = np.arange(4)


def test_derived_tensors_go_back_as_they_were_stored(tmp_path, root, out):
    folder = write_folder(tmp_path / "hf", SOURCES, {})
    expected = {f"part{n}": part for n, part in enumerate(np.split(SOURCES["three"], 3))}
    expected |= {"both": np.hstack([SOURCES["left"], SOURCES["right"]]), "table": np.arange(4, dtype="i4")}
    assert_same(imported(folder, DERIVING), expected | {"gain": np.ones(5, "f4")})
    offline.import_hf(folder, root, rules=DERIVING)
    assert stored(export_hf(root, out, config_from=folder)) == stored(folder)
    load_hf_checkpoint(folder, without_gain := {n: np.zeros_like(w) for n, w in expected.items()}, rules=DERIVING)
    assert_same(without_gain, expected)


def test_values_that_the_other_side_cannot_hold_are_refused(tmp_path, root, out):
    with pytest.raises(MismatchError, match="too large for int32"):
        imported(write_folder(tmp_path / "large", SOURCES | {"table": np.arange(4) << 31}, {}), DERIVING)
    folder = write_folder(tmp_path / "hf", SOURCES, {})
    save(root, imported(folder, DERIVING) | {"gain": np.full(5, 2, "f4")})
    with pytest.raises(MismatchError, match="not all ones"):
        export_hf(root, out, config_from=folder, rules=DERIVING)
